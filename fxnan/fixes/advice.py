"""Word the fix for a fault, with the user's own expression and a constant that works in its dtype."""

import re
from collections.abc import Sequence

import torch

from fxnan import kinds
from fxnan.findings import Finding
from fxnan.fixes.libraries import advice_for_a_library
from fxnan.fixes.operands import (
    beside_one,
    beside_zero,
    divides_by_a_count,
    exponent_limits,
    is_compounded,
    reads_float16,
)
from fxnan.fixes.quoting import quoted_operand
from fxnan.fixes.rewrites import has_zero_coefficient
from fxnan.graph.step import info
from fxnan.hazards.faults import Fault
from fxnan.ranges.registry import domain_of
from fxnan.ranges.relations.elements import element
from fxnan.ranges.value import Value

_STABLE_LOGS = {"aten::_softmax": "log_softmax", "aten::sigmoid": "F.logsigmoid"}
_SIGNED = "divide by torch.where({x}.abs() < {eps}, {eps}, {x}), or by {x}.clamp_min({eps}) if it is never negative"
_NAMES_CODE = re.compile(r"\.clamp\w*\(.*?\)|torch\.where")
_COMMENT = re.compile(r"""\s+#[^'"]*$""")
_ONCE = "bound {x} once, where it is made, so that all its uses agree: {x} = "
_SMOOTH_NORM = "a norm has no second derivative at the zero vector: use (x.square().sum(dim) + 1e-12).sqrt()"
_DECAY = (
    "a recurrence multiplies by this at each step, so make {x} negative where it is made; no clamp above 0 is enough"
)
_EQUAL_VALUES = (
    "the vectors have no gradient where two of the values are equal: use the values alone, detach the vectors, "
    "or take a matrix root by an iteration of products"
)
_LABELS_HINT = "; or say that labels always count, with fxnan.Labels(classes), and at_least=2 if the loss shifts them"


def advice(fault: Fault, subject: Value | None = None, *, needs_weights: bool = False) -> str:
    """For a line that the user cannot edit, it says what to change in the data, the settings or the precision.

    If the fault `needs_weights`, no sample is to blame for it.
    """
    if needs_weights and fault.kind is kinds.ZERO_VARIANCE:
        return "give the norm layers a larger eps and run them in float32, since a layer whose weights die is constant"
    return advice_for_a_library(fault, needs_weights=needs_weights) or _edit(fault, subject)


def names_code(finding: Finding) -> bool:
    return _NAMES_CODE.search(finding.fix) is not None


def once_checked(finding: Finding, written: Sequence[str], *, is_shared: bool) -> str:
    """The advice, given the lines of the edit that passed the checks, if any did. Other code is not offered.

    An edit that `is_shared` by several hazards takes the place of the advice for each.
    """
    is_kept = all(any(code in line for line in written) for code in _NAMES_CODE.findall(finding.fix))
    if is_kept and not (written and is_shared):
        return finding.fix
    if written:
        return advice_to_write(written)
    kind = kinds.KINDS[finding.kind]
    need = kind.need.format(x=kind.subject) if kind.need else f"{kind.subject} must stay in the op's range"
    return f"{need}. No edit of this line passed the checks, so mend the code that makes it"


def advice_to_write(lines: Sequence[str]) -> str:
    return "write " + " and ".join(f"`{_COMMENT.sub('', line)}`" for line in lines)


def promise_for(fault: Fault) -> str:
    """What to add before training, when the user can still declare the fault impossible."""
    return _LABELS_HINT if fault.kind is kinds.EMPTY_MEAN and info(fault.node).op.startswith("nll_loss") else ""


def _edit(fault: Fault, subject: Value | None) -> str:
    place = info(fault.node)
    dtype = place.float_dtype
    domain = domain_of(place.op)
    margin = beside_one(dtype) if domain and domain.is_near_one else beside_zero(dtype)[0]
    position = 1 if place.op == "pow" and fault.kind is kinds.EXP_OVERFLOW else domain.operand if domain else 0
    frame = place.site.stack[-1] if place.site.stack else None
    written = quoted_operand(frame, place.op, position) if frame is not None and not frame.in_torch else None
    template = _template(fault, subject)
    if written and written.is_repeated:
        template = _for_every_use(template)
    text = template.format(
        x=written.text if written else "x",
        eps="1" if divides_by_a_count(fault) else margin,
        limit=exponent_limits(dtype)[0],
        wider="float64" if dtype in (torch.float32, torch.bfloat16) else "float32",
    )
    if fault.kind is kinds.INFINITE_GRADIENT and ((domain and domain.is_divisor) or place.op.startswith("log")):
        text += "; masking the result does not protect the gradient"
    if frame is not None and frame.in_torch and "{x}" in template:
        text += "; the op is inside PyTorch, so do that to the argument from which the operand comes"
    return text


