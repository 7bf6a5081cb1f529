"""Judge one step: read its flags, explain what escaped, agree with the other ranks, and act."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from fxnan._torch import frames
from fxnan.errors import GuardWarning
from fxnan.findings import Event, Frame
from fxnan.graph.sites import caller, caller_among
from fxnan.graph.step import SinkRole
from fxnan.guard import events, updates, windows
from fxnan.guard.buffers import restore
from fxnan.guard.calls import Call, Half
from fxnan.guard.flags import Sentinel
from fxnan.guard.outside import Outside
from fxnan.guard.policy import ACTIONS, Action, Policy, announce, choose
from fxnan.guard.ranks import ALONE, Ranks
from fxnan.guard.scaling import loss_scale
from fxnan.guard.screen import spoiled_gradients
from fxnan.guard.trail import Alarms, Trail, in_time

_MOST_LENT = 2  # of each half, the calls for whose replay FSDP gathers weights


class Verdict(NamedTuple):
    event: Event | None = None
    is_overflow: bool = False
    """Gradients overflowed under a loss scale, and that is all."""


@dataclass
class Review:
    calls: Sequence[Call]
    """In the order in which they ran."""
    counted: Sequence[Call]
    """Only these can raise an alarm; the others may be where it began. Their flags have been read."""
    outside: Outside
    policy: Policy
    ranks: Ranks = ALONE

    def conclude(self, held: Event | None = None) -> None:
        """`held` is a fault of this rank's, from an earlier `backward()` in which the ranks could not talk."""
        escapes = self._escapes()
        is_suspect = bool(held or escapes or self.outside.spoiled())
        verdict = Verdict()
        for call in [*in_time(escapes, "forward"), *in_time(escapes, "backward")][:1]:
            self.policy = call.subject.policy  # each model of a step may have a Guard of its own
        if self.ranks.any(is_suspect):
            with self.ranks.lending(self._wanted_modules()):
                verdict = Verdict(held) if held or not is_suspect else self._diagnose(escapes)
            if verdict.event is not None:
                verdict = Verdict(updates.fault_among(self._every_weight()) or verdict.event)
            verdict = self._agreed(verdict)
        elif self.ranks.are_uneven and spoiled_gradients(self.ranks.weights):
            verdict = self._heard_through_gradients()
        if verdict.event is not None:
            self._respond(verdict.event)
        elif verdict.is_overflow:
            self._taint(updates.Overflow(self.policy))
        elif self.outside.start.roots:
            updates.note_healthy(self.counted, self.outside.leaves, self.ranks)
        if not windows.is_calm() and windows.joins_a_spoiled_step(self._weights()):
            self._roll_back()

    def hold(self) -> Event | None:
        """Find a fault, and leave the response to the next `backward()` that all ranks run."""
        if not ((escapes := self._escapes()) or self.outside.spoiled()):
            return None
        event, is_overflow = self._diagnose(escapes)
        if event is not None or is_overflow:
            self._taint(updates.Overflow(self.policy) if is_overflow else "skip")
        return event

    def _escapes(self) -> Alarms:
        escapes = {call: [each for each in call.alarms if self._has_escaped(call, each)] for call in self.counted}
        return {call: alarms for call, alarms in escapes.items() if alarms}

    def _has_escaped(self, call: Call, alarm: Sentinel) -> bool:
        """What other code takes in has not escaped yet, since that code may mask it."""
        if alarm.position is None:
            return True
        if any(other.takes(call, alarm) for other in self.counted):
            return False
        if alarm.role == "gradient":
            is_leaf = call.upstream.get(call.subject.names.index(("input", alarm.name))) is None
            return is_leaf or not self.outside.sees_every_leaf
        return call.entry is None or call.entry.returned is None or (call.time, alarm.name) in call.entry.returned

    def _diagnose(self, escapes: Alarms) -> Verdict:
        try:
            for call in set(self.calls) - set(self.counted):
                call.read()
            verdict = self._explain(escapes)
        except Exception as error:  # the fault must still be reported, and other ranks are waiting
            warnings.warn(f"fxnan could not explain a fault: {error!r}", GuardWarning, stacklevel=1)
            cause = "Inf or NaN escaped from the step that ends here"
            verdict = Verdict(events.unexplained(self._caller(), "forward", cause, "run fxnan.analyze on this batch"))
        if verdict.event is None:
            return verdict
        sinks = [alarm.key for call, alarms in escapes.items() for alarm in alarms if call.is_alarm(alarm)]
        names = self.counted[0].weight_names if self.counted else {}
        for role, each in self.outside.spoiled():  # `reach` leaves out a name that is a number
            sinks.append((role, each if isinstance(each, str) else names.get(id(each), str(id(each)))))
        return Verdict(events.with_damage(verdict.event, sinks))

    def _explain(self, escapes: Alarms) -> Verdict:
        trail = Trail(self.calls, self._caller())
        if (event := trail.first_event(escapes, "forward")) is not None:
            return Verdict(event)
        in_gradients = bool(in_time(escapes, "backward"))
        if not (in_gradients or self.outside.spoiled()):
            return Verdict()
        scale = loss_scale(self.outside.start.roots)
        roles: set[SinkRole] = {role for role, _ in self.outside.spoiled(scale)}
        if roles - {"gradient"}:
            event = trail.event_outside("forward")
            if event is not None or not self.outside.learn_masks():
                return Verdict(event or self._born_outside("forward"))
            if not (in_gradients or "gradient" in roles):
                return Verdict()
        if scale > 1:
            event = trail.singularity(scale)
            return Verdict(event, is_overflow=event is None)
        event = trail.first_event(escapes, "backward") or trail.event_outside("backward")
        return Verdict(event or self._born_outside("backward"))

    def _born_outside(self, half: Half) -> Event:
        return events.born_outside(self._caller(), half)

    def _caller(self) -> tuple[Frame, ...]:
        frame = self.outside.start.frame
        return caller() if frame is None else caller_among(frames.positions_to_user(frame))

    def _wanted_modules(self) -> list[nn.Module]:
        alarms = {call: call.alarms for call in self.counted}
        first = [*list(in_time(alarms, "forward"))[:_MOST_LENT], *list(in_time(alarms, "backward"))[:_MOST_LENT]]
        return [module for call in first for module in call.stack.modules]

    def _agreed(self, own: Verdict) -> Verdict:
        """The event of the lowest rank, among those that can tell most. Reduced gradients alarm the others too."""
        if own.event is not None:
            own = Verdict(replace(own.event, rank=self.ranks.own))
        verdicts = self.ranks.gather(own)
        found = [verdict.event for verdict in verdicts if verdict.event is not None]
        return Verdict(min(found, key=_vagueness, default=None), any(verdict.is_overflow for verdict in verdicts))

    def _heard_through_gradients(self) -> Verdict:
        if loss_scale(self.outside.start.roots) > 1:
            return Verdict(is_overflow=True)
        cause = "the reduced gradients hold Inf or NaN from another rank; under Join the ranks cannot tell which"
        event = events.unexplained(self._caller(), "backward", cause, "read the other ranks' messages")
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
        announce(event, action, self.policy, skipped)

    def _protect(self, action: Action) -> int:
        self._taint("warn" if action == "warn" else "skip")
        if action == "warn":
            self._intercept()
            return 0
        skipped = (
            windows.spoil(weights, accumulates=self.outside.start.accumulates) if (weights := self._weights()) else 0
        )
        self._roll_back()
        return skipped

    def _taint(self, verdict: object) -> None:
        updates.guard_steps()
        windows.taint(self._weights(), verdict)

    def _roll_back(self) -> None:
        restore([*(call.saved for call in self.calls if call.saved), *windows.saved_at_start(self._weights())])
        self._intercept()

    def _intercept(self) -> None:
        """Inside a closure, the optimizer is already past its hook."""
        if (optimizer := frames.stepping_optimizer(self.outside.start.frame)) is not None:
            updates.intercept(optimizer)

    def _every_weight(self) -> list[torch.Tensor]:
        """Those that the step reads, also without gradients."""
        return _unique([*(weight for call in self.calls for weight in call.weights), *self._weights()])

    def _weights(self) -> list[torch.Tensor]:
        """Those to whose gradients this `backward()` adds."""
        own = [weight for call in self.counted if "backward" in call.readings for weight in call.weights]
        return [each for each in _unique([*own, *self.outside.leaves, *self.ranks.weights]) if each.is_leaf]


def _unique(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(weight): weight for weight in weights if weight.requires_grad}.values())


def _vagueness(event: Event) -> tuple[bool, bool, bool, int]:
    return event.phase != "update", not event.op, event.spoiled == ("gradients",), event.rank or 0
