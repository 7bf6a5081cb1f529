"""Set up the steps that led to a fault or a ruin: the snapshot to start from, the control, and what had changed."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from fxnan.findings import Attempt
from fxnan.runtime.diagnosis.rehearsal import Ending, Rehearsal, Unfit
from fxnan.runtime.history.course import WINDOW
from fxnan.runtime.history.history import History, Norms
from fxnan.runtime.history.past import Mark, PastBackward, PastStep, Tweak
from fxnan.runtime.history.trends import Trends
from fxnan.runtime.journal.batches import unwrapped_index
from fxnan.runtime.journal.models import names_in_running_code

_PROBES, _RUNS = 8, 8  # batches on which weights are compared; runs that the time must allow
_LEAST_STEPS, _MOST_STEPS, _MOST_FURTHER = 8, 192, 64
_STEEP = 1000.0  # times the gradient of the step before
_OUTSIZED = 8.0  # times the largest value of the ordinary batches
_MOST_POINTS = 64  # of an attempt's curve
Sizes = dict[int, float]


class Scene:
    """It can run steps only inside `Rehearsal.staged`, and must be made outside."""

    def __init__(self, rehearsal: Rehearsal, history: History) -> None:
        self.rehearsal, self.history, self.past, self.course = rehearsal, history, rehearsal.past, rehearsal.course
        self.name_of, self.trends = names_in_running_code(None), Trends(history)
        self.is_alone = not rehearsal.team.modules
        self.attempts: list[Attempt] = []
        self.around_update: Callable[[], Any] | None = None
        """The control's updates run in this context."""
        weights = self.past.trained()
        self._sizes_now = dict(zip(map(id, weights), Norms(weights).read(), strict=True))
        rehearsal.never_clears = self.agreed(self.trends.uncleared_since is not None)
        share = rehearsal.seconds / _RUNS / max(rehearsal.step_time, 1e-6)
        self._most_steps = int(min(max(share * 2 / 3, _LEAST_STEPS), _MOST_STEPS))
        self._probe_count = _PROBES if self._most_steps > 4 * _PROBES else _PROBES // 4
        own = self.past.healthy_mark(self.course)
        step = min(rehearsal.team.gather(own.step if own else 0))
        self._likely_mark = next((mark for mark in rehearsal.marks[::-1] if mark.step <= step), rehearsal.marks[0])

    def agreed(self, holds: bool) -> bool:
        """Tell whether it holds on any rank."""
        return any(self.rehearsal.team.gather(holds))

    def _batches_of(self, steps: Sequence[PastStep]) -> list[PastBackward]:
        """Give the first batch of each step that all ranks have kept. All are for the same loss."""
        firsts = {step.number: step.backwards[0] for step in steps if step.backwards}
        key = next(reversed(firsts.values())).key if firsts else None
        own = {step for step, first in firsts.items() if first.key == key and self.rehearsal.has_own_batch(first)}
        return [firsts[step] for step in sorted(set.intersection(*self.rehearsal.team.gather(own)))]

    @cached_property
    def latest_batches(self) -> list[PastBackward]:
        if not (batches := self._batches_of(self.rehearsal.steps)[-self._probe_count :]):
            raise Unfit("its batches could not be kept")
        return batches

    @cached_property
    def probes(self) -> list[PastBackward]:
        """These batches are ordinary, since healthy weights do well on them."""
        mark, count = self._likely_mark, self._probe_count
        earlier = self._batches_of([step for step in self.rehearsal.steps if step.number >= mark.step - WINDOW])
        batches = list(dict.fromkeys((*earlier[:count], *self.latest_batches)))
        pairs = zip(self.rehearsal.losses_at(mark, batches), batches, strict=True)
        finite = [(loss, batch) for loss, batch in pairs if self.course.floor <= loss < math.inf]
        if not finite:
            raise Unfit(f"the snapshot of step {mark.step} fails on every batch too")
        limit = max(self.course.best.loss, min(loss for loss, _ in finite)) + 2 * self.course.margin
        return [batch for loss, batch in finite if loss <= limit][-count:]

    @cached_property
    def _start(self) -> tuple[Mark, float]:
        """Choose the newest snapshot that does about as well on the probes as any. Later steps must have followed."""
        last = self.rehearsal.steps[-1].number
        marks = [mark for mark in self.rehearsal.marks if mark.step <= last - WINDOW // 2 or mark is self._likely_mark]
        losses = {mark: statistics.fmean(self.rehearsal.losses_at(mark, self.probes)) for mark in marks[-6:]}
        losses[self._likely_mark] = statistics.fmean(self.rehearsal.losses_at(self._likely_mark, self.probes))
        best = min(filter(math.isfinite, losses.values()))
        limit = min(self.rehearsal.team.gather(self.jump[0] if self.jump else math.inf))
        good = [mark for mark, loss in losses.items() if loss <= best + self.course.margin / 8]
        mark = max([mark for mark in good if mark.step < limit] or [self._likely_mark], key=lambda mark: mark.step)
        return mark, losses[mark]

    @property
    def mark(self) -> Mark:
        return self._start[0]

    @property
    def healthy_loss(self) -> float:
        return self._start[1]

    @cached_property
    def onset(self) -> int:
        found = self.course.onset(self.mark.step)
        return self.rehearsal.steps[-1].number if found is None else found

    @cached_property
    def steps(self) -> list[PastStep]:
        """These lead from the snapshot to the present. Of too many, those at the onset and the last are taken."""
        steps, most = [step for step in self.rehearsal.steps if step.number >= self.mark.step], self._most_steps
        if len(steps) > most:
            early = [step for step in steps[: -most // 2] if step.number >= self.onset - 2][: most // 2]
            steps = [*early, *steps[len(early) - most :]]
        return steps

    @cached_property
    def _spares(self) -> list[PastBackward]:
        """These batches may stand in for others."""
        steps = (step for step in self.rehearsal.steps if step.number >= self.mark.step - 4 * WINDOW)
        backwards = (backward for step in steps if step.number not in self.bad_steps for backward in step.backwards)
        return list(filter(self.rehearsal.has_own_batch, backwards))

    @cached_property
    def bad_steps(self) -> list[int]:
        """Healthy weights do far worse on the batches of these steps than on the others, or get a huge gradient."""
        usual = self.rehearsal.losses_at(self.mark, self.probes)
        limit = max(usual) + 2 * max(self.course.margin, max(usual) - min(usual))
        losses, floor, bad = self.course.losses, self.course.floor, []
        sizes = {step.number: max((part.gradients for part in step.backwards), default=0.0) for step in self.steps}
        steps = [step for before, step in itertools.pairwise(sizes) if sizes[step] > _STEEP * sizes[before] > 0]
        odd = [step.number for step in self.steps if any(self.outsized(part)[0] for part in step.backwards)]
        steep, large = ({step for own in self.rehearsal.team.gather(some) for step in own} for some in (steps, odd))
        for step in self.steps:
            if floor <= losses.get(step.number, math.nan) <= limit:
                bad += [step.number] if step.number in steep | large else []
            elif not self.agreed(not all(map(self.rehearsal.has_own_batch, step.backwards))):
                olds = self.rehearsal.losses_at(self.mark, step.backwards)
                is_ordinary = all(floor <= loss <= limit for loss in olds)
                bad += [] if is_ordinary and step.number not in large else [step.number]
        return bad

    @cached_property
    def _usual_peaks(self) -> list[float]:
        peaks = ([_row_peaks(data).max().item() for data in data_of(probe)] for probe in self.probes)
        return list(map(max, zip(*peaks, strict=False)))

    def outsized(self, backward: PastBackward) -> tuple[float, float, list[int]]:
        """Give the largest value that dwarfs the usual ones, or 0, with the usual size and the samples in question."""
        draw = backward.recording and backward.recording.draw
        indices = list(draw.indices) if draw and isinstance(draw.indices, list) else []
        peak, size, large = 0.0, 0.0, []
        for data, usual in zip(data_of(backward), self._usual_peaks, strict=False):
            if usual and (rows := _row_peaks(data)).max() > max(_OUTSIZED * usual, peak):
                peak, size, large = rows.max().item(), usual, (rows > 2 * usual).tolist()
        if peak and draw and draw.collate and len(large) == len(indices):
            indices = list(itertools.compress(indices, large))
        dataset = draw and draw.dataset and draw.dataset()
        return peak, size, [unwrapped_index(dataset, index) for index in indices if isinstance(index, int)]

    def _further(self, count: int) -> Iterator[PastStep]:
        """Give more steps like the last whole one, on batches that have been kept."""
        last = next(step for step in reversed(self.steps) if step.updates)
        for number in range(self.steps[-1].number + 1, self.steps[-1].number + 1 + count):
            parts = [replace(part) if isinstance(part, PastBackward) else part for part in last.parts]
            yield PastStep(number, parts)

    def run(self, change: Tweak, further: int | None = None, around_update: Any = None) -> Ending:
        """A remedy must also hold for some further steps, so that it is not one which only puts the fault off."""
        if 2 * sum(bool(step.updates) for step in self.steps) < len(self.steps):
            raise Unfit("fxnan cannot repeat the way in which the script updates its weights")
        further = min(self._most_steps // 2, _MOST_FURTHER) if further is None else further
        steps = self.rehearsal.with_batches([*self.steps, *self._further(further)], self._spares)
        options = {} if around_update is None else {"around_update": around_update}
        return self.rehearsal.run(self.mark, steps, self.probes, change, **options)

    @cached_property
    def control(self) -> Ending:
        return self.run(Tweak(), 0, self.around_update)

    @property
    def is_repeated(self) -> bool:
        """Tell whether the steps go wrong again when nothing is changed."""
        return not self.is_near(self.control.loss, 1 / 2)

    def is_near(self, loss: float, share: float) -> bool:
        """A loss that runs away downwards is not near either."""
        return self.course.floor <= loss <= self.healthy_loss + share * self.course.margin

    def attempt(self, remedy: str, change: Tweak, ending: Ending | None = None) -> Attempt:
        """Run the steps with the change, unless that has given the `ending` already."""
        ending = ending or self.run(change)
        harm, excess = self.control.loss - self.healthy_loss, ending.loss - self.healthy_loss
        stride = math.ceil(len(ending.losses) / _MOST_POINTS) or 1
        numbers = [
            *(step.number for step in self.steps),
            *itertools.islice(itertools.count(self.steps[-1].number + 1), _MOST_FURTHER),
        ]
        points = [pair for pair in zip(numbers, ending.losses, strict=False) if pair[0] not in change.left_out]
        return Attempt(
            remedy=remedy,
            helped=self.is_near(ending.loss, 1 / 4) or (self.is_near(ending.loss, 1) and not harm < 4 * excess),
            first_step=self.mark.step,
            steps=len(self.steps),
            further_steps=max(len(ending.losses) - len(self.steps), 0),
            loss=ending.loss,
            control_loss=self.control.loss,
            curve=tuple(points[::-stride][::-1]),
        )

    @cached_property
    def _sizes(self) -> list[tuple[int, Sizes]]:
        """The weights had these norms before these steps."""
        by_step: dict[int, Sizes] = {}
        for sample in (sample for series in self.history.of("weights") for sample in series.recent):
            by_step.setdefault(sample.step + 1, {}).update(zip(sample.owners, sample.parts, strict=True))
        by_step |= dict(self.past.leaps)
        known = {step.number for step in self.rehearsal.steps}
        found = sorted(pair for pair in by_step.items() if pair[0] in known and pair[0] >= self._likely_mark.step)
        return [*found, (self.history.step, self._sizes_now)]

    def _gains(self, before: Sizes, after: Sizes) -> dict[int, float]:
        floor = math.hypot(*filter(math.isfinite, before.values())) / math.sqrt(len(before) or 1) / 4 or 1.0
        gains = ((key, after[key] / max(before[key], floor)) for key in before.keys() & after.keys())
        return {key: math.inf if math.isnan(gain) else gain for key, gain in gains if math.isfinite(before[key])}

    @cached_property
    def jump(self) -> tuple[int, torch.Tensor, float, float] | None:
        """By this step, one weight alone has leapt from the first norm to the second."""
        for (_, before), (step, after) in itertools.pairwise(self._sizes):
            gains = sorted(((gain, key) for key, gain in self._gains(before, after).items()), reverse=True)
            if gains and gains[0][0] >= 8 and (len(gains) == 1 or gains[1][0] < 2):
                key = gains[0][1]
                if key in self.past.weights and (weight := self.past.weights[key]()) is not None:
                    return step, weight, before[key], after[key]
        return None

    @cached_property
    def has_grown(self) -> bool:
        """Tell whether the loss had left its level, or a weight has grown by half within the last few steps."""
        recent = [sizes for step, sizes in self._sizes[:-1] if step >= self.history.step - WINDOW // 2]
        gains = self._gains(recent[0], self._sizes_now).values() if recent else ()
        has_risen = (
            statistics.median(list(self.course.losses.values())[-3:]) > self.course.best.loss + self.course.margin
        )
        return self.agreed(has_risen or max(gains, default=1) > 1.5 or self.jump is not None)


def data_of(backward: PastBackward) -> list[torch.Tensor]:
    copies = () if backward.recording is None else backward.recording.data.values()
    return [data for copy in copies if (data := copy.tensor()).is_floating_point() and data.dim() and data.numel()]


def _row_peaks(data: torch.Tensor) -> torch.Tensor:
    return data.nan_to_num(0, 0, 0).abs().reshape(len(data), -1).amax(1)
