"""Keep the recent past of a model: a few snapshots at growing distances, and its last steps with their batches."""

import itertools
import math
import statistics
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch.tensors import state_of
from fxnan._torch.weak import Ref, still_alive
from fxnan.runtime.history.course import WINDOW, Course, Level
from fxnan.runtime.journal.recording import LossRecorder, RecordedLoss
from fxnan.runtime.state.checkpoint import Checkpoint, size_of, stand_in, state_tensors
from fxnan.runtime.state.snapshot import is_plain

_MOST_STEPS, _MOST_RECORDINGS, _MOST_PARTS = 512, 256, 512
_SMALL_STATE, _LEAST_FOR_BATCHES = 2**23, 2**26  # bytes
LEAST_COPIES = 4
"""There must be room for two snapshots, and for the present state and its gradients while a remedy is tried."""


@dataclass(frozen=True)
class Tweak:
    """A remedy makes this difference to the steps. Those fields that `can_be_imposed` need no edit of the script."""

    rate: float = math.inf
    groups: frozenset[tuple[int, int]] = frozenset()
    """The rate of these groups is capped, or that of all. Each stands as its optimizer's number and its own."""
    is_floored: bool = False
    """No rate may fall below 0."""
    limit: float = math.inf
    """The gradients are clipped to this norm."""
    left_out: frozenset[int] = frozenset()
    has_fresh_state: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    clears: bool = False
    dtype: torch.dtype | None = None
    """The weights that are in float16 get this dtype."""
    data: Callable[[torch.Tensor], torch.Tensor] | None = None

    @property
    def can_be_imposed(self) -> bool:
        return not (self.clears or self.dtype or self.data)

    @property
    def is_a_cap(self) -> bool:
        return bool(self.is_floored or self.settings) or min(self.rate, self.limit) < math.inf

    def on_top_of(self, old: "Tweak") -> "Tweak":
        """Give the caps of both together."""
        rate, groups = min((self.rate, self.groups), (old.rate, old.groups), key=lambda pair: pair[0])
        is_floored, settings = self.is_floored or old.is_floored, {**old.settings, **self.settings}
        return Tweak(rate, groups, is_floored, min(self.limit, old.limit), settings=settings)

    def rate_for(self, rate: float, group: tuple[int, int]) -> float:
        rate = rate if not self.is_floored or rate >= 0 else 0.0
        return min(rate, self.rate) if not self.groups or group in self.groups else rate


@dataclass(slots=True, eq=False)
class PastBackward:
    key: Hashable
    """It tells this loss from those of other lines."""
    loss: float
    gradients: float
    is_fresh: bool
    weights: int
    """So many of the weights had begun to train."""
    recording: RecordedLoss | None


class PastUpdate(NamedTuple):
    optimizer: int | None
    """This is its number, or None for a plain step that the script takes by hand."""
    settings: list[dict[str, Any]]
    limit: float = math.inf
    value_limit: float = math.inf
    """The script has clipped the gradients to that norm, and each element to this size."""


@dataclass(slots=True, eq=False)
class PastStep:
    number: int
    parts: list[PastBackward | PastUpdate]
    time: float = 0.0

    @property
    def backwards(self) -> list[PastBackward]:
        return [part for part in self.parts if isinstance(part, PastBackward)]

    @property
    def updates(self) -> list[PastUpdate]:
        return [part for part in self.parts if isinstance(part, PastUpdate)]

    def rates(self) -> dict[tuple[int, int], float]:
        groups = ((update, *pair) for update in self.updates for pair in enumerate(update.settings))
        rates = (((update.optimizer or 0, number), group.get("lr")) for update, number, group in groups)
        return {group: float(rate) for group, rate in rates if rate is not None}

    @property
    def rate(self) -> float:
        return max(self.rates().values(), default=0.0)


@dataclass(eq=False)
class Mark:
    """This is the snapshot from before a step. It gets its level once later steps have shown it."""

    step: int
    checkpoint: Checkpoint
    level: Level | None = None
    rate: float = 0.0
    top_rate: float = 0.0
    """The run had that learning rate at the time, and had never had a higher one than this."""


