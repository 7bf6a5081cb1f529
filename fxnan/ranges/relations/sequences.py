"""The order of elements by their positions: in sorted rows, running sums, constants and the corners of boxes."""

from collections.abc import Hashable

import torch

from fxnan.ranges.range import INF, Range
from fxnan.ranges.relations.elements import Element
from fxnan.ranges.relations.forms import form
from fxnan.ranges.relations.symbols import At, Drawn, replaced
from fxnan.ranges.value import Value


def known_gap(a: Element, b: Element) -> float:
    """Bound `a - b` from below, for two elements of one row."""
    value = a.value
    if value.number != b.value.number or value.node is None:
        return -INF
    if (found := _neighbours(a, b)) is not None:
        dim, ascends = found
        first, second = (b, a) if ascends else (a, b)
        return 0.0 if _is_not_later(first.at[dim], second.at[dim], value.shape[dim]) else -INF
    (dim, i, j), *others = ((dim, i, j) for dim, (i, j) in enumerate(zip(a.at, b.at, strict=True)) if i != j)
    if others or not (isinstance(i, At) and isinstance(j, At)):
        return -INF
    if value.constant is not None and value.range.is_finite and value.dtype.itemsize <= 4:
        exact = value.constant.cpu().double()
        gap = float((exact.select(dim, i.position) - exact.select(dim, j.position)).min())
        return gap - abs(gap) * 2.0**-52
    return (value.gaps or {}).get((i.position, j.position), -INF) if dim == len(value.shape) - 1 else -INF


def in_same_order(a: Element, b: Element, level: int) -> tuple[Element, Element] | None:
    """If one op that keeps order made both, return its operands. Terms of sums are added in the same order."""
    if (a.op, a.value.dtype) != (b.op, b.value.dtype) or not a.value.dtype.is_floating_point:
        return None
    if a.op in ("aten::floor", "aten::ceil") or form(a).op == form(b).op == "sqrt":
        return a.operand(0), b.operand(0)
    if a.op not in ("aten::sum", "aten::mean") or (a.value.args[1:], a.value.kwargs) != (
        b.value.args[1:],
        b.value.kwargs,
    ):
        return None
    rows = a.row(traced=False), b.row(traced=False)
    symbols = [Drawn(level, turn, size) for turn, size in enumerate(rows[0].open_sizes)]
    is_alike = a.at == b.at and rows[0].value.shape == rows[1].value.shape
    return (rows[0].filled(symbols), rows[1].filled(symbols)) if is_alike else None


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
