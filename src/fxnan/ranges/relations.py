"""Facts about a pointwise result that follow from how its operands are related, not from their ranges."""

import math
from collections.abc import Callable

from fxnan.ranges import arithmetic
from fxnan.ranges.conditions import selected
from fxnan.ranges.elements import EVERY, Element, element, position_in
from fxnan.ranges.evaluate import exact_result
from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.order import at_most, is_extreme, row_with_tie_count
from fxnan.ranges.range import NOBODY, ON_PURPOSE, Range, between, meet
from fxnan.ranges.value import Value


def related_result(value: Value) -> Range:
    """The exact result of a pointwise op, using every relation that is known for it."""
    if value.op in ("aten::where", "aten::masked_fill"):
        return selected(value)
    result = exact_result(value)
    refine = _RELATIONS.get(value.op)
    if refine is None or len(value.args) != 2 or any(each is not None for each in value.kwargs.values()):
        return result
    here = position_in(value)
    return refine(result, here.operand(0), here.operand(1))


def _product(result: Range, a: Element, b: Element) -> Range:
    """`x * x` is a square."""
    return meet(result, arithmetic.square(a.range)) if a.same(b) else result


def _difference(result: Range, a: Element, b: Element) -> Range:
    """The larger minus the smaller is not negative."""
    if result.least < 0 and at_most(b, a):
        result = result.within(low=0.0)._replace(neg_inf=NOBODY)
    if result.greatest > 0 and at_most(a, b):
        result = result.within(high=0.0)._replace(pos_inf=NOBODY)
    return result


def _quotient(result: Range, a: Element, b: Element) -> Range:
    """A part over its whole is at most 1, and is 0/0 rather than infinite where the whole is 0."""
    if b.range.zero and (row := row_with_tie_count(b)) is not None:
        return arithmetic.div(a.range, b.range.within(low=1.0)).plus(nan=row.range.nan)
    if (a.range.least >= 0 and at_most(a, b)) or _is_largest_magnitude(b, a):
        return meet(result, between(-1.0, 1.0).plus(nan=ON_PURPOSE))
    if (bound := unit_bound(a, b)) is not None:
        return result.within(-bound, bound)
    return result


def _floors(x: Element) -> list[Element]:
    """`x`, and what it was before a clamp from below or an added eps."""
    if x.op == "aten::clamp_min" or (x.op == "aten::clamp" and x.value.argument(2, "max") is None):
        return [x, x.operand(0)]
    if x.op == "aten::add" and len(x.value.args) == 2 and not x.value.kwargs and x.operand(1).range.least >= 0:
        return [x, x.operand(0)]
    return [x]


def _is_largest_magnitude(whole: Element, part: Element) -> bool:
    for each in _floors(whole):
        source = each.reduced() if is_extreme(each, "max") else each
        if source.op == "aten::abs" and source.operand(0).same(part):
            return True
    return False


def norm_row(part: Element, whole: Element) -> Element | None:
    """The row whose Euclidean length `whole` is at least, if `part` lies in it."""
    for each in _floors(whole):
        if each.op == "aten::linalg_vector_norm" and each.value.argument(1, "ord", 2) == 2:
            row = each.reduced(position=2)
            return row if row.same(part) else None
    return None


def unit_bound(part: Element, whole: Element) -> float | None:
    """A bound near 1 on the length of `part / whole`, if `whole` is at least the length of the row of `part`."""
    row = norm_row(part, whole)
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
    row = norm_row(part, whole)
    if row is None:
        return None
    along = [symbol for symbol, reduced in zip(part.at, row.at, strict=True) if reduced == EVERY]
    return unit_bound(part, whole) if along == [dim % len(value.shape)] and whole.range.is_finite else None


def _equal(result: Range, a: Element, b: Element) -> Range:
    """Only NaN differs from itself."""
    return meet(result, arithmetic.truth(bool(a.range.nan), True)) if a.same(b) else result


def _unequal(result: Range, a: Element, b: Element) -> Range:
    return meet(result, arithmetic.truth(True, bool(a.range.nan))) if a.same(b) else result


_RELATIONS: dict[str, Callable[[Range, Element, Element], Range]] = {
    "aten::mul": _product,
    "aten::sub": _difference,
    "aten::div": _quotient,
    "aten::eq": _equal,
    "aten::ne": _unequal,
}
