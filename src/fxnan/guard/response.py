"""Act on the verdict about one `backward()`: agree with the other ranks, protect the model, and tell the user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fxnan._torch import frames
from fxnan.capture.scene import Scene
from fxnan.findings import Event
from fxnan.graph.sites import caller_of
from fxnan.guard import deepspeed, events, updates, windows
from fxnan.guard.buffers import Copy, restore
from fxnan.guard.policy import ACTIONS, Action, Policy, announce, choose
from fxnan.guard.ranks import Ranks
from fxnan.guard.scaling import loss_scale
from fxnan.guard.screen import spoiled_gradients


class Verdict(NamedTuple):
    event: Event | None = None
    is_overflow: bool = False
    """Gradients overflowed under a loss scale, and that is all."""


class Held(NamedTuple):
    """A fault under `no_sync`, of which the other ranks have not heard."""

    event: Event
    scene: Scene | None


@dataclass
class Response:
    policy: Policy
    ranks: Ranks
    start: frames.BackwardStart
    weights: Sequence[torch.Tensor]
    """Those to whose gradients this `backward()` adds."""
    saved: Sequence[Copy]
    """The buffers from before the step."""
    scene: Callable[[], Scene | None]

    def agree(self, is_suspect: bool, diagnose: Callable[[], Verdict], held: Held | None = None) -> Verdict:
        """Every rank calls `diagnose` if any is suspect, and all get the same verdict."""
        if held is not None:
            self.scene = lambda: held.scene
        if self.ranks.any(is_suspect or held is not None):
            return self._agreed(diagnose())
        if self.ranks.are_uneven and spoiled_gradients(self.ranks.weights):
            return self._heard_through_gradients()
        return Verdict()

    def act(self, verdict: Verdict) -> None:
        if verdict.event is not None:
            self._respond(verdict.event)
            return
        if verdict.is_overflow:
            self._taint(windows.Overflow(self.policy))
        if not windows.is_calm() and windows.joins_a_spoiled_step(self.weights):
            self._roll_back()

    def hold(self, verdict: Verdict) -> Held | None:
        """The ranks cannot talk now, so the response is left to the next `backward()` that all of them run."""
        if verdict.event is not None or verdict.is_overflow:
            self._taint(windows.Overflow(self.policy) if verdict.is_overflow else "skip")
        return None if verdict.event is None else Held(self.policy._placed(verdict.event), self._scene())

    def _agreed(self, own: Verdict) -> Verdict:
        """The event of the lowest rank, among those that can tell most. Reduced gradients alarm the others too."""
        if own.event is not None:
            own = Verdict(replace(own.event, rank=self.ranks.own))
        verdicts = self.ranks.gather(own)
        found = [verdict.event for verdict in verdicts if verdict.event is not None]
        return Verdict(min(found, key=_vagueness, default=None), any(verdict.is_overflow for verdict in verdicts))

    def _heard_through_gradients(self) -> Verdict:
        if loss_scale(self.start.roots) > 1:
            return Verdict(is_overflow=True)
        cause = "the reduced gradients hold Inf or NaN from another rank; under Join the ranks cannot tell which"
        event = events.unexplained(caller_of(self.start.frame), "backward", cause, "read the other ranks' messages")
        return Verdict(replace(event, spoiled=("gradients",)))

    def _respond(self, event: Event) -> None:
        action: Action = "raise"
        try:
            action = choose(self.policy, event)
        finally:  # also if the user's callable fails: the others are waiting, and the step must not be taken
            action = max(self.ranks.gather(action), key=ACTIONS.index)
            if self.ranks.are_uneven and not spoiled_gradients(self.ranks.weights):
                action = "warn"  # the other ranks have seen nothing, and will take the step
            skipped = self._protect(action)
        is_own, obstacle = event.rank in (None, self.ranks.own), self.policy._obstacle()
        if action == "skip" and deepspeed.engine_behind(self.start.roots) is not None:
            obstacle = deepspeed.CANNOT_SKIP
        announce(event, action, self.policy, skipped, self._scene(), is_own=is_own, obstacle=obstacle)

    def _scene(self) -> Scene | None:
        return None if self.policy.capture_dir is None else self.scene()

    def _protect(self, action: Action) -> int:
        self._taint("warn" if action == "warn" else "skip")
        if action == "warn":
            self._intercept()
            return 0
        skipped = windows.spoil(self.weights, accumulates=self.start.accumulates) if self.weights else 0
        self._roll_back()
        return skipped

    def _taint(self, taint: windows.Taint) -> None:
        updates.guard_steps()
        windows.taint(self.weights, taint)

    def _roll_back(self) -> None:
        restore([*self.saved, *windows.saved_at_start(self.weights)])
        self._intercept()

    def _intercept(self) -> None:
        """Inside a closure, the optimizer is already past its hook."""
        if (optimizer := frames.stepping_optimizer(self.start.frame)) is not None:
            updates.intercept(optimizer)


def _vagueness(event: Event) -> tuple[bool, bool, bool, int]:
    return event.phase != "update", not event.op, event.spoiled == ("gradients",), event.rank or 0
