"""Bounds on single elements, for values built from constants and pieces.

One range for a whole tensor forgets that a causal mask leaves its diagonal open, or which piece of a `cat` a
slice takes, or that a column holds ones. These bounds keep that. They are tensors, so they are computed only on demand.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from fxnan.graph.recorder import kernel_result
from fxnan.ranges.evaluate import CASTS, working_dtype
from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.range import INF, NOBODY, ON_PURPOSE, Range, between, meet
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations.elements import arms, reduced_dims
from fxnan.ranges.relations.sums import error_of, may_have_wrapped
from fxnan.ranges.value import Value

MOST_ELEMENTS = 2**22
"""Larger tensors are known by their range alone."""
_MOST_IN_ARITHMETIC, _LARGEST = 2**18, 1e150  # a product of two bounds must fit float64
PIECEWISE = frozenset({"aten::cat", "aten::stack", "aten::constant_pad_nd", "aten::slice_scatter", "after_write"})

Bounds = tuple[torch.Tensor, torch.Tensor]
"""The least and greatest value of each element, in float64 and in any shape that broadcasts to the value's."""
Lookup = Callable[[Value], Bounds]


class Elementwise:
    """It remembers its bounds, so it should not live long. If it looks `closely`, it follows arithmetic too."""

    def __init__(self, *, closely: bool = False) -> None:
        self._closely = closely
        self._done: dict[Value, Bounds] = {}

    def range_of(self, value: Value) -> Range:
        """Return the value's range, without what none of its elements can be."""
        if not (_is_arithmetic(value) if self._closely else value.numel):
            return value.range
        low, high = self.bounds(value)
        least, greatest = float(low.min()), float(high.max())
        fact = between(least, greatest, zero=bool(((low <= 0) & (high >= 0)).any()))
        infinities = (ON_PURPOSE if is_reached else NOBODY for is_reached in (greatest == INF, least == -INF))
        return meet(value.range, fact.plus(ON_PURPOSE, *infinities))

    def bounds(self, value: Value, depth: int = 48) -> Bounds:
        if value not in self._done:
            self._done[value] = self._computed(value, depth)
        return self._done[value]

    def _computed(self, value: Value, depth: int) -> Bounds:
        if value.constant is not None and not value.dtype.is_complex:
            exact = value.constant.detach().to("cpu", torch.float64)
            return exact, exact
        if value.bounds is not None:
            return value.bounds
        low, high = torch.tensor((value.range.least, value.range.greatest), dtype=torch.float64, device="cpu")
        lookup, found = partial(self.bounds, depth=depth - (1 if self._closely else 4)), None
        if depth and self._closely and _is_arithmetic(value):
            if value.op in PIECEWISE or any(lookup(each)[0].dim() for each in value.operands()):
                found = _ARITHMETIC.get(value.op, moved)(value, lookup)
        elif depth and value.patterned:
            found = _STEPS.get(value.op, moved)(value, lookup)
        return (low, high) if found is None else (torch.fmax(found[0], low), torch.fmin(found[1], high))


def bounds(value: Value) -> Bounds:
    return Elementwise().bounds(value)


def keeps_pattern(op: str) -> bool:
    return op in _STEPS or (op in RULES and RULES[op].moves)


def row_floor(value: Value, dims: set[int]) -> float:
    """A number that some element of each row along `dims` reaches."""
    low, _ = bounds(value)
    missing = len(value.shape) - low.dim()
    own = tuple(dim - missing for dim in dims if dim >= missing)
    return float((low.amax(own) if own else low).nan_to_num(-INF, INF, -INF).min()) if low.numel() else -INF


def _fits(*ends: torch.Tensor) -> bool:
    return torch.Size(torch.broadcast_shapes(*(end.shape for end in ends))).numel() <= MOST_ELEMENTS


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


def _at_corners(combine: Callable[..., torch.Tensor], value: Value, lookup: Lookup) -> Bounds | None:
    """The op is monotone in each operand. A kernel rounds a written number in one of two ways."""
    dtype, operands = working_dtype(value), value.operands()
    if value.kwargs or len(value.args) > 2 or any(x.node and x.dtype != dtype for x in operands):
        return None
    ways = (dtype, compute_dtype(dtype)) if dtype.is_floating_point else (torch.float64,)
    ends = [lookup(x) if x.node else tuple(lookup(x)[0].to(way).double() for way in ways) for x in operands]
    if not _fits(*itertools.chain(*ends)) or any(x.range.nan and value.dtype == torch.bool for x in operands):
        return None
    corners = [combine(*corner).double() for corner in itertools.product(*map(dict.fromkeys, ends))]
    return _rounded((reduce(torch.minimum, corners), reduce(torch.maximum, corners)), value)


def _of_flags(combine: Callable[..., torch.Tensor], value: Value, lookup: Lookup) -> Bounds | None:
    return _at_corners(combine, value, lookup) if value.args[0].dtype == torch.bool else None


