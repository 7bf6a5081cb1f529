"""One element of a value, followed through views, casts and indexing to the op that computed it.

Relations hold between elements, not between tensors: `x - x.amax(1, keepdim=True)` is at most 0, and
`x - x.amax(1)` on a square `x` is not. An index has a symbol for each dimension, so the two differ.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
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
_MOST_ALIASES = 4


class Element(NamedTuple):
    value: Value
    at: Index
    seen: Range | None = None
    """What a part of the value that holds this element is known to be in."""
    aliases: tuple["Element", ...] = ()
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
        return any(_is_one_place(a.key, b.key) for a in (self, *self.aliases) for b in (other, *other.aliases))

    def along(self, row: "Element") -> list[tuple[Hashable, int]]:
        """If the element lies in the row: its symbol in each dimension that the row runs over, and that size."""
        index = next((each.at for each in (self, *self.aliases) if _is_one_place(each.key, row.key)), ())
        places = zip(index, row.at, row.value.shape, strict=False)
        return [(symbol, size) for symbol, every, size in places if every == EVERY]

    def is_plain(self, op: str) -> bool:
        """Whether this is `op` of two operands, with no `alpha` or rounding mode, and no operand is rounded first."""
        value = self.value
        if value.op != op or len(value.args) != 2 or value.kwargs:
            return False
        dtype = value.args[0].dtype if value.dtype == torch.bool else value.dtype  # a comparison gives no number
        return all(isinstance(arg, Value) and (arg.dtype == dtype or arg.node is None) for arg in value.args)

    @property
    def open_sizes(self) -> list[int]:
        return [size for symbol, size in zip(self.at, self.value.shape, strict=False) if symbol == EVERY]

    def filled(self, symbols: Sequence[Hashable]) -> "Element":
        """Return the element of a row that has these symbols in its open dimensions."""
        remaining = iter(symbols)
        return element(self.value, tuple(next(remaining) if symbol == EVERY else symbol for symbol in self.at))

    def row(self, position: int = 1, *, traced: bool = True) -> "Element":
        """Return every element that a reduction gathers into this one. Its `dim` is the argument at `position`."""
        source = self.value.args[0]
        dims = reduced_dims(source, self.value.argument(position, "dim"))
        kept = iter(self.at)
        keeps_dims = len(self.at) == len(source.shape)
        index = tuple(
            (self.at[dim] if keeps_dims else next(kept)) if dim not in dims else EVERY if size > 1 else None
            for dim, size in enumerate(source.shape)
        )
        return row_of(source, index) if traced else Element(source, index)

    def conditions(self) -> Iterator["Element"]:
        """The elements of masks that are true because they selected this one."""
        for kept in dict.fromkeys(leaf for leaf in leaves(self.at) if isinstance(leaf, Kept)):
            yield element(kept.mask, kept_at(kept.mask, kept.row))


def _is_one_place(a: tuple[int, Index], b: tuple[int, Index]) -> bool:
    return a[0] == b[0] and all(i == j or EVERY in (i, j) for i, j in zip(a[1], b[1], strict=True))


def reduced_dims(source: Value, dim: object) -> set[int]:
    rank = len(source.shape)
    dims = [dim] if isinstance(dim, int) and not isinstance(dim, bool) else dim if isinstance(dim, list | tuple) else ()
    return {each % rank for each in dims} if dims and rank else set(range(rank))


def position_in(value: Value) -> Element:
    """Any one element of the value, as its own op computes it."""
    return Element(value, tuple(dim if size != 1 else None for dim, size in enumerate(value.shape)))


def element(value: Value, index: Index | None = None) -> Element:
    """The element at `index`, or any one, traced to the op that computed it."""
    index, seen = position_in(value).at if index is None else index, None
    aliases: tuple[Element, ...] = ()
    for _ in range(_FURTHEST):
        step = FOLLOWED.get(value.op)
        if step is None or (earlier := step(value, index)) is None:
            break
        if seen is None and value.numel < earlier[0].numel and value.range != earlier[0].range:
            seen = value.range
        regroups = step is _reshape and value.numel > 1 and max(value.shape) != max(earlier[0].shape)
        if (regroups or step in _TAKE_PARTS) and len(aliases) < _MOST_ALIASES:
            aliases += (Element(value, index),)
        value, index = earlier
    return Element(value, index, seen, aliases)


def row_of(value: Value, index: Index) -> Element:
    """Trace a row as long as each `EVERY` in its index stands for a whole dimension."""
    traced = element(value, index)
    is_whole = all(symbol == EVERY or is_single(symbol) for symbol in traced.at)
    return traced if is_whole or not all(s == EVERY or is_single(s) for s in index) else Element(value, index)


def unknown(name: Hashable, span: Range) -> Element:
    """Make an element that no op computes. Those with one name are one number."""
    return Element(Value((), torch.float64, span), (name,))


def arms(value: Value) -> tuple[Value, Value, Value]:
    """The condition of a `where` or `masked_fill`, then the value where it holds, then the other."""
    first, second, third = value.args
    return (first, second, third) if value.op == "aten::where" else (second, third, first)


Earlier = tuple[Value, Index] | None


def _copied(value: Value, index: Index) -> Earlier:
    return value.args[0], broadcast(index, value.args[0].shape)


def _cast(value: Value, index: Index) -> Earlier:
    return (value.args[0], index) if is_read_exactly(value.args[0], value) else None


def is_read_exactly(operand: object, result: Value) -> bool:
    """Say whether the result's dtype holds every value of the operand. A written number is left to the caller."""
    if not isinstance(operand, Value):
        return False
    is_count = result.dtype.is_floating_point and not (operand.dtype.is_floating_point or operand.dtype.is_complex)
    is_small = is_count and operand.range.magnitude * format_of(result.dtype).ulp <= 2
    return operand.node is None or is_small or is_lossless(operand.dtype, result.dtype)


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
            inside = [at(position, size)] if value.op == "aten::cat" else []
            return (piece, replaced(index, dim, *inside)) if piece.dtype == value.dtype else None
        position -= size
    return None