def _for_every_use(template: str) -> str:
    if template == kinds.EXP_OVERFLOW.fix:
        return _ONCE + "{x}.clamp(max={limit})"
    if template == _SIGNED:
        return _ONCE + "torch.where({x}.abs() < {eps}, {eps}, {x})"
    return _ONCE + "{x}.clamp_min({eps})" if template == kinds.ZERO_DENOMINATOR.fix else template


def _for_an_infinite_factor(fault: Fault) -> str:
    if has_zero_coefficient(fault.node):
        return "leave the term out when its coefficient is 0, since 0 times infinity is NaN"
    if fault.operand is not None and fault.operand.pos_inf and not fault.operand.neg_inf:
        return "clamp the infinite factor before the product: .clamp(max=torch.finfo(dtype).max)"
    return fault.kind.fix


def _template(fault: Fault, subject: Value | None) -> str:
    op = info(fault.node).op
    if fault.source is not None and fault.source.role == "gradient":
        return "the fault lies after the compiled code, most often in the loss: compile that too, or use fxnan.watch()"
    if info(fault.node).phase == "update" and reads_float16(fault.node):
        return (
            "keep the weights in float32 and use autocast, or use bfloat16; failing that, give the optimizer eps=1e-4"
        )
    if info(fault.node).phase == "update":
        return "give the optimizer a larger eps, such as 1e-6, and check its other settings"
    if fault.kind is kinds.ZERO_TIMES_INF:
        return _for_an_infinite_factor(fault)
    if fault.kind is kinds.EMPTY_MEAN and op.startswith(("std", "var")):
        return "pass correction=0, or make sure of at least 2 elements, as by leaving out a last batch of one row"
    if is_compounded(fault):
        return _DECAY
    if fault.kind is kinds.EXP_OVERFLOW and op == "pow":
        return "keep the base at most 1 where the exponent is large, as by raising it to a difference of exponents"
    if fault.kind is kinds.INFINITE_GRADIENT and op in ("linalg_vector_norm", "norm"):
        return _SMOOTH_NORM if _is_euclidean(fault) else "keep the elements away from 0, or use the Euclidean norm"
    if fault.kind is kinds.INFINITE_GRADIENT and op in ("linalg_svd", "linalg_eigh", "linalg_eig"):
        return _EQUAL_VALUES
    if fault.kind is kinds.NEGATIVE_ROOT or not (fault.kind.is_pole or fault.kind is kinds.INFINITE_GRADIENT):
        return fault.kind.fix
    if (domain := domain_of(op)) is not None and domain.is_near_one:
        return f"use {{x}}{domain.clamp('{eps}')} as the operand"
    if fault.kind is kinds.SPECIAL_DOMAIN:
        return fault.kind.fix
    if domain is not None and domain.is_divisor:
        operand = subject.range if subject is not None else fault.operand
        return _SIGNED if operand is not None and operand.low < 0 else kinds.ZERO_DENOMINATOR.fix
    if op == "binary_cross_entropy":
        return "pass raw scores to F.binary_cross_entropy_with_logits, or compute the loss in float32"
    if op == "atan2":
        return "move both operands to {eps} where they are smaller than that, with torch.where"
    if op == "log" and subject is not None and (stable := _stable_log(subject)):
        return f"use {stable}, which does not underflow to 0 first"
    return kinds.LOG_DOMAIN.fix if op.startswith("log") else kinds.NEGATIVE_ROOT.fix


def _is_euclidean(fault: Fault) -> bool:
    norm = fault.node
    while (earlier := info(norm).forward) is not None:
        norm = earlier
    return norm.args[1:2] in ((), (2,), (None,))


def _stable_log(operand: Value) -> str | None:
    made = element(operand)
    return "logsumexp" if made.op == "aten::sum" and made.row().op == "aten::exp" else _STABLE_LOGS.get(made.op)
