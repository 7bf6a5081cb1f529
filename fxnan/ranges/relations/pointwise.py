"""The relations that are cheap enough for every pointwise op. The others wait until an op seems able to fail."""

from collections.abc import Callable

from fxnan.ranges import arithmetic
from fxnan.ranges.evaluate import exact_result
from fxnan.ranges.range import NOBODY, Range, meet
from fxnan.ranges.registry import Rule
from fxnan.ranges.relations.cases import selected
from fxnan.ranges.relations.elements import Element, position_in
from fxnan.ranges.relations.forms import is_never_negative, pairs
from fxnan.ranges.relations.order import ABOVE, BELOW, is_beyond, row_with_tie_count
from fxnan.ranges.value import Value


def related_result(value: Value) -> Range:
    """The exact result of a pointwise op, using every relation that is known for it."""
    if value.op in ("aten::where", "aten::masked_fill"):
        return selected(value)
    result = exact_result(value)
    if len(value.args) != 2 or any(each is not None for each in value.kwargs.values()):
        return result
    refine = _RELATIONS.get(value.op)
    return result if refine is None else refine(result, position_in(value))


def _product(result: Range, product: Element) -> Range:
    a, b = product.operand(0), product.operand(1)
    if a.same(b):
        return meet(result, arithmetic.square(a.range))
    is_square = result.least < 0 and "aten::mul" in (a.op, b.op) and is_never_negative(a, b)  # as `0.5 * x * x` is
    return result.within(low=0.0)._replace(neg_inf=NOBODY) if is_square else result


def _difference(result: Range, difference: Element) -> Range:
    """The larger minus the smaller is not negative, and so not -inf either."""
    for a, b in pairs(difference, "sub"):
        if result.least < 0 and (is_beyond(a, BELOW, b) or is_beyond(b, ABOVE, a)):
            result = result.within(low=0.0)._replace(neg_inf=NOBODY)
        if result.greatest > 0 and (is_beyond(b, BELOW, a) or is_beyond(a, ABOVE, b)):
            result = result.within(high=0.0)._replace(pos_inf=NOBODY)
    return result


def _quotient(result: Range, quotient: Element) -> Range:
    a, b = quotient.operand(0), quotient.operand(1)
    if b.range.zero and (row := row_with_tie_count(b)) is not None:
        return arithmetic.div(a.range, b.range.within(low=1.0)).plus(*[row.range.nan] * 3)
    return result


def _equality(result: Range, test: Element) -> Range:
    """Only NaN differs from itself."""
    a, b = test.operand(0), test.operand(1)
    outcomes = (bool(a.range.nan), True) if test.op == "aten::eq" else (True, bool(a.range.nan))
    return meet(result, arithmetic.truth(*outcomes)) if a.same(b) else result


_RELATIONS: dict[str, Callable[[Range, Element], Range]] = {
    "aten::mul": _product,
    **dict.fromkeys(("aten::add", "aten::sub", "aten::rsub"), _difference),
    "aten::div": _quotient,
    **dict.fromkeys(("aten::eq", "aten::ne"), _equality),
}


def results_of(rule: Rule, first: Value, count: int = 1) -> list[Range]:
    """The unrounded range of each of the `count` results of the op that makes `first`."""
    exact = related_result(first) if rule.pointwise else rule.function(first, *first.args, **first.kwargs)
    return [exact] * max(count, 1) if isinstance(exact, Range) else list(exact)
