"""Arithmetic, rounding and clamping."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fxnan import kinds
from fxnan.graph.recorder import kernel_result
from fxnan.kinds.kind import Domain
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import loosened
from fxnan.ranges.floats import HALF_LIMIT, format_of
from fxnan.ranges.range import (
    EMPTY,
    INF,
    NOBODY,
    ONE,
    REALS,
    ZERO,
    Range,
    between,
    exactly,
    fault,
    join,
    overflowing,
    passed_on,
)
from fxnan.ranges.registry import aten, pointwise, prims, rule
from fxnan.ranges.value import Value

_DIVISOR = Domain(kinds.ZERO_DENOMINATOR, poles={0: INF}, operand=1)

pointwise(aten.neg, prims.neg)(ranges.neg)
pointwise(aten.abs, prims.abs)(ranges.absolute)
pointwise(aten.maximum, prims.maximum, aten.clamp_min)(ranges.maximum)
pointwise(aten.minimum, prims.minimum, aten.clamp_max)(ranges.minimum)


@pointwise(aten._to_copy, prims.convert_element_type)
def cast(x: Range, *args: Any, **kwargs: Any) -> Range:
    return x


@pointwise(kernel_result)
def up_to_rounding(x: Range) -> Range:
    """A whole-numbered bound comes from a clamp or a limit, which the kernel respects too."""
    low, high = (bound if bound % 1 == 0 and abs(bound) < 16 else None for bound in (x.low, x.high))
    ulps = 2**31 if x.dtype == torch.float64 else 4  # some kernels keep their constants in float32
    return loosened(x, ulps).within(-INF if low is None or low > 0 else low, INF if high is None or high < 0 else high)


def _scaled(x: Range, alpha: Range) -> Range:
    """A product inside a kernel, which may or may not be rounded before it is used."""
    return x if alpha.only == 1 else ranges.neg(x) if alpha.only == -1 else loosened(ranges.mul(x, alpha), 1)


@pointwise(aten.add, prims.add)
def add(a: Range, b: Range, alpha: Range = ONE) -> Range:
    return ranges.add(a, _scaled(b, alpha))


@pointwise(aten.sub, prims.sub)
def sub(a: Range, b: Range, alpha: Range = ONE) -> Range:
    return ranges.sub(a, _scaled(b, alpha))


@pointwise(aten.rsub)
def rsub(a: Range, b: Range, alpha: Range = ONE) -> Range:
    return sub(b, a, alpha)


@pointwise(aten.mul, prims.mul)
def mul(a: Range, b: Range) -> Range:
    return ranges.mul(a, b)


@pointwise(prims.fma)
def fma(a: Range, b: Range, c: Range) -> Range:
    return ranges.add(loosened(ranges.mul(a, b), 1), c)


@pointwise(aten.lerp)
def lerp(a: Range, b: Range, weight: Range) -> Range:
    """The kernel starts from the nearer end."""
    step = ranges.sub(b, a)
    from_a, from_b = fma(weight, step, a), fma(ranges.sub(weight, ONE), step, b)
    result = loosened(join(from_a, from_b))
    if weight.least < 0 or weight.greatest > 1:
        return result
    hull, limits = join(a, b), format_of(a.dtype)
    margin = 4 * limits.ulp * hull.magnitude + limits.least
    result = result.within(max(hull.low - margin, 0.0 if hull.low >= 0 else -INF), hull.high + margin)
    return result.within(high=1.0) if hull.high <= 1 else result  # rounded, `t + (1 - t)` is still at most 1


@pointwise(aten.div, prims.div, domain=_DIVISOR)
def div(a: Range, b: Range, rounding_mode: str | None = None) -> Range:
    """In float16 an eps below 1/65504 does not keep a denominator clear of 0, whatever the weights are."""
    if rounding_mode is not None:
        return floor_divide(a, b)
    is_too_near = b.dtype == torch.float16 and format_of(b.dtype).least < b.tiny < 1 / HALF_LIMIT
    quotient = ranges.div(a, b)
    return overflowing(quotient, b.dtype, fault(kinds.ZERO_DENOMINATOR, b)) if is_too_near else quotient


@pointwise(aten.floor_divide, domain=_DIVISOR)
def floor_divide(a: Range, b: Range) -> Range:
    if not a.dtype.is_floating_point and b.zero:
        return _refusing_zero(floor_divide(a, b._replace(zero=False)), b)
    quotient = loosened(ranges.div(a, b))
    result = join(floor(quotient), ceil(quotient), between(-1.0, 0.0) if b.inf else EMPTY)
    return result.plus(nan=passed_on(a.inf, kinds.INF_MINUS_INF, a))


@pointwise(aten.reciprocal, prims.reciprocal, domain=replace(_DIVISOR, operand=0))
def reciprocal(x: Range) -> Range:
    """Beside 0 it overflows whatever the weights are, so that is part of the pole."""
    return overflowing(ranges.div(ONE, x), x.dtype, fault(kinds.ZERO_DENOMINATOR, x))


@pointwise(aten.remainder, domain=_DIVISOR)
def remainder(a: Range, b: Range) -> Range:
    """It has the sign of `b`, and can round up to `b` itself."""
    return _left_over(a, b, between(min(b.low, 0.0), max(b.high, 0.0))).plus(NOBODY, b.pos_inf, b.neg_inf)


@pointwise(aten.fmod, domain=_DIVISOR)
def fmod(a: Range, b: Range) -> Range:
    return _left_over(a, b, between(-b.magnitude if a.low < 0 else 0.0, b.magnitude if a.high > 0 else 0.0))


def _refusing_zero(result: Range, divisor: Range) -> Range:
    """PyTorch raises on an integer division by zero."""
    return result.plus(nan=fault(kinds.FAILED_CHECK, divisor) if divisor.zero else NOBODY)


def _left_over(a: Range, b: Range, finite: Range) -> Range:
    if not a.dtype.is_floating_point:
        return _refusing_zero(finite, b)
    finite = join(finite, a) if b.inf else finite
    nan = a.nan | b.nan | passed_on(a.inf, kinds.INF_MINUS_INF, a)
    if not b.zero and b.tiny < format_of(b.dtype).normal ** 0.75:  # the kernel forms a / b, which overflows
        nan |= fault(kinds.OVERFLOW, ranges.div(a, b))
    return EMPTY.with_finite(finite).plus(nan=nan | (fault(kinds.ZERO_DENOMINATOR, b) if b.zero else NOBODY))


def _whole(function: Callable[[float], int]) -> Callable[[Range], Range]:
    def rounding(x: Range) -> Range:
        if x.is_empty:
            return x
        low, high = (float(function(bound)) if math.isfinite(bound) else bound for bound in (x.low, x.high))
        return x.with_finite(between(low, high, 1.0, x.zero or x.tiny < 1))

    return rounding


floor = pointwise(aten.floor, prims.floor)(_whole(math.floor))
ceil = pointwise(aten.ceil, prims.ceil)(_whole(math.ceil))
pointwise(aten.trunc, prims.trunc)(_whole(math.trunc))


@pointwise(aten.round, prims.round)
def round_(x: Range, decimals: Range = ZERO) -> Range:
    if decimals.only == 0:
        return _whole(round)(x)
    step = 10.0 ** -min(decimals.low, 0.0)
    return loosened(ranges.add(x, between(-step, step)))


@pointwise(aten.sign, aten.sgn, prims.sign, saturates=True)
def sign(x: Range) -> Range:
    signs = [
        exactly(s) for s, possible in ((-1.0, x.least < 0), (0.0, x.zero or x.nan), (1.0, x.greatest > 0)) if possible
    ]
    return join(EMPTY, *signs)


@pointwise(aten.copysign)
def copysign(x: Range, source: Range) -> Range:
    size = ranges.absolute(x)
    return size if source.least > 0 and not source.nan else join(size, ranges.neg(size))


@pointwise(aten.clamp)
def clamp(x: Range, min: Range | None = None, max: Range | None = None) -> Range:
    x = x if min is None else ranges.maximum(x, min)
    return x if max is None else ranges.minimum(x, max)


@pointwise(aten.hardtanh, saturates=True)
def hardtanh(x: Range, min_val: Range | None = None, max_val: Range = ONE) -> Range:
    return clamp(x, min_val or ranges.neg(ONE), max_val)


@pointwise(aten.nan_to_num)
def nan_to_num(x: Range, nan: Range | None = None, posinf: Range | None = None, neginf: Range | None = None) -> Range:
    largest = torch.finfo(x.dtype).max if x.dtype.is_floating_point else INF
    fills = ((x.nan, nan or ZERO), (x.pos_inf, posinf or exactly(largest)), (x.neg_inf, neginf or exactly(-largest)))
    return join(EMPTY.with_finite(x), *(fill for blame, fill in fills if blame))


@pointwise(aten.fmax, aten.fmin, prims.fmax, prims.fmin)
def either_number(a: Range, b: Range) -> Range:
    """NaN only where both are."""
    return join(a, b)._replace(nan=a.nan | b.nan if a.nan and b.nan else NOBODY)


@pointwise(aten.nextafter, prims.nextafter)
def nextafter(x: Range, towards: Range) -> Range:
    limits = format_of(x.dtype)
    moved = join(ranges.add(loosened(x), between(-limits.least, limits.least)), REALS if x.inf else EMPTY)
    edge = towards.inf if x.magnitude >= limits.largest else NOBODY
    return moved.within(-limits.largest, limits.largest).plus(towards.nan, edge, edge)


@rule(aten.frexp, prims.frexp)
def frexp(out: Value, x: Value) -> tuple[Range, Range]:
    return x.range.with_finite(between(-1.0, 1.0, 0.5, x.range.zero)), between(-1074.0, 1024.0)


@pointwise(aten.gcd, prims.gcd)
def gcd(a: Range, b: Range) -> Range:
    return between(0.0, max(a.magnitude, b.magnitude), 1.0, a.zero and b.zero)
