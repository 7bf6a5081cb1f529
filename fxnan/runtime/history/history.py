"""Take the measures of each model that trains. Nothing here waits for a device."""

import functools
import math
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch.autograd import version_of
from fxnan._torch.distributed import is_distributed
from fxnan._torch.interception import is_tracing
from fxnan._torch.tensors import is_freed, local, norms
from fxnan._torch.weak import Ref, by_tensor
from fxnan.graph.later import Later
from fxnan.runtime.history.past import Past
from fxnan.runtime.history.series import Sample, Series
from fxnan.runtime.state.snapshot import weights_of

Measure = Literal["loss", "gradients", "weights", "learning rate", "activations", "float16", "buffers"]
_MOST_SERIES = 32
_ALERT = 16  # steps
_NOTED_EVERY = 8  # steps


class Norms:
    """Takes the norms of some tensors as they are now. One past 1.8e19 comes out infinite."""

    __slots__ = ("_order", "_pending", "_sizes")

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        if is_distributed():  # FSDP may have taken a tensor's memory away
            tensors = [torch.zeros((), device=part.device) if is_freed(local(part)) else part for part in tensors]
        self._sizes: list[float] | None = None
        if False not in [tensor.is_cpu for tensor in tensors]:
            self._sizes = norms(tensors).tolist() if tensors else []
            return
        groups: dict[torch.device, list[int]] = {}
        for position, tensor in enumerate(tensors):
            groups.setdefault(tensor.device, []).append(position)
        self._order = [at for group in groups.values() for at in group]
        self._pending = [Later(norms([tensors[at] for at in group])) for group in groups.values()]

    @property
    def is_ready(self) -> bool:
        return self._sizes is not None or all(later.is_ready for later in self._pending)

    def read(self) -> list[float]:
        if self._sizes is None:
            sizes = (size for later in self._pending for size in later.read())
            self._sizes = [size for _, size in sorted(zip(self._order, sizes, strict=True))]
        return self._sizes


