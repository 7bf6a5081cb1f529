"""Matrix products, convolutions, and the averages of pooling and resampling."""

import math
from typing import Any

import torch

from fxnan import kinds
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import loosened, spoiled_by
from fxnan.ranges.evaluate import from_operands
from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.range import ZERO, Range, between, exactly, join, passed_on
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.rules.reductions import floor_of_sum
from fxnan.ranges.value import Value

_BICUBIC = 2


def _dot(out: Value, a: Range, b: Range, count: int) -> Range:
    if out.factor_error:
        a, b = ranges.in_tf32(a), ranges.in_tf32(b)
    products = ranges.mul(a, b)
    if a.dtype.is_floating_point and not (a.magnitude <= 1 and b.magnitude <= 1 and products.zero):
        products = loosened(products, 1)
    padding = passed_on(a.inf, kinds.ZERO_TIMES_INF, a) | passed_on(b.inf, kinds.ZERO_TIMES_INF, b)  # tiles have zeros
    return ranges.total(products, count).plus(nan=padding)


def _with_known_factor(out: Value, result: Range, known: torch.Tensor, dim: int, other: Range) -> Range:
    """Each sum is extreme where the other factor is at the end of its range that the known one's sign favours."""
    if not (known.numel() and known.is_floating_point() and other.magnitude < 1e200 and result.is_finite):
        return result
    positive, negative = (known.clamp(*ends).sum(dim, dtype=torch.float64) for ends in ((0, None), (None, 0)))
    limits = format_of(compute_dtype(known.dtype))
    slack = (known.shape[dim] + 2) * limits.ulp + 2.01 * out.factor_error
    error = slack * (positive - negative) * other.magnitude + known.shape[dim] * limits.normal
    low, high = positive * other.low + negative * other.high, positive * other.high + negative * other.low
    if other.low >= 0 and not negative.any():  # nothing cancels, so the error is relative
        return result.within(
            float(low.min()) * (1 - slack) - known.shape[dim] * limits.normal, float((high + error).max())
        )
    return result.within(float((low - error).min()), float((high + error).max()))


@rule(aten.mm, aten.bmm, aten.mv, aten.dot)
def matmul(out: Value, a: Value, b: Value, *args: Any) -> Range:
    count = a.shape[-1]
    result = _dot(out, a.range, b.range, count)
    for known, other, dim in ((a, b, -1), (b, a, -2 if len(b.shape) > 1 else -1)):
        if known.constant is not None:
            result = _with_known_factor(out, result, known.constant, dim, other.range)
        if min(a.range.least, b.range.least) >= 0 and count and other.range.low > 0 and not known.range.is_empty:
            term = _dot(out, known.range.within(low=floor_of_sum(known, dim)), other.range, 1)
            result = result if term.is_empty else result.within(low=term.low)
    return result


@rule(aten.addmm, aten.baddbmm, aten.addmv)
def addmm(out: Value, bias: Value, a: Value, b: Value, *args: Any, beta: float = 1, alpha: float = 1) -> Range:
    scaled = ranges.mul(matmul(out, a, b), exactly(alpha))
    return _with_bias(scaled, ranges.mul(bias.range, exactly(beta)) if beta else ZERO, a.shape[-1] + 2)


def _with_bias(result: Range, bias: Range, count: int) -> Range:
    """The bias is one more term of the sum, so it is rounded along with the others."""
    return ranges.add(loosened(result, 2), loosened(bias, count))


@rule(aten.convolution, aten._convolution, aten.convolution_overrideable)
def convolution(
    out: Value,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    *_: Any,
) -> Range:
    count = weight.numel // max(weight.shape[1 if transposed else 0], 1)
    padded = join(x.range, ZERO) if transposed or any(padding) else x.range
    result = _dot(out, padded, weight.range, count)
    if weight.constant is not None and not transposed:
        result = _with_known_factor(out, result, weight.constant.flatten(1), 1, padded)
    return result if bias is None else _with_bias(result, bias.range, count)


@rule(aten.convolution_backward)
def convolution_backward(out: Value, gradient: Value, x: Value, weight: Value, *args: Any) -> tuple[Range, ...]:
    places = max(gradient.numel // max(gradient.shape[1], 1), x.numel // max(x.shape[1], 1))
    padded = join(gradient.range, ZERO)
    return (
        _dot(out, padded, weight.range, weight.numel // max(x.shape[1], 1) * args[-2]),
        _dot(out, padded, join(x.range, ZERO), places),
        ranges.total(padded, places),
    )


@rule(aten.avg_pool2d, aten.avg_pool3d)
def avg_pool(out: Value, x: Value, kernel: list[int], *args: Any) -> Range:
    count = math.prod(kernel) if len(kernel) > 1 else kernel[0] ** 3
    terms = join(x.range, ZERO) if any(out.argument(3, "padding", ())) else x.range
    if divisor := out.argument(6, "divisor_override"):
        return ranges.div(ranges.total(join(terms, ZERO), count), exactly(divisor))
    share = loosened(ranges.div(x.range, exactly(count))).low  # each window has an element that is not padding
    return _average(terms, count).within(low=share if x.range.low > 0 else -math.inf)


@rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(out: Value, x: Value, size: list[int]) -> Range:
    return _average(x.range, math.prod(x.shape[-len(size) :]))


def _average(x: Range, most: int) -> Range:
    """The mean of up to `most` values."""
    result = loosened(join(x, ranges.mean(x, most)), 4).plus(nan=ranges.total(x, 2).nan)
    return result.within(-1.0, 1.0) if x.magnitude <= 1 else result


@rule(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten._upsample_bilinear2d_aa)
def interpolate(out: Value, x: Value, *args: Any, **kwargs: Any) -> Range:
    mixed = between(x.range.low, x.range.high)._replace(dtype=x.dtype)
    return spoiled_by(loosened(mixed, 16), x.range)


@rule(*(f"aten::upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "trilinear3d")), unbounded=True)
@rule(aten.upsample_bicubic2d, aten.upsample_bicubic2d_backward, aten._upsample_bilinear2d_aa_backward, unbounded=True)
@rule(aten.grid_sampler_2d_backward, aten.cudnn_grid_sampler_backward, unbounded=True)
@rule(aten.grid_sampler_3d_backward, aten._upsample_bicubic2d_aa, aten._upsample_bicubic2d_aa_backward, unbounded=True)
def resample(out: Value, *args: Any, **kwargs: Any) -> Range:
    return from_operands(out)


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d, aten.cudnn_grid_sampler)
def grid_sample(out: Value, x: Value, grid: Value, mode: int = 0, *args: Any) -> Range:
    """A mix of neighbours and of the zeros outside. Cubic weights have both signs, and sizes that add up to below 2."""
    hull = join(x.range, ZERO)
    mixed = between(-2 * hull.magnitude, 2 * hull.magnitude) if mode == _BICUBIC else between(hull.low, hull.high)
    return spoiled_by(loosened(mixed._replace(dtype=x.dtype), 64), x.range, grid.range)
