"""Apply a rule at one node: prepare the operands, round the result, and sign the new hazards."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxnan import kinds
from fxnan.graph.step import info
from fxnan.ranges.arithmetic import spoiled_by
from fxnan.ranges.floats import HALF_LIMIT, compute_dtype
from fxnan.ranges.range import NOBODY, REALS, Blame, Range, fault, join, overflowing, passed_on, stored
from fxnan.ranges.registry import RULES
from fxnan.ranges.value import Basis, Value

CASTS = frozenset({"aten::_to_copy", "prims::convert_element_type"})
_WRITES_CONSTANTS = {"aten::add", "aten::sub", "aten::mul", "aten::where", "aten::masked_fill", *CASTS}


def exact_result(value: Value, range_at: Callable[[Value], Range] = lambda operand: operand.range) -> Range:
    """The unrounded result of a pointwise op, with `range_at` giving the range of each operand."""
    dtype = working_dtype(value)

    def prepare(argument: Any) -> Any:
        if not isinstance(argument, Value):
            return argument
        x = range_at(argument)
        if x.dtype == dtype or value.op in CASTS:
            return x
        return _promoted(x, dtype, is_scalar=not argument.shape)

    args = [prepare(argument) for argument in value.args]
    result: Range = RULES[value.op].function(*args, **{key: prepare(item) for key, item in value.kwargs.items()})
    return result


def working_dtype(value: Value) -> torch.dtype:
    """The dtype to which a pointwise op promotes its operands. For a comparison it is not the result's."""
    if value.dtype.is_floating_point:
        return value.dtype
    floats = [operand for operand in value.operands() if operand.dtype.is_floating_point]
    if not floats:
        return torch.bool if all(operand.dtype == torch.bool for operand in value.operands()) else torch.int64
    leader = max(floats, key=lambda operand: (bool(operand.shape), operand.node is not None, operand.dtype.itemsize))
    return leader.dtype if leader.node is not None else torch.float32


def _promoted(x: Range, dtype: torch.dtype, *, is_scalar: bool) -> Range:
    if not dtype.is_floating_point:
        return x._replace(dtype=dtype)
    rounded = stored(x, dtype, assume_finite=True)
    if not is_scalar:
        return rounded
    # Some half-precision kernels round a scalar to their dtype, and others keep it in float32.
    return join(rounded, stored(x, compute_dtype(dtype), assume_finite=True))


def from_operands(out: Value, finite: Range = REALS, *, blame: Blame = NOBODY) -> Range:
    """For an op that mixes all its operands: in `finite` if they are finite, unless it has a `blame` of its own."""
    return spoiled_by(finite, *(operand.range for operand in out.operands())).plus(blame, blame, blame)


def finish(exact: Range, value: Value) -> Range:
    """Round an exact result into the value's dtype, and name its node in the hazards that are new."""
    if exact.inf and value.op == "aten::mul" and value.node is not None and info(value.node).phase == "backward":
        # A gradient times a mask's infinity is no mask, and the ops after this one only pass it on.
        above, below = (passed_on(blame, kinds.ZERO_TIMES_INF, exact) for blame in (exact.pos_inf, exact.neg_inf))
        exact = exact._replace(pos_inf=above, neg_inf=below)
    narrow = value.dtype == torch.float16
    if narrow and exact.magnitude > HALF_LIMIT and _has_huge_constant(value):
        shown = exact._replace(dtype=torch.float64)
        exact = overflowing(exact, torch.float16, fault(kinds.CONSTANT_OVERFLOW, shown))
    # When a rule runs again on narrowed operands, the overflow that it found the first time still counts.
    overflowed = any(hazard.node is value.node and hazard.kind is kinds.OVERFLOW for hazard in value.range.inf)
    assume_finite = value.basis >= (Basis.ASSUMED if narrow else Basis.SATURATED) and not overflowed
    return signed(stored(exact, value.dtype, assume_finite=assume_finite), value.node)


def _has_huge_constant(value: Value) -> bool:
    """Whether the op adds, or multiplies by, a written number beyond float16."""
    numbers = [each.range.only for each in value.operands()] if value.op in _WRITES_CONSTANTS else []
    return any(number is not None and abs(number) > HALF_LIMIT for number in numbers)


def signed(x: Range, node: fx.Node | None) -> Range:
    def sign(blame: Blame) -> Blame:
        if all(hazard.node is not None for hazard in blame):
            return blame
        return frozenset(hazard if hazard.node is not None else replace(hazard, node=node) for hazard in blame)

    return x if x.is_finite else x._replace(nan=sign(x.nan), pos_inf=sign(x.pos_inf), neg_inf=sign(x.neg_inf))
