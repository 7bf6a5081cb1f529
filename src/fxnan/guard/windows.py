"""Keep a faulty step from the optimizer, with everything that is accumulated beside it.

The gradients are left as they are until an optimizer is about to use them, because `GradScaler` and gradient
clipping come between, and need them.
"""

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from fxnan._torch import autograd
from fxnan._torch.tensors import local
from fxnan.graph.later import Later
from fxnan.guard.buffers import Copy
from fxnan.guard.policy import Policy
from fxnan.guard.screen import spoiled_gradients

Weights = Sequence[torch.Tensor]


class Overflow(NamedTuple):
    """A gradient was left to a `GradScaler`."""

    policy: Policy


Taint = Literal["skip", "warn"] | Overflow
"""What is to be done if an optimizer meets a spoiled gradient."""


class _Gradient(NamedTuple):
    """A weight's gradient as a `backward()` left it."""

    weight: weakref.ref[torch.Tensor]
    was_zero: bool
    version: int

    def is_new(self, weight: torch.Tensor) -> bool:
        """For a gradient that is clear now: whether it has been cleared since."""
        return weight.grad is None or not self.was_zero or autograd.version_of(weight.grad) != self.version


class Window:
    """The gradients to which a faulty `backward()` added. It lasts until they are cleared or dropped."""

    def __init__(self) -> None:
        self.has_ended = False
        """An optimizer has skipped its step. Others of the same step are still to do so."""
        self.weights: dict[int, weakref.ref[torch.Tensor]] = {}
        self._gradients: dict[int, _Gradient] = {}
        self._hooks: list[RemovableHandle] = []
        self._backward = -1

    def add(self, weights: Weights) -> None:
        self._backward = autograd.running_backward()
        clear = set(map(id, _clear(weights)))
        for weight in weights:
            if id(weight) not in self.weights:
                self.weights[id(weight)] = weakref.ref(weight)
                self._hooks.append(weight.register_hook(self._before_gradient))
            self._gradients.pop(id(weight), None)
            if weight.grad is not None:
                version = autograd.version_of(weight.grad)
                self._gradients[id(weight)] = _Gradient(self.weights[id(weight)], id(weight) in clear, version)

    def holds_any(self, weights: Weights) -> bool:
        return any((known := self.weights.get(id(weight))) is not None and known() is weight for weight in weights)

    @autograd.untraced
    def _before_gradient(self, gradient: torch.Tensor) -> None:
        """Runs before a later `backward()`, guarded or not, adds anything."""
        with _lock:
            if self not in _windows or self._backward == autograd.running_backward():
                return
            self._backward = autograd.running_backward()
            if self.has_ended or self._was_cleared():
                self.close()

    def _was_cleared(self) -> bool:
        clear = _clear(_alive(each.weight for each in self._gradients.values()))
        return any(self._gradients[id(weight)].is_new(weight) for weight in clear)

    def close(self) -> None:
        _windows.remove(self)
        for hook in self._hooks:
            hook.remove()
        for weight in _clear(_alive(self.weights.values())):
            _tainted.pop(weight, None)


@dataclass
class _Run:
    """The steps in a row in which a weight was not updated."""

    length: int = 0
    is_optimized: bool = False


@dataclass
class _Start:
    """The buffers from before the first `backward()` that added to a weight's gradient."""

    version: int
    saved: dict[tuple[int, ...], Copy] = field(default_factory=dict)


_lock = threading.RLock()
_windows: list[Window] = []
_tainted = WeakIdKeyDictionary()
"""The weights whose gradients were left with Inf or NaN, each with its `Taint`."""
_runs = WeakIdKeyDictionary()
_starts = WeakIdKeyDictionary()


def is_calm() -> bool:
    """Whether no fault has left anything behind, which is all that a healthy step has to ask."""
    return not (_windows or _tainted.data)


