"""Keep a faulty step from the optimizer, with everything that is accumulated beside it.

The gradients are left as they are until an optimizer is about to use them, because `GradScaler` and gradient
clipping come between, and need them.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from fxnan._torch import autograd
from fxnan._torch.tensors import local
from fxnan._torch.weak import by_tensor
from fxnan.findings import Event
from fxnan.graph.later import Later
from fxnan.graph.tensors import peaks_of
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.state.finite import spoiled_gradients
from fxnan.runtime.state.snapshot import Snapshot, weights_of

Weights = Sequence[torch.Tensor]


class Overflow(NamedTuple):
    """Gradients have overflowed under a loss scale. The policy decides if they are used all the same."""

    policy: Policy
    event: Event | None
    """There is one if the script scales its loss by hand."""


Taint = Literal["skip", "warn"] | Overflow
"""This is done if an optimizer meets a spoiled gradient."""


@dataclass(eq=False)
class _SkippedStep:
    """Stands for the gradients to which a faulty `backward()` added, until they are cleared or dropped."""

    has_ended: bool
    """An optimizer has skipped it. Others of the same step are still to do so."""
    is_latest: bool = True
    """Only optimizers of master copies have stepped since, and no other weights have had a `backward()` judged."""
    has_copies: bool = False
    backward: int = -1
    """This `backward()` was the last to add to it."""
    hooks: list[RemovableHandle] = field(default_factory=list)
    gradients: WeakIdKeyDictionary = field(default_factory=by_tensor)
    """Each weight stands with whether its gradient was all zeros and with its version, or with None if it had none."""

    def was_cleared(self) -> bool:
        clear = _clear([weight for weight, noted in self.gradients.items() if noted is not None])
        return any(w.grad is None or self.gradients[w] != (True, autograd.version_of(w.grad)) for w in clear)

    def holds_any(self, weights: Weights) -> bool:
        return any(weight in self.gradients for weight in weights)

    def is_copied_into(self, weights: Weights) -> bool:
        """Tell whether they are master copies, to which the loop has handed the step's gradients."""
        own = list(self.gradients)
        if not own or not weights or spoiled_gradients(weights):
            return bool(own and weights)
        is_wider = own[0].itemsize < weights[0].itemsize
        if is_wider and sum(map(torch.numel, own)) == sum(map(torch.numel, weights)):  # they may be one flat tensor
            return _is_close(max(_peaks(own)), max(_peaks(weights)))
        originals = _marks(own, with_gradients=not is_wider)
        return all(
            any(shape == its_shape and all(map(_is_close, peaks, its_peaks)) for its_shape, its_peaks in originals)
            for shape, peaks in _marks(weights, with_gradients=not is_wider)
        )


