"""A row that was divided by its Euclidean length has a length near 1."""

import math

from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.relations.elements import Element, element
from fxnan.ranges.relations.order import floors
from fxnan.ranges.relations.symbols import EVERY
from fxnan.ranges.value import Value


def _norm_row(part: Element, whole: Element) -> Element | None:
    """The row whose Euclidean length `whole` is at least, if `part` lies in it."""
    for each in floors(whole):
        if each.op == "aten::linalg_vector_norm" and each.value.argument(1, "ord", 2) == 2:
            row = each.reduced(position=2)
            return row if row.same(part) else None
    return None


def unit_bound(part: Element, whole: Element) -> float | None:
    """A bound near 1 on the length of `part / whole`, if `whole` is at least the length of the row of `part`."""
    row = _norm_row(part, whole)
    if row is None:
        return None
    count = 1
    for symbol, size in zip(row.at, row.value.shape, strict=True):
        count *= size if symbol == EVERY else 1
    # Squares below the least float vanish from the norm, so a small norm can be far too small.
    exact = format_of(compute_dtype(whole.value.dtype))
    floor = whole.range.tiny
    lost = exact.least / floor * count / floor
    return math.sqrt(1 + lost) * (1 + (count + 4) * exact.ulp + 2 * format_of(whole.value.dtype).ulp)


def length_bound(value: Value, dim: int) -> float | None:
    """A bound on the Euclidean length of each row of `value` along `dim`, if it was normalised there."""
    here = element(value)
    if here.op != "aten::div" or len(here.value.args) != 2 or here.value.kwargs:
        return None
    part, whole = here.operand(0), here.operand(1)
    row = _norm_row(part, whole)
    if row is None:
        return None
    along = [symbol for symbol, reduced in zip(part.at, row.at, strict=True) if reduced == EVERY]
    return unit_bound(part, whole) if along == [dim % len(value.shape)] and whole.range.is_finite else None
