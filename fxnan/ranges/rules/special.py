"""The gamma family, Bessel functions, orthogonal polynomials and their kin."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from fxnan import kinds
from fxnan.kinds.kind import Domain
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import curve, explosive, loosened, spoiled_by
from fxnan.ranges.floats import format_of
from fxnan.ranges.range import EMPTY, INF, NOBODY, REALS, UNIT, Blame, Range, between, fault, join, stored
from fxnan.ranges.registry import aten, pointwise, prims
from fxnan.ranges.rules.transcendental import PROBABILITY

_SIGNED_UNIT = between(-1.001, 1.001)
_GAMMA = Domain(kinds.SPECIAL_DOMAIN, low=0.0)
_LEAST_OF_GAMMA = 1.4616321449683623


def _exactly(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[float], float]:
    return lambda point: float(function(torch.tensor(point, dtype=torch.float64, device="cpu")))


def _roughly(x: Range) -> Range:
    """These kernels are series and recurrences, whose error is not relative near a root."""
    error = 64 * format_of(x.dtype).ulp
    return ranges.add(loosened(x, 256), between(-error, error))


def _outside(x: Range, is_outside: bool) -> Blame:
    return fault(kinds.SPECIAL_DOMAIN, x) if is_outside else NOBODY


def _gamma_like(function: Callable[[float], float], x: Range, turns: tuple[float, ...] = ()) -> Range:
    """Smooth above 0, with a pole at 0 and at each negative integer."""
    above = EMPTY._replace(dtype=x.dtype).with_finite(between(x.low, x.high, x.tiny, zero=False).within(low=0.0))
    result = _roughly(curve(function, above, limits=(0, 0), turns=turns)) if not above.is_empty else EMPTY
    pole = _outside(x, x.zero or (x.low < 0 and math.ceil(x.low) <= min(x.high, -1)))
    return spoiled_by(join(result, REALS if x.low < 0 or x.inf else EMPTY), x).plus(pole, pole, pole)


@pointwise(aten.lgamma, prims.lgamma, domain=_GAMMA)
def lgamma(x: Range) -> Range:
    return _gamma_like(_exactly(torch.lgamma), x, (_LEAST_OF_GAMMA,))


@pointwise(aten.digamma, prims.digamma, domain=_GAMMA)
def digamma(x: Range) -> Range:
    return _gamma_like(_exactly(torch.digamma), x)


@pointwise(aten.polygamma, domain=replace(_GAMMA, operand=1))
def polygamma(n: Range, x: Range) -> Range:
    return _gamma_like(_exactly(lambda point: torch.polygamma(int(n.low), point)), x)


@pointwise(aten.mvlgamma)
def mvlgamma(x: Range, order: Range) -> Range:
    """A constant plus lgamma(x - i/2) for each i below the order. The kernel rounds each difference."""
    shifted = stored(ranges.sub(x, between(0.0, (order.high - 1) / 2)), x.dtype)
    terms = loosened(ranges.total(lgamma(shifted), order.high))
    return ranges.add(terms, between(0.0, order.high**2 * 0.29))


@pointwise(aten.igamma, aten.igammac, prims.igamma, prims.igammac, saturates=True)
def incomplete_gamma(shape: Range, x: Range) -> Range:
    outside = _outside(shape, shape.low < 0 or (shape.zero and x.zero)) | _outside(x, x.low < 0)
    return spoiled_by(_roughly(UNIT._replace(dtype=x.dtype)), shape, x).plus(nan=outside)


@pointwise(aten.special_zeta, prims.zeta, unbounded=True)
def zeta(x: Range, offset: Range) -> Range:
    outside = _outside(x, x.low <= 1) | _outside(offset, offset.low <= 0)
    return spoiled_by(REALS, x, offset).plus(outside, outside, outside)


@pointwise(aten.special_ndtri, prims.ndtri, domain=PROBABILITY)
def ndtri(x: Range) -> Range:
    return _roughly(curve(_exactly(torch.special.ndtri), x, limits=(math.nan, math.nan), domain=PROBABILITY))


@pointwise(aten.special_erfcx, prims.erfcx)
def erfcx(x: Range) -> Range:
    """At most 1 above 0, and twice exp(x * x) below."""
    most = 1.0 if x.low >= 0 else 2 * math.exp(min(x.low * x.low, 709.0)) * 1.01
    result = explosive(between(0.0, most if x.low > -26 else INF)._replace(dtype=x.dtype), x)
    return result.plus(nan=x.nan, pos_inf=x.neg_inf)


@pointwise(aten.i0, prims.bessel_i0, aten.special_modified_bessel_i0)
def bessel_i0(x: Range) -> Range:
    """The kernels form exp(|x|) first."""
    grown = ranges.exp(ranges.absolute(x))
    return spoiled_by(join(loosened(grown, 64), between(0.99, 1.0)).within(low=0.99), x)


@pointwise(aten.special_i1, prims.bessel_i1, aten.special_modified_bessel_i1)
def bessel_i1(x: Range) -> Range:
    size = join(bessel_i0(x), UNIT)
    return size if x.low >= 0 else join(size, ranges.neg(size))


@pointwise(aten.special_i0e, prims.bessel_i0e, saturates=True)
def bessel_i0e(x: Range) -> Range:
    least = 0.0 if x.inf else 0.3 / math.sqrt(1 + x.magnitude)
    return between(least, 1.001).plus(nan=x.nan)


@pointwise(aten.special_i1e, prims.bessel_i1e, aten.special_airy_ai, saturates=True)
@pointwise(aten.special_bessel_j0, aten.special_bessel_j1, prims.bessel_j0, prims.bessel_j1, saturates=True)
@pointwise(aten.special_spherical_bessel_j0, prims.spherical_bessel_j0, saturates=True)
def bounded_wave(x: Range) -> Range:
    return spoiled_by(_SIGNED_UNIT, x)


@pointwise(aten.special_bessel_y0, aten.special_bessel_y1, unbounded=True)
@pointwise(
    *(f"aten::special_{scaled}modified_bessel_k{n}" for scaled in ("", "scaled_") for n in (0, 1)), unbounded=True
)
def bessel_of_second_kind(x: Range) -> Range:
    outside = _outside(x, x.low <= 0)
    return spoiled_by(REALS, x).plus(outside, outside, outside)


_POLYNOMIALS = (
    *(f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"),
)


@pointwise(*(f"aten::special_{name}" for name in _POLYNOMIALS))
def polynomial(x: Range, degree: Range) -> Range:
    """Each step of the recurrence multiplies by at most this much."""
    step = 4 * x.magnitude + 2 * degree.magnitude + 4
    exponent = max(degree.high, 1.0) * math.log(step)
    size = explosive(between(0.0, math.exp(exponent) if exponent < 709 else INF), x)
    return spoiled_by(join(size, ranges.neg(size)).plus(nan=size.inf), x, degree)


@pointwise(aten.hypot, prims.hypot)
def hypot(a: Range, b: Range) -> Range:
    first, second = ranges.absolute(a), ranges.absolute(b)
    if first.is_empty or second.is_empty:
        return EMPTY.plus(a.nan | b.nan, a.inf | b.inf)
    ends = math.hypot(first.low, second.low), math.hypot(first.high, second.high)
    size = between(*ends, tiny=min(first.tiny, second.tiny))._replace(dtype=a.dtype)
    return loosened(size).plus(a.nan | b.nan, a.inf | b.inf)
