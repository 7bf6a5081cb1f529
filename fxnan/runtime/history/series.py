"""Keep one measure over a whole run, in a fixed amount of memory."""

import math
import statistics
from array import array
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_RECENT, _SPREAD = 64, 128  # samples


class Sample(NamedTuple):
    step: int
    total: float
    parts: Sequence[float] = ()
    owners: Sequence[int] = ()
    """Each part belongs to the weight or the module with this id."""


class Series:
    """It has each of the last samples, and some that are spread evenly over the time before."""

    def __init__(self, least: float = 0.0) -> None:
        """Below `least`, a size is too small for growth from there to mean anything."""
        self._least = least
        self.recent: deque[Sample] = deque(maxlen=_RECENT)
        self.count = 0
        self.start = 0.0
        """It had this size at the start, or at the first sample that was not 0."""
        self._spread: list[Sample] = []
        self._stride = 1
        self.undone: list[Sample] = []

    def add(self, step: int, total: float, parts: Sequence[float] = (), owners: Sequence[int] = ()) -> None:
        if self.recent and self.recent[-1].owners == owners:
            owners = self.recent[-1].owners
        self.recent.append(sample := Sample(step, total, array("f", parts) if parts else (), owners))
        if not self.start and math.isfinite(total):
            self.start = max(abs(total), self._least)
        if not self.count % self._stride:
            self._spread.append(sample)
            if len(self._spread) > _SPREAD:
                self._spread, self._stride = self._spread[::2], 2 * self._stride
        self.count += 1

    @property
    def spread(self) -> list[Sample]:
        return [sample for sample in self._spread if not math.isnan(sample.total)]

    @property
    def samples(self) -> list[Sample]:
        """These are all that are known and are not NaN, and the oldest comes first."""
        older = (sample for sample in self._spread if sample.step < self.recent[0].step)
        return [sample for sample in (*older, *self.recent) if not math.isnan(sample.total)]

    def set_aside(self, first: int) -> None:
        """Have the samples from this step on count no more, since a skip or a rewind has undone them."""
        samples, newest = self.samples, self.recent[-1]
        kept = [sample for sample in samples if sample.step < first] or samples[:1] or [newest]
        self.undone = [*self.undone, *(sample for sample in samples if sample.step > kept[-1].step)][-4 * _SPREAD :]
        self._spread = [sample for sample in self._spread if sample.step <= kept[-1].step]
        self.recent, self.count = deque(kept, _RECENT), min(self.count, len(kept))

    def usual(self) -> float:
        """Give the size that a healthy run hardly exceeds, which is that at the start or one that it has long kept."""
        sizes = sorted(abs(sample.total) for sample in self.spread)
        return max(self.start, sizes[len(sizes) // 4] if sizes else 0.0)

    def has_leapt_from_calm(self, step: int, factor: float) -> bool:
        sizes = [abs(sample.total) for sample in self.recent] if self.has_leapt(step, factor) else []
        return len(sizes) > 8 and sizes[-2] <= 3 * statistics.median(sizes[-9:-1])

    def has_leapt(self, step: int, factor: float) -> bool:
        """Tell whether its last sample is of this step, and far above the few before."""
        recent = self.recent
        if len(recent) < 2 or recent[-1].step != step or not abs(recent[-1].total) > factor * abs(recent[-2].total):
            return False
        return abs(recent[-1].total) > factor * statistics.median(abs(sample.total) for sample in list(recent)[:-1])
