"""Losses that check their domain or divide by a count. The others are decomposed."""

from typing import Any

import torch

from fxnan import kinds
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import loosened
from fxnan.ranges.range import EMPTY, NOBODY, ONE, ZERO, Range, between, fault, join
from fxnan.ranges.registry import rule
from fxnan.ranges.relations import elementwise
from fxnan.ranges.value import Value

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


def _weighted(x: Range, weight: Value | None) -> Range:
    return x if weight is None else loosened(ranges.mul(x, weight.range))


@rule(aten.binary_cross_entropy, saturates=True)
def binary_cross_entropy(out: Value, x: Value, y: Value, weight: Value | None = None, reduction: int = _MEAN) -> Range:
    """The kernel clamps each log at -100."""
    blame = x.range.blame | y.range.blame
    blame = frozenset(hazard for hazard in blame if not hazard.deliberate)
    for argument in (x.range, y.range):
        if argument.low < 0 or argument.high > 1 or any(hazard.deliberate for hazard in argument.inf):
            blame |= fault(kinds.BCE_DOMAIN, argument)
    terms = _weighted(between(0.0, 100.001)._replace(dtype=out.dtype), weight).plus(nan=blame)
    return terms if reduction == _NONE else (ranges.mean if reduction == _MEAN else ranges.total)(terms, x.numel)


@rule(aten.binary_cross_entropy_backward)
def binary_cross_entropy_backward(
    out: Value, gradient: Value, x: Value, y: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Range:
    """gradient * (x - y) / max(x * (1 - x), 1e-12)"""
    spread = ranges.mul(x.range.within(0.0, 1.0), ranges.sub(ONE, x.range.within(0.0, 1.0)))
    steepest = 1.001 / max(spread.low, 1e-12)
    slope = between(-steepest, steepest).plus(nan=x.range.nan | y.range.nan)
    return _weighted(ranges.mul(gradient.range, slope), weight)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    out: Value, x: Value, labels: Value, weight: Value | None, reduction: int, ignore_index: int
) -> tuple[Range, Range]:
    """The loss, and the total weight of the labels that count."""
    terms = _weighted(ranges.neg(x.range), weight)
    each = (ONE if weight is None else weight.range)._replace(dtype=out.dtype)
    counted = ranges.total(join(each, ZERO), labels.numel)
    if reduction == _NONE:
        return join(terms, ZERO) if labels.range.holds(ignore_index) else terms, counted
    if not each.zero and each.low > 0 and _some_label_counts(labels, ignore_index):
        counted = counted.within(low=each.low)
    if reduction != _MEAN:
        return ranges.total(join(terms, ZERO), labels.numel), counted
    average = ranges.neg(x.range)  # of the picked elements, if no weight is negative
    average = average.with_finite(between(average.low, average.high)) if each.low >= 0 else ranges.div(terms, counted)
    nan = ranges.total(terms, 2).nan | each.blame | (fault(kinds.EMPTY_MEAN, counted) if counted.zero else NOBODY)
    return loosened(average, labels.numel + 4).plus(nan=nan), counted


def _some_label_counts(labels: Value, ignore_index: int) -> bool:
    if not labels.numel or not labels.range.holds(ignore_index):
        return bool(labels.numel)
    everywhere = set(range(len(labels.shape)))
    if any(not any(case.holds(ignore_index) for case in fact.cases) for fact in labels.some):
        return True
    return elementwise.each_row_has(labels, everywhere, lambda low, high: (low > ignore_index) | (high < ignore_index))


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    out: Value, gradient: Value, x: Value, labels: Value, weight: Value | None, reduction: int, _: Any, counted: Value
) -> Range:
    """The total weight divides only where a label counts, so without class weights it is at least 1 there."""
    scale = ONE if reduction != _MEAN else counted.range if weight else counted.range.within(low=1.0)
    picked = EMPTY if scale.is_empty else loosened(_weighted(ranges.div(ranges.neg(gradient.range), scale), weight))
    return join(picked, ZERO)
