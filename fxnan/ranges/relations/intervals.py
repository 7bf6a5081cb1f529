"""Arithmetic on the bounds of single elements: a row of a homogeneous matrix, or a column of ones, through products."""

from collections.abc import Callable
from functools import partial

import torch

from fxnan.graph.recorder import kernel_result
from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.range import Range
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations import elementwise
from fxnan.ranges.relations.elements import reduced_dims
from fxnan.ranges.relations.elementwise import Bounds, Lookup
from fxnan.ranges.value import Value

_MOST_ELEMENTS = 2**18
_DEPTH = 48
_LARGEST = 1e150
"""A product of two bounds must fit float64."""
Bilinear = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Intervals:
    """Remembers the bounds that it has computed, so it should not live long."""

    def __init__(self) -> None:
        self._done: dict[Value, Bounds] = {}

    def range_of(self, value: Value) -> Range:
        """The value's range, without what none of its elements can be."""
        if not _has_step(value):
            return value.range
        low, high = self._lookup(value, _DEPTH)
        return value.range.within(float(low.min()), float(high.max()))

    def _lookup(self, value: Value, depth: int) -> Bounds:
        if value not in self._done:
            known = elementwise.bounds(value)
            if depth and _has_step(value):
                lookup = partial(self._lookup, depth=depth - 1)
                varies = value.op in elementwise.PIECEWISE or any(lookup(each)[0].dim() for each in value.operands())
                if varies and (found := _STEPS.get(value.op, elementwise.moved)(value, lookup)) is not None:
                    known = torch.fmax(known[0], found[0]), torch.fmin(known[1], found[1])
            self._done[value] = known
        return self._done[value]


def _has_step(value: Value) -> bool:
    if value.constant is not None or not (value.op in _STEPS or (value.op in RULES and RULES[value.op].moves)):
        return False
    return value.dtype.is_floating_point and all(
        0 < each.numel <= _MOST_ELEMENTS
        and each.range.is_finite
        and each.range.magnitude < _LARGEST
        and (each.dtype == value.dtype or each.node is None or value.op == "aten::index_select")
        for each in (value, *value.operands())
    )


def _rounded(value: Value, positive: Bounds, negative: Bounds, count: int) -> Bounds:
    """A sum of `count` rounded terms, from the bounds of its positive and of its negative part."""
    limits = format_of(value.dtype)
    slack = min((count + 4) * format_of(compute_dtype(value.dtype)).ulp + 2 * limits.ulp + 3 * value.factor_error, 1)
    grain = count * limits.normal

    def most(part: torch.Tensor) -> torch.Tensor:
        return part * (1 + slack) + grain * (part > 0).double()

    def least(part: torch.Tensor) -> torch.Tensor:
        return (part * (1 - slack) - grain).clamp(min=0)

    return least(positive[0]) - most(negative[1]), most(positive[1]) - least(negative[0])


def _parts(bounds: Bounds, shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """The bounds of the positive part and of the negative part, each stacked along a new first dimension."""
    low, high = (each.expand(shape) for each in bounds)
    return torch.stack([low, high]).clamp(min=0), torch.stack([-high, -low]).clamp(min=0)


def _operand_parts(value: Value, lookup: Lookup) -> list[torch.Tensor] | None:
    operands = value.args[:2]
    if any(each.node is None and not _is_normal(each.range, value.dtype) for each in operands):
        return None
    return [part for each in operands for part in _parts(lookup(each), each.shape)]


def _is_normal(number: Range, dtype: torch.dtype) -> bool:
    """Whether a written number keeps its precision when it is rounded."""
    return number.only == 0 or format_of(dtype).normal <= number.magnitude <= format_of(dtype).largest


def _signed_products(times: Bilinear, parts: list[torch.Tensor]) -> tuple[Bounds, Bounds]:
    a_up, a_down, b_up, b_down = parts
    positive = [times(a_up[end], b_up[end]) + times(a_down[end], b_down[end]) for end in (0, 1)]
    negative = [times(a_up[end], b_down[end]) + times(a_down[end], b_up[end]) for end in (0, 1)]
    return (positive[0], positive[1]), (negative[0], negative[1])


def _product(value: Value, lookup: Lookup) -> Bounds | None:
    if (parts := _operand_parts(value, lookup)) is None or value.kwargs or len(value.args) != 2:
        return None
    times, count = (torch.mul, 1) if value.op == "aten::mul" else (torch.matmul, value.args[0].shape[-1])
    return _rounded(value, *_signed_products(times, parts), count)


def _as_the_kernel_rounds(value: Value, lookup: Lookup) -> Bounds | None:
    """A decomposed op's own kernel may be a few last places off."""
    up, down = _parts(lookup(value.args[0]), value.shape)
    return None if value.dtype == torch.float64 else _rounded(value, (up[0], up[1]), (down[0], down[1]), 1)


def _picked(value: Value, lookup: Lookup) -> Bounds | None:
    source, dim, positions = value.args
    if positions.constant is None:
        return None
    low, high = (end.expand(source.shape).index_select(dim, positions.constant.cpu()) for end in lookup(source))
    return low, high


def _plus(a: Bounds | torch.Tensor, b: Bounds | torch.Tensor) -> Bounds:
    return a[0] + b[0], a[1] + b[1]


def _addition(value: Value, lookup: Lookup) -> Bounds | None:
    if (parts := _operand_parts(value, lookup)) is None or value.kwargs or len(value.args) != 2:
        return None
    a_up, a_down, b_up, b_down = parts
    if value.op == "aten::sub":
        b_up, b_down = b_down, b_up
    return _rounded(value, _plus(a_up, b_up), _plus(a_down, b_down), 0)


def _total(value: Value, lookup: Lookup) -> Bounds | None:
    source = value.args[0]
    dims = tuple(reduced_dims(source, value.argument(1, "dim")))
    up, down = ([end.sum(dims).view(value.shape) for end in part] for part in _parts(lookup(source), source.shape))
    return _rounded(value, (up[0], up[1]), (down[0], down[1]), source.numel // value.numel)


_STEPS: dict[str, Callable[[Value, Lookup], Bounds | None]] = {
    **dict.fromkeys(("aten::mul", "aten::mm", "aten::bmm", "aten::mv"), _product),
    **dict.fromkeys(("aten::add", "aten::sub"), _addition),
    "aten::index_select": _picked,
    kernel_result.__name__: _as_the_kernel_rounds,
    "aten::sum": _total,
}
