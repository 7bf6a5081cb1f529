"""Exponentials, logarithms, powers, and the circular and hyperbolic functions."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fxnan import kinds
from fxnan.kinds.kind import Domain
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import curve, explosive, loosened
from fxnan.ranges.range import (
    EMPTY,
    INF,
    NOBODY,
    NON_NEGATIVE,
    ONE,
    ZERO,
    Range,
    between,
    fault,
    join,
    passed_on,
    stored,
)
from fxnan.ranges.registry import aten, pointwise, prims

NAN = math.nan
SIGNED_UNIT = between(-1.0, 1.0)

PROBABILITY = Domain(kinds.INVERSE_DOMAIN, 0.0, 1.0, poles={0: -INF, 1: INF})
_SINE = Domain(kinds.INVERSE_DOMAIN, -1.0, 1.0)
_TANH = replace(_SINE, poles={-1: -INF, 1: INF})
_ABOVE_MINUS_ONE = Domain(kinds.LOG_DOMAIN, low=-1.0, poles={-1: -INF})
_EITHER_EXPONENT = Domain(kinds.EXP_OVERFLOW, poles={-INF: INF, INF: INF})


def _monotone(function: Any, *ops: str, saturates: bool = False, **shape: Any) -> Callable[[Range], Range]:
    """Register a function of one operand. `shape` has the arguments of `curve`."""
    return pointwise(*ops, saturates=saturates, domain=shape.get("domain"))(partial(curve, function, **shape))


pointwise(aten.exp, prims.exp, domain=ranges.EXPONENT)(ranges.exp)
pointwise(aten.sqrt, prims.sqrt, domain=ranges.ROOT)(ranges.sqrt)
pointwise(aten.rsqrt, prims.rsqrt, domain=ranges.ROOT)(ranges.rsqrt)
_monotone(math.log, aten.log, prims.log, limits=(NAN, INF), domain=ranges.POSITIVE)
_monotone(math.log2, aten.log2, limits=(NAN, INF), domain=ranges.POSITIVE)
_monotone(math.log10, aten.log10, limits=(NAN, INF), domain=ranges.POSITIVE)
log1p = _monotone(math.log1p, aten.log1p, prims.log1p, limits=(NAN, INF), domain=_ABOVE_MINUS_ONE)
_monotone(math.tanh, aten.tanh, prims.tanh, limits=(-1, 1), codomain=SIGNED_UNIT, saturates=True)
_monotone(math.asin, aten.asin, limits=(NAN, NAN), domain=_SINE, saturates=True)
_monotone(math.acos, aten.acos, limits=(NAN, NAN), domain=_SINE, saturates=True)
_monotone(math.atan, aten.atan, limits=(-math.pi / 2, math.pi / 2), saturates=True)
_monotone(math.asinh, aten.asinh, limits=(-INF, INF))
_monotone(math.acosh, aten.acosh, limits=(NAN, INF), domain=Domain(kinds.INVERSE_DOMAIN, low=1.0))
atanh = _monotone(math.atanh, aten.atanh, limits=(NAN, NAN), domain=_TANH)


@pointwise(aten.exp2, domain=ranges.EXPONENT)
def exp2(x: Range) -> Range:
    return explosive(curve(math.exp2, x, limits=(0, INF), codomain=NON_NEGATIVE), x)


@pointwise(aten.expm1, prims.expm1, domain=ranges.EXPONENT)
def expm1(x: Range) -> Range:
    return explosive(curve(math.expm1, x, limits=(-1, INF), codomain=between(-1.0, INF)), x)


def _early(x: Range) -> Range:
    """Kernels for sinh and cosh form exp(|x|) first, so they overflow where it does."""
    return ranges.exp(ranges.absolute(x))._replace(low=INF, high=-INF, tiny=INF, zero=False)


@pointwise(aten.sinh, domain=_EITHER_EXPONENT)
def sinh(x: Range) -> Range:
    early = _early(x)
    return join(explosive(curve(math.sinh, x, limits=(-INF, INF)), x), early, ranges.neg(early))


@pointwise(aten.cosh, domain=_EITHER_EXPONENT)
def cosh(x: Range) -> Range:
    return join(explosive(curve(math.cosh, x, limits=(INF, INF), codomain=between(1.0, INF)), x), _early(x))


@pointwise(aten.erf, prims.erf, saturates=True)
def erf(x: Range) -> Range:
    """The vectorised kernel has an absolute error, so it can give 0 or either sign near 0."""
    return ranges.add(curve(math.erf, x, limits=(-1, 1)), between(-5e-7, 5e-7)).within(-1.0, 1.0)


@pointwise(aten.erfc, saturates=True)
def erfc(x: Range) -> Range:
    return loosened(curve(math.erfc, x, limits=(2, 0)), 256).within(0.0, 2.0)


def _wave(x: Range, phase: float) -> Range:
    """sin(x + phase), which turns at the odd multiples of pi/2."""
    if x.is_empty or x.high - x.low > math.tau or x.magnitude > 1e4:
        return (EMPTY if x.is_empty else SIGNED_UNIT).plus(nan=x.nan | passed_on(x.inf, kinds.INF_MINUS_INF, x))
    first = math.floor(x.low / math.pi)
    turns = [(k + 0.5) * math.pi - phase for k in range(first - 1, first + 4)]
    return curve(math.cos if phase else math.sin, x, limits=(NAN, NAN), turns=turns, codomain=SIGNED_UNIT)


@pointwise(aten.sin, prims.sin, saturates=True)
def sin(x: Range) -> Range:
    return _wave(x, 0.0)


@pointwise(aten.cos, prims.cos, saturates=True)
def cos(x: Range) -> Range:
    return _wave(x, math.pi / 2)


@pointwise(aten.tan)
def tan(x: Range) -> Range:
    """No float is a pole: none lies within 1e-19 of an odd multiple of pi/2."""
    if x.magnitude < math.pi / 2:
        return curve(math.tan, x, limits=(NAN, NAN))
    return between(-1e19, 1e19).plus(nan=x.nan | passed_on(x.inf, kinds.INF_MINUS_INF, x))


@pointwise(aten.atan2, saturates=True)
def atan2(y: Range, x: Range) -> Range:
    return between(-math.pi * (1 + 1e-6), math.pi * (1 + 1e-6)).plus(nan=y.nan | x.nan)


@pointwise(aten.erfinv, domain=_TANH)
def erfinv(x: Range) -> Range:
    """It has the poles and the sign of atanh, and is no larger."""
    bound = atanh(x)
    return join(bound, EMPTY if bound.is_empty else between(min(bound.low, 0.0), max(bound.high, 0.0)))


def _inside(x: Range, eps: Range | None) -> Range:
    """`x` clamped to [eps, 1 - eps], where the upper bound may round to 1."""
    if eps is None or eps.low < 0:
        return x
    top = stored(ranges.sub(ONE, eps), x.dtype)
    clamped = ranges.minimum(ranges.maximum(x, eps), top)
    return clamped if eps.high <= top.low else join(clamped, eps)  # kernels differ on which of crossed bounds wins


@pointwise(aten.logit, domain=PROBABILITY)
def logit(x: Range, eps: Range | None = None) -> Range:
    x = _inside(x, eps)
    result = curve(lambda p: math.log(p / (1 - p)), x, limits=(NAN, NAN), domain=PROBABILITY)
    error = 0.0 if not x.dtype.is_floating_point else 4 * torch.finfo(x.dtype).eps
    return ranges.add(result, between(-error, error))


@pointwise(aten.logit_backward)
def logit_backward(gradient: Range, x: Range, eps: Range | None = None) -> Range:
    """gradient / (x * (1 - x)) inside the interval; outside it NaN, or 0 with an eps."""
    inside = _inside(x, eps).within(0.0, 1.0)._replace(pos_inf=NOBODY, neg_inf=NOBODY)
    spread = ranges.mul(inside, ranges.sub(ONE._replace(dtype=x.dtype), inside))
    outside = ZERO if eps is not None else EMPTY.plus(nan=logit(x).nan)
    return join(loosened(ranges.div(gradient, spread)), outside)


@pointwise(aten.pow, prims.pow, domain=ranges.ROOT)
def pow_(x: Range, exponent: Range) -> Range:
    power = exponent.only
    if power in (0, 1, 2, 0.5):
        return ONE if power == 0 else x if power == 1 else ranges.square(x) if power == 2 else _root(x)
    size = _power_of_size(ranges.absolute(x), exponent)
    if x.least >= 0 or (power is not None and power % 2 == 0):
        return size
    if power is not None and power % 2 == 1:
        above = _power_of_size(ranges.absolute(x.within(low=0.0)._replace(neg_inf=NOBODY)), exponent)
        below = _power_of_size(ranges.absolute(x.within(high=0.0)._replace(pos_inf=NOBODY)), exponent)
        return join(above, ranges.neg(below))
    nan = fault(kinds.NEGATIVE_ROOT, x) if x.low < 0 else passed_on(x.neg_inf, kinds.NEGATIVE_ROOT, x)
    may_be_whole = power is None
    return (join(size, ranges.neg(size)) if may_be_whole else size).plus(nan=nan)


def _root(x: Range) -> Range:
    return loosened(ranges.sqrt(x), 1).within(high=1.0 if x.high <= 1 else INF).plus(pos_inf=x.neg_inf)


def _power_of_size(x: Range, exponent: Range) -> Range:
    """x ** exponent for x >= 0. Away from zero it is monotone in each operand, so corners bound it."""
    result = EMPTY._replace(dtype=x.dtype)
    if x.high > 0 and not exponent.is_empty:
        low, high = x.parts()[-1]
        corners = [_pow(base, power) for base in (low, high) for power in (exponent.low, exponent.high)]
        # The exponent may be rounded first, and its error is multiplied by the logarithm of the result.
        ulps = 4 + max(abs(math.log(min(max(corner, 1e-300), 1e300))) for corner in corners)
        finite = loosened(between(min(corners), max(corners))._replace(dtype=x.dtype), ulps)
        result = finite.within(0.0, 1.0 if max(corners) <= 1 else INF)
    if exponent.only is None and exponent.high - exponent.low > 1e-2 * exponent.magnitude:
        result = explosive(result, exponent._replace(dtype=x.dtype))
    grows, shrinks = exponent.greatest > 0, exponent.least < 0
    if (x.zero and grows) or (x.pos_inf and shrinks) or exponent.inf:
        result = join(result, ZERO)
    if exponent.zero or (x.holds(1.0) and not exponent.is_finite):
        result = join(result, ONE)
    pole = fault(kinds.ZERO_DENOMINATOR, x) if x.zero and shrinks else NOBODY
    odd_pole = pole if exponent.only is None or exponent.only % 2 == 1 or exponent.only == -0.5 else NOBODY  # at -0.0
    return result.plus(x.nan | exponent.nan, pole | exponent.inf | (x.pos_inf if grows else NOBODY), odd_pole)


def _pow(base: float, power: float) -> float:
    try:
        return math.pow(base, power)
    except OverflowError:
        return INF


@pointwise(aten.xlogy, domain=replace(ranges.POSITIVE, operand=1))
def xlogy(x: Range, y: Range) -> Range:
    """x * log(y), but 0 where x is 0 and y is not NaN."""
    others = x.with_finite(between(x.low, x.high, x.tiny, zero=False))
    is_zero = others.is_empty and others.is_finite
    product = EMPTY if is_zero else loosened(ranges.mul(others, ranges.log(y)))
    return join(product, ZERO if x.zero else EMPTY).plus(y.nan)
