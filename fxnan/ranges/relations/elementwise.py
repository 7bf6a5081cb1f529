"""Bounds on single elements, for values built from constants and pieces.

One range for a whole tensor forgets that a causal mask leaves its diagonal open, or which piece of a `cat` a
slice takes. These bounds keep that. They are tensors, so they are computed only when a rule asks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.range import INF, ON_PURPOSE, Range, between, meet
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations.elements import arms
from fxnan.ranges.value import Value

MOST_ELEMENTS = 2**22
"""Larger tensors are known by their range alone."""
_DEPTH = 12
PIECEWISE = frozenset({"aten::cat", "aten::stack", "aten::constant_pad_nd", "aten::slice_scatter", "after_write"})

Bounds = tuple[torch.Tensor, torch.Tensor]
"""The least and greatest value of each element, in float64 and in any shape that broadcasts to the value's."""
Lookup = Callable[[Value], Bounds]


def bounds(value: Value) -> Bounds:
    done: dict[Value, Bounds] = {}

    def lookup(operand: Value, depth: int) -> Bounds:
        if operand not in done:
            done[operand] = _bounds(operand, (lambda each: lookup(each, depth - 1)) if depth else None)
        return done[operand]

    return lookup(value, _DEPTH)


def _bounds(value: Value, lookup: Lookup | None) -> Bounds:
    if value.constant is not None and not value.dtype.is_complex:
        exact = value.constant.detach().to("cpu", torch.float64)
        return exact, exact
    if value.bounds is not None:
        return value.bounds
    low, high = (torch.tensor(b, dtype=torch.float64, device="cpu") for b in (value.range.least, value.range.greatest))
    if value.patterned and lookup is not None:
        found = (_STEPS.get(value.op) or moved)(value, lookup)
        if found is not None:
            return torch.fmax(found[0], low), torch.fmin(found[1], high)
    return low, high


def keeps_pattern(op: str) -> bool:
    return op in _STEPS or (op in RULES and RULES[op].moves)


def tightened(x: Range, value: Value) -> Range:
    """`x` without what no element of `value` can be."""
    low, high = torch.broadcast_tensors(*bounds(value))
    if low.numel() == 0:
        return x
    least, greatest = float(low.min()), float(high.max())
    fact = between(least, greatest, zero=bool(((low <= 0) & (high >= 0)).any()))
    fact = fact.plus(ON_PURPOSE, *(ON_PURPOSE if hit else frozenset() for hit in (greatest == INF, least == -INF)))
    return meet(x, fact)


def least_positive(value: Value) -> float:
    """The least of the lower bounds that are above 0. There must be one."""
    low, _ = bounds(value)
    return float(low[low > 0].min())


