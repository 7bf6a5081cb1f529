"""A row that was divided by its Euclidean length has a length near 1."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.relations.elements import Element, element
from fxnan.ranges.relations.forms import inside, pairs, root_of_square
from fxnan.ranges.relations.order import floors
from fxnan.ranges.relations.symbols import EVERY, is_single
from fxnan.ranges.value import Value


class Scaled(NamedTuple):
    """An element over at least the length of its row."""

    part: Element
    row: Element
    length: float
    """A bound on the length of the scaled row, rounding included."""


def scaled(x: Element) -> Scaled | None:
    """If `x` is `part / norm`, `part / sqrt(squares)` or `part * rsqrt(squares)`, with any floor or eps."""
    for part, whole in pairs(x, "div"):
        if (found := _over(part, whole, x.value.dtype)) is not None:
            return found
    for part, factor in pairs(x, "mul"):
        if (norm := inside(factor, "reciprocal")) is not None and (found := _over(part, norm, factor.value.dtype)):
            return found
        if (squares := inside(factor, "rsqrt")) is not None:
            return _over_root(part, squares, math.sqrt(squares.range.tiny), factor.value.dtype)
    return None


def _over(part: Element, whole: Element, dtype: torch.dtype) -> Scaled | None:
    for each in floors(whole):
        if not is_single(each.at):
            continue
        if each.op == "aten::linalg_vector_norm" and each.value.argument(1, "ord", 2) == 2:
            if (row := each.reduced(position=2)).same(part):
                return _scaled(part, row, whole.range.tiny, compute_dtype(each.value.dtype), each.value.dtype, dtype)
        elif (squares := inside(each, "sqrt")) is not None:
            return _over_root(part, squares, whole.range.tiny, each.value.dtype, dtype)
    return None


def _over_root(part: Element, squares: Element, floor: float, *dtypes: torch.dtype) -> Scaled | None:
    for total, row, squared_in in _sums_of_squares(squares):
        if row.same(part):
            coarsest = max(squared_in, total.value.dtype, key=lambda each: format_of(each).least)
            found = _scaled(part, row, floor, coarsest, squared_in, total.value.dtype, *dtypes)
            return found._replace(length=found.length * math.sqrt(_count(row))) if total.op == "aten::mean" else found
    return None


def _sums_of_squares(squares: Element) -> Iterator[tuple[Element, Element, torch.dtype]]:
    """Each sum or mean that the element is at least, the row that it squares, and the dtype of the squares."""
    for total in floors(squares):
        if total.op in ("aten::sum", "aten::mean") and is_single(total.at):
            terms = total.reduced()
            if (row := root_of_square(terms)) is not None and _count(row) == _count(terms) == _gathered(total):
                yield total, row, terms.value.dtype


def _gathered(total: Element) -> int:
    source: Value = total.value.args[0]
    return source.numel // max(total.value.numel, 1)


def _count(row: Element) -> int:
    return math.prod(size for symbol, size in zip(row.at, row.value.shape, strict=True) if symbol == EVERY)


def _scaled(part: Element, row: Element, floor: float, squared_in: torch.dtype, *dtypes: torch.dtype) -> Scaled:
    """Squares below the least float vanish from the length, so a small length can be far too small."""
    count, floor = _count(row), max(floor, math.ulp(0.0))
    lost = format_of(squared_in).least / floor * count / floor
    own = max(format_of(each).ulp for each in dtypes)
    slack = (count + 4) * format_of(compute_dtype(squared_in)).ulp + len(dtypes) * own
    return Scaled(part, row, math.sqrt(1 + lost) * (1 + slack))


def length_bound(value: Value, dim: int) -> float | None:
    """A bound on the Euclidean length of each row of `value` along `dim`, if it was normalised there."""
    here = element(value)
    if (found := scaled(here)) is None:
        return None
    along = [symbol for symbol, _ in found.part.along(found.row)]
    is_finite = all(each.range.is_finite for each in here.value.operands())
    return found.length if along == [dim % len(value.shape)] and is_finite else None
