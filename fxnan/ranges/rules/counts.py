"""Histograms, and reductions over segments."""

from typing import Any

from fxnan import kinds
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import loosened, spoiled_by
from fxnan.ranges.evaluate import from_operands
from fxnan.ranges.range import NOBODY, ONE, REALS, ZERO, Range, between, exactly, fault, join
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.value import Value


def _counts(x: Value, weights: Value | None = None) -> Range:
    return between(0.0, x.numel, 1.0) if weights is None else ranges.total(join(weights.range, ZERO), x.numel)


@rule(aten.histc, saturates=True)
def histc(out: Value, x: Value, *args: Any) -> Range:
    return _counts(x)


@rule(aten.hash_tensor, saturates=True)
def hash_tensor(out: Value, *args: Any, **kwargs: Any) -> Range:
    return REALS


@rule(aten.bincount)
def bincount(out: Value, x: Value, weights: Value | None = None, minlength: int = 0) -> Range:
    return _counts(x, weights)


@rule(aten.histogram, aten._histogramdd_from_bin_tensors, aten._histogramdd_from_bin_cts)
def histogram(
    out: Value, x: Value, *args: Any, weight: Value | None = None, density: bool = False, **kwargs: Any
) -> tuple[Range, Range]:
    """A density divides by the total, which is 0 if nothing falls into the bins."""
    counts = _counts(x, weight)
    pole = fault(kinds.ZERO_DENOMINATOR, counts)
    edges = from_operands(out)
    return spoiled_by(REALS, counts).plus(pole, pole, pole) if density else counts, edges


@rule(aten.segment_reduce)
def segment_reduce(out: Value, x: Value, reduce: str, initial: float | None = None, **kwargs: Any) -> Range:
    """Without an `initial`, an empty segment gives NaN for a mean and an infinity for an extreme."""
    lengths, start = kwargs.get("lengths"), exactly(initial) if initial is not None else None
    is_full = start is not None or (lengths is not None and lengths.range.low > 0)
    empty = NOBODY if is_full else fault(kinds.EMPTY_MEAN, ZERO)
    terms = join(x.range, start or ZERO)
    if reduce in ("max", "min"):
        return terms.plus(NOBODY, empty, empty)
    if reduce == "prod":
        return ranges.product(join(terms, ONE), x.numel + 1)
    summed = loosened(ranges.total(join(terms, ZERO), x.numel + 1))
    return summed if reduce == "sum" else summed.with_finite(between(summed.low, summed.high)).plus(nan=empty)


@rule(aten._segment_reduce_backward, unbounded=True)
def segment_reduce_backward(out: Value, gradient: Value, result: Value, x: Value, *args: Any, **kwargs: Any) -> Range:
    return spoiled_by(REALS, gradient.range, x.range)
