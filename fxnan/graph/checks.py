"""Go on past PyTorch's own domain checks, so that a failing example still gives a whole graph."""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxnan._torch.ops import Op, effectful_op, qualified_name
from fxnan.graph.later import Later
from fxnan.graph.refusals import bounds_of, confined, demands_of

TOO_LARGE = "without overflow"
"""Part of PyTorch's complaint about a number that does not fit the dtype."""
OVERWRITTEN = "modified by an inplace operation"
"""Part of autograd's complaint about a saved tensor."""
_REFUSAL = re.compile(
    r"between 0 and 1|^(torch\.)?linalg\.|probability tensor|^Expected (parameter|value argument)|0 <= p|p_in >= 0"
    r"|invalid multinomial distribution|invalid Poisson rate|elements of std >= 0"
)
_HALF = torch.finfo(torch.float16)
_VERDICT = "aten::_linalg_check_errors"


class Refusal(NamedTuple):
    """A check of PyTorch's that an op's operands have failed, or on an accelerator may have."""

    complaint: str
    flag: Later | None = None
    """Whether they have. None if that is certain."""
    is_fatal: bool = False
    """It is about an index or an assertion, and a recorded step ends at it."""

    def holds(self) -> bool:
        return self.flag is None or bool(self.flag.read()[0])


def made_safe(op: Op, args: Sequence[Any]) -> tuple[Sequence[Any], list[Refusal]]:
    """Operands on which the op's kernel cannot assert, and the checks that the given ones may fail. It never waits."""
    args, refusals = confine_values(op, args)
    for index, low, high, ignored in bounds_of(op, args):
        wide = index if index.dtype == torch.int64 else index.long()
        inside = wide.clamp(low, high) if ignored is None else torch.where(wide == ignored, wide, wide.clamp(low, high))
        complaint = f"an index is out of range: it must be from {low} to {high}"
        refusals.append(Refusal(complaint, Later((inside != wide).any()), is_fatal=True))
        args = _replaced(args, index, inside.to(index.dtype))
    if qualified_name(op) == "aten::_assert_async" and args[0].device.type not in ("cpu", "meta"):
        refusals.append(Refusal(args[1] if len(args) > 1 else "an assertion failed", Later(args[0] == 0), True))
        args = torch.ones_like(args[0]), *args[1:]
    return args, refusals


def _replaced(args: Sequence[Any], old: torch.Tensor, new: torch.Tensor) -> Any:
    return fx.node.map_aggregate(tuple(args), lambda each: new if each is old else each)


def confine_values(op: Op, args: Sequence[Any]) -> tuple[Sequence[Any], list[Refusal]]:
    """As `made_safe`, for probabilities and the like alone."""
    refusals = []
    for demand in demands_of(op):
        if (x := args[demand.domain.operand]).numel() and x.is_floating_point() and not x.is_meta:
            inside, is_outside = confined(operator.call, demand, x, x)
            refusal = Refusal(demand.complaint, Later(is_outside))
            if not x.is_cpu or refusal.holds():
                args = *args[: demand.domain.operand], inside, *args[demand.domain.operand + 1 :]
                refusals.append(refusal)
    return args, refusals


def run_past_check(op: Op, args: Any, kwargs: Any, *, waits: bool = True) -> tuple[Any, list[Refusal]]:
    """The op's result, and the domain checks that had to be stepped over.

    If it `waits`, an accelerator gives what the CPU does. Otherwise the refusals are undecided, and a bad index is
    moved into range.
    """
    if (inner := effectful_op(op, args)) is not None:
        result, refusals = run_past_check(inner, args[2:], kwargs, waits=waits) if has_check(inner) else (None, [])
        return (args[0], result), refusals  # any other effect, such as printing, is not repeated
    args, refusals = made_safe(op, args)
    if waits and (fatal := next((each for each in refusals if each.is_fatal and each.holds()), None)) is not None:
        raise RuntimeError(fatal.complaint)
    result, late = _run(op, args, kwargs)
    return result, [each for each in (*refusals, *late) if not each.is_fatal and (not waits or each.holds())]


def _run(op: Op, args: Any, kwargs: Any) -> tuple[Any, list[Refusal]]:
    """Past the checks that the host makes."""
    try:
        result = op(*args, **kwargs)
    except RuntimeError as error:
        if "ZeroDivisionError" in str(error) and isinstance(args[1], torch.Tensor):
            return op(args[0], args[1].masked_fill(args[1] == 0, 1), **kwargs), [Refusal("integer division by zero")]
        if TOO_LARGE in str(error) and any(isinstance(arg, float) and abs(arg) > _HALF.max for arg in args):
            fitting = [min(max(arg, _HALF.min), _HALF.max) if isinstance(arg, float) else arg for arg in args]
            return op(*fitting, **kwargs), [Refusal(str(error))]
        if qualified_name(op) != _VERDICT:
            raise
        return None, [Refusal(str(error))]
    if qualified_name(op) != "aten::_is_all_true" or result.is_meta:  # torch.distributions validates with it
        return result, []
    return torch.ones_like(result), [Refusal("an argument breaks the constraint of its distribution", Later(~result))]


def spoiled_if(result: torch.Tensor, refusals: Sequence[Refusal]) -> torch.Tensor:
    """NaN, which is what Inductor's BCE gives where PyTorch's own refuses, so that the step can end and be skipped."""
    for refusal in refusals:
        assert refusal.flag is not None
        result.masked_fill_(refusal.flag.as_it_is().to(result.device), math.nan)
    return result


def bce_or_nan(*args: Any, **kwargs: Any) -> Any:
    op = torch.ops.aten.binary_cross_entropy.default
    inside, refusals = confine_values(op, args)
    return spoiled_if(op(*inside, **kwargs), refusals)


def is_refusal(error: BaseException) -> bool:
    """Whether the error is that of one of PyTorch's domain checks."""
    return isinstance(error, RuntimeError | ValueError) and _REFUSAL.search(str(error)) is not None


def is_overwritten(error: BaseException | None) -> bool:
    """Whether the error is autograd's about a saved tensor that has been overwritten."""
    return isinstance(error, RuntimeError) and OVERWRITTEN in str(error)


def has_check(op: Any, args: Any = ()) -> bool:
    op = effectful_op(op, args) or op
    return bool(demands_of(op)) or qualified_name(op) == _VERDICT
