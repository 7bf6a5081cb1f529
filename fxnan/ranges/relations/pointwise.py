"""Facts about a pointwise result that follow from how its operands are related, not from their ranges."""

from collections.abc import Callable

from fxnan.ranges import arithmetic
from fxnan.ranges.evaluate import exact_result
from fxnan.ranges.floats import format_of
from fxnan.ranges.range import INF, NOBODY, ON_PURPOSE, Range, between, meet
from fxnan.ranges.registry import Rule
from fxnan.ranges.relations.averages import blend, least_variance
from fxnan.ranges.relations.conditions import by_cases, selected
from fxnan.ranges.relations.elements import Element, position_in
from fxnan.ranges.relations.exponentials import least_sum
from fxnan.ranges.relations.forms import form, pairs
from fxnan.ranges.relations.gaps import least_difference
from fxnan.ranges.relations.lengths import scaled
from fxnan.ranges.relations.order import at_most, ratio_bound, row_with_tie_count
from fxnan.ranges.value import Value

_DEEPEST = 5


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
    for scaled_one, one in pairs(product, "mul") if result.least < 0 else ():
        if any(scale.range.least >= 0 and other.same(one) for scale, other in pairs(scaled_one, "mul")):
            return result.within(low=0.0)._replace(neg_inf=NOBODY)
    return _as_unit(result, product)


def _as_unit(result: Range, x: Element) -> Range:
    found = scaled(x)
    return result if found is None else result.within(-found.length, found.length)


def _addition(result: Range, x: Element) -> Range:
    op, operands = form(x)
    if op == "add" and 0 <= result.low < 1:
        result = result.within(low=least_sum(x))
    elif op == "sub":
        result = _difference(result, x, *operands)
    hull = blend(x)
    return result.within(hull.low, hull.high)


def _difference(result: Range, difference: Element, a: Element, b: Element) -> Range:
    """The larger minus the smaller is not negative."""
    if result.least < 0 and at_most(b, a):
        result = result.within(low=0.0)._replace(neg_inf=NOBODY)
    if result.greatest > 0 and at_most(a, b):
        result = result.within(high=0.0)._replace(pos_inf=NOBODY)
    if result.low <= 0 < result.high:
        result = result.within(low=max(least_difference(difference), least_variance(a, b), _least_union(a, b)))
    return result


def _least_union(total: Element, shared: Element) -> float:
    """`p + q - r` with r at most p is at least q, less the rounding of the sum; with r at most both, at least q/2."""
    least = -INF
    for p, q in pairs(total, "add") if shared.range.least >= 0 else ():
        if at_most(shared, p):
            rounding = format_of(total.value.dtype).ulp * total.range.magnitude
            least = max(least, q.range.low / 2 if at_most(shared, q) else q.range.low - rounding)
    return least


def _quotient(result: Range, quotient: Element) -> Range:
    """A part over its whole is at most 1, and is 0/0 rather than infinite where the whole is 0."""
    a, b = quotient.operand(0), quotient.operand(1)
    if b.range.zero and (row := row_with_tie_count(b)) is not None:
        return arithmetic.div(a.range, b.range.within(low=1.0)).plus(*[row.range.nan] * 3)
    is_steep = b.range.least >= 0 and (b.range.zero or result.magnitude > format_of(quotient.value.dtype).largest)
    if (most := ratio_bound(a, b, _DEEPEST if is_steep else 0)) < INF:
        return meet(result, between(-most, most).plus(nan=ON_PURPOSE))
    return _as_unit(result, quotient)


def _equal(result: Range, test: Element) -> Range:
    """Only NaN differs from itself."""
    a, b = test.operand(0), test.operand(1)
    return meet(result, arithmetic.truth(bool(a.range.nan), True)) if a.same(b) else result


def _unequal(result: Range, test: Element) -> Range:
    a, b = test.operand(0), test.operand(1)
    return meet(result, arithmetic.truth(True, bool(a.range.nan))) if a.same(b) else result


_RELATIONS: dict[str, Callable[[Range, Element], Range]] = {
    "aten::mul": _product,
    **dict.fromkeys(("aten::add", "aten::sub", "aten::rsub"), _addition),
    "aten::div": _quotient,
    "aten::eq": _equal,
    "aten::ne": _unequal,
}


def results_of(rule: Rule, first: Value, count: int = 1) -> list[Range]:
    """The unrounded range of each of the `count` results of the op that makes `first`."""
    exact = related_result(first) if rule.pointwise else rule.function(first, *first.args, **first.kwargs)
    return [exact] * max(count, 1) if isinstance(exact, Range) else list(exact)
