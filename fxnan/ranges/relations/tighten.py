"""A second look at the operands of an op that seems able to fail, with the algebra that is too slow for every op."""

from fxnan.ranges.evaluate import finish
from fxnan.ranges.floats import format_of
from fxnan.ranges.range import INF, Range, meet
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations.elements import Element, position_in
from fxnan.ranges.relations.forms import pairs
from fxnan.ranges.relations.intervals import Intervals
from fxnan.ranges.relations.order import at_most, floors
from fxnan.ranges.relations.pointwise import results_of
from fxnan.ranges.relations.polynomials import polynomial_range
from fxnan.ranges.value import Value

_DEPTH = 10


class Tightener:
    """Narrows the finite part of ranges in place. Who is to blame for a value that is not finite stays as it is."""

    def __init__(self) -> None:
        self._depths: dict[Value, int] = {}
        self._narrowed: set[Value] = set()

    def tighten(self, operands: list[Value]) -> bool:
        """Whether any of them is narrower than its rule made it."""
        intervals = Intervals()
        for each in operands:
            self._visit(each, _DEPTH, intervals)
        return not self._narrowed.isdisjoint(operands)

    def leave(self, value: Value) -> None:
        """Its range is wider than its rule's on purpose."""
        self._depths[value] = _DEPTH

    def _visit(self, value: Value, depth: int, intervals: Intervals) -> None:
        is_open = value.op in RULES and value.constant is None and value.dtype.is_floating_point and value.numel
        if not is_open or depth <= self._depths.get(value, 0):
            return
        is_first, self._depths[value] = value not in self._depths, depth
        operands, before = value.operands(), value.range
        for each in operands:
            self._visit(each, depth - 1, intervals)
        if not value.output and not self._narrowed.isdisjoint(operands):
            _narrow(value, finish(results_of(RULES[value.op], value)[0] or value.range, value))
        if is_first:
            here = position_in(value)
            _narrow(value, polynomial_range(here).within(low=_least_with_complement(here)))
            _narrow(value, intervals.range_of(value))
        if value.range != before:
            self._narrowed.add(value)


def _narrow(value: Value, fact: Range) -> None:
    value.range = value.range.with_finite(meet(value.range, fact))


def _least_with_complement(total: Element) -> float:
    """`p + (c - r)` with r at most p is at least c, and so is a sum of larger terms, as in Jaccard's union."""
    least = -INF
    for first, second in pairs(total, "add") if total.range.low <= 0 else ():
        for rest in floors(second):
            for whole, part in pairs(rest, "sub"):
                if whole.range.least > 0 and not rest.range.is_empty and at_most(part, first):
                    coarsest = max(format_of(each.value.dtype).ulp for each in (rest, total))
                    rounding = coarsest * (rest.range.magnitude + 2 * whole.range.low)
                    least = max(least, whole.range.low - rounding - format_of(rest.value.dtype).least)
    return least
