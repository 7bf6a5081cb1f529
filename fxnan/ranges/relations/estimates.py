"""What can stand for an atom in a linear form: each op's one statement about its result and its operands."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fxnan.ranges.arithmetic import div, loosened
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.floats import compute_dtype, format_of, nearest
from fxnan.ranges.range import ONE, Range, exactly, join
from fxnan.ranges.relations import sums, views
from fxnan.ranges.relations.conditions import Fact, alternatives
from fxnan.ranges.relations.elements import Element, unknown
from fxnan.ranges.relations.forms import attained, cone, form, is_extreme, is_never_negative, pairs
from fxnan.ranges.relations.order import ABOVE, BELOW, beyond
from fxnan.ranges.relations.symbols import At, Drawn, leaves

Term = tuple[float, tuple[Element, ...]]
"""A number times a product of elements."""
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


class Estimate(NamedTuple):
    """An element, raised to `power`, is the sum of the terms; or the sum lies on one `side` of it."""

    terms: Sequence[Term]
    side: int = 0
    relative: float = 0.0
    """The error, as a share of the element."""
    absolute: float = 0.0
    power: int = 1
    given: Sequence[Fact] = ()
    """What else is known in this case."""
    is_average: bool = False
    """It holds on average over a drawn position, and not at each."""

    @property
    def elements(self) -> list[Element]:
        return [x for _, factors in self.terms for x in factors]


Option = Sequence[Estimate]
"""Cases, of which one holds."""


class Scope(NamedTuple):
    """The surroundings of an atom in a form, which say what positions of a row are worth naming."""

    level: int
    factors: Sequence[Element]
    """The atom, and what it is multiplied by."""
    others: Sequence[Element]

    def drawn(self, sizes: Sequence[int], skip: Sequence[Hashable] = ()) -> list[Hashable]:
        """Draw positions that the atom and its factors do not depend on. Other terms may share them."""
        taken = {*skip, *(leaf for factor in self.factors for leaf in leaves(factor.at))}
        symbols: list[Hashable] = []
        for size in sizes:
            free = (Drawn(self.level, turn, size) for turn in range(len(taken) + len(sizes)))
            symbols.append(next(symbol for symbol in free if symbol not in taken and symbol not in symbols))
        return symbols

    def positions(self, row: Element, *, needs_partner: bool = True) -> list[tuple[Hashable, ...]]:
        """Find the positions at which the row is made from the same elements as another atom. Any would be sound."""
        sizes = row.open_sizes
        if row.op == "aten::stack" and sizes == [len(row.value.args[0])]:
            return [(At(position),) for position in range(sizes[0])]
        marks = [("mark", i) for i in range(len(sizes))]
        spare, found = self.drawn(sizes), []
        theirs = [each for other in self.others for each in cone(other)] if sizes else []
        for own, other in ((a, b) for a in cone(row.filled(marks)) for b in theirs if a.key[0] == b.key[0] >= 0):
            bound = dict(zip(zip(own.at, own.value.shape, strict=True), other.at, strict=True))
            if not bound.keys().isdisjoint(places := list(zip(marks, sizes, strict=True))):
                found.append(tuple(map(bound.get, places, spare)))
        return list(dict.fromkeys(found)) or ([] if needs_partner and sizes else [tuple(spare)])


def before_rounding(x: Element) -> Estimate | None:
    """Estimate an op that rounds its exact result once, and so keeps the order of exact results."""
    dtype, (op, operands) = x.value.dtype, form(x)
    limits = format_of(dtype)
    if x.op in CASTS and dtype.is_floating_point and not x.value.args[0].dtype.is_complex:
        op, operands = "mul", (x.operand(0),)
    if sums.may_have_wrapped(x.value):
        return None
    read = tuple(_as_read(operand, x) for operand in operands)
    if op in _SIGNS:
        terms: list[Term] = [(sign, (operand,)) for sign, operand in zip(_SIGNS[op], read, strict=True)]
    elif op == "mul":
        terms = [(1, read)]
    elif op == "div" and (inverse := _inverse(operands[1], read[1])) is not None:
        terms = [(1, (read[0], inverse))]
    else:
        return None
    is_on_grid = op in _SIGNS and all(each.value.node is not None for each in operands)
    underflows = not is_on_grid and limits.ulp and (x.range.zero or x.range.tiny <= limits.normal)
    doubles = op in ("mul", "div") and len(read) == 2 and any(_is_power_of_two(each.range) for each in terms[0][1])
    return Estimate(
        terms, 0, 0.0 if op == "neg" or doubles else 0.501 * limits.ulp, limits.least if underflows else 0.0
    )


def largest_error(x: Element, estimate: Estimate) -> float:
    """Bound the error of `before_rounding` by half of the last place of the largest values."""
    fraction, exponent = math.frexp(x.range.magnitude)
    if (
        fraction == 0.5 and x.range.magnitude < 1e30 and all(len(factors) == 1 for _, factors in estimate.terms)
    ):  # nothing may round down to it
        sides = zip(*(sorted((k * y.range.low, k * y.range.high)) for k, (y,) in estimate.terms), strict=True)
        exponent -= all(
            math.fsum((*side, -x.range.magnitude)) <= 0 <= math.fsum((*side, x.range.magnitude)) for side in sides
        )
    return math.ldexp(estimate.relative, exponent - 1) + estimate.absolute


def _as_read(operand: Element, result: Element) -> Element:
    """A kernel rounds a written number, in half precision to its own dtype or to float32."""
    number, dtype = operand.range.only, result.value.dtype
    if operand.value.node is not None or number is None or not dtype.is_floating_point:
        return operand
    either = join(*(exactly(nearest(number, each)) for each in (dtype, compute_dtype(dtype))))
    return unknown((number, result.op, dtype), either)


def _is_power_of_two(x: Range) -> bool:
    return abs(math.frexp(x.only or 0.0)[0]) == 0.5


def _inverse(divisor: Element, read: Element) -> Element | None:
    """A kernel may multiply by a rounded reciprocal."""
    x, limits = read.range, format_of(compute_dtype(divisor.value.dtype))
    if x.zero or x.inf or not limits.normal < x.tiny <= x.magnitude:
        return None
    inverse = div(ONE, x)._replace(dtype=compute_dtype(divisor.value.dtype))
    return unknown(("inverse", read.key), inverse if _is_power_of_two(x) else loosened(inverse, 2))


def estimates(x: Element, side: int, scope: Scope) -> Iterator[Option]:
    """Yield the likeliest first. A `side` of 0 asks only for those that hold both ways."""
    op, operands = form(x)
    for row in beyond(x, side) if side else ():
        signs = (1, -1) if op == "abs" or x.op == "aten::linalg_vector_norm" else (1,)
        for place in scope.positions(row, needs_partner=x.op in sums.SUMS) if row.value.node is not None else ():
            yield from ([Estimate([(sign, (row.filled(place),))], side)] for sign in signs)
    which = {BELOW: "max", ABOVE: "min"}.get(side)
    if which and (op == which or is_extreme(x, which) or (op == "abs" and side == BELOW)):
        return
    if op == "abs":
        halves = ((1, operands[0].range.within(low=0.0)), (-1, operands[0].range.within(high=0.0)))
        yield [Estimate([(sign, operands)], given=[(operands[0], half)]) for sign, half in halves]
    elif cases := alternatives(x):
        yield [Estimate([(1, (case,))], given=facts) for case, facts in cases]
    elif is_extreme(x, "max") or is_extreme(x, "min") or x.op in views.SHUFFLES:
        yield [Estimate([(1, (sums.moved_from(x) if x.op in views.SHUFFLES else attained(x),))])]
    elif (rounded := before_rounding(x)) is not None:
        yield [rounded]
        for share, whole in pairs(x, "mul") if side else ():  # a share of something lies between that and 0
            if share.range.least >= 0 and share.range.greatest <= 1 and whole.value.node is not None:
                ends, is_up = [Estimate([(1, (whole,))], side), Estimate([], side)], whole.range.low >= 0
                yield [ends[is_up == (side == BELOW)]] if is_up or whole.range.high <= 0 else ends
    elif op in ("sqrt", "hypot"):
        limits, squares = format_of(x.value.dtype), [(1, (y,) * len(operands)) for y in operands]
        yield [Estimate(squares, 0, 4 * limits.ulp, limits.least if op == "hypot" else 0.0, power=2)]
    elif total := sums.as_filter(x, scope.drawn([0])[0]) if x.op in sums.FILTERS else sums.as_sum(x):
        yield from ([estimate] for estimate in _of_sum(x, total, side, scope))


def _of_sum(x: Element, total: sums.Sum, side: int, scope: Scope) -> Iterator[Estimate]:
    """A sum is its weight times the average of its terms, and the square of an average is at most that of squares."""
    (error, grain), most, power = total.errors(x), total.count * total.scale, total.power
    if error > 0.25:
        return
    terms = total.terms(drawn := scope.drawn(total.rows[0].open_sizes))
    weight = math.prod(each.range.high for each in total.weight)
    relative, absolute = 0.0, error * most * weight * math.prod(each.range.magnitude for each in terms) + grain
    if is_never_negative(*terms):
        relative, absolute = 2 * power * error, grain
        for place in dict.fromkeys(place for row in total.rows for place in scope.positions(row)):
            if side == BELOW and list(place) != drawn:
                yield Estimate([(total.scale, total.terms(place))], side, relative, absolute, power)
    yield Estimate([(most, (*total.weight, *terms))], 0, relative, absolute, power, is_average=True)
    if power == 1 and error:
        first, second = (total.factors(each) for each in (drawn, scope.drawn(total.rows[0].open_sizes, drawn)))
        apart = [(first[0], second[1]), (second[0], first[1])] if drawn and len(first) == len(second) == 2 else []
        scale, lost = weight * (most * (1 + 2 * error)) ** 2, (grain * (total.count + 1)) ** 2 * (1 + 1 / error)
        for factors in (terms, *apart):  # by Jensen, and by Cauchy and Schwarz with a position for each factor
            yield Estimate([(scale, (*total.weight, *factors, *factors))], ABOVE, 0.0, lost, 2, is_average=True)