def kept_at(mask: Value, row: Hashable) -> Index:
    if isinstance(row, tuple) and row == rank_in(mask, row[-1]):
        return tuple(row[-1])
    return tuple(Kept(mask.number, row, dim, mask) if size > 1 else None for dim, size in enumerate(mask.shape))


def picked_by(positions: Value, index: Index, size: int) -> Hashable:
    """The position that the element of `positions` at `index` holds, in a dimension of `size`."""
    holder = element(positions, broadcast(index, positions.shape))
    if size > 1 and holder.op == "aten::nonzero":
        (row, column), mask = holder.at, holder.value.args[0]
        if column is None or isinstance(column, At):
            return Kept(mask.number, row, column.position if column else 0, mask)
    source = holder.value
    if source.constant is not None and all(isinstance(symbol, At | None) for symbol in holder.at):
        return at(int(source.constant[tuple(getattr(symbol, "position", 0) for symbol in holder.at)]), size)
    finds = source.op in ("aten::argmax", "aten::argmin") or (source.op in ("aten::max", "aten::min") and source.output)
    if finds and is_single(holder.at) and holder.row(traced=False).open_sizes == [size]:
        return position_of_extreme(source.op[-3:], holder.row(traced=False), 0)
    return Picked(*holder.key, source) if size > 1 else None


def position_of_extreme(which: str, row: Element, turn: int) -> Hashable:
    """Name the first position at which a row has its "max" or "min", along one of the row's dimensions."""
    return Picked(row.value.number, tuple(f"{which} {turn}" if symbol == EVERY else symbol for symbol in row.at))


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
        symbols = kept_at(tensors[0], own[0])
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
FOLLOWED: dict[str, Callable[[Value, Index], Earlier]] = {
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