class Past:
    def __init__(self, room: int, folder: Path | None) -> None:
        """It may take so many bytes. Snapshots that do not fit go to the folder, if there is one."""
        self._room, self._folder, self._spills = room, folder, False
        self.obstacle = ""
        """For this reason nothing is kept."""
        self.steps: deque[PastStep] = deque(maxlen=_MOST_STEPS)
        self.losses: dict[int, float] = {}
        self.marks: list[Mark] = []
        self.weights: dict[int, Ref[torch.Tensor]] = {}
        self.copies: dict[int, Ref[torch.Tensor]] = {}
        """These follow the weights, as their averages do."""
        self.rebound: dict[int, Ref[torch.Tensor]] = {}
        """The weight with each id has this average, which is made anew at each step."""
        self.optimizers: list[tuple[Ref[Optimizer], int]] = []
        """Each stands with the id of its state, which changes when one is loaded."""
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.scaler: Callable[[], Any] = lambda: None
        self.recorder = LossRecorder(self.weights)
        self.start = math.nan
        self.best: Level | None = None
        self.loaded_at = self.written_at = self.tried_at = -math.inf
        """At these steps an optimizer came with a state, the script wrote to a weight, and remedies were tried."""
        self.leaps: deque[tuple[int, dict[int, float]]] = deque(maxlen=WINDOW)
        """At these steps the loss leapt or the script had written to a weight, and the weights had these norms."""
        self.guessed_at: deque[int] = deque(maxlen=WINDOW // 2)
        """At these steps the model last ran without being trained, as it does for its own targets."""
        self.is_worried = self.is_ruined = False
        """The losses look like a ruin, which is still to be checked; and one has been reported."""
        self.caps, self.rewinds, self.lift_at = Tweak(), 0, math.inf
        self.fence, self.passed_over, self.fence_until = math.inf, 0, -1
        """After a rewind for bad data, a step whose gradients pass that norm is passed over, up to this step."""
        self.may_rewind = self.was_rewound_for_data = False
        self.by_hand: Any = None
        self.hand_rate = 0.0
        """Without an optimizer, that holds a sample from before the update, and this the rate of the last one."""
        self._recorded: deque[PastBackward] = deque()
        self._recorded_size = self._credit = self._size = 0
        self._top_rate, self._thread = 0.0, threading.current_thread()

    @property
    def lacks_room(self) -> bool:
        return self._spills and self._folder is None

    def trained(self) -> list[torch.Tensor]:
        return still_alive(self.weights.values())

    def live_optimizers(self) -> dict[int, Optimizer]:
        found = ((number, reference()) for number, (reference, _) in enumerate(self.optimizers))
        return {number: optimizer for number, optimizer in found if optimizer is not None}

    def checkpoint(self) -> Checkpoint:
        copies = still_alive(self.copies.values())
        scale = [] if (scaler := self.scaler()) is None else state_of(scaler)
        tensors, optimizers = [*self.trained(), *copies, *scale], list(self.live_optimizers().values())
        return Checkpoint(self._folder if self._spills else None).add(tensors, optimizers, list(self.models))

    def note_thread(self) -> None:
        """A rehearsal moves the weights, which another thread that uses them must not see."""
        if self._thread is not threading.current_thread() and not self.obstacle:
            if self._thread.is_alive():
                return self.give_up("another thread uses the model")
            self._thread = threading.current_thread()
        return None

    def give_up(self, reason: str) -> None:
        self.obstacle, self.is_worried = reason, False
        self.forget()

    def forget(self) -> None:
        self.marks, self.losses, self.best, self._recorded_size = [], {}, None, 0
        self.steps.clear()
        self._recorded.clear()

    def take_in(self, tensors: Sequence[torch.Tensor], table: dict[int, Ref[torch.Tensor]]) -> None:
        """Hear of weights or of their copies. The snapshots so far get their present values."""
        if new := [tensor for tensor in tensors if id(tensor) not in table or table[id(tensor)]() is not tensor]:
            for key in [key for key, reference in table.items() if reference() is None]:
                del table[key]
            table.update((id(tensor), Ref(tensor)) for tensor in new)
            self._join(new, [])

    def number_of(self, optimizer: Optimizer) -> int:
        """Call it before the optimizer steps."""
        for number, (reference, state) in enumerate(self.optimizers):
            if reference() is optimizer:
                if state != id(optimizer.state):
                    self.optimizers[number] = reference, id(optimizer.state)
                    self._begin_again()
                return number
        self.optimizers.append((Ref(optimizer), id(optimizer.state)))
        if optimizer.state or len(self.live_optimizers()) < len(self.optimizers):
            self._begin_again()
        else:
            self._join([], [optimizer])
        return len(self.optimizers) - 1

    def _begin_again(self) -> None:
        """The script has loaded a checkpoint or made a new optimizer, so the steps before do not lead here."""
        for last in list(self.steps)[-1:]:
            self.forget()
            self.steps.append(last)
            self.loaded_at = last.number
            self._take_mark(last.number)

    def _join(self, tensors: list[torch.Tensor], optimizers: list[Optimizer]) -> None:
        if self.marks:
            late = Checkpoint(self._folder if self._spills else None).add(tensors, optimizers)
            for mark in self.marks:
                mark.checkpoint.join(late)

    def room_for_batch(self, *, is_urgent: bool) -> int:
        """A large batch is kept only now and then, and when the loss leaps."""
        limit = self._room_for_batches
        self._credit = min(self._credit + limit // 128, limit)
        return limit if is_urgent or not self._recorded or self._credit >= self.recorder.wanted else 0

    @property
    def _room_for_batches(self) -> int:
        return min(
            max(self._room // 4, _LEAST_FOR_BATCHES if self._folder else 0), max(_LEAST_FOR_BATCHES, 4 * self._size)
        )

    @property
    def interval(self) -> int:
        """So many steps lie between two snapshots."""
        return WINDOW if self._size <= _SMALL_STATE else 4 * WINDOW

    def begin_step(self, number: int) -> None:
        """Call it after the first `backward()` of a step, while the weights are as the step found them."""
        if self.steps and (backwards := self.steps[-1].backwards):
            self.losses[self.steps[-1].number] = sum([backward.loss for backward in backwards]) / len(backwards)
            if len(self.losses) > _MOST_STEPS:
                del self.losses[next(iter(self.losses))]
        is_due = not self.marks or number - self.marks[-1].step >= self.interval
        if not number % WINDOW or is_due:
            self._weigh(number)
        self.steps.append(PastStep(number, [], time.monotonic()))
        if is_due:
            self._take_mark(number)

    def add(self, part: PastBackward | PastUpdate) -> None:
        if not self.steps:
            return
        if len(parts := self.steps[-1].parts) >= _MOST_PARTS:  # no update ever comes
            del parts[0]
        parts.append(part)
        if type(part) is PastBackward and (recording := part.recording) is not None:
            self._recorded.append(part)
            self._recorded_size, self._credit = self._recorded_size + recording.size, self._credit - recording.size
            while len(self._recorded) > _MOST_RECORDINGS or self._recorded_size > self._room_for_batches:
                oldest = self._recorded.popleft()
                self._recorded_size -= 0 if oldest.recording is None else oldest.recording.size
                oldest.recording = None

    def last_steps(self, count: int) -> list[PastStep]:
        return list(itertools.islice(reversed(self.steps), count))[::-1]

    def course(self) -> Course | None:
        """Before any snapshot has its level, the first loss stands for it."""
        losses = dict(self.losses)
        if self.steps and (backwards := self.steps[-1].backwards):
            losses[self.steps[-1].number] = statistics.fmean(backward.loss for backward in backwards)
        if not losses:
            return None
        first = next(iter(losses.values()))
        return Course(losses, first if math.isnan(self.start) else self.start, self.best or Level(first, 0.0))

    @property
    def patience(self) -> int:
        """Give the width of the windows in which a loss must stay high. A long run gets more time to recover."""
        return WINDOW * min(max(self.steps[-1].number // 2400, 1), 8)

    def _weigh(self, number: int) -> None:
        self._top_rate = max([self._top_rate, *(step.rate for step in self.last_steps(WINDOW)[::5])])
        for mark in self.marks:
            if mark.level is None and len(after := list(self._losses_from(mark.step))) >= WINDOW:
                mark.level = Level.of(after[:WINDOW])
                self.start = statistics.median(after[:3]) if math.isnan(self.start) else self.start
                first = Level(statistics.median(after[:3]), 0.0)  # a run may be thrown off in its first steps
                level = first if self.best is None and first.loss < mark.level.loss / 3 else mark.level
                mark.level, self.best = level, min(self.best or level, level)
        if self.best is not None and not number % WINDOW:
            course = Course(self.losses, self.start, self.best)
            self.is_ruined &= not all(map(course.is_healthy, course.recent(WINDOW, 1)))
            self.is_worried = not self.is_ruined and course.is_ruined(self.patience)
            if course.is_ruined(WINDOW, 1) and self.is_sweeping():  # the script is going to put its weights back
                self.start_from_here(self.start)

    def _losses_from(self, first: int) -> Iterator[float]:
        steps = list(itertools.takewhile(lambda step: step >= first, reversed(self.losses)))
        return map(self.losses.__getitem__, reversed(steps))

    def is_sweeping(self) -> bool:
        """Recognise a search for the learning rate, which raises it by the same factor at each step or stair."""
        steps = [step for step in self.last_steps(4 * WINDOW + 2) if step.updates]
        for chosen, count, least, slack in ((steps[-9:], 9, 0.005, 1.001), (steps[::-WINDOW][::-1], 5, 0.25, 1.25)):
            rates = [math.log(rate) for step in chosen if 0 < (rate := step.rate) < math.inf]
            gains = [after - before for before, after in itertools.pairwise(rates)]
            if len(rates) == count and min(gains) > least and max(gains) < slack * min(gains):
                return True
        return False

    def healthy_mark(self, course: Course) -> Mark | None:
        """Give the newest snapshot that later steps have shown to be healthy or, failing that, the likeliest."""
        known = [(mark.level.loss, mark) for mark in self.marks if mark.level is not None]
        healthy = [mark for loss, mark in known if course.is_healthy(loss)]
        likeliest = min(known, key=lambda pair: pair[0])[1] if known else next(iter(self.marks), None)
        return healthy[-1] if healthy else likeliest

    def _take_mark(self, number: int) -> None:
        moments = [tensor for optimizer in self.live_optimizers().values() for tensor in state_tensors(optimizer)]
        weights = self.trained()
        self._size = size_of(weights) + size_of(moments) if moments or self.marks else 3 * size_of(weights)
        self._size = max(self._size, self.marks[-1].checkpoint.size if self.marks else 0, 1)
        if any(weight.is_cpu and is_plain(weight) and weight.is_shared() for weight in weights):
            return self.give_up("other processes share its weights")
        pinned = 1 if weights[0].is_cpu else 2  # pinned memory comes in powers of two
        copies = (self._room - self._room // 4) // (self._size * pinned)
        self._spills = copies < LEAST_COPIES
        if self.lacks_room:
            need = math.ceil(LEAST_COPIES * self._size * pinned * 4 / 3 / 2**20)
            return self.give_up(f"snapshots of this model need {need:,} MiB, and may take {self._room // 2**20:,} MiB")
        most = 8 if self._size <= _SMALL_STATE else 4
        while len(self.marks) >= (most if self._spills else min(copies - 2, most)):
            self.marks.remove(self._least_needed(number))
        rate = next((step.rate for step in self.last_steps(2) if step.updates), 0.0)
        return self.marks.append(Mark(number, self.checkpoint(), None, rate, self._top_rate))

    def _least_needed(self, now: int) -> Mark:
        """Choose so that the distances between the others grow with their age. The last healthy one stays."""
        course = None if self.best is None else Course({}, self.start, self.best)
        kept = self.marks[0] if course is None else self.healthy_mark(course)
        ages = [math.inf, *(now - mark.step + WINDOW for mark in self.marks), WINDOW]
        needs = {mark: ages[at] / ages[at + 2] for at, mark in enumerate(self.marks)}
        return min(needs.keys() - {kept}, key=lambda mark: (now - mark.step <= _MOST_STEPS, needs[mark], mark.step))

    def start_from_here(self, loss: float) -> None:
        """Hear that the loss is higher for a good reason, so that the earlier levels no longer count."""
        self.marks, self.best, self.start, self.is_worried = self.marks[-1:], None, max(self.start, loss), False
        self.losses = {step: loss for step, loss in self.losses.items() if self.marks and step >= self.marks[0].step}
        for mark in self.marks:
            mark.level = None

    def put_back(self, checkpoint: Checkpoint) -> None:
        checkpoint.restore()
        for optimizer in self.live_optimizers().values():
            checkpoint.restore_state(optimizer, optimizer)

    def visit(self, mark: Mark) -> dict[int, Optimizer]:
        """Put the snapshot back for a while, and give stand-ins for the optimizers. `put_back` ends the visit."""
        mark.checkpoint.restore()
        twins = {number: stand_in(optimizer) for number, optimizer in self.live_optimizers().items()}
        for number, optimizer in self.live_optimizers().items():
            mark.checkpoint.restore_state(optimizer, twins[number])
        return twins

    def go_back_to(self, mark: Mark) -> None:
        """Put the snapshot back, and forget what came after it."""
        self.put_back(mark.checkpoint)
        for key, reference in self.rebound.items():
            if (average := reference()) is not None and (weight := self.weights[key]()) is not None:
                average.data.copy_(weight.detach())
        self.marks = [other for other in self.marks if other.step <= mark.step]
        self.losses = {step: loss for step, loss in self.losses.items() if step < mark.step}
        while self.steps and self.steps[-1].number >= mark.step:
            self.steps.pop()
        self.is_worried = self.is_ruined = False
        self.by_hand, self.tried_at, self.rewinds = None, -math.inf, self.rewinds + 1
        self.leaps.clear()
