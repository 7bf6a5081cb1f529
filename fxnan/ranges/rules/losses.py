"""Losses that check their domain, divide by a count, or differ from their decomposition. The others are decomposed."""

from typing import Any

import torch

from fxnan import kinds
from fxnan.graph.refusals import BCE
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import ANYTHING, loosened
from fxnan.ranges.evaluate import from_operands
from fxnan.ranges.range import EMPTY, INF, NOBODY, ONE, REALS, ZERO, Range, between, fault, join, stored
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.relations import elementwise
from fxnan.ranges.rules.transcendental import log1p
from fxnan.ranges.value import Value

_NONE, _MEAN = 0, 1


def _reduced(terms: Range, reduction: int, count: int) -> Range:
    return terms if reduction == _NONE else (ranges.mean if reduction == _MEAN else ranges.total)(terms, count)


def _weighted(x: Range, weight: Value | None) -> Range:
    return x if weight is None else loosened(ranges.mul(x, weight.range))


@rule(aten.binary_cross_entropy, saturates=True)
def binary_cross_entropy(out: Value, x: Value, y: Value, weight: Value | None = None, reduction: int = _MEAN) -> Range:
    """The kernel clamps each log at -100."""
    blame = x.range.blame | y.range.blame
    blame = frozenset(hazard for hazard in blame if not hazard.deliberate)
    for argument in (x.range, y.range):
        if argument.low < BCE.low or argument.high > BCE.high or any(hazard.deliberate for hazard in argument.inf):
            blame |= fault(BCE.kind, argument)
    terms = _weighted(between(0.0, 100.001)._replace(dtype=out.dtype), weight).plus(nan=blame)
    return _reduced(terms, reduction, x.numel)


@rule(aten.binary_cross_entropy_backward)
def binary_cross_entropy_backward(
    out: Value, gradient: Value, x: Value, y: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Range:
    """gradient * (x - y) / max(x * (1 - x), 1e-12)"""
    spread = ranges.mul(x.range.within(0.0, 1.0), ranges.sub(ONE, x.range.within(0.0, 1.0)))
    steepest = 1.001 / max(spread.low, 1e-12)
    slope = between(-steepest, steepest).plus(nan=x.range.nan | y.range.nan)
    if out.dtype == torch.float16 and stored(spread, out.dtype).zero:  # which has no 1e-12
        slope = slope.plus(*[fault(kinds.ZERO_DENOMINATOR, spread)] * 3)
    return _weighted(ranges.mul(gradient.range, slope), weight)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    out: Value, x: Value, labels: Value, weight: Value | None, reduction: int, ignore_index: int
) -> tuple[Range, Range]:
    """The loss, and the total weight of the labels that count."""
    picked = _picked(x, labels)
    terms = _weighted(ranges.neg(picked), weight)
    each = (ONE if weight is None else weight.range)._replace(dtype=out.dtype)
    counted = ranges.total(join(each, ZERO), labels.numel)
    if reduction == _NONE:
        return join(terms, ZERO) if labels.range.holds(ignore_index) else terms, counted
    if not each.zero and each.low > 0 and _some_label_counts(labels, ignore_index):
        counted = counted.within(low=each.low)
    if reduction != _MEAN:
        return ranges.total(join(terms, ZERO), labels.numel), counted
    average = ranges.neg(picked)  # if no weight is negative
    average = average.with_finite(between(average.low, average.high)) if each.low >= 0 else ranges.div(terms, counted)
    nan = ranges.total(terms, 2).nan | each.blame | (fault(kinds.EMPTY_MEAN, counted) if counted.zero else NOBODY)
    return loosened(average, labels.numel + 4).plus(nan=nan), counted


def _picked(x: Value, labels: Value) -> Range:
    """Fixed labels never pick what a fixed mask hides, as with the diagonal of a contrastive loss."""
    if not (x.range.neg_inf and x.patterned and labels.constant is not None and len(x.shape) > 1):
        return x.range
    places = labels.constant.long().clamp(0, x.shape[1] - 1).unsqueeze(1)
    is_finite = (elementwise.bounds(x)[0] > -INF).expand(x.shape).gather(1, places)
    return x.range._replace(neg_inf=NOBODY) if bool(is_finite.all()) else x.range


def _some_label_counts(labels: Value, ignore_index: int) -> bool:
    if not labels.numel or not labels.range.holds(ignore_index):
        return bool(labels.numel)
    if any(not any(case.holds(ignore_index) for case in fact.cases) for fact in labels.some):
        return True
    low, high = elementwise.bounds(labels)
    return bool(((low > ignore_index) | (high < ignore_index)).any())


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    out: Value, gradient: Value, x: Value, labels: Value, weight: Value | None, reduction: int, _: Any, counted: Value
) -> Range:
    """The total weight divides only where a label counts, so without class weights it is at least 1 there."""
    scale = ONE if reduction != _MEAN else counted.range if weight else counted.range.within(low=1.0)
    picked = EMPTY if scale.is_empty else loosened(_weighted(ranges.div(ranges.neg(gradient.range), scale), weight))
    return join(picked, ZERO)


