"""Of the terms `exp(a - m)`, with m the largest a, one is 1: a log-sum-exp that is written out, or a running one."""

from collections.abc import Hashable, Iterator

from fxnan.ranges.floats import nearest
from fxnan.ranges.range import INF
from fxnan.ranges.relations.elements import Element, element
from fxnan.ranges.relations.forms import flattened, inside, pairs
from fxnan.ranges.relations.order import is_extreme
from fxnan.ranges.relations.symbols import EVERY, replaced
from fxnan.ranges.relations.views import pieces_of


def least_sum(total: Element) -> float:
    """A lower bound on a sum of terms that are not negative. The term that is 1 may have a weight."""
    terms = list(flattened(total, "add"))
    if any(term.range.least < 0 for term in terms):
        return -INF
    tops: dict[Hashable, Element] = {}
    weights: dict[tuple[Hashable, Hashable], float] = {}
    for term in terms:
        for exponent, weight in _weighted(term):
            for score, top in pairs(exponent, "sub"):
                tops[top.key], weights[score.key, top.key] = top, weight
    floors = (
        min((weights.get((each.key, key), 0.0) for each in _contenders(top)), default=0.0) for key, top in tops.items()
    )
    return max(floors, default=-INF)


def _weighted(term: Element) -> Iterator[tuple[Element, float]]:
    for power, weight in [(term, None), *pairs(term, "mul")]:
        if (exponent := inside(power, "exp")) is not None:
            yield exponent, 1.0 if weight is None else nearest(weight.range.least, term.value.dtype)


def _contenders(top: Element) -> list[Element]:
    """The elements one of which is the maximum."""
    found = list(flattened(top, "max"))
    if is_extreme(top, "max") and (row := top.reduced()).op == "aten::stack":
        dim, pieces = pieces_of(row.value)
        if EVERY not in (index := replaced(row.at, dim)) and all(each.dtype == top.value.dtype for each in pieces):
            found = [element(each, index) for each in pieces]
    floor = max(each.range.least for each in found)
    return [each for each in found if each.range.greatest >= floor]
