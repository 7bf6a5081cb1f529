"""Batch, instance, layer and group normalisation."""

import math
from typing import Any

import torch

from fxnan import kinds
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import loosened, spoiled_by
from fxnan.ranges.evaluate import from_operands
from fxnan.ranges.floats import compute_dtype, format_of, nearest
from fxnan.ranges.range import EMPTY, NOBODY, NON_NEGATIVE, ONE, REALS, ZERO, Range, between, exactly, fault
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.rules.reductions import variance
from fxnan.ranges.value import Value

_WITH_RESERVE = ("aten::cudnn_batch_norm", "aten::_batch_norm_with_update")
GAIN_POSITIONS = {
    "aten::native_layer_norm_backward": 4,
    "aten::native_group_norm_backward": 3,
    "aten::native_batch_norm_backward": 6,
    "aten::cudnn_batch_norm_backward": 6,
    "aten::miopen_batch_norm_backward": 6,
}
"""Where each backward op takes 1/sqrt(variance + eps), by which it multiplies the gradient."""


def _normalise(out: Value, x: Value, n: int, weight: Value | None, bias: Value | None, eps: float) -> tuple[Range, ...]:
    """The result, the mean and 1/sqrt(variance + eps)."""
    dtype, values = compute_dtype(out.dtype), x.range
    eps = nearest(eps, dtype)
    if eps <= 0:
        blame = fault(kinds.ZERO_VARIANCE, variance(out, values, n, 0))
        bad = spoiled_by(REALS, values).plus(blame, blame, blame)
        return _affine(bad, weight, bias), spoiled_by(REALS, values), bad.within(low=0.0)
    gain = loosened(between(0.0, eps**-0.5)._replace(dtype=dtype))
    # In real numbers the result is at most sqrt(n). The rounding of the mean is then multiplied by the gain.
    error = 8 * format_of(dtype).ulp * values.magnitude * gain.high
    size = min(math.sqrt(n) * 1.001, max(values.high - values.low, 0.0) * gain.high) + error
    centre = spoiled_by(loosened(between(values.low, values.high)._replace(dtype=dtype), n + 4), values)
    return _affine(spoiled_by(between(-size, size), values), weight, bias), centre, spoiled_by(gain, values)


def _affine(x: Range, weight: Value | None, bias: Value | None) -> Range:
    scaled = ranges.mul(x._replace(dtype=weight.dtype if weight else torch.float32), weight.range if weight else ONE)
    return ranges.add(loosened(scaled, 8), loosened(bias.range) if bias else ZERO)


@rule(aten.native_layer_norm)
def layer_norm(
    out: Value, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Range, ...]:
    return _normalise(out, x, math.prod(shape), weight, bias, eps)


@rule(aten.native_group_norm)
def group_norm(
    out: Value,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    _: int,
    channels: int,
    size: int,
    groups: int,
    eps: float,
) -> tuple[Range, ...]:
    return _normalise(out, x, channels // groups * size, weight, bias, eps)


@rule(aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
def batch_norm(
    out: Value,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Range, ...]:
    """The running statistics follow the op's own results."""
    reserve = (between(0.0, 255.0),) if out.op in _WITH_RESERVE else ()
    if not training:
        assert running_mean is not None and running_var is not None
        spread = loosened(ranges.add(running_var.range, exactly(eps)), rounds_once=True)
        centred = ranges.add(loosened(x.range), loosened(ranges.neg(running_mean.range)))
        return _affine(ranges.mul(centred, ranges.rsqrt(spread)), weight, bias), EMPTY, EMPTY, *reserve
    n = x.numel // max(x.shape[1], 1)
    result, centre, gain = _normalise(out, x, n, weight, bias, eps)
    updates = ((running_mean, centre), (running_var, variance(out, x.range, n, 1)))
    return result, centre, gain, *reserve, *(_blend(old.range, new, momentum) for old, new in updates if old)


@rule(aten._native_batch_norm_legit)
def batch_norm_with_or_without_statistics(out: Value, *args: Any) -> tuple[Range, ...]:
    x, weight, bias, *statistics, training, momentum, eps = args
    running_mean, running_var = statistics or (None, None)
    return batch_norm(out, x, weight, bias, running_mean, running_var, training, momentum, eps)


@rule(aten._batch_norm_with_update)
def batch_norm_in_training(out: Value, *args: Any) -> tuple[Range, ...]:
    x, weight, bias, running_mean, running_var, momentum, eps = args
    return batch_norm(out, x, weight, bias, running_mean, running_var, True, momentum, eps)


@rule(aten.batch_norm_stats)
def own_statistics(out: Value, x: Value, eps: float) -> tuple[Range, ...]:
    """The first step of `SyncBatchNorm`: this rank's mean and 1/sqrt(variance + eps)."""
    return _normalise(out, x, x.numel // max(x.shape[1], 1), None, None, eps)[1:]


@rule(aten.batch_norm_gather_stats, aten.batch_norm_gather_stats_with_counts, unbounded=True)
def gathered_statistics(out: Value, x: Value, means: Value, gains: Value, *args: Any) -> tuple[Range, ...]:
    """The same two for all ranks, and then the running statistics."""
    running_mean, running_var, _, eps, _ = args
    _, _, gain = _normalise(out, means, means.shape[0], None, None, eps)
    kept = [REALS] * bool(running_mean) + [NON_NEGATIVE] * bool(running_var)
    return tuple(from_operands(out, each).plus(each.nan, each.pos_inf) for each in (REALS, gain, *kept))


@rule(aten.batch_norm_elemt, aten.batch_norm_backward_reduce, aten.batch_norm_backward_elemt, unbounded=True)
def with_given_statistics(out: Value, *args: Any) -> Range:
    return from_operands(out)


def _blend(old: Range, new: Range, momentum: float) -> Range:
    return loosened(ranges.add(ranges.mul(old, exactly(1 - momentum)), ranges.mul(new, exactly(momentum))))


@rule(*GAIN_POSITIONS, unbounded=True)
def norm_backward(out: Value, *args: Any) -> Range:
    return from_operands(out)


@rule(aten._weight_norm_interface_backward, unbounded=True)
def weight_norm_backward(out: Value, gradient: Value, direction: Value, scale: Value, norms: Value, dim: int) -> Range:
    pole = fault(kinds.ZERO_DENOMINATOR, norms.range) if norms.range.zero else NOBODY
    return from_operands(out, blame=pole)