class History:
    """Keeps the series of the weights that are trained together. It refers to them weakly."""

    def __init__(self) -> None:
        self.series: dict[tuple[Measure, Hashable], Series] = {}
        """A GAN has two losses and two optimizers, so the key also says which."""
        self.step = self.first_step = 0
        """There have been so many updates, of which the latter were before a trainer resumed."""
        self.backwards, self.has_warned, self.has_optimizer = 0, False, False
        self.alert_until = _ALERT
        """Up to this `backward()` every step is noted. A calm run has only each eighth noted, which is cheaper."""
        self._levels: dict[Hashable, tuple[float, float]] = {}
        self.first_sizes: dict[int, float] = {}
        """Each weight, by id, had this norm when it was first seen."""
        self.cleared: dict[int, int] = {}
        """At this step a `backward()` last found the gradient of a weight, by id, cleared."""
        self.settings: dict[str, float] = {}
        """The optimizer that stepped last had these."""
        self.shock: tuple[int, Any] | None = None
        """At this step the loss last leapt on a batch that held these absurd values."""
        self.shapes: set[torch.Size] = set()
        self.earlier: dict[Hashable, torch.Tensor] = {}
        """This is a copy of a batch on which a step was healthy, by the places at which its tensors were used."""
        self.since_update = self.per_update = 0
        """There have been so many `backward()` calls since the last update, and so many led to that."""
        self.last_loss: object = None
        """The last `backward()` that was noted in full had its loss made at this place."""
        self.loss = self.gradient_size = math.nan
        """The last `backward()` had this loss and left gradients of this norm, if they were measured."""
        self.past: Past | None = None
        self.quiet_until = -1
        """Up to this step, growth gives no warning."""
        self.clips = False
        """The script has been seen to clip its gradients."""
        self.subjects: dict[int, weakref.ref[Any]] = {}
        """These weights and modules, by id, have been measured."""
        self._mark: list[tuple[int, object]] = []
        self._updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._unread: deque[tuple[Norms, Callable[[list[float]], None]]] = deque()

    def is_worth_noting(self, key: Hashable, loss: float, gradients: float) -> bool:
        """Decide on a `backward()`. A loss or a gradient of three times the last one puts the history on alert."""
        last = self._levels.get(key)
        if last is None or not (loss <= 3 * last[0] and gradients <= 3 * last[1]):
            self.alert_until = self.backwards + _ALERT
        elif self.backwards > self.alert_until and self.step % _NOTED_EVERY:
            return False
        if last is not None or len(self._levels) < _MOST_SERIES:
            self._levels[key] = loss, gradients
        return True

    def is_uneventful(self, key: Hashable, loss: float, gradients: float) -> bool:
        """Tell whether `is_worth_noting` will turn the next `backward()` down."""
        last = self._levels.get(key)
        is_level = last is not None and loss <= 3 * last[0] and gradients <= 3 * last[1]
        return is_level and self.backwards >= self.alert_until and self.step % _NOTED_EVERY > 0

    @property
    def is_worried(self) -> bool:
        """Tell whether it is time to check for a ruin, to try the run without a cap, or to pass over a batch."""
        return (past := self.past) is not None and (past.is_worried or self.step >= past.lift_at or self.is_fenced)

    @property
    def is_on_guard(self) -> bool:
        return self.past is not None and self.step <= self.past.fence_until

    @property
    def is_fenced(self) -> bool:
        """Tell whether the last `backward()` belongs to the bad data for which the run has just been rewound."""
        return self.past is not None and self.is_on_guard and self.gradient_size > self.past.fence

    def leave_out_step(self) -> None:
        """Hear that this step is skipped. A run of such steps is no growth."""
        self.settle()
        for series in (*self.of("loss"), *self.of("gradients")):
            series.set_aside(self.step)

    def start_afresh(self, step: int) -> None:
        """Hear that the run has been rewound to the step, so that what has grown since is gone."""
        self.settle(waits=True)
        for series in self.series.values():
            series.set_aside(step)
        self.has_warned, self.shock, self.alert_until = False, None, self.backwards + _ALERT

    def stepped(self) -> list[torch.Tensor]:
        """Give the weights of the optimizers that have stepped."""
        return [weight for optimizer in list(self._updates) for weight in weights_of(optimizer)]

    def of(self, measure: Measure) -> list[Series]:
        return [series for (its, _), series in self.series.items() if its == measure]

    def first_finite(self) -> list[torch.Tensor]:
        """Give the weights that are alive, and were finite when they were first seen."""
        alive = (self.subjects[key]() for key, size in list(self.first_sizes.items()) if math.isfinite(size))
        return [weight for weight in alive if weight is not None]

    def when_read(self, sizes: Norms, action: Callable[[list[float]], None]) -> None:
        """Act now, or once something else has fetched the numbers from their device."""
        if sizes.is_ready and not self._unread:
            return action(sizes.read())
        self._unread.append((sizes, action))
        return self.settle()

    def settle(self, *, waits: bool = False) -> None:
        while self._unread and (waits or self._unread[0][0].is_ready or len(self._unread) > 8 * _MOST_SERIES):
            sizes, action = self._unread.popleft()
            action(sizes.read())

    def add(self, measure: Measure, key: Hashable, sample: Sample) -> Series:
        if (series := self.series.get((measure, key))) is None:
            series = Series(1.0 if measure in ("weights", "activations", "buffers") else 0.0)
            if len(self.series) < _MOST_SERIES:
                self.series[measure, key] = series
        series.add(*sample)
        return series

    def count_update(self, optimizer: Optimizer) -> int:
        if not self.has_optimizer:
            self.has_optimizer = True
            self.series.pop(("weights", None), None)
        self.per_update, self.since_update = self.since_update or self.per_update, 0
        count = self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
        self.step = max(self.step, self.first_step + count)
        return count

    def note_weights(self, weights: Sequence[torch.Tensor], optimizer: Optimizer | None = None) -> Norms:
        """Measure the weights after an update. Without an optimizer, a change in them shows that there was one."""
        key, step, owners = None if optimizer is None else id(weights[0]), self.step - 1, tuple(map(id, weights))
        if optimizer is not None:
            group = optimizer.param_groups[0]
            self.settings = {name: value for name, value in group.items() if isinstance(value, float)}
            if isinstance(rate := group.get("lr"), int | float) or (isinstance(rate, torch.Tensor) and rate.is_cpu):
                self.add("learning rate", key, Sample(step, float(rate)))

        def note(sizes: list[float]) -> None:
            # A weight that came with a mask or a NaN would hide the growth of the others.
            firsts = [self.first_sizes.get(owner, 0.0) for owner in owners]
            sizes = [size if math.isfinite(first) else 0.0 for size, first in zip(sizes, firsts, strict=True)]
            total, known = math.hypot(*sizes), self.series.get(("weights", key))
            if optimizer is not None:
                if known is None:
                    first = [size if math.isfinite(size) else 0.0 for size in firsts]
                    self.add("weights", key, Sample(step - 1, math.hypot(*first), first, owners))
                self.add("weights", key, Sample(step, total, sizes, owners))
            elif known is None or known.recent[-1].parts != array("f", sizes):
                self.step += known is not None
                self.add("weights", key, Sample(self.step - 1, total, sizes, owners))

        self.when_read(measured := Norms(list(weights)), note)
        return measured

    def mark_gradients(self, weights: Sequence[torch.Tensor]) -> None:
        self._mark = [(id(weight), _mark_of(weight)) for weight in weights]

    def has_changed_gradients(self, weights: Sequence[torch.Tensor]) -> bool:
        """Tell whether a gradient that was marked has been written to or replaced since."""
        marks, self._mark = dict(self._mark), []
        return any(marks.get(id(weight), mark := _mark_of(weight)) != mark for weight in weights)

    def note_gradient(self, weight: torch.Tensor) -> None:
        """Note whether the weight's gradient is cleared, before a `backward()` adds to it."""
        key, step = id(weight), self.step
        if weight.grad is None:
            self.cleared[key] = step
        elif self.cleared.get(key) != step:
            self.cleared.setdefault(key, step)
            self.when_read(Norms([weight.grad]), lambda sizes: None if sizes[0] else self.cleared.update({key: step}))


