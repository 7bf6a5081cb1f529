"""Tell from a run's losses which level was healthy, and whether the run has left it for good."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WINDOW = 16  # steps


class Level(NamedTuple):
    """The losses of some steps lay around this value, with this scatter."""

    loss: float
    scatter: float

    @staticmethod
    def of(losses: Sequence[float]) -> "Level":
        middle = statistics.median(losses)
        return Level(middle, statistics.median(abs(loss - middle) for loss in losses))


class Course(NamedTuple):
    losses: Mapping[int, float]
    """Each of the last steps had this loss."""
    start: float
    best: Level
    """This is the lowest level that has followed a snapshot."""

    @staticmethod
    def average(courses: Sequence["Course"]) -> "Course":
        """Give the course that all ranks have in common."""
        steps = sorted(set.intersection(*(set(course.losses) for course in courses)))
        losses = {step: statistics.fmean(course.losses[step] for course in courses) for step in steps}
        best = Level(*map(statistics.fmean, zip(*(course.best for course in courses), strict=True)))
        return Course(losses, statistics.fmean(course.start for course in courses), best)

    @property
    def progress(self) -> float:
        return max(self.start - self.best.loss, 0.0)

    @property
    def margin(self) -> float:
        """A loss that is so much above the best one is no longer near it.

        That is a quarter of all that the run has gained, or less if the loss has fallen by orders of magnitude.
        """
        best, progress = self.best.loss, self.progress
        tenfold = max(9 * best, progress / 100) if best > 0 else math.inf
        return max(0.3 * abs(best), min(progress / 4, tenfold), 2 * self.best.scatter, 1e-12)

    @property
    def floor(self) -> float:
        """A loss below this is absurd, and no better for it."""
        return -100 * max(abs(self.best.loss), abs(self.start), 1)

    def is_healthy(self, loss: float) -> bool:
        return loss <= self.best.loss + self.margin / 6

    def recent(self, width: int, count: int) -> list[float]:
        """Give the median loss of each of the last windows, or nothing if the steps are too few."""
        losses = list(self.losses.values())[-width * count :]
        starts = range(0, width * count, width) if len(losses) == width * count else ()
        return [statistics.median(losses[start : start + width]) for start in starts]

    def is_ruined(self, width: int, count: int = 3) -> bool:
        """Tell whether the loss has been high in each of the last windows, and will not be back as fast as it left."""
        has_trained = self.progress > abs(self.start) / 10
        margin = self.margin if has_trained else max(self.margin, 2 * abs(self.best.loss))
        excess = [(level - self.best.loss) / margin for level in self.recent(width, count)]
        if not excess or min(excess) <= 1:
            return False
        pace = math.log(excess[-2] / excess[-1]) if count > 1 else 0.0
        return count * pace < math.log(excess[-1])

    def onset(self, since: int) -> int | None:
        """Give the step at which the loss left its level, if it has not come back."""
        steps, limit = [step for step in self.losses if step >= since], self.best.loss + self.margin
        for at, step in enumerate(steps):
            after = [self.losses[later] for later in steps[at : at + WINDOW]]
            if self.losses[step] > limit and statistics.median(after) > limit and max(after[:3]) > limit:
                return step
        return None
