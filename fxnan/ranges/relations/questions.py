"""What the algebra is asked about each kind of op, in order to narrow its range."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

from fxnan.ranges.arithmetic import loosened, mul
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.floats import compute_dtype, format_of, nearest
from fxnan.ranges.range import EMPTY, INF, NON_NEGATIVE, ONE, REALS, ZERO, Range, between, join, meet
from fxnan.ranges.relations import sums
from fxnan.ranges.relations.algebra import least
from fxnan.ranges.relations.cases import Given
from fxnan.ranges.relations.conditions import Fact, alternatives
from fxnan.ranges.relations.elements import Element
from fxnan.ranges.relations.estimates import before_rounding
from fxnan.ranges.relations.forms import cone, form, inside, is_choice, is_extreme, is_never_negative, members, pairs
from fxnan.ranges.relations.kinship import Kinship
from fxnan.ranges.relations.symbols import At, Drawn, leaves, replaced

_COLUMNS, _ROOTS = 3, ("sqrt", "hypot")
_MODEST = 16  # a top above this is seldom worth lowering, in a value that is not negative
_MARKS = (2.0**-20, 2.0**-6, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 8.0, 16.0, 64.0, 2.0**10)
_STRETCHES = list(pairwise((-INF, *(-mark for mark in reversed(_MARKS)), 0.0, *_MARKS, INF)))


def closer_range(x: Element, kinship: Kinship) -> Range:
    """Bound the finite values of `x` by the relations between its operands."""
    result, shape = x.range, x.value.shape
    if form(x).op in ("add", "sub", "mul"):
        count = shape[-1] if shape and shape[-1] <= _COLUMNS else 1  # as in `boxes[:, 2:] - boxes[:, :2]`
        columns = [Element(x.value, (*x.at[:-1], At(i))) for i in range(count)] if count > 1 else [x]
        result = meet(result, join(*(_arithmetic(column, kinship) for column in columns)))
        for cases in _splits(x, kinship):
            result = meet(result, join(EMPTY, *(case.range_at(x) for case in cases)))
    if (total := sums.as_sum(x)) and x.value.dtype.is_floating_point and total.power == 1:
        result = meet(result, _weighted(x, total, kinship))
    return result


def _arithmetic(x: Element, kinship: Kinship, case: Given | None = None) -> Range:
    op, operands = form(x)
    if op not in ("add", "sub") or not x.value.dtype.is_floating_point or (exact := before_rounding(x)) is None:
        return REALS
    if not (case or kinship.share_a_source(operands[0].value, operands[1].value)):
        return REALS
    negated = [(-number, factors) for number, factors in exact.terms]
    low = least(exact.terms, kinship, case)
    high = INF if low >= 0 and x.range.high > _MODEST else -least(negated, kinship, case, goal=0.0)
    return between(nearest(low, x.value.dtype), nearest(high, x.value.dtype))


def _quotient(x: Element) -> tuple[Element, Element, int] | None:
    """Return the part and the whole. The last number is 2 if the whole is given as its square, as to `rsqrt`."""
    found = [(part, whole, 1) for part, whole in pairs(x, "div")]
    for part, factor in pairs(x, "mul"):
        factor = next((other for one, other in pairs(factor, "mul") if one.range.only == 1), factor)
        wholes = ((inside(factor, "reciprocal"), 1), (inside(factor, "rsqrt"), 2))
        found += [(part, whole, root) for whole, root in wholes if whole and factor.value.dtype == x.value.dtype]
    return next((each for each in found if each[1].range.least >= 0 and not each[1].range.is_empty), None)


def ratio(x: Element, kinship: Kinship) -> tuple[Range, bool]:
    """Bound a part over its whole, and say whether the part is 0 wherever the whole is."""
    if (found := _quotient(x)) is None or not kinship.share_a_source(found[0].value, found[1].value):
        return REALS, False
    part, whole, root = found
    high, vanishes = _multiple(1, [part], [whole], kinship) if root == 1 else (INF, False)
    low, vanishes_too = (0.0, True) if part.range.low >= 0 else (INF, False)
    if low and high < INF:
        low, vanishes_too = _multiple(-1, [part], [whole], kinship)
    if max(low, high) > 2 and (root == 2 or any(form(y).op in _ROOTS or y.op.endswith("norm") for y in cone(whole))):
        size = math.sqrt(_multiple(1, [part, part], [whole] * (3 - root), kinship)[0])
        low, high = min(low, size), min(high, size)
    result = between(-low, high)._replace(dtype=x.value.dtype)
    if form(x).op != "div" or not {low, high} <= {0, 1}:
        result = loosened(loosened(result))  # a reciprocal is rounded too, and may be subnormal
    return result, vanishes and vanishes_too


def _multiple(count: int, part: Sequence[Element], whole: Sequence[Element], kinship: Kinship) -> tuple[float, bool]:
    """Find how many times one product holds `count` of the other, and say whether that leaves no remainder."""
    ulp = max(format_of(each.value.dtype).ulp for each in (*part, *whole)) or 1.0
    unit = next((k.range.magnitude ** len(part) for k, _ in pairs(part[0], "mul") if k.range.only), 1.0)
    steps = (1.0, *(1 + ulp * 8**k for k in range(1, 7) if ulp * 8**k < 1), 2.0, 4.0, *(8.0**k for k in range(1, 6)))
    rungs = sorted({(base * step, base) for base in (1.0, unit) for step in steps if 1e-30 < base < 1e30})
    floor = math.prod(each.range.tiny for each in whole)

    @cache
    def shortfall(times: float) -> float:
        return max(-least([(times, tuple(whole)), (-count, tuple(part))], kinship, goal=0.0), 0.0)

    def excess(times: float) -> float:
        return shortfall(times) and (1.001 * shortfall(times) / floor if 0 < floor < INF else INF)

    def is_enough(rung: tuple[float, float]) -> bool:
        return excess(rung[0]) <= rung[0] - rung[1]

    if not is_enough(rungs[-1]):
        return INF, False
    times, _ = rungs[0 if is_enough(rungs[0]) else bisect_left(rungs, True, 1, len(rungs) - 1, key=is_enough)]
    return times + excess(times), not (shortfall(times) and shortfall(rungs[-1][0]))


def _weighted(x: Element, total: sums.Sum, kinship: Kinship) -> Range:
    """Shares mix what they multiply, and by Cauchy-Schwarz a product of two rows is at most that of their lengths."""
    drawn = [Drawn(0, turn, size) for turn, size in enumerate(total.rows[0].open_sizes)]
    terms, (error, grain), lengths = total.terms(drawn), total.errors(x), []
    result = NON_NEGATIVE if is_never_negative(*terms) else REALS
    factors = terms if _quotient(terms[0]) else total.factors(drawn)
    others = (factors[-1].range, factors[0].range) if len(factors) > 1 else (ONE,)
    for factor, values in zip(factors, others, strict=True):
        weight, length = _sizes(factor, drawn, total.count, kinship)
        lengths.append(length)
        if weight.high < INF and not values.is_empty:
            result = meet(result, mul(weight, between(values.low, values.high)))
    if len(lengths) == 2:
        result = result.within(-math.prod(lengths), math.prod(lengths))
    low, high = (bound * total.scale for bound in (result.low, result.high))
    margin = error * max(-low, high) + grain
    return between(max(low * (1 - error) - grain, 0.0) if low >= 0 else low - margin, high + margin)


def _sizes(x: Element, drawn: list[Drawn], count: int, kinship: Kinship) -> tuple[Range, float]:
    """Bound the sum of a row of shares, and the Euclidean length of a row, from its element at a drawn position."""
    inner = x.operand(0) if x.op in CASTS and x.value.dtype.is_floating_point else x
    logarithm = inside(inner, "exp")
    coarsest = max((each.value.dtype for each in (x, inner, logarithm or x)), key=lambda dtype: format_of(dtype).ulp)
    limits = format_of(coarsest)
    slack = 4 * limits.ulp + count * (limits.least + 2 * format_of(compute_dtype(coarsest)).ulp)
    shares = logarithm or inner
    if shares.op in (("aten::_log_softmax",) if logarithm else ("aten::_softmax", "aten::_safe_softmax")) and shares.at:
        dim = shares.value.args[1] % len(shares.at)
        is_own_row = [shares.at[dim]] == drawn and drawn[0].size == count == shares.value.shape[dim]
        if is_own_row and drawn[0] not in leaves(replaced(shares.at, dim)):
            slack *= 4 + math.log(count) if logarithm else 1
            return between(0.0 if "safe" in shares.op else max(1 - slack, 0.0), 1 + slack), 1 + slack
    part, whole, root = _quotient(inner) or (x, x, 0)
    is_common = root and set(drawn).isdisjoint(leaves(whole.at)) and x.range.is_finite
    if not (is_common and kinship.share_a_source(part.value, whole.value)):
        return REALS, INF
    slack += 8 * limits.ulp
    if root == 1 and part.range.least >= 0 and (most := _multiple(count, [part], [whole], kinship)[0]) < INF:
        is_whole = least([(count * (1 + 4 * slack), (part,)), (-1, (whole,))], kinship, goal=0.0) >= 0
        return between(
            max(1 - 6 * slack, 0.0) if is_whole and whole.range.is_finite else 0.0, most * (1 + slack)
        ), most * (1 + slack)
    return REALS, math.sqrt(_multiple(count, [part, part], [whole] * (3 - root), kinship)[0]) * (1 + slack)


def _splits(x: Element, kinship: Kinship) -> Iterator[list[Given]]:
    """Split on a mask, or on an element that `x` uses twice: by the contender that it is, or the stretch it lies in."""
    elements = [each for each in cone(x) if each.value.constant is None]
    gates = [each for each in elements[1:] if each.range[:3] == (0, 1, 1) and each.range.is_finite]
    if gates:
        yield [Given([(min(gates, key=lambda gate: gate.value.number), flag)]) for flag in (ZERO, ONE)]
    uses = Counter(each.key for each in elements)
    shared = [each for each in elements if uses[each.key] > 1 and each.value.dtype.is_floating_point]
    if not shared or not x.range.low <= 0 < x.range.high:
        return
    tops = (each for each in elements if len(list(_contenders(each))) > 1 and not each.range.nan)
    top = max(tops, key=lambda each: each.value.number, default=None)
    if top is not None and x.range.low == 0 and any(each.op == "aten::exp" for each in elements):
        yield [_case_of(top, contender, facts, kinship) for contender, facts in _contenders(top)]
    later = (each for each in elements if each.value.number > shared[0].value.number)
    if shared[0].range.is_finite and any(form(each).op not in ("add", "sub", "mul", "neg") for each in later):
        stretches = (shared[0].range.within(*ends) for ends in _STRETCHES)
        yield [Given([(shared[0], stretch)]) for stretch in stretches if not stretch.is_empty]


def _case_of(top: Element, contender: Element, facts: list[Fact], kinship: Kinship) -> Given:
    def closer(x: Element, case: Given) -> Range:
        return _arithmetic(x, kinship, case) if x.range.low < 0 else REALS

    case = Given([*facts, (top, contender.range)], closer)
    case.orders += [(contender, top, 0.0), (top, contender, 0.0)]
    return case


def _contenders(top: Element, depth: int = 3) -> Iterator[tuple[Element, list[Fact]]]:
    """Yield the elements of which a choice is one, each with what is given then."""
    options = alternatives(top) if is_choice(top) else []
    if is_extreme(top, "max") or is_extreme(top, "min"):
        options = [(member, []) for member in members(top)] if top.row().op == "aten::stack" else []
    if not (options and depth):
        yield top, []
    for option, facts in options if depth else ():
        yield from ((contender, [*facts, *more]) for contender, more in _contenders(option, depth - 1))