def _mark_of(weight: torch.Tensor) -> object:
    return None if (gradient := weight.grad) is None else (id(gradient), version_of(gradient))


class Histories:
    """Finds the history of a weight. Each history ends with the last of its weights."""

    def __init__(self) -> None:
        self._of: dict[int, tuple[weakref.ref[torch.Tensor], History]] = {}
        self.latest: Callable[[], History | None] = lambda: None
        self._given_up = by_tensor()

    def alive(self) -> list[History]:
        return list(dict.fromkeys(history for _, history in list(self._of.values())))

    def give_up(self, weight: torch.Tensor) -> None:
        """Hear that the weight holds Inf or NaN, which has been reported."""
        self._given_up[weight] = None

    def take_as_mask(self, weight: torch.Tensor) -> None:
        if (history := self.find([weight])) is not None:
            history.first_sizes[id(weight)] = math.inf

    def has_given_up(self, weight: torch.Tensor) -> bool:
        history = self.find([weight])
        was_finite = history is None or math.isfinite(history.first_sizes.get(id(weight), 0.0))
        return weight in self._given_up or not was_finite

    def find(self, weights: Iterable[torch.Tensor]) -> History | None:
        for weight in weights:
            if (entry := self._of.get(id(weight))) is not None:
                return entry[1]
        return None

    def take_in(
        self, weights: Sequence[torch.Tensor], *, are_stepped: bool = False
    ) -> tuple[History, list[torch.Tensor]]:
        """Give the weights' history, and those that are new to it. An input that wants a gradient is left out."""
        history = self.find(weights) or History()
        new = [weight for weight in weights if id(weight) not in self._of]
        if new and not are_stepped and (history.first_sizes or any(isinstance(own, nn.Parameter) for own in weights)):
            new = [weight for weight in new if isinstance(weight, nn.Parameter)]
        for weight in new:
            history.shapes.add(weight.shape)
            history.subjects[id(weight)] = Ref(weight, functools.partial(self._forget, id(weight)))
            self._of[id(weight)] = history.subjects[id(weight)], history
        if owners := tuple(map(id, new)):
            history.when_read(Norms(new), lambda sizes: history.first_sizes.update(zip(owners, sizes, strict=True)))
        self.latest = weakref.ref(history)
        return history, new

    def note_update(self, history: History, optimizer: Optimizer) -> Norms | None:
        """Count an optimizer's step. If it is one that is noted, give the norms of the weights that it trains."""
        count, rate = history.count_update(optimizer), optimizer.param_groups[0].get("lr")
        is_due = count % _NOTED_EVERY == 1 or (history.backwards or count) <= history.alert_until
        if not (is_due or (isinstance(rate, float) and not math.isfinite(rate))) or is_tracing():
            return None
        self.take_in(weights := trained_by(optimizer), are_stepped=True)
        return history.note_weights(weights, optimizer)

    def _forget(self, key: int, _: object) -> None:
        if (entry := self._of.pop(key, None)) is not None:
            for table in (entry[1].first_sizes, entry[1].cleared, entry[1].subjects):
                table.pop(key, None)
            if not entry[1].first_sizes:
                entry[1].earlier, entry[1].past = {}, None


HISTORIES = Histories()


def past_of(history: History | None) -> Past | None:
    return None if history is None else history.past


def trained_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for weight in weights_of(optimizer) if weight.requires_grad] or weights_of(optimizer)
