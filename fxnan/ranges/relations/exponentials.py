"""Of the terms `exp(a - m)`, with m the largest a, one is 1: a log-sum-exp that is written out, or a running one."""

from collections.abc import Hashable, Iterator

from fxnan.ranges.floats import nearest
from fxnan.ranges.range import INF
from fxnan.ranges.relations.elements import Element, element
from fxnan.ranges.relations.forms import flattened, inside, pairs
from fxnan.ranges.relations.order import is_extreme
from fxnan.ranges.relations.symbols import EVERY, replaced
from fxnan.ranges.relations.views import pieces_of

_DEPTH = 6


def least_sum(total: Element) -> float:
    """A lower bound on a sum of terms that are not negative. The term that is 1 may have a weight."""
    terms = list(flattened(total, "add"))
    if any(term.range.least < 0 for term in terms):
        return -INF
    tops: dict[Hashable, Element] = {}
    weights: dict[Hashable, dict[Hashable, float]] = {}
    for term in terms:
        for exponent, weight in _weighted(term):
            for score, top in pairs(exponent, "sub"):
                tops[top.key] = top
                weights.setdefault(top.key, {})[score.key] = weight
    return max((_least_weight(top, weights[key], _DEPTH) for key, top in tops.items()), default=-INF)


def _least_weight(top: Element, weights: dict[Hashable, float], depth: int) -> float:
    """Of the terms whose score can be the maximum."""
    if top.key in weights or not depth:
        return weights.get(top.key, 0.0)
    return min((_least_weight(each, weights, depth - 1) for each in _contenders(top)), default=0.0)


def _weighted(term: Element) -> Iterator[tuple[Element, float]]:
    for power, weight in [(term, None), *pairs(term, "mul")]:
        if (exponent := inside(power, "exp")) is not None:
            yield exponent, 1.0 if weight is None else nearest(weight.range.least, term.value.dtype)


def _contenders(top: Element) -> list[Element]:
    """The elements one of which is the maximum."""
    found = [first for first, _ in pairs(top, "max")]
    if is_extreme(top, "max") and (row := top.reduced()).op == "aten::stack":
        dim, pieces = pieces_of(row.value)
        if EVERY not in (index := replaced(row.at, dim)) and all(each.dtype == top.value.dtype for each in pieces):
            found = [element(each, index) for each in pieces]
    floor = max((each.range.least for each in found), default=-INF)
    return [each for each in found if each.range.greatest >= floor]
