"""What the flags of a guarded step say, for the core to judge."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import nn

from fxnan._torch.distributed import is_distributed
from fxnan.findings import Event, Frame
from fxnan.graph import sites
from fxnan.graph.step import SinkRole
from fxnan.runtime.buffers import Saved
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.compiled.calls import GraphCall
from fxnan.runtime.compiled.events import born_outside
from fxnan.runtime.compiled.flags import ExitCheck
from fxnan.runtime.compiled.outside import Outside
from fxnan.runtime.compiled.source import program_behind
from fxnan.runtime.compiled.trail import CallTrail, in_time
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.policy import Policy
from fxnan.runtime.skips import Weights
from fxnan.runtime.verdict import StepEvidence

_MOST_LENT = 2  # of each half, the calls for whose replay FSDP gathers weights


def batch_of(calls: Sequence[GraphCall]) -> dict[str, torch.Tensor]:
    """The inputs of the first graph that still has them."""
    pairs = (zip(call.graph.names, call.args, strict=False) for call in calls if call.args)
    return {name: each for (role, name), each in next(pairs, ()) if role == "input" and isinstance(each, torch.Tensor)}


class CompiledEvidence(StepEvidence):
    def __init__(
        self, calls: Sequence[GraphCall], counted: Sequence[GraphCall], outside: Outside, policy: Policy
    ) -> None:
        """`calls` are in the order in which they ran, and the fault may have begun in any.

        Only the `counted` can raise an alarm, and their flags have been read.
        """
        self._calls, self._counted, self._outside, self.start = calls, counted, outside, outside.start
        escapes = {call: [each for each in call.alarms if self._has_escaped(call, each)] for call in counted}
        self._escapes = {call: alarms for call, alarms in escapes.items() if alarms}
        self._first = [*in_time(self._escapes, "forward"), *in_time(self._escapes, "backward")][:1]
        self.policy = self._first[0].graph.policy if self._first else policy  # each model may have a Guard of its own
        self.saved: list[Saved] = [each for call in calls for each in call.copies]
        self.modules = [module for call in counted for module in call.stack.modules[-1:] or call.models]
        own = [weight for call in counted if "backward" in call.readings for weight in call.weights]
        self.weights = [each for each in dict.fromkeys((*own, *outside.leaves)) if each.requires_grad and each.is_leaf]

    def is_suspect(self) -> bool:
        return bool(self._escapes or self._outside.spoiled())

    def forward_fault(self, scale: float) -> Event | None:
        event = self._trail.first_event(self._escapes, "forward")
        if event is not None or all(role == "gradient" for role, _ in self._outside.spoiled(scale)):
            return event
        event = self._trail.event_outside("forward")
        return event or (None if self._outside.learn_masks() else born_outside(self._caller(), "forward"))

    def backward_fault(self, scale: float) -> Event | None:
        if not (in_time(self._escapes, "backward") or self._outside.spoiled()):
            return None
        if scale > 1:
            return self._trail.singularity(scale)
        event = self._trail.first_event(self._escapes, "backward") or self._trail.event_outside("backward")
        return event or born_outside(self._caller(), "backward")

    def damage(self, scale: float) -> Iterator[tuple[SinkRole, str]]:
        for call, alarms in self._escapes.items():
            yield from (alarm.key for alarm in alarms if call.is_alarm(alarm) and alarm.test != "domain")
        names = self._counted[0].weight_names if self._counted else {}
        for role, each in self._outside.spoiled():  # `reach` leaves out a name that is a number
            yield role, each if isinstance(each, str) else names.get(id(each), str(id(each)))

    def model_call(self) -> ModelCall | None:
        return next((call.model_call for call in (*self._first, *self._counted) if call.model_call), None)

    def trial(self) -> Trial:
        if (noted := super().trial()).program is not None:
            return noted
        model = next(iter(self.modules), None)
        if is_distributed() or not self.start.roots or (program := program_behind(self.start.frame, model)) is None:
            return Trial(inputs=batch_of(self._counted), obstacle="its code could not be put together again")
        return Trial(program, program.inputs, saved=self.saved, is_compiled=True, keeps_random_state=False)

    def modules_to_replay(self) -> list[nn.Module]:
        alarms = {call: call.alarms for call in self._counted}
        first = [*list(in_time(alarms, "forward"))[:_MOST_LENT], *list(in_time(alarms, "backward"))[:_MOST_LENT]]
        return [module for call in first for module in call.stack.modules]

    def weights_read(self) -> Weights:
        return list(dict.fromkeys((*(weight for call in self._calls for weight in call.weights), *self.weights)))

    @cached_property
    def _trail(self) -> CallTrail:
        for call in set(self._calls) - set(self._counted):
            call.read()
        return CallTrail(self._calls, self._caller())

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
            return is_leaf or not self._outside.sees_every_leaf
        return (
            call.invocation is None
            or call.invocation.returned is None
            or (call.time, alarm.name) in call.invocation.returned
        )
