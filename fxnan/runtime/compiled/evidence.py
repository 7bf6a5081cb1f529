"""Add what the flags of a guarded step say to the evidence that the monitor judges."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from torch import nn

from fxnan._torch.frames import BackwardStart
from fxnan.findings import Event, Frame
from fxnan.graph import sites
from fxnan.graph.step import SinkRole
from fxnan.runtime.compiled.calls import GraphCall
from fxnan.runtime.compiled.events import born_outside
from fxnan.runtime.compiled.flags import ExitCheck
from fxnan.runtime.compiled.outside import leaves_beyond, losses_beyond
from fxnan.runtime.compiled.trail import CallTrail, in_time
from fxnan.runtime.diagnosis.trial import Trial, trial_of
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.monitor.follower import supervisor_of
from fxnan.runtime.respond.evidence import SAFE_SCALE, StepEvidence
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.respond.skips import Weights

_MOST_LENT = 2  # of each half, the calls for whose replay FSDP gathers weights


class CompiledEvidence(StepEvidence):
    def __init__(
        self,
        journal: Journal,
        policy: Policy,
        start: BackwardStart,
        calls: Sequence[GraphCall],
        counted: Sequence[GraphCall],
    ) -> None:
        """The fault may have begun in any of the `calls`. Only the `counted`, whose flags were read, raise an alarm."""
        self._calls, self._counted, leaves = calls, counted, leaves_beyond(start)
        self._functions = list(dict.fromkeys(filter(None, (call.function for call in counted))))
        self._sees_every_leaf = bool(start.roots) and start.accumulates and all(w.grad is not None for w in leaves)
        escapes = {call: [alarm for alarm in call.alarms if self._has_escaped(call, alarm)] for call in counted}
        self._escapes = {call: alarms for call, alarms in escapes.items() if alarms}
        self._first = [*in_time(self._escapes, "forward"), *in_time(self._escapes, "backward")][:1]
        policy = self._first[0].graph.policy if self._first else policy  # each model may have a Guard of its own
        own = [weight for call in counted if "backward" in call.readings for weight in call.weights]
        super().__init__(
            journal=journal,
            policy=supervisor_of(journal) or policy,
            start=start,
            weights=[weight for weight in dict.fromkeys((*own, *leaves)) if weight.requires_grad and weight.is_leaf],
            losses=losses_beyond(start),
            leaves=leaves,
            models=[model for call in counted for model in call.stack.modules[-1:] or call.models],
            highest_scale=SAFE_SCALE if supervisor_of(journal) is None else math.inf,
        )

    def is_suspect(self) -> bool:
        return bool(self._escapes or self.spoiled() or self._spoiled_results())

    def fault(self, scale: float) -> Event | None:
        return self._forward_fault(scale) or self._backward_fault(scale)

    def _forward_fault(self, scale: float) -> Event | None:
        event, has_loss = self._trail.first_event(self._escapes, "forward"), "loss" in dict(self.spoiled(scale))
        if event is not None or not (has_loss or self._spoiled_results()):
            return event
        if (event := self._trail.event_outside("forward")) is None and not has_loss:
            for function in self._functions:
                function.learn_masks()
        return event or (born_outside(self._caller, "forward") if has_loss or self._spoiled_results() else None)

    def _backward_fault(self, scale: float) -> Event | None:
        if not (in_time(self._escapes, "backward") or self.spoiled()):
            return None
        if scale > 1:
            return self._trail.singularity(scale) or (self.trial.birth if scale <= self.highest_scale else None)
        event = self._trail.first_event(self._escapes, "backward") or self._trail.event_outside("backward")
        return event or born_outside(self._caller, "backward")

    def damage(self, scale: float) -> Iterator[tuple[SinkRole, str]]:
        for call, alarms in self._escapes.items():
            yield from (alarm.key for alarm in alarms if call.is_alarm(alarm) and alarm.test != "domain")
        yield from self._spoiled_results()
        yield from super().damage(scale)

    @cached_property
    def trial(self) -> Trial:
        self.journal.catch_up()
        for call in self._calls:
            if call.function is not None and (unit := call.function.unit) is not None and not unit.positions:
                unit.positions = list(call.stack.positions[call.stack.depth :])
        trial = trial_of(self.journal, self.start.roots, list(filter(None, (each.unit for each in self._functions))))
        trial.snapshots += (snapshot for call in self._calls for snapshot in call.snapshots)
        if (function := self._first[0].function if self._first else None) and (function.args or function.kwargs):
            trial.failed_call = {"model": function.compiled, "args": function.args, "kwargs": function.kwargs}
            if function.unit is not None and function.unit.random is not None:
                trial.failed_call["random"] = function.unit.random
        return trial

    def modules_to_replay(self) -> list[nn.Module]:
        alarms = {call: call.alarms for call in self._counted}
        first = [*list(in_time(alarms, "forward"))[:_MOST_LENT], *list(in_time(alarms, "backward"))[:_MOST_LENT]]
        return [module for call in first for module in call.stack.modules]

    def weights_read(self) -> Weights:
        return list(dict.fromkeys((*(weight for call in self._calls for weight in call.weights), *self.weights)))

    def _spoiled_results(self) -> list[tuple[SinkRole, str]]:
        return [result for function in self._functions for result in function.spoiled_results()]

    @cached_property
    def _trail(self) -> CallTrail:
        for call in set(self._calls) - set(self._counted):
            call.read()
        return CallTrail(self._calls, self._caller, self.trial)

    @property
    def _caller(self) -> tuple[Frame, ...]:
        return sites.caller_of(self.start.frame)

    def _has_escaped(self, call: GraphCall, alarm: ExitCheck) -> bool:
        """What other code takes in has not escaped yet, since that code may mask it."""
        if alarm.position is None:
            return True
        if any(other.takes(call, alarm) for other in self._counted):
            return False
        if alarm.role == "gradient":
            is_leaf = call.upstream.get(call.graph.names.index(("input", alarm.name))) is None
            return is_leaf or not self._sees_every_leaf
        returned = None if call.function is None else call.function.returned
        return returned is None or (call.time, alarm.name) in returned
