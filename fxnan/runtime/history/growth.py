"""Find growth in a series: that which has led to a fault, and that which is going to."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from fxnan.runtime.history.series import Sample, Series

_STIRRED = 3.0  # times the calm size
_SUDDEN = 8.0  # times the gain before; one leap says nothing about the next step
_LARGEST_NORM = 1.8e19


class Rise(NamedTuple):
    """Holds the end of a series, from the last sample at which it was calm."""

    samples: Sequence[Sample]
    factor: float
    """Its greatest size exceeds the usual one by this factor."""

    @property
    def onset(self) -> int:
        return self.samples[min(1, len(self.samples) - 1)].step

    @property
    def peak(self) -> float:
        return max(abs(sample.total) for sample in self.samples)

    def leader(self) -> int | None:
        """Give the id of the part that was first to grow. One that was all but 0 does not lead just for that."""
        calm = self.samples[0]
        later = [sample for sample in self.samples[1:] if sample.owners == calm.owners]
        if not (calm.parts and later):
            return None
        grown = next((sample for sample in later if sample.total > 10 * calm.total), later[-1])
        floor = calm.total / math.sqrt(len(calm.parts)) or 1.0
        gains = (after / (before + floor) for before, after in zip(calm.parts, grown.parts, strict=True))
        return max(zip(gains, calm.owners, strict=True))[1]


def rise_of(series: Series, *, is_finite: bool = False) -> Rise | None:
    """An infinite sample may be the fault itself, and counts only as a sequel, unless what it measures `is_finite`."""
    samples, usual = series.samples, series.usual()
    if not samples or not usual:
        return None
    sizes = [abs(sample.total) for sample in samples]
    calm = min(usual, max(sizes[0] if len(sizes) < 8 else 0.0, sorted(sizes)[len(sizes) // 2]) or usual)
    first = max((at for at, size in enumerate(sizes[:-1]) if size <= _STIRRED * calm), default=0)
    factor = max(filter(math.isfinite, sizes[first:]), default=usual) / usual
    if not math.isfinite(sizes[-1]):
        factor = math.inf if is_finite else min(factor, 1e19) ** 2
    return Rise(samples[first:], factor)


def pace_of(series: Series, *, least_factor: float, least_gain: float) -> float | None:
    """Give the logarithm of the growth in a step, if the series is far above its usual size and rises without slowing.

    It is looked at in blocks of 1, 4 and 16 samples, and as a whole. Each block must gain on the one before.
    """
    last = abs(series.recent[-1].total)
    if not last > least_factor * series.start or last <= least_factor * series.usual():
        return None
    recent, spread = [sample for sample in series.recent if not math.isnan(sample.total)], series.spread
    for samples, width in ((recent, 1), (recent, 4), (recent, 16), (spread, len(spread) // 6)):
        count = 3 if width == 1 else 4
        if width and len(samples) >= count * width:
            ends = range(len(samples) - (count - 1) * width, len(samples) + 1, width)
            blocks = [samples[end - width : end] for end in ends]
            levels = [statistics.median(_logarithm(sample.total) for sample in block) for block in blocks]
            gains = [b - a for a, b in itertools.pairwise(levels)]
            is_steady = gains[-1] <= _SUDDEN * gains[-2] if width == 1 else gains[-1] >= 0.75 * gains[0]
            is_high = levels[-1] > math.log(least_factor * series.usual())
            if is_high and min(gains) >= math.log(least_gain) and is_steady:
                return gains[-1] / max(blocks[-1][-1].step - blocks[-2][-1].step, 1)
    return None


def steps_until(limit: float, series: Series, pace: float) -> int:
    return max(math.ceil((math.log(limit) - _logarithm(series.recent[-1].total)) / pace), 1)


def _logarithm(size: float) -> float:
    return math.log(_LARGEST_NORM if math.isinf(size) else max(abs(size), 1e-38))
