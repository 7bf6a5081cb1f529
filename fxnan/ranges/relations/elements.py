"""One element of a value, followed through views, casts and indexing to the op that computed it.

Relations hold between elements, not between tensors: `x - x.amax(1, keepdim=True)` is at most 0, and
`x - x.amax(1)` on a square `x` is not. An index has a symbol for each dimension, so the two differ.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch

from fxnan.ranges.arithmetic import can_be_true
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.floats import format_of
from fxnan.ranges.range import Range, meet
from fxnan.ranges.relations import views
from fxnan.ranges.relations.symbols import (
    EVERY,
    At,
    Index,
    Kept,
    Picked,
    at,
    broadcast,
    is_single,
    leaves,
    rank_in,
    replaced,
    reshaped,
    shifted,
)
from fxnan.ranges.value import Value

_FURTHEST = 64  # a cache that grows by one `cat` a step would otherwise be walked again at every step
_MOST_ALIASES = 3


class Element(NamedTuple):
    value: Value
    at: Index
    seen: Range | None = None
    """What a part of the value that holds this element is known to be in."""
    aliases: tuple[tuple[int, Index], ...] = ()
    """Its places in the parts that were taken from the value, to which a reduction over a part refers."""

    @property
    def op(self) -> str:
        return self.value.op

    @property
    def range(self) -> Range:
        return self.value.range if self.seen is None else meet(self.value.range, self.seen)

    @property
    def key(self) -> tuple[int, Index]:
        return self.value.number, self.at

    def operand(self, position: int) -> "Element":
        """The element of an operand from which a pointwise op computes this one."""
        return self.beside(self.value.args[position])

    def beside(self, other: Value) -> "Element":
        """The element of `other` that broadcasting pairs with this one."""
        return element(other, broadcast(self.at, other.shape))

    def same(self, other: "Element") -> bool:
        if not (self.aliases or other.aliases):
            return _is_one_place(self.key, other.key)
        return any(_is_one_place(a, b) for a in (self.key, *self.aliases) for b in (other.key, *other.aliases))

    def along(self, row: "Element") -> list[tuple[Hashable, int]]:
        """If the element lies in the row: its symbol in each dimension that the row runs over, and that size."""
        index = next((at for number, at in (self.key, *self.aliases) if _is_one_place((number, at), row.key)), ())
        places = zip(index, row.at, row.value.shape, strict=False)
        return [(symbol, size) for symbol, every, size in places if every == EVERY]

    def is_plain(self, op: str) -> bool:
        """Whether this is `op` of two operands, with no `alpha` or rounding mode, and no operand is rounded first."""
        value = self.value
        if value.op != op or len(value.args) != 2 or value.kwargs:
            return False
        dtype = value.args[0].dtype if value.dtype == torch.bool else value.dtype  # a comparison gives no number
        return all(isinstance(arg, Value) and (arg.dtype == dtype or arg.node is None) for arg in value.args)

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

    def conditions(self) -> Iterator["Element"]:
        """The elements of masks that are true because they selected this one."""
        for kept in dict.fromkeys(leaf for leaf in leaves(self.at) if isinstance(leaf, Kept)):
            yield element(kept.mask, _kept(kept.mask, kept.row))


def _is_one_place(a: tuple[int, Index], b: tuple[int, Index]) -> bool:
    return a[0] == b[0] and all(i == j or EVERY in (i, j) for i, j in zip(a[1], b[1], strict=True))


def reduced_dims(source: Value, dim: object) -> set[int]:
    rank = len(source.shape)
    dims = [dim] if isinstance(dim, int) and not isinstance(dim, bool) else dim if isinstance(dim, list | tuple) else ()
    return {each % rank for each in dims} if dims and rank else set(range(rank))


def position_in(value: Value) -> Element:
    """Any one element of the value, as its own op computes it."""
    return Element(value, tuple(dim if size != 1 else None for dim, size in enumerate(value.shape)))


def row_in(value: Value, dims: set[int]) -> Element:
    """Every element of any one row along `dims`, traced to the op that computed them."""
    index = position_in(value).at
    return element(value, tuple(EVERY if dim in dims and s is not None else s for dim, s in enumerate(index)))


def element(value: Value, index: Index | None = None) -> Element:
    """The element at `index`, or any one, traced to the op that computed it."""
    index, seen = position_in(value).at if index is None else index, None
    aliases: tuple[tuple[int, Index], ...] = ()
    for _ in range(_FURTHEST):
        step = _STEPS.get(value.op)
        if step is None or (earlier := step(value, index)) is None:
            break
        if seen is None and value.numel < earlier[0].numel and value.range != earlier[0].range:
            seen = value.range
        if step in _TAKE_PARTS and len(aliases) < _MOST_ALIASES:
            aliases += ((value.number, index),)
        value, index = earlier
    return Element(value, index, seen, aliases)


def arms(value: Value) -> tuple[Value, Value, Value]:
    """The condition of a `where` or `masked_fill`, then the value where it holds, then the other."""
    first, second, third = value.args
    return (first, second, third) if value.op == "aten::where" else (second, third, first)


Earlier = tuple[Value, Index] | None


def _copied(value: Value, index: Index) -> Earlier:
    return value.args[0], broadcast(index, value.args[0].shape)


def _cast(value: Value, index: Index) -> Earlier:
    return (value.args[0], index) if is_lossless(value.args[0].dtype, value.dtype) else None


def is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    if source == target or source == torch.bool:
        return True
    if not (source.is_floating_point and target.is_floating_point):
        return False
    return format_of(source).ulp >= format_of(target).ulp and format_of(source).largest <= format_of(target).largest


def _reshape(value: Value, index: Index) -> Earlier:
    return (value.args[0], reshaped(index, value.shape, value.args[0].shape)) if value.numel else None


def _permutation(value: Value, index: Index) -> Earlier:
    order = views.order_of(value)
    return value.args[0], tuple(index[order.index(dim)] for dim in range(len(order)))


def _select(value: Value, index: Index) -> Earlier:
    source = value.args[0]
    dim, position = views.selection_of(value)
    return source, (*index[:dim], at(position, source.shape[dim]), *index[dim:])


def _slice(value: Value, index: Index) -> Earlier:
    source = value.args[0]
    if source.shape == value.shape:
        return source, index
    dim, start, step = views.slice_of(value)
    if not is_single(index[dim]):  # every position of a slice is not every position of its source
        return None
    return source, replaced(index, dim, shifted(index[dim], start, step, source.shape[dim]))


def _piece(value: Value, index: Index) -> Earlier:
    dim, pieces = views.pieces_of(value)
    symbol = index[dim]
    if len(pieces) == 1 and value.op == "aten::cat":
        return (pieces[0], index) if pieces[0].dtype == value.dtype else None
    if value.constant is not None or not (symbol is None or isinstance(symbol, At)):  # a constant says more whole
        return None
    position = symbol.position if symbol else 0
    for piece in pieces:
        size = piece.shape[dim] if value.op == "aten::cat" else 1
        if position < size:
            inside = [at(position, size)] * (value.op == "aten::cat")
            return (piece, replaced(index, dim, *inside)) if piece.dtype == value.dtype else None
        position -= size
    return None


def _kept(mask: Value, row: Hashable) -> Index:
    if isinstance(row, tuple) and row == rank_in(mask, row[-1]):
        return tuple(row[-1])
    return tuple(Kept(mask.number, row, dim, mask) if size > 1 else None for dim, size in enumerate(mask.shape))


def where_only_kept(x: Element, mask: Value, index: Index) -> Element:
    """`x`, given that `index` is the one position that the mask keeps. A selection of size 1 has no symbol for it."""
    names = dict(zip(index, _kept(mask, None), strict=False))
    return Element(x.value, tuple(names.get(symbol, symbol) if symbol is not None else None for symbol in x.at), x.seen)


def picked_by(positions: Value, index: Index, size: int) -> Hashable:
    """The position that the element of `positions` at `index` holds, in a dimension of `size`."""
    holder = element(positions, broadcast(index, positions.shape))
    if size > 1 and holder.op == "aten::nonzero":
        (row, column), mask = holder.at, holder.value.args[0]
        if column is None or isinstance(column, At):
            return Kept(mask.number, row, column.position if column else 0, mask)
    return Picked(*holder.key) if size > 1 else None


def _indexed(value: Value, index: Index) -> Earlier:
    """`x[i]`, `x[:, i, j]` and `x[mask]`, where the indexed dimensions are neighbours."""
    source, indices = value.args[:2]
    given = [dim for dim, each in enumerate(indices) if each is not None]
    first, tensors = given[0], [indices[dim] for dim in given]
    is_mask = [each.dtype in (torch.bool, torch.uint8) for each in tensors]
    width = 1 if any(is_mask) else max(len(each.shape) for each in tensors)
    own = index[first : first + width]
    if given[-1] - first >= len(given) or not is_single(own) or (any(is_mask) and len(tensors) > 1):
        return None
    if any(is_mask):
        symbols = _kept(tensors[0], own[0])
    else:
        symbols = tuple(picked_by(each, own, source.shape[dim]) for dim, each in zip(given, tensors, strict=True))
    return source, (*index[:first], *symbols, *index[first + width :])


def _gathered(value: Value, index: Index) -> Earlier:
    source, dim, positions = value.args[:3]
    if not source.shape or len(positions.shape) != (len(index) if value.op == "aten::gather" else 1):
        return None
    dim %= len(index)
    own = index if value.op == "aten::gather" else (index[dim],)
    if not is_single(own) or replaced(source.shape, dim) != replaced(value.shape, dim):
        return None
    return source, replaced(index, dim, picked_by(positions, own, source.shape[dim]))


def _decided(value: Value, index: Index) -> Earlier:
    condition, if_true, if_false = arms(value)
    if condition.range.zero and can_be_true(condition.range):
        return None
    arm = if_false if condition.range.zero else if_true
    return (arm, broadcast(index, arm.shape)) if arm.dtype == value.dtype else None


_TAKE_PARTS = (_slice, _piece, _indexed, _gathered)
_STEPS: dict[str, Callable[[Value, Index], Earlier]] = {
    **dict.fromkeys(views.COPIES, _copied),
    **dict.fromkeys(CASTS, _cast),
    **dict.fromkeys(views.RESHAPES, _reshape),
    **dict.fromkeys(views.PERMUTATIONS, _permutation),
    **dict.fromkeys(views.SELECTIONS, _select),
    **dict.fromkeys(views.SLICES, _slice),
    **dict.fromkeys(views.JOINS, _piece),
    **dict.fromkeys(("aten::index", "aten::_unsafe_index"), _indexed),
    **dict.fromkeys(("aten::gather", "aten::index_select"), _gathered),
    **dict.fromkeys(("aten::where", "aten::masked_fill"), _decided),
}
