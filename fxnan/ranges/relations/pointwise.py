"""Facts about a pointwise result that follow from how its operands are related, not from their ranges."""

from collections.abc import Callable

from fxnan.ranges import arithmetic
from fxnan.ranges.evaluate import exact_result
from fxnan.ranges.floats import format_of
from fxnan.ranges.range import INF, NOBODY, ON_PURPOSE, Range, between, meet
from fxnan.ranges.relations.averages import blend, least_variance
from fxnan.ranges.relations.conditions import by_cases, selected
from fxnan.ranges.relations.elements import Element, position_in
from fxnan.ranges.relations.gaps import least_difference
from fxnan.ranges.relations.lengths import unit_bound
from fxnan.ranges.relations.order import at_most, floors, is_extreme, is_union, row_with_tie_count
from fxnan.ranges.value import Value


def related_result(value: Value) -> Range:
    """The exact result of a pointwise op, using every relation that is known for it."""
    if value.op in ("aten::where", "aten::masked_fill"):
        return selected(value)
    result = exact_result(value)
    if len(value.args) != 2 or any(each is not None for each in value.kwargs.values()):
        return result
    if value.gated and value.op in ("aten::add", "aten::sub", "aten::mul"):
        result = by_cases(position_in(value), result)
    refine = _RELATIONS.get(value.op)
    return result if refine is None else refine(result, position_in(value))


def _product(result: Range, product: Element) -> Range:
    """`x * x` is a square, and `0.5 * x * x` is not negative either."""
    a, b = product.operand(0), product.operand(1)
    if a.same(b):
        return meet(result, arithmetic.square(a.range))
    if result.least < 0 and a.is_plain("aten::mul"):
        for i in (0, 1):
            if a.operand(1 - i).range.least >= 0 and a.operand(i).same(b):
                return result.within(low=0.0)._replace(neg_inf=NOBODY)
    return result


def _sum(result: Range, total: Element) -> Range:
    """A blend lies between its ends, and of `exp(a - m) + exp(b - m)` with `m = maximum(a, b)`, one term is 1."""
    if not total.is_plain("aten::add"):
        return result
    first, second = total.operand(0), total.operand(1)
    if first.op == second.op == "aten::exp" and _share_their_maximum(first.operand(0), second.operand(0)):
        return result.within(low=1.0)
    hull = blend(first, second)
    return result.within(hull.low, hull.high)


def _share_their_maximum(a: Element, b: Element) -> bool:
    if not (a.is_plain("aten::sub") and b.is_plain("aten::sub") and a.operand(1).key == b.operand(1).key):
        return False
    top = a.operand(1)
    return top.is_plain("aten::maximum") and {top.operand(i).key for i in (0, 1)} == {
        a.operand(0).key,
        b.operand(0).key,
    }


def _difference(result: Range, difference: Element) -> Range:
    """The larger minus the smaller is not negative."""
    a, b = difference.operand(0), difference.operand(1)
    if result.least < 0 and at_most(b, a):
        result = result.within(low=0.0)._replace(neg_inf=NOBODY)
    if result.greatest > 0 and at_most(a, b):
        result = result.within(high=0.0)._replace(pos_inf=NOBODY)
    if result.low <= 0 < result.high and difference.is_plain("aten::sub"):
        result = result.within(low=max(least_difference(difference), least_variance(a, b), _least_union(a, b)))
    return result


def _least_union(total: Element, shared: Element) -> float:
    """`p + q - r` with r at most p is at least q, less the rounding of the sum; with r at most both, at least q/2."""
    least = -INF
    if total.is_plain("aten::add") and shared.range.least >= 0:
        parts = [total.operand(0), total.operand(1)]
        inside = [at_most(shared, part) for part in parts]
        ulp = format_of(total.value.dtype).ulp
        for i in (0, 1):
            if inside[i]:
                rest = parts[1 - i].range.low
                least = max(least, rest / 2 if all(inside) else rest - ulp * total.range.magnitude)
    return least


def _quotient(result: Range, quotient: Element) -> Range:
    """A part over its whole is at most 1, and is 0/0 rather than infinite where the whole is 0."""
    a, b = quotient.operand(0), quotient.operand(1)
    if b.range.zero and (row := row_with_tie_count(b)) is not None:
        return arithmetic.div(a.range, b.range.within(low=1.0)).plus(*[row.range.nan] * 3)
    is_part = a.range.least >= 0 and (at_most(a, b) or any(is_union(whole, a) for whole in floors(b)))
    if is_part or _is_largest_magnitude(b, a):
        return meet(result, between(-1.0, 1.0).plus(nan=ON_PURPOSE))
    if (bound := unit_bound(a, b)) is not None:
        return result.within(-bound, bound)
    return result


def _is_largest_magnitude(whole: Element, part: Element) -> bool:
    for each in floors(whole):
        source = each.reduced() if is_extreme(each, "max") else each
        if source.op == "aten::abs" and source.operand(0).same(part):
            return True
    return False


def _equal(result: Range, test: Element) -> Range:
    """Only NaN differs from itself."""
    a, b = test.operand(0), test.operand(1)
    return meet(result, arithmetic.truth(bool(a.range.nan), True)) if a.same(b) else result


def _unequal(result: Range, test: Element) -> Range:
    a, b = test.operand(0), test.operand(1)
    return meet(result, arithmetic.truth(True, bool(a.range.nan))) if a.same(b) else result


_RELATIONS: dict[str, Callable[[Range, Element], Range]] = {
    "aten::mul": _product,
    "aten::add": _sum,
    "aten::sub": _difference,
    "aten::div": _quotient,
    "aten::eq": _equal,
    "aten::ne": _unequal,
}
