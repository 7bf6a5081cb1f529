"""One element of a value, followed through views and casts to the op that computed it.

Relations hold between elements, not between tensors: `x - x.amax(1, keepdim=True)` is at most 0, and
`x - x.amax(1)` on a square `x` is not. An index has a symbol for each dimension, so the two differ.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from fxnan.ranges.arithmetic import can_be_true
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.floats import format_of
from fxnan.ranges.range import Range
from fxnan.ranges.value import Value

Index = tuple[Hashable, ...]
"""None stands for the only position of a dimension of size 1."""
EVERY = "every"
"""The symbol for a dimension that a reduction ran over: a claim about it holds at every position."""

_COPIES = {"aten::alias", "aten::clone", "aten::detach", "aten::lift_fresh", "aten::lift_fresh_copy", "aten::expand"}
_RESHAPES = {"aten::view", "aten::_unsafe_view", "aten::reshape", "aten::squeeze", "aten::unsqueeze", "prims::squeeze"}


class Element(NamedTuple):
    value: Value
    at: Index

    @property
    def op(self) -> str:
        return self.value.op

    @property
    def range(self) -> Range:
        return self.value.range

    @property
    def key(self) -> tuple[int, Index]:
        return self.value.number, self.at

    def operand(self, position: int) -> "Element":
        """The element of an operand from which a pointwise op computes this one."""
        return self.beside(self.value.args[position])

    def beside(self, other: Value) -> "Element":
        """The element of `other` that broadcasting pairs with this one."""
        return element(other, _broadcast(self.at, other.shape))

    def same(self, other: "Element") -> bool:
        return self.value.number == other.value.number and all(
            a == b or EVERY in (a, b) for a, b in zip(self.at, other.at, strict=True)
        )

    def reduced(self, position: int = 1) -> "Element":
        """Every element that a reduction gathers into this one. Its `dim` is the argument at `position`."""
        source = self.value.args[0]
        dims = reduced_dims(source, self.value.argument(position, "dim"))
        kept = iter(self.at)
        keeps_dims = len(self.at) == len(source.shape)
        index = [
            (self.at[dim] if keeps_dims else next(kept)) if dim not in dims else EVERY if size > 1 else None
            for dim, size in enumerate(source.shape)
        ]
        return element(source, tuple(index))


def reduced_dims(source: Value, dim: object) -> set[int]:
    rank = len(source.shape)
    dims = [dim] if isinstance(dim, int) and not isinstance(dim, bool) else dim if isinstance(dim, list | tuple) else ()
    return {each % rank for each in dims} if dims and rank else set(range(rank))


def position_in(value: Value) -> Element:
    """Any one element of the value, as its own op computes it."""
    return Element(value, tuple(dim if size != 1 else None for dim, size in enumerate(value.shape)))


def element(value: Value, index: Index | None = None) -> Element:
    """The element at `index`, or any one, traced to the op that computed it."""
    here = position_in(value) if index is None else Element(value, index)
    while (earlier := _step_back(here)) is not None:
        here = earlier
    return here


def _step_back(here: Element) -> Element | None:
    value, index = here
    if not value.args or not isinstance(source := value.args[0], Value):
        return None
    op, rank = value.op, len(source.shape)
    if op in _COPIES or (op in CASTS and _is_lossless(source.dtype, value.dtype)):
        return Element(source, _broadcast(index, source.shape))
    if op in _RESHAPES and source.dtype == value.dtype and value.numel:
        return Element(source, _reshaped(index, value.shape, source.shape))
    if op in ("aten::permute", "aten::transpose", "aten::t") and rank:
        order = [dim % rank for dim in value.args[1]] if op == "aten::permute" else list(range(rank))
        if op != "aten::permute":
            first, second = value.args[1:3] or (0, -1)
            order[first], order[second] = order[second], order[first]
        return Element(source, tuple(index[order.index(dim)] for dim in range(rank)))
    if op in ("aten::select", "aten::unbind"):
        dim = value.argument(1, "dim", 0) % rank
        at = (value.args[2] if op == "aten::select" else value.output) % source.shape[dim]
        return Element(source, (*index[:dim], ("at", at) if source.shape[dim] > 1 else None, *index[dim:]))
    if op == "aten::slice" and source.shape == value.shape:
        return Element(source, index)
    if op in ("aten::where", "aten::masked_fill"):
        condition, if_true, if_false = arms(value)
        if not (condition.range.zero and can_be_true(condition.range)):
            arm = if_false if condition.range.zero else if_true
            return Element(arm, _broadcast(index, arm.shape)) if arm.dtype == value.dtype else None
    return None


def arms(value: Value) -> tuple[Value, Value, Value]:
    """The condition of a `where` or `masked_fill`, then the value where it holds, then the other."""
    first, second, third = value.args
    return (first, second, third) if value.op == "aten::where" else (second, third, first)


def _is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    if source == target or source == torch.bool:
        return True
    if not (source.is_floating_point and target.is_floating_point):
        return False
    return format_of(source).ulp >= format_of(target).ulp and format_of(source).largest <= format_of(target).largest


def _broadcast(index: Index, shape: tuple[int, ...]) -> Index:
    trailing = index[len(index) - len(shape) :]
    return tuple(symbol if size != 1 else None for symbol, size in zip(trailing, shape, strict=True))


def _reshaped(index: Index, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Index:
    """The same element's index under another shape. Dimensions that merge or split are matched in groups."""
    old = [(symbol, size) for symbol, size in zip(index, shape, strict=True) if size != 1]
    new = [size for size in new_shape if size != 1]
    symbols: list[Hashable] = []
    while new:
        group, sizes = [old.pop(0)], [new.pop(0)]
        have, want = group[0][1], sizes[0]
        while have != want:
            if have < want:
                group.append(old.pop(0))
                have *= group[-1][1]
            else:
                sizes.append(new.pop(0))
                want *= sizes[-1]
        symbols += _regrouped(tuple(group), tuple(sizes))
    rest = iter(symbols)
    return tuple(next(rest) if size != 1 else None for size in new_shape)


def _regrouped(group: tuple[tuple[Hashable, int], ...], sizes: tuple[int, ...]) -> list[Hashable]:
    if len(group) == len(sizes) == 1:
        return [group[0][0]]
    if all(symbol == EVERY for symbol, _ in group):
        return [EVERY] * len(sizes)
    return [("part", group, sizes, position) for position in range(len(sizes))]


def is_single(index: Hashable) -> bool:
    """Whether the index names one element, with no `EVERY` anywhere inside."""
    return all(map(is_single, index)) if isinstance(index, tuple) else index != EVERY