class Skips:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._steps: list[_SkippedStep] = []
        self._tainted = by_tensor()
        """The gradients of these weights were left with Inf or NaN. Each has its `Taint`."""
        self._counts = by_tensor()
        """Each weight stands with its count of skipped steps in a row, and whether any optimizer has updated it."""
        self._inside = by_tensor()
        """These weights are stepped inside `backward()`. Each has the last one, and whether it was updated there."""
        self._starts = by_tensor()
        """A weight of each model stands with its version, and the snapshots from the start of the accumulation."""
        self._optimized = by_tensor()
        """An optimizer steps these among them. For any other, every optimizer ends the accumulation."""
        self.skipped: Event | None = None
        self.with_counters = False
        """The last skip, which was for that event, has also put back Python numbers and generators."""

    def overflow_among(self, weights: Weights) -> Event | None:
        taints = (self._tainted.get(weight) for weight in weights)
        return next((taint.event for taint in taints if isinstance(taint, Overflow)), None)

    def has_pending_fault(self) -> bool:
        """Tell whether a fault has left anything behind, which is all that a healthy step has to ask."""
        return bool(self._tainted.data or (self._steps and any(step.gradients.data for step in self._steps)))

    def follows_a_skip(self, weights: Weights) -> bool:
        counts = [self._counts[weight] for weight in weights if weight in self._counts]
        return bool(counts) and all(count for count, _ in counts)

    def needs_optimizers(self) -> bool:
        """Tell whether a step is still to be skipped, or to end a run of skipped ones."""
        is_counting = any(count for count, _ in self._counts.values())
        return is_counting or bool(self._tainted) or any(step.gradients for step in self._steps)

    def note_start(self, weight: torch.Tensor, snapshots: Sequence[Snapshot], *, is_fresh: bool) -> None:
        """Hear that a `backward()` has added to the weight's gradient, which is fresh if there was none."""
        if weight in self._inside:
            return
        with self._lock:
            version, start = autograd.version_of(weight), self._starts.get(weight)
            if start is None or is_fresh or start[0] != version:
                start = self._starts[weight] = version, {}
            for snapshot in snapshots:
                start[1].setdefault(snapshot.key, snapshot)

    def start_afresh(self, weights: Weights) -> None:
        """Hear that the weights have been rewound. The step that is under way is skipped, and takes nothing back."""
        with self._lock:
            is_under_way = any(weight.grad is not None for weight in weights)
            for weight in weights:
                for table in (self._starts, self._tainted, self._counts):
                    table.pop(weight, None)
            if is_under_way:
                self.spoil([weight for weight in weights if weight.requires_grad], accumulates=True)
            self.skipped, self.with_counters = None, False

    def at_start(self, weights: Weights) -> list[Snapshot]:
        """Give the snapshots from before the first of the accumulated steps."""
        return [snapshot for _, kept in filter(None, map(self._starts.get, weights)) for snapshot in kept.values()]

    def spoil(self, weights: Weights, *, accumulates: bool) -> int:
        """Have the weights' next optimizer step skipped, and give the number of steps in a row that this makes.

        Gradients that were not accumulated, as those of `autograd.grad`, spoil no later `backward()`.
        """
        with self._lock:
            self._steps = [step for step in self._steps if step.gradients]
            is_over = any(weight in self._inside for weight in weights)
            if is_new := (step := self._accumulating(weights)) is None:
                self._steps.append(step := _SkippedStep(has_ended=not accumulates or is_over))
            for weight in weights:
                count, is_optimized = self._counts.get(weight, (0, False))
                self._counts[weight] = count + is_new, is_optimized
            self._add(step, weights)
            # A weight that no optimizer updates would count every fault of the whole training, so it comes last.
            return int(max(self._counts[weight][::-1] for weight in weights)[1])

    def joins_a_spoiled_step(self, weights: Weights) -> bool:
        """Tell whether a `backward()` that has just ended has added to the gradients of a faulty step."""
        with self._lock:
            if (step := self._accumulating(weights)) is not None:
                self._add(step, weights)
            for other in self._steps:
                other.is_latest &= other is step
            return step is not None

    def taint(self, weights: Weights, taint: Taint) -> None:
        with self._lock:
            self._tainted.update(dict.fromkeys(spoiled_gradients(weights), taint))

    def untainted(self, weights: Weights) -> Weights:
        return [weight for weight in weights if weight not in self._tainted] if self._tainted.data else weights

    def forget_cleared(self, weights: Weights) -> None:
        """A `backward()` is about to add to the weights' gradients. Those that were cleared are tainted no more."""
        with self._lock:
            self._tainted.update(self._take_taints(weights))

    def is_being_skipped(self, weights: Weights) -> bool:
        return self._accumulating(weights) is not None

    def awaits_optimizer(self, weights: Weights) -> bool:
        """Tell whether a fault or an overflow has reached the gradients, and no optimizer has met it yet."""
        return len(self.untainted(weights)) < len(weights) or self.is_being_skipped(weights)

    def settle(self, weights: Weights) -> list[Taint]:
        """Give "skip" if the step that an optimizer is about to take is skipped, and its gradients' taints."""
        with self._lock:
            are_unseen = not any(weight in self._tainted or weight in self._counts for weight in weights)
            taints = list(self._take_taints(weights).values())
            for step in self._steps:
                is_own = step.holds_any(weights)
                is_copy = not is_own and are_unseen and step.is_latest and step.is_copied_into(weights)
                step.is_latest &= is_copy and (step.has_copies or not step.has_ended)
                step.has_copies |= step.is_latest
                if is_own or step.is_latest:
                    step.has_ended = True
                    taints.append("skip")
            return taints

    def note_step_inside_backward(self, weights: Weights, *, was_taken: bool) -> None:
        self._inside.update(dict.fromkeys(weights, (autograd.running_backward(), was_taken)))

    def were_updated_inside_backward(self, weights: Weights) -> bool:
        """Only the last `backward()` that reached any of them counts."""
        return bool(max((self._inside[weight] for weight in weights if weight in self._inside), default=(0, False))[1])

    def note_step(self, optimizer: Optimizer, *, was_taken: bool) -> None:
        """An optimizer's step ends an accumulation and, if it was taken, a run of skipped steps."""
        for weight in weights_of(optimizer) if self._inside.data and autograd.running_backward() < 0 else ():
            self._inside.pop(weight, None)
        if self._starts.data or self._counts.data:
            stepped = set(map(id, weights_of(optimizer)))
            with self._lock:
                for weight in list(self._starts):
                    if id(weight) in stepped:
                        self._optimized[weight] = None
                    if id(weight) in stepped or weight not in self._optimized:
                        del self._starts[weight]
                self._counts.update({known: (0, True) for known in self._counts if was_taken and id(known) in stepped})

    def _take_taints(self, weights: Weights) -> dict[torch.Tensor, Taint]:
        """Remove them all, and give those of the gradients that are still spoiled."""
        taints = {weight: self._tainted.pop(weight) for weight in weights if weight in self._tainted}
        return {weight: taints[weight] for weight in spoiled_gradients(list(taints))}

    def _accumulating(self, weights: Weights) -> _SkippedStep | None:
        return next((step for step in self._steps if not step.has_ended and step.holds_any(weights)), None)

    def _add(self, step: _SkippedStep, weights: Weights) -> None:
        @autograd.untraced
        def before_gradient(gradient: torch.Tensor) -> None:
            """This runs before a later `backward()`, guarded or not, adds anything."""
            with self._lock:
                if step in self._steps and step.backward != autograd.running_backward():
                    step.backward = autograd.running_backward()
                    if step.has_ended or step.was_cleared():
                        self._close(step)

        step.backward, clear = autograd.running_backward(), set(_clear(weights))
        step.hooks += (weight.register_hook(before_gradient) for weight in weights if weight not in step.gradients)
        for weight in weights:
            version = None if weight.grad is None else autograd.version_of(weight.grad)
            step.gradients[weight] = None if version is None else (weight in clear, version)

    def _close(self, step: _SkippedStep) -> None:
        self._steps.remove(step)
        for hook in step.hooks:
            hook.remove()
        for weight in _clear(list(step.gradients)):
            self._tainted.pop(weight, None)


SKIPS = Skips()


def _peaks(tensors: Sequence[torch.Tensor | None]) -> list[float]:
    return peaks_of([None if tensor is None else local(tensor) for tensor in tensors])


def _marks(weights: Weights, *, with_gradients: bool) -> list[tuple[torch.Size, tuple[float, ...]]]:
    """Give what a copy of each weight has in common with it."""
    columns = [_peaks(weights), *([_peaks([weight.grad for weight in weights])] if with_gradients else [])]
    return [(weight.shape, peaks) for weight, peaks in zip(weights, zip(*columns, strict=True), strict=True)]


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=2**-7)


def _clear(weights: Weights) -> list[torch.Tensor]:
    """Give those whose gradient is None or all zeros."""
    tests = [None if weight.grad is None else Later(local(weight.grad).any()) for weight in weights]
    return [weight for weight, test in zip(weights, tests, strict=True) if test is None or not test.read()[0]]