def _cast(value: Value, lookup: Lookup) -> Bounds | None:
    source = value.args[0]
    is_mask = value.dtype == torch.bool and source.range.least >= 0 and not source.range.nan
    keeps_order = value.dtype.is_floating_point or source.dtype in (torch.bool, value.dtype) or is_mask
    return _rounded(lookup(source), value) if keeps_order else None


def _equality(value: Value, lookup: Lookup) -> Bounds | None:
    at_least, at_most = (_at_corners(test, value, lookup) for test in (torch.ge, torch.le))
    if at_least is None or at_most is None:
        return None
    must, may = at_least[0] * at_most[0], at_least[1] * at_most[1]
    return (must, may) if value.op == "aten::eq" else (1 - may, 1 - must)


def _from_number(value: Value, lookup: Lookup) -> Bounds | None:
    """Follow `1 - mask`. Other integers may wrap around."""
    return _at_corners(torch.rsub, value, lookup) if value.range.is_finite and value.range.magnitude <= 1 else None


def _masked_product(value: Value, lookup: Lookup) -> Bounds | None:
    """`baddbmm` and `addmm`: where the bias is finite, so is the result."""
    is_plain = not any(operand.range.inf for operand in value.args[1:3]) and value.kwargs.get("beta", 1) == 1
    return _finite_where_operand_is(value, lookup) if is_plain else None


def _add(value: Value, lookup: Lookup) -> Bounds | None:
    """Overflow that the range assumes away is assumed away here too."""
    found = None if may_have_wrapped(value) and value.dtype != torch.bool else _at_corners(torch.add, value, lookup)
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


_LOGIC: dict[str, Any] = {"and": torch.minimum, "or": torch.maximum, "not": torch.logical_not}
_STEPS: dict[str, Callable[[Value, Lookup], Bounds | None]] = {
    **dict.fromkeys(("aten::where", "aten::masked_fill"), _where),
    **dict.fromkeys(("aten::mul", "aten::div"), _scaled),
    **dict.fromkeys(("aten::baddbmm", "aten::addmm"), _masked_product),
    **{f"aten::{name}": partial(_at_corners, getattr(torch, name)) for name in "maximum minimum lt le gt ge".split()},
    **{
        f"aten::{kind}_{name}": partial(_of_flags, op) for kind in ("logical", "bitwise") for name, op in _LOGIC.items()
    },
    **dict.fromkeys(("aten::eq", "aten::ne"), _equality),
    **dict.fromkeys(CASTS, _cast),
    "aten::add": _add,
    "aten::rsub": _from_number,
    "aten::_log_softmax": _finite_where_operand_is,
}


def _is_arithmetic(value: Value) -> bool:
    if value.constant is not None or not (value.op in _ARITHMETIC or (value.op in RULES and RULES[value.op].moves)):
        return False
    return value.dtype.is_floating_point and all(
        0 < each.numel <= _MOST_IN_ARITHMETIC
        and each.range.is_finite
        and each.range.magnitude < _LARGEST
        and (each.dtype == value.dtype or each.node is None or value.op == "aten::index_select")
        for each in (value, *value.operands())
    )


def _parts(x: Value, lookup: Lookup) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bounds of the positive part and of the negative part, each stacked along a new first dimension."""
    low, high = (end.expand(x.shape) for end in lookup(x))
    return torch.stack([low, high]).clamp(min=0), torch.stack([-high, -low]).clamp(min=0)


def _summed(value: Value, lookup: Lookup) -> Bounds | None:
    """The positive terms and the negative terms of a sum each have a relative error."""
    source = value.args[0]
    up, down = _parts(source, lookup)
    count = source.numel // value.numel
    if value.op == "aten::sum":
        dims = [dim + 1 for dim in reduced_dims(source, value.argument(1, "dim"))]
        up, down = (part.sum(dims).view(2, *value.shape) if dims else part for part in (up, down))
    elif value.op != kernel_result.__name__:
        count, (rises, falls) = source.shape[-1], _parts(value.args[1], lookup)
        times = torch.vmap(torch.matmul)
        up, down = times(up, rises) + times(down, falls), times(up, falls) + times(down, rises)
    elif value.dtype == torch.float64:  # some kernels keep their constants in float32
        return None
    slack, grain = min(error_of(value, count + 2, value.dtype)[0], 1.0), count * format_of(value.dtype).normal
    most = [part[1] * (1 + slack) + grain * (part[1] > 0).double() for part in (up, down)]
    least = [(part[0] * (1 - slack) - grain).clamp(min=0) for part in (up, down)]
    return least[0] - most[1], most[0] - least[1]


def _picked(value: Value, lookup: Lookup) -> Bounds | None:
    source, dim, positions = value.args
    if positions.constant is None:
        return None
    low, high = (end.expand(source.shape).index_select(dim, positions.constant.cpu()) for end in lookup(source))
    return low, high


_ARITHMETIC: dict[str, Callable[[Value, Lookup], Bounds | None]] = {
    **{f"aten::{op.__name__}": partial(_at_corners, op) for op in (torch.add, torch.sub, torch.mul)},
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::mv", "aten::sum", kernel_result.__name__), _summed),
    "aten::index_select": _picked,
}