def each_row_has(value: Value, dims: set[int], test: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> bool:
    """Whether each row along `dims` has an element whose bounds pass `test`."""
    passed = test(*bounds(value))
    missing = len(value.shape) - passed.dim()
    own = tuple(dim - missing for dim in dims if dim >= missing)
    return bool((passed.any(own) if own else passed).all())


def row_floor(value: Value, dims: set[int]) -> float:
    """A number that some element of each row along `dims` reaches."""
    low, _ = bounds(value)
    missing = len(value.shape) - low.dim()
    own = tuple(dim - missing for dim in dims if dim >= missing)
    return float((low.amax(own) if own else low).nan_to_num(-INF, INF, -INF).min()) if low.numel() else -INF


def _fits(*tensors: torch.Tensor) -> bool:
    return torch.Size(torch.broadcast_shapes(*(tensor.shape for tensor in tensors))).numel() <= MOST_ELEMENTS


def moved(value: Value, lookup: Lookup) -> Bounds | None:
    """An op that only moves elements moves their bounds in the same way."""
    operands = value.operands()
    data = [operand for operand in operands if operand.dtype == value.dtype]
    if value.op == "aten::expand":
        return lookup(operands[0])
    if value.node is None or len(data) != len(operands) or max(v.numel for v in (value, *data)) > MOST_ELEMENTS:
        return None
    known = {operand: lookup(operand) for operand in data}
    target: Any = value.node.target

    def run(side: int) -> torch.Tensor:
        def fill(item: Any) -> Any:
            if not isinstance(item, Value):
                return item
            return known[item][side].expand(item.shape).clone(memory_format=torch.contiguous_format)

        args, kwargs = fx.node.map_aggregate((value.args, value.kwargs), fill)
        result = target(*args, **kwargs)
        return result if isinstance(result, torch.Tensor) else result[value.output]

    return run(0), run(1)


def _where(value: Value, lookup: Lookup) -> Bounds | None:
    (must, may), (true_low, true_high), (false_low, false_high) = map(lookup, arms(value))
    if not _fits(must, may, true_low, true_high, false_low, false_high):
        return None
    low = torch.minimum(torch.where(may > 0, true_low, INF), torch.where(must > 0, INF, false_low))
    high = torch.maximum(torch.where(may > 0, true_high, -INF), torch.where(must > 0, -INF, false_high))
    return _rounded((low, high), value)


def _rounded(pair: Bounds, value: Value) -> Bounds:
    return pair[0].to(value.dtype).double(), pair[1].to(value.dtype).double()


def _increasing(combine: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Callable[..., Bounds | None]:
    def step(value: Value, lookup: Lookup) -> Bounds | None:
        if len(value.args) != 2 or value.kwargs or any(operand.dtype != value.dtype for operand in value.args):
            return None
        (a_low, a_high), (b_low, b_high) = map(lookup, value.args)
        fits = _fits(a_low, a_high, b_low, b_high)
        return _rounded((combine(a_low, b_low), combine(a_high, b_high)), value) if fits else None

    return step


def _on_flags(step: Callable[..., Bounds | None]) -> Callable[..., Bounds | None]:
    return lambda value, lookup: step(value, lookup) if value.args[0].dtype == torch.bool else None


def _not(value: Value, lookup: Lookup) -> Bounds:
    low, high = lookup(value.args[0])
    return 1 - high, 1 - low


def _cast(value: Value, lookup: Lookup) -> Bounds | None:
    source = value.args[0]
    is_mask = value.dtype == torch.bool and source.range.least >= 0 and not source.range.nan
    keeps_order = value.dtype.is_floating_point or source.dtype in (torch.bool, value.dtype) or is_mask
    return _rounded(lookup(source), value) if keeps_order else None


def _compared(value: Value, lookup: Lookup) -> Bounds | None:
    """It is decided where the bounds decide it, if neither operand is rounded first."""
    a, b = value.args
    if any(each.range.nan or (each.dtype != a.dtype and each.range.only not in (0, 1)) for each in (a, b)):
        return None
    (a_low, a_high), (b_low, b_high) = map(lookup, value.args)
    if not _fits(a_low, a_high, b_low, b_high):
        return None
    above, below = a_low > b_high, a_high < b_low
    equal = (a_low == a_high) & (b_low == b_high) & (a_low == b_low)
    must, cannot = {
        "eq": (equal, above | below),
        "ne": (above | below, equal),
        "gt": (above, a_high <= b_low),
        "le": (a_high <= b_low, above),
        "lt": (below, a_low >= b_high),
        "ge": (a_low >= b_high, below),
    }[value.op[-2:]]
    return must.double(), (~cannot).double()


def _from_one(value: Value, lookup: Lookup) -> Bounds | None:
    """`1 - mask`"""
    is_plain = len(value.args) == 2 and not value.kwargs and value.args[1].range.only == 1
    return _rounded(_not(value, lookup), value) if is_plain else None


def _masked_product(value: Value, lookup: Lookup) -> Bounds | None:
    """`baddbmm` and `addmm`: where the bias is finite, so is the result."""
    is_plain = not any(operand.range.inf for operand in value.args[1:3]) and value.kwargs.get("beta", 1) == 1
    return _finite_where_operand_is(value, lookup) if is_plain else None


def _add(value: Value, lookup: Lookup) -> Bounds | None:
    """Overflow that the range assumes away is assumed away here too."""
    found = _increasing(torch.add)(value, lookup)
    if found is None or any(not hazard.deliberate for hazard in value.range.neg_inf):
        return found
    is_finite = (lookup(value.args[0])[0] > -INF) & (lookup(value.args[1])[0] > -INF)
    return torch.where(is_finite, found[0].clamp(min=value.range.low), found[0]), found[1]


def _scaled(value: Value, lookup: Lookup) -> Bounds | None:
    """A product or quotient with a positive number keeps the finite elements finite."""
    factor = value.args[1].range
    return None if factor.least <= 0 or factor.inf else _finite_where_operand_is(value, lookup)


def _finite_where_operand_is(value: Value, lookup: Lookup) -> Bounds | None:
    if any(not hazard.deliberate for hazard in value.range.neg_inf):
        return None
    low, _ = lookup(value.args[0])
    return torch.where(low > -INF, value.range.low, low), torch.full_like(low, INF)


_STEPS: dict[str, Callable[[Value, Lookup], Bounds | None]] = {
    "aten::where": _where,
    "aten::masked_fill": _where,
    "aten::add": _add,
    "aten::mul": _scaled,
    "aten::div": _scaled,
    "aten::maximum": _increasing(torch.maximum),
    "aten::minimum": _increasing(torch.minimum),
    "aten::baddbmm": _masked_product,
    "aten::addmm": _masked_product,
    **dict.fromkeys(("aten::logical_and", "aten::bitwise_and"), _on_flags(_increasing(torch.minimum))),
    **dict.fromkeys(("aten::logical_or", "aten::bitwise_or"), _on_flags(_increasing(torch.maximum))),
    **dict.fromkeys(("aten::logical_not", "aten::bitwise_not"), _on_flags(_not)),
    **dict.fromkeys((f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")), _compared),
    "aten::_log_softmax": _finite_where_operand_is,
    "aten::rsub": _from_one,
    **dict.fromkeys(CASTS, _cast),
}
