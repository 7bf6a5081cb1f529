"""Judge one guarded step: read its flags, and explain what escaped."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fxnan.errors import GuardWarning, NonFiniteError
from fxnan.findings import Event, Frame
from fxnan.graph.sites import caller_of
from fxnan.graph.step import SinkRole
from fxnan.guard import events, updates
from fxnan.guard.calls import Call
from fxnan.guard.flags import Sentinel
from fxnan.guard.links import Half
from fxnan.guard.outside import Outside
from fxnan.guard.policy import Policy, announce
from fxnan.guard.ranks import ALONE, Ranks
from fxnan.guard.response import Held, Response, Verdict
from fxnan.guard.scaling import loss_scale
from fxnan.guard.trail import Alarms, Trail, in_time
from fxnan.report.text import render_event

_MOST_LENT = 2  # of each half, the calls for whose replay FSDP gathers weights


supervisor: Callable[[Event], None] | None = None
"""During a step under a trainer's callback: it is given the guard's faults, and responds by its own policy."""


def stop(event: Event, call: Call) -> None:
    """Raise for an op that PyTorch refused, after which the step cannot go on under any policy."""
    if supervisor is not None:
        supervisor(event)
        raise NonFiniteError(render_event(event), event)
    announce(event, "raise", call.subject.policy, scene=call.scene)


@dataclass
class Review:
    calls: Sequence[Call]
    """In the order in which they ran."""
    counted: Sequence[Call]
    """Only these can raise an alarm; the others may be where it began. Their flags have been read."""
    outside: Outside
    policy: Policy
    ranks: Ranks = ALONE

    def conclude(self, held: Held | None = None) -> None:
        """`held` is a fault of this rank's, from an earlier `backward()` in which the ranks could not talk."""
        escapes = self._escapes()
        is_suspect = bool(escapes or self.outside.spoiled())
        first = [*in_time(escapes, "forward"), *in_time(escapes, "backward")][:1]
        for call in first:
            self.policy = call.subject.policy  # each model of a step may have a Guard of its own

        def diagnose() -> Verdict:
            with self.ranks.lending(self._wanted_modules()):
                verdict = Verdict(held.event) if held else self._diagnose(escapes) if is_suspect else Verdict()
            if verdict.event is None:
                return verdict
            return Verdict(updates.fault_among(self._every_weight()) or verdict.event)

        response = self._response([*first, *self.counted])
        verdict = response.agree(is_suspect, diagnose, held)
        if supervisor is None:
            if verdict == Verdict() and self.outside.start.roots:
                updates.note_healthy(self.counted, self.outside.leaves, self.ranks)
            response.act(verdict)
        elif verdict.event is not None:
            supervisor(verdict.event)

    def hold(self) -> Held | None:
        """Find a fault, and leave the response to the next `backward()` that all ranks run."""
        if not ((escapes := self._escapes()) or self.outside.spoiled()):
            return None
        verdict = self._diagnose(escapes)
        if supervisor is None:
            return self._response([*escapes, *self.counted]).hold(verdict)
        if verdict.event is not None:
            supervisor(verdict.event)
        return None

    def _response(self, suspects: Sequence[Call]) -> Response:
        saved = [call.saved for call in self.calls if call.saved]
        scenes = (call.scene for call in suspects if call.scene)
        return Response(self.policy, self.ranks, self.outside.start, self._weights(), saved, lambda: next(scenes, None))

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
        sinks = [alarm.key for call, alarms in escapes.items() for alarm in alarms if _is_damage(call, alarm)]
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
        return caller_of(self.outside.start.frame)

    def _wanted_modules(self) -> list[nn.Module]:
        alarms = {call: call.alarms for call in self.counted}
        first = [*list(in_time(alarms, "forward"))[:_MOST_LENT], *list(in_time(alarms, "backward"))[:_MOST_LENT]]
        return [module for call in first for module in call.stack.modules]

    def _every_weight(self) -> list[torch.Tensor]:
        """Those that the step reads, also without gradients."""
        return _unique([*(weight for call in self.calls for weight in call.weights), *self._weights()])

    def _weights(self) -> list[torch.Tensor]:
        """Those to whose gradients this `backward()` adds."""
        own = [weight for call in self.counted if "backward" in call.readings for weight in call.weights]
        return [each for each in _unique([*own, *self.outside.leaves, *self.ranks.weights]) if each.is_leaf]


def _is_damage(call: Call, alarm: Sentinel) -> bool:
    return call.is_alarm(alarm) and alarm.test != "domain"


def _unique(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(weight): weight for weight in weights if weight.requires_grad}.values())
