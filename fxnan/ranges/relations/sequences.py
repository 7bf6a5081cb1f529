"""Tensors whose elements are in order along a dimension: sorted ones, and running sums of terms of one sign."""

from collections.abc import Hashable

import torch

from fxnan.ranges.range import Range
from fxnan.ranges.relations.elements import Element
from fxnan.ranges.relations.forms import form
from fxnan.ranges.relations.symbols import At, replaced
from fxnan.ranges.value import Value


def in_sequence(a: Element, b: Element) -> bool:
    """Whether `a <= b` by their positions in one such tensor."""
    if (found := _neighbours(a, b)) is None:
        return False
    dim, ascends = found
    first, second = (a, b) if ascends else (b, a)
    return _is_not_later(first.at[dim], second.at[dim], a.value.shape[dim])


def under_triangle(difference: Element, mask: Value, holds: bool, known: Range, shape: tuple[int, ...]) -> Range:
    """`total[i] - total[j]` has one sign where a constant mask, which broadcasts to `shape`, leaves only `i >= j`."""
    if mask.constant is None or form(difference).op != "sub":
        return known
    a, b = form(difference).operands
    if (found := _neighbours(a, b)) is None:
        return known
    dim, ascends = found
    i, j = a.at[dim], b.at[dim]
    if not (isinstance(i, int) and isinstance(j, int)):
        return known

    def positions(along: int) -> torch.Tensor:
        return torch.arange(shape[along], device="cpu").view(-1, *[1] * (len(shape) - 1 - along))

    ahead, left_out = (positions(i) - positions(j)) * (1 if ascends else -1), mask.constant != holds
    if bool((left_out | (ahead >= 0)).all()):
        return known.within(low=0.0)
    return known.within(high=0.0) if bool((left_out | (ahead <= 0)).all()) else known


def _neighbours(a: Element, b: Element) -> tuple[int, bool] | None:
    """If both lie in one ordered row: its dimension, and whether it ascends."""
    value = a.value
    if value.op not in ("aten::cumsum", "aten::sort") or value.number != b.value.number or value.output or not a.at:
        return None
    dim, terms = value.argument(1, "dim", -1) % len(a.at), value.args[0].range
    if replaced(a.at, dim) != replaced(b.at, dim):
        return None
    if value.op == "aten::sort":
        return dim, not value.argument(2, "descending", False)
    return (dim, terms.least >= 0) if terms.least >= 0 or terms.greatest <= 0 else None


def _is_not_later(first: Hashable, second: Hashable, size: int) -> bool:
    if first == At(0) or second == At(size - 1):
        return True
    if isinstance(first, At) and isinstance(second, At):
        return first.position <= second.position
    (start, *rest), (other_start, *other_rest) = _as_slice(first), _as_slice(second)
    return rest == other_rest and start <= other_start


def _as_slice(symbol: Hashable) -> tuple[int, int, Hashable]:
    if isinstance(symbol, tuple) and symbol[0] == "slice":
        return symbol[1], symbol[2], symbol[3]
    return 0, 1, symbol
