"""Arithmetic on ranges, in real numbers. Rules are written with these."""

import math
from collections.abc import Callable, Sequence

import torch

from fxnan import kinds
from fxnan.kinds.kind import Domain
from fxnan.ranges.floats import TF32_ULP, compute_dtype, format_of, next_above, next_below
from fxnan.ranges.range import (
    EMPTY,
    INF,
    NOBODY,
    ON_PURPOSE,
    ONE,
    REALS,
    ZERO,
    Blame,
    Range,
    between,
    exactly,
    fault,
    join,
    overflowing,
    passed_on,
)

_LIBRARY_ULPS = 4  # how far exp, log and the like may be from the exact result
POSITIVE = Domain(kinds.LOG_DOMAIN, low=0.0, poles={0.0: -INF})
ROOT = Domain(kinds.NEGATIVE_ROOT, low=0.0)
EXPONENT = Domain(kinds.EXP_OVERFLOW, poles={INF: INF})
_EVERYWHERE = Domain(kinds.INF_MINUS_INF)


def neg(x: Range) -> Range:
    return Range(-x.high, -x.low, x.tiny, x.zero, x.nan, x.neg_inf, x.pos_inf, x.dtype)


def absolute(x: Range) -> Range:
    finite = EMPTY if x.is_empty else between(0.0, x.magnitude, x.tiny, x.zero)
    return finite._replace(nan=x.nan, pos_inf=x.inf, dtype=x.dtype)


def add(a: Range, b: Range) -> Range:
    finite = EMPTY
    if not (a.is_empty or b.is_empty):
        cancels = (a.low < 0 < b.high and max(a.low, -b.high) <= -max(a.tiny, b.tiny)) or (
            b.low < 0 < a.high and max(b.low, -a.high) <= -max(a.tiny, b.tiny)
        )
        opposed = a.low < 0 < b.high or b.low < 0 < a.high
        # Two floats that nearly cancel differ by a whole number of last places, of a product if the op is fused.
        both = max(a.tiny, b.tiny) * (format_of(compute_dtype(a.dtype)).ulp ** 2 / 4 if opposed else 1)
        tiny = min(both, b.tiny if a.zero else INF, a.tiny if b.zero else INF)
        finite = between(a.low + b.low, a.high + b.high, tiny, cancels or (a.zero and b.zero))
    nan = a.nan | b.nan | _clash(a.pos_inf, b.neg_inf, a) | _clash(a.neg_inf, b.pos_inf, a)
    return finite._replace(nan=nan, pos_inf=a.pos_inf | b.pos_inf, neg_inf=a.neg_inf | b.neg_inf, dtype=a.dtype)


def sub(a: Range, b: Range) -> Range:
    return add(a, neg(b))


def _clash(first: Blame, second: Blame, operand: Range) -> Blame:
    """The blame when two infinities make a NaN. An accident outranks a deliberate one."""
    if not (first and second):
        return NOBODY
    accidents = frozenset(hazard for hazard in first | second if not hazard.deliberate)
    both_deliberate = not (first <= accidents or second <= accidents)
    return accidents | fault(kinds.INF_MINUS_INF, operand) if both_deliberate else accidents


def times(a: float, b: float) -> float:
    """The product of two bounds, where 0 times an infinite one is 0."""
    return a * b if a and b else 0.0


def _scaled_infinities(x: Range, factor: Range) -> Range:
    """The infinities of `x`, each times the non-zero values of `factor`."""
    keeps, flips = factor.greatest > 0, factor.least < 0
    return EMPTY.plus(
        pos_inf=(x.pos_inf if keeps else NOBODY) | (x.neg_inf if flips else NOBODY),
        neg_inf=(x.neg_inf if keeps else NOBODY) | (x.pos_inf if flips else NOBODY),
    )


