"""Run the ops whose operands are all known, so that masks and tables are known element by element."""

from typing import Any

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import changes_in_place, short_name
from fxnan.graph.recorder import kernel_result
from fxnan.graph.step import Spec
from fxnan.ranges.range import Hazard, Range, range_of
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations import views
from fxnan.ranges.relations.elementwise import MOST_ELEMENTS
from fxnan.ranges.value import Value


def fold(out: Value, specs: tuple[Spec | None, ...]) -> list[Any] | None:
    """The real results of the op that makes `out`, if its operands are known and not too large."""
    operands = out.operands()
    if not specs or out.node is None or any(v.constant is None and _fill(v) is None for v in operands):
        return None
    if out.factor_error and not all(map(_is_exact_in_tf32, operands)):
        return None
    if RULES[out.op].pointwise and all(operand.constant is None for operand in operands):
        return None  # every element is the same, and the rule has said what
    if max(torch.Size(each.shape).numel() for each in (*operands, *specs) if each is not None) > MOST_ELEMENTS:
        return None
    target: Any = out.node.target
    writes = changes_in_place(target) or short_name(target) == "batch_norm"  # a constant may be the model's own tensor

    def real(item: Any) -> Any:
        if not isinstance(item, Value):
            return torch.device("cpu") if isinstance(item, torch.device) else item
        if item.constant is not None:
            return item.constant.clone() if writes else item.constant
        number = _fill(item) or 0.0
        number = number if item.dtype.is_floating_point else int(number)
        return number if item.node is None else torch.full(item.shape, number, dtype=item.dtype, device="cpu")

    try:
        args, kwargs = fx.node.map_aggregate((out.args, out.kwargs), real)
        result = target(*args, **kwargs)
    except (RuntimeError, TypeError, IndexError, OverflowError):  # it needs another device, say: the range holds
        return None
    results = list(result) if isinstance(result, list | tuple) else [result]
    as_recorded = [Spec.of(t) if isinstance(t, torch.Tensor) else None for t in results] == list(specs)
    return results if as_recorded and not _depends_on_strides(out, results) else None


def _is_exact_in_tf32(value: Value) -> bool:
    """float16 has as many bits of fraction."""
    numbers = torch.tensor(_fill(value), device="cpu") if value.constant is None else value.constant
    fractions = numbers.float().frexp().mantissa
    return torch.equal(fractions.half().float(), fractions)


def _depends_on_strides(out: Value, results: list[Any]) -> bool:
    """A uniform operand is rebuilt without its strides, by which a kernel chooses the order of its sums."""
    rule = RULES[out.op]
    rebuilt = (each for each in out.operands() if each.constant is None and each.dtype.is_floating_point)
    if rule.pointwise or rule.moves or not any(len(each.shape) > 1 for each in rebuilt):
        return False
    floats = (each for each in results if isinstance(each, torch.Tensor) and each.is_floating_point())
    return any(bool((each.nan_to_num() % 1).any()) for each in floats)  # whole numbers add exactly


def _fill(value: Value) -> float | None:
    """The number that every element is, which may be an infinity."""
    x = value.range
    if x.is_empty and not x.nan and bool(x.pos_inf) != bool(x.neg_inf):
        return x.greatest if x.pos_inf else x.least
    return x.only


def range_with_values(constant: torch.Tensor, value: Value) -> Range:
    """The real values of a constant, with the blames that its rule gave for the non-finite ones, if it foresaw them."""
    if value.op in views.SAME_VALUES and value.args[0].constant is not None:
        return value.range
    real, derived = range_of(constant, frozenset({Hazard(kinds.OVERFLOW, value.node)})), value.range
    if value.op.startswith(kernel_result.__name__) and (value.dtype.is_floating_point or value.dtype.is_complex):
        real = real.with_finite(derived)  # the constant is the decomposition's, and the kernel may round otherwise
    poles = frozenset(hazard for hazard in derived.inf if hazard.kind is kinds.ZERO_DENOMINATOR and real.inf)
    return real._replace(
        nan=real.nan and (derived.nan or real.nan),
        pos_inf=real.pos_inf and (derived.pos_inf or real.pos_inf),
        neg_inf=real.neg_inf and (derived.neg_inf or real.neg_inf),
    ).plus(pos_inf=poles, neg_inf=poles)  # a range does not know the sign of a zero
