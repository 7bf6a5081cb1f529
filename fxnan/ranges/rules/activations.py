"""Activations whose decomposition would be loose or slow. The others are decomposed."""

import math
from typing import Any

from fxnan import kinds
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import curve, loosened
from fxnan.ranges.range import EMPTY, NOBODY, REALS, UNIT, ZERO, Range, between, exactly, join, passed_on
from fxnan.ranges.registry import aten, pointwise, rule
from fxnan.ranges.value import Value


@pointwise(aten.relu)
def relu(x: Range) -> Range:
    return ranges.maximum(x, ZERO)


@pointwise(aten.sigmoid, saturates=True)
def sigmoid(x: Range) -> Range:
    def exact(point: float) -> float:
        return 1 / (1 + math.exp(-point)) if point > -700 else 0.0

    return curve(exact, x, limits=(0, 1), codomain=UNIT)


def _gated(x: Range, dip: float) -> Range:
    """x times a gate in [0, 1] that is at least 1/2 for positive x. Its least value is `dip`."""
    below = between(dip, 0.0) if x.low <= 0 else EMPTY
    above = loosened(between(max(x.low, 0.0) / 2, x.high)._replace(dtype=x.dtype)).within(high=x.high)
    return join(below, above).plus(x.nan | passed_on(x.inf, kinds.ZERO_TIMES_INF, x), x.pos_inf, NOBODY)


@pointwise(aten.gelu)
def gelu(x: Range, approximate: str = "none") -> Range:
    return _gated(x, -0.171)


@pointwise(aten.silu)
def silu(x: Range) -> Range:
    return _gated(x, -0.279)


@pointwise(aten.gelu_backward, aten.silu_backward)
def gated_backward(gradient: Range, x: Range, approximate: str = "none") -> Range:
    slope = between(-0.14, 1.14).plus(nan=x.nan | passed_on(x.inf, kinds.ZERO_TIMES_INF, x))
    return ranges.mul(gradient, slope)


@pointwise(aten.elu_backward)
def elu_backward(gradient: Range, alpha: Range, scale: Range, input_scale: Range, is_result: Range, x: Range) -> Range:
    """Unlike the decomposition, some kernels pass on a NaN in `x`."""
    below, factor = x.within(high=0.0)._replace(pos_inf=NOBODY), loosened(ranges.mul(alpha, scale))
    if is_result.only:
        curved = ranges.add(below, factor)
    else:
        curved = ranges.mul(factor, ranges.exp(loosened(ranges.mul(below, input_scale))))
    slope = join(scale, loosened(ranges.mul(input_scale, curved))).plus(nan=x.nan)
    return loosened(ranges.mul(gradient, slope))


@pointwise(aten.softshrink_backward, aten.hardshrink_backward)
def shrink_backward(gradient: Range, x: Range, threshold: Range) -> Range:
    return join(gradient, ZERO)


@rule(aten.native_dropout)
def native_dropout(out: Value, x: Value, p: float, train: bool | None) -> tuple[Range, Range]:
    scale = exactly(1 / (1 - p)) if p < 1 else ZERO
    return (x.range if train is False else loosened(ranges.mul(x.range, join(scale, ZERO)))), UNIT


@rule(aten.rrelu_with_noise, aten.rrelu_with_noise_functional)
def rrelu(
    out: Value, x: Value, noise: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> tuple[Range, Range]:
    slope = between(min(lower, 1.0), max(upper, 1.0))
    return loosened(ranges.mul(x.range, slope)), slope if training else REALS