def mul(a: Range, b: Range) -> Range:
    result = EMPTY
    if not (a.is_empty or b.is_empty):
        corners = [times(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        tiny = times(a.tiny, b.tiny)
        result = between(min(corners), max(corners), tiny, a.zero or b.zero or tiny == 0)
    for x, factor in ((a, b), (b, a)):
        if not x.is_finite:
            lost = passed_on(x.inf, kinds.ZERO_TIMES_INF, x) if factor.zero else NOBODY
            result = join(result, _scaled_infinities(x, factor).plus(nan=x.nan | lost))
    return result._replace(dtype=a.dtype)


def square(x: Range) -> Range:
    size = absolute(x)
    finite = size._replace(nan=NOBODY, pos_inf=NOBODY)
    return size.with_finite(mul(finite, finite))


def div(a: Range, b: Range) -> Range:
    result = EMPTY
    for low, high in b.parts() if not a.is_empty else ():
        if low or high:
            corners = [x / y if math.isfinite(y) else 0.0 for x in (a.low, a.high) for y in (low, high)]
            tiny = a.tiny / b.magnitude if math.isfinite(b.magnitude) else 0.0
            result = join(result, between(min(corners), max(corners), tiny, a.zero or tiny == 0))
    if b.zero:
        blame = fault(kinds.ZERO_DENOMINATOR, b)
        infinite = blame if a.magnitude > 0 or a.inf else NOBODY  # of either sign, since zero has one too
        result = result.plus(blame if a.zero else NOBODY, infinite, infinite)
    if b.inf and not a.is_empty:
        result = join(result, ZERO)
    result = join(result, _scaled_infinities(a, b))
    return result.plus(nan=a.nan | b.nan | _clash(a.inf, b.inf, a))._replace(dtype=a.dtype)


def maximum(a: Range, b: Range) -> Range:
    """Each side counts where it can win."""
    finite = join(a.within(low=_floor(b)), b.within(low=_floor(a)))
    needed = [blame for blame in (a.neg_inf, b.neg_inf) if not any(hazard.deliberate for hazard in blame)]
    both = NOBODY.union(*needed or (a.neg_inf, b.neg_inf))  # a bound of -inf is not to blame for an accident
    return finite._replace(neg_inf=both if a.neg_inf and b.neg_inf else NOBODY)


def _floor(x: Range) -> float:
    return -INF if x.neg_inf else x.low


def minimum(a: Range, b: Range) -> Range:
    return neg(maximum(neg(a), neg(b)))


def loosened(x: Range, ulps: float = _LIBRARY_ULPS, *, rounds_once: bool = False) -> Range:
    """Allow for a relative error, and for a result below the normal floats being flushed to zero.

    A half-precision kernel works in float32, but unless it `rounds_once` it may round its intermediates too.
    """
    limits, own = format_of(compute_dtype(x.dtype)), format_of(x.dtype)
    is_coarse = own.ulp > limits.ulp and not rounds_once
    slack = min(ulps * limits.ulp + (2 * own.ulp if is_coarse else 0.0), 1.0)
    grain = own.least if is_coarse else limits.least
    result = EMPTY
    for low, high in x.parts():
        sign = math.copysign(1.0, low + high)
        near, far = sorted((abs(low), abs(high)))
        near = 0.0 if near < limits.normal else max(near * (1 - slack) - grain, 0.0)
        far = far * (1 + slack) + (grain * _LIBRARY_ULPS if far else 0.0)
        result = join(result, between(near, far) if sign > 0 else between(-far, -near))
    return x.with_finite(result)


def in_tf32(x: Range) -> Range:
    """Rounding keeps order, so a bound that TF32 holds exactly still holds."""

    def rounded(size: float, to_whole: Callable[[float], int]) -> float:
        gap = math.ldexp(TF32_ULP, math.frexp(max(size, format_of(torch.float32).normal))[1] - 1)
        return to_whole(size / gap) * gap if math.isfinite(size) else size

    result = EMPTY
    for low, high in x.parts():
        near, far = sorted((abs(low), abs(high)))
        near, far = rounded(near, math.floor), rounded(far, math.ceil)
        result = join(result, between(near, far) if low + high > 0 else between(-far, -near))
    return x.with_finite(result)


def total(x: Range, count: float) -> Range:
    """The sum of `count` values, added in any order."""
    if count == 0:
        return ZERO
    if count == 1:
        return x
    mixed = x.low < 0 < x.high
    finite = EMPTY
    if not x.is_empty:
        ulp = format_of(compute_dtype(x.dtype)).ulp if x.dtype.is_floating_point else 0.0
        low, high = -_most(-x.low, count, ulp), _most(x.high, count, ulp)
        finite = between(low, high, 0.0 if mixed else x.tiny, x.zero or mixed)
    return x.with_finite(finite).plus(nan=_clash(x.pos_inf, x.neg_inf, x))


def _most(bound: float, count: float, ulp: float) -> float:
    """The most that `count` terms of at most `bound` add up to. Rounding cannot pass a sum that it holds exactly."""
    if math.isfinite(bound) and abs(math.frexp(bound)[0].as_integer_ratio()[0]) * count * ulp <= 2:
        return bound * count
    slack = min(count * ulp, 1.0)
    return bound * count * (1 + slack) if bound > 0 else min(bound, times(bound * count, 1 - slack))


def product(x: Range, count: int) -> Range:
    """The product of `count` values, by repeated squaring."""
    if count <= 1:
        return x if count else ONE
    half = product(x, count // 2)
    result = loosened(mul(mul(half, half), x) if count % 2 else mul(half, half), 2)
    return result.within(-1.0, 1.0) if x.magnitude <= 1 else result


def mean(x: Range, count: float) -> Range:
    if count == 0:
        return EMPTY.plus(nan=fault(kinds.EMPTY_MEAN, ZERO))
    return div(total(x, count), exactly(count))


def spoiled_by(result: Range, *operands: Range | None) -> Range:
    """For an op that mixes its operands: any non-finite element can become any non-finite value."""
    blame = NOBODY
    for x in operands:
        if x is not None and not x.is_finite:
            blame |= x.nan | passed_on(x.inf, kinds.INF_MINUS_INF, x)
    return result.plus(blame, blame, blame)


def curve(
    function: Callable[[float], float],
    x: Range,
    *,
    limits: tuple[float, float],
    turns: Sequence[float] = (),
    domain: Domain = _EVERYWHERE,
    codomain: Range = REALS,
    exact: bool = False,
) -> Range:
    """The image of `x` under a function that is monotone between zero and its `turns`.

    `limits` are its results at -inf and +inf. It is NaN outside its `domain`, and infinite at the poles of that.
    Unless it is `exact`, its kernel may be a few last places off, but never outside `codomain`.
    """
    poles, kind = domain.poles, domain.kind
    inner = x.within(
        next_above(domain.low, x.dtype) if domain.low in poles else domain.low,
        next_below(domain.high, x.dtype) if domain.high in poles else domain.high,
    )
    result = EMPTY._replace(dtype=x.dtype)
    for low, high in inner.parts():
        values = [_attempt(function, point) for point in (low, high, *(t for t in turns if low < t < high))]
        piece = between(min(values), max(values))._replace(dtype=x.dtype)
        is_round_point = low == high and piece.only in (0, 0.5, 1) and low in (0, 1)
        result = join(result, piece if exact or is_round_point else loosened(piece, rounds_once=True))
    result = result.within(codomain.low, codomain.high)

    outside = x.low < domain.low or x.high > domain.high
    result = result.plus(nan=x.nan | (fault(kind, x) if outside else NOBODY))
    for point, value in poles.items():
        if x.holds(point):
            result = join(result, _special(value, fault(kind, x)))
    for blame, value in zip((x.neg_inf, x.pos_inf), limits, strict=True):
        if blame:
            result = join(result, _special(value, passed_on(blame, kind, x) if math.isnan(value) else blame))
    return result


def _attempt(function: Callable[[float], float], point: float) -> float:
    try:
        return function(point)
    except OverflowError:
        return math.copysign(INF, function(math.copysign(1.0, point)))


def _special(value: float, blame: Blame) -> Range:
    if math.isfinite(value):
        return exactly(value) if value == int(value) else loosened(exactly(value), 2**30)
    return EMPTY.plus(*(blame if hit else NOBODY for hit in (math.isnan(value), value == INF, value == -INF)))


def explosive(result: Range, exponent: Range) -> Range:
    """An exponential overflows on moderate operands, so its overflow is never assumed away."""
    return overflowing(result, exponent.dtype, fault(kinds.EXP_OVERFLOW, exponent))


def exp(x: Range) -> Range:
    bounds = between(1.0 if x.least >= 0 else 0.0, 1.0 if x.greatest <= 0 else INF)
    return explosive(curve(math.exp, x, limits=(0, INF), codomain=bounds), x)


def log(x: Range) -> Range:
    return curve(math.log, x, limits=(math.nan, INF), domain=POSITIVE)


def sqrt(x: Range) -> Range:
    """MKL's kernel can be one last place off, but never passes a whole number."""
    root = curve(math.sqrt, x, limits=(math.nan, INF), domain=ROOT, exact=True)
    result = loosened(root, 1, rounds_once=True)
    return result if root.is_empty or root.high > 256 else result.within(math.floor(root.low), math.ceil(root.high))


def rsqrt(x: Range) -> Range:
    result = loosened(div(ONE._replace(dtype=x.dtype), sqrt(x)))
    own = fault(kinds.ZERO_DENOMINATOR, x)
    return result._replace(pos_inf=own, neg_inf=own) if x.zero else result


def truth(can_be_false: bool, can_be_true: bool) -> Range:
    return between(0.0 if can_be_false else 1.0, 1.0 if can_be_true else 0.0, 1.0)


def can_be_true(x: Range) -> bool:
    return x.magnitude > 0 or not x.is_finite


ANYTHING = REALS.plus(ON_PURPOSE, ON_PURPOSE, ON_PURPOSE)
"""As a fact for `meet`: rules nothing out."""