@rule(aten.smooth_l1_loss_backward, aten.huber_loss_backward)
def clipped_backward(out: Value, gradient: Value, x: Value, y: Value, reduction: int, width: float) -> Range:
    """The slope is clipped at an infinite difference too. The kernels pass a NaN on, unlike the decompositions."""
    most = (
        1.01
        * (width if out.op == "aten::huber_loss_backward" else 1.0)
        / (max(x.numel, 1) if reduction == _MEAN else 1)
    )
    slope = between(-most, most).plus(nan=ranges.sub(x.range, y.range).nan)
    return loosened(ranges.mul(gradient.range, slope))


def _odds(out: Value, x: Value, y: Value) -> Range:
    """exp(-x * y), which the soft margin kernels form in the result's own dtype."""
    return ranges.exp(stored(ranges.neg(ranges.mul(x.range, y.range)), out.dtype, assume_finite=True))


@rule(aten.soft_margin_loss)
def soft_margin(out: Value, x: Value, y: Value, reduction: int = _MEAN) -> Range:
    terms = loosened(log1p(_odds(out, x, y)))
    return _reduced(terms, reduction, x.numel)


@rule(aten.soft_margin_loss_backward)
def soft_margin_backward(out: Value, gradient: Value, x: Value, y: Value, reduction: int) -> Range:
    """The kernel forms z / (1 + z), which is NaN once z overflows."""
    z = _odds(out, x, y)
    scaled = ranges.mul(ranges.mul(y.range, z), gradient.range)
    early = (
        fault(kinds.EXP_OVERFLOW, x.range) if y.range.magnitude * z.magnitude > torch.finfo(out.dtype).max else NOBODY
    )
    size = 1.01 * gradient.range.magnitude * y.range.magnitude
    return ranges.spoiled_by(between(-size, size), scaled).plus(early, early, early)


@rule(*(f"torch_nn::_linear_cross_entropy_batch_chunked{way}" for way in ("", "_no_reduction")), unbounded=True)
def linear_cross_entropy(out: Value, *args: Any) -> Range:
    result = from_operands(out)
    if "mean" not in args:
        return result
    labels, weight, ignore_index = args[2], args[4], args[6]
    counts = _some_label_counts(labels, ignore_index) and (weight is None or weight.range.low > 0)
    return result if counts else result.plus(*[fault(kinds.EMPTY_MEAN, ZERO)] * 3)


@rule(aten.multi_margin_loss_backward, aten.multilabel_margin_loss_backward, unbounded=True)
def margin_backward(out: Value, *args: Any) -> Range:
    return from_operands(out)


@rule(aten._ctc_loss, scratch=(1,))
def ctc_loss(out: Value, log_probs: Value, labels: Value, frames: Any, lengths: Any, *args: Any) -> tuple[Range, Range]:
    """A transcript of n equal labels needs 2n - 1 frames."""
    if isinstance(frames, Value):
        fits, available = frames.range.low >= 2 * lengths.range.high - 1, frames.range
    else:
        fits = all(have >= 2 * need - 1 for have, need in zip(frames, lengths, strict=True))
        available = between(min(frames), max(frames))
    x, steps = log_probs.range, log_probs.shape[0]
    size = 1.01 * steps * (x.magnitude + 2)
    impossible = NOBODY if fits else fault(kinds.NO_ALIGNMENT, available)
    loss = ranges.spoiled_by(between(-size, size), x._replace(neg_inf=NOBODY))
    return loss.plus(pos_inf=impossible | x.neg_inf), ANYTHING


@rule(aten._cudnn_ctc_loss, aten.miopen_ctc_loss)
def ctc_loss_and_gradient(out: Value, *args: Any) -> tuple[Range, Range]:
    """The gradient is that of each frame's shares, and means nothing for an impossible transcript."""
    loss, _ = ctc_loss(out, *args)
    return loss, ranges.spoiled_by(REALS, loss._replace(pos_inf=NOBODY) if args[-1] else loss)


@rule(aten._use_cudnn_ctc_loss, aten._use_miopen_ctc_loss, saturates=True)
def chooses_a_kernel(out: Value, *args: Any) -> Range:
    return between(0.0, 1.0, 1.0)


@rule(aten._ctc_loss_backward, unbounded=True)
def ctc_loss_backward(out: Value, gradient: Value, log_probs: Value, *args: Any) -> Range:
    """With `zero_infinity`, an impossible transcript gets a gradient of 0."""
    loss = args[3].range._replace(pos_inf=NOBODY) if out.argument(8, "zero_infinity") else args[3].range
    return ranges.spoiled_by(REALS, gradient.range, log_probs.range, ranges.exp(log_probs.range), loss)