def note_start(weight: torch.Tensor, saved: Copy, *, is_fresh: bool) -> None:
    """A `backward()` has added to the weight's gradient. It is fresh if there was none."""
    with _lock:
        version, start = autograd.version_of(weight), _starts.get(weight)
        if start is None or is_fresh or start.version != version:
            start = _starts[weight] = _Start(version)
        start.saved.setdefault(saved.key, saved)


def saved_at_start(weights: Weights) -> list[Copy]:
    """The buffers as they were before the first of the accumulated steps."""
    return [saved for start in filter(None, map(_starts.get, weights)) for saved in start.saved.values()]


def spoil(weights: Weights, *, accumulates: bool) -> int:
    """Have the weights' next optimizer step skipped. Gives the number of steps in a row that this makes.

    Gradients that were not accumulated, as those of `autograd.grad`, spoil no later `backward()`.
    """
    with _lock:
        for dead in [window for window in _windows if not _alive(window.weights.values())]:
            dead.close()
        window = _accumulating(weights)
        runs = [_runs.setdefault(weight, _Run()) for weight in weights]
        if window is None:
            _windows.append(window := Window())
            window.has_ended = not accumulates
            for run in runs:
                run.length += 1
        window.add(weights)
    # A weight that no optimizer updates would count every fault of the whole training.
    return max((run.length for run in [run for run in runs if run.is_optimized] or runs), default=0)


def joins_a_spoiled_step(weights: Weights) -> bool:
    """For a `backward()` that has just added to the weights' gradients."""
    with _lock:
        if (window := _accumulating(weights)) is not None:
            window.add(weights)
        return window is not None


def taint(weights: Weights, verdict: Taint) -> None:
    with _lock:
        for weight in spoiled_gradients(weights):
            _tainted[weight] = verdict


def is_tainted(weight: torch.Tensor) -> bool:
    return weight in _tainted


def forget_cleared(weights: Weights) -> None:
    """A `backward()` is about to add to the weights' gradients. Those that have been cleared are tainted no more."""
    with _lock:
        tainted = [weight for weight in weights if weight in _tainted]
        spoiled = set(map(id, spoiled_gradients(tainted)))
        for weight in tainted:
            if id(weight) not in spoiled:
                del _tainted[weight]


def is_being_skipped(weights: Weights) -> bool:
    with _lock:
        return _accumulating(weights) is not None


def awaits_verdict(weights: Weights) -> bool:
    """Whether a fault or an overflow has reached the gradients, and no optimizer has met it yet."""
    return not is_calm() and (any(map(is_tainted, weights)) or is_being_skipped(weights))


def settle(weights: Weights) -> list[Taint]:
    """An optimizer is about to step. Gives "skip" if a window covers it, and the verdicts on its bad gradients."""
    with _lock:
        tainted = [weight for weight in weights if weight in _tainted]
        verdicts: list[Taint] = [_tainted[weight] for weight in spoiled_gradients(tainted)]
        for weight in tainted:
            del _tainted[weight]
        for window in _windows:
            if window.holds_any(weights):
                window.has_ended = True
                verdicts.append("skip")
        return verdicts


def note_step(optimizer: torch.optim.Optimizer, *, was_taken: bool) -> None:
    """An optimizer's step ends an accumulation and, if it was taken, a run of skipped steps."""
    if _starts.data or _runs.data:
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        with _lock:
            for weight in [weight for weight in _starts if id(weight) in stepped]:
                del _starts[weight]
            for weight, run in _runs.items() if was_taken else ():
                if id(weight) in stepped:
                    run.length, run.is_optimized = 0, True


def _accumulating(weights: Weights) -> Window | None:
    return next((window for window in _windows if not window.has_ended and window.holds_any(weights)), None)


def _alive(references: Iterable[weakref.ref[torch.Tensor]]) -> list[torch.Tensor]:
    return [weight for reference in references if (weight := reference()) is not None]


def _clear(weights: Weights) -> list[torch.Tensor]:
    """Those whose gradient is None or all zeros."""
    tests = [None if weight.grad is None else Later(local(weight.grad).any()) for weight in weights]
    return [weight for weight, test in zip(weights, tests, strict=True) if test is None or not test.read()[0]]
