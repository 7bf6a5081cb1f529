"""Names for a position along one dimension. Two equal symbols name the same position.

A plain integer is a free position, which can be any. None is the only position of a dimension of size 1.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from fxnan.ranges.value import Value

Index = tuple[Hashable, ...]
EVERY = "every"
"""The symbol for a dimension that a reduction ran over: a claim about it holds at every position."""


@dataclass(frozen=True, slots=True)
class At:
    position: int


@dataclass(frozen=True, slots=True)
class Picked:
    """The position that an element of an integer `holder` holds; or, without one, that of the extreme of a row."""

    number: int
    at: Index
    holder: Value | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Kept:
    """The position along `dim` of one of the true elements of a mask; `row` says which."""

    number: int
    row: Hashable
    dim: int
    mask: Value = field(compare=False)


@dataclass(frozen=True, slots=True)
class Drawn:
    """A position drawn at random from `size`, over which a form is averaged. Different symbols are independent."""

    level: int
    turn: int
    size: int


def at(position: int, size: int) -> Hashable:
    return At(position % size) if size > 1 else None


def shifted(symbol: Hashable, start: int, step: int, size: int) -> Hashable:
    """The position in a dimension of `size` that `symbol` names in a slice of it."""
    if symbol is None or isinstance(symbol, At):
        return at(start + step * (symbol.position if symbol else 0), size)
    return symbol if (start, step) == (0, 1) else ("slice", start, step, symbol)


def rank_in(mask: Value, index: Index) -> Hashable:
    """The position in `x[mask]` of the element at `index`, which the mask keeps."""
    return "rank", mask.number, index


def replaced(index: Index, dim: int, *symbols: Hashable) -> Index:
    return (*index[:dim], *symbols, *index[dim + 1 :])


def leaves(symbol: Hashable) -> Iterator[Hashable]:
    """The symbol, or every symbol in an index, with all those that they are built from."""
    if isinstance(symbol, tuple):
        for each in symbol:
            yield from leaves(each)
        return
    yield symbol
    if isinstance(symbol, Picked | Kept):
        yield from leaves(symbol.at if isinstance(symbol, Picked) else symbol.row)


def is_single(index: Hashable) -> bool:
    """Whether the index names one element, with no `EVERY` anywhere inside."""
    return EVERY not in leaves(index)


def broadcast(index: Index, shape: tuple[int, ...]) -> Index:
    trailing = index[len(index) - len(shape) :]
    return tuple(symbol if size != 1 else None for symbol, size in zip(trailing, shape, strict=True))


def matching_dims(shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Iterator[tuple[list[int], list[int]]]:
    """The groups of dimensions that a reshape merges or splits into each other. Those of size 1 are in none."""
    old, new = ([dim for dim, size in enumerate(each) if size != 1] for each in (shape, new_shape))
    while new:
        before, after = [old.pop(0)], [new.pop(0)]
        have, want = shape[before[0]], new_shape[after[0]]
        while have != want:
            if have < want:
                before.append(old.pop(0))
                have *= shape[before[-1]]
            else:
                after.append(new.pop(0))
                want *= new_shape[after[-1]]
        yield before, after


def reshaped(index: Index, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Index:
    """The same element's index under another shape."""
    symbols: list[Hashable] = [None] * len(new_shape)
    for before, after in matching_dims(shape, new_shape):
        group = tuple((index[dim], shape[dim]) for dim in before)
        for dim, symbol in zip(after, _regrouped(group, tuple(new_shape[dim] for dim in after)), strict=True):
            symbols[dim] = symbol
    return tuple(symbols)


def _regrouped(group: tuple[tuple[Hashable, int], ...], sizes: tuple[int, ...]) -> list[Hashable]:
    symbols, old_sizes = zip(*group, strict=True)
    if len(group) == len(sizes) == 1:
        return [symbols[0]]
    if all(symbol == EVERY for symbol in symbols):
        return [EVERY] * len(sizes)
    if all(isinstance(symbol, At) for symbol in symbols):
        flat = sum(symbol.position * math.prod(old_sizes[i + 1 :]) for i, symbol in enumerate(symbols))
        return [at(flat // math.prod(sizes[i + 1 :]), size) for i, size in enumerate(sizes)]
    first = symbols[0]  # a merge may undo a split
    was_split = isinstance(first, tuple) and first[0] == "part" and tuple(size for _, size in first[1]) == sizes
    if was_split and symbols == tuple(("part", first[1], old_sizes, position) for position in range(len(group))):
        return [symbol for symbol, _ in first[1]]
    return [("part", group, sizes, position) for position in range(len(sizes))]
