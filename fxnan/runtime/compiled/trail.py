"""Follow an alarm back through the calls of a step, and through the code between them, to the value's birth."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fxnan._torch.ops import is_random
from fxnan._torch.tensors import local
from fxnan.errors import INTERNAL_ERRORS
from fxnan.findings import Event, Frame
from fxnan.graph.joint import ORIGINAL
from fxnan.graph.walks import ancestors
from fxnan.hazards.faults import Fault, may_leave
from fxnan.runtime.compiled.calls import GraphCall, Half, half_of
from fxnan.runtime.compiled.events import event_from_flags, event_in, from_between_graphs
from fxnan.runtime.compiled.flags import ExitCheck
from fxnan.runtime.compiled.replay import replay
from fxnan.runtime.compiled.stand_ins import Gone
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.state.finite import FiniteCheck
from fxnan.trace.samples import batch_size, samples_of
from fxnan.trace.tracer import Tracer

Alarms = dict[GraphCall, list[ExitCheck]]


class Lead(NamedTuple):
    """Holds what one call's own graph has to say."""

    event: Event
    call: GraphCall
    fault: Fault | None = None
    samples: Callable[[], tuple[int, ...]] = tuple
    """They cost a wait and perhaps a replay, and most leads only point to another."""

    def in_full(self) -> Event:
        return replace(self.event, samples=self.samples())


class CallTrail:
    def __init__(self, calls: Sequence[GraphCall], backward_caller: tuple[Frame, ...], trial: Trial) -> None:
        self._calls, self._backward_caller, self._trial = calls, backward_caller, trial
        self._tracers: dict[GraphCall, Tracer | Exception] = {}

    def first_event(self, alarms: Alarms, half: Half) -> Event | None:
        """Explain the earliest alarm of this half of the step, unless they are all a mask's infinities."""
        if (alarms := in_time(alarms, half)) and any(call.has(Gone) for call in alarms) and self._trial.birth:
            return self._trial.birth
        lead = self._first_lead(alarms)
        return None if lead is None else self._followed_back(lead)

    def event_outside(self, half: Half) -> Event | None:
        """Explain a value that escaped in uncompiled code, if it can be told where it came from."""
        return self._trial.birth or self.first_event({call: call.alarms for call in self._calls}, half)

    def singularity(self, scale: float) -> Event | None:
        """Find a fault in the gradients that does not go away with the loss scale."""
        alarmed = {call: each for call, each in self._alarmed("backward").items() if call.plan.step is not None}
        checks = {call: FiniteCheck(_arguments(call)) for call in alarmed}
        suspects = [call for call in alarmed if call.fired or checks[call].read() or self._is_fed_an_alarm(call)]
        replays = (self._without_scale(call, scale) for call in suspects)
        for call, inputs, tracer in replays if all(call.is_on_cpu for call in suspects) else list(replays):
            if (lead := _replayed(call, alarmed[call], inputs, tracer)) is not None:
                return self._followed_back(lead)
        return None

    def _is_fed_an_alarm(self, call: GraphCall) -> bool:
        return any(call.takes(other, alarm) for other, alarms in self._alarmed("forward").items() for alarm in alarms)

    def _without_scale(self, call: GraphCall, scale: float) -> tuple[GraphCall, dict[str, Any], Tracer]:
        inputs, incoming = call.inputs, call.given["backward"][0]
        inputs |= {name: inputs[name].nan_to_num(0, 0, 0) / scale for name in incoming if name in inputs}
        assert call.plan.step is not None
        return call, inputs, replay(call.plan.step, inputs)

    def _alarmed(self, half: Half) -> Alarms:
        return in_time({call: call.alarms for call in self._calls}, half)

    def _first_lead(self, alarms: Alarms) -> Lead | None:
        return next(filter(None, (self._lead(call, own) for call, own in alarms.items() if own)), None)

    def _tracer(self, call: GraphCall, half: Half) -> Tracer:
        """On an accelerator, each call to which the trail may lead is replayed before any is read."""
        others = [] if call in self._tracers or call.is_on_cpu else _before(call, half, self._calls)
        for each in (call, *others):
            if each not in self._tracers and each.plan.step is not None:
                try:
                    self._tracers[each] = replay(each.plan.step, each.inputs)
                except INTERNAL_ERRORS as error:  # its frames would keep the tensors
                    self._tracers[each] = error.with_traceback(None)
        if isinstance(tracer := self._tracers[call], Exception):
            raise tracer
        return tracer

    def _lead(self, call: GraphCall, alarms: list[ExitCheck]) -> Lead | None:
        """There is no lead if the alarms are only a mask's infinities, which are then ignored from here on."""
        if (step := call.plan.step) is None:
            return Lead(event_from_flags(call, alarms, ""), call)
        try:
            tracer = self._tracer(call, half_of(alarms[0]))
            lead = _replayed(call, alarms, call.inputs, tracer)
        except Exception as error:  # the fault must still be reported
            return Lead(event_from_flags(call, alarms, events.failed_replay(error)), call)
        if lead is not None:
            return lead
        masks = {sink.name for sink in step.sinks if sink.node in tracer.origins and may_leave(sink, deliberate=True)}
        if call.has(Gone) and self._trial.again.fails:  # a second run has the infinities too, and found no fault
            masks = {alarm.name for alarm in alarms}
        call.plan.masks |= {(alarm.name, alarm.test) for alarm in alarms if alarm.name in masks and "inf" in alarm.test}
        rest = [alarm for alarm in alarms if call.is_alarm(alarm)]
        return Lead(event_from_flags(call, rest, events.NOT_REPLAYED), call) if rest else None

    def _followed_back(self, lead: Lead) -> Event:
        while isinstance(found := self._behind(lead), Lead):
            lead = found
        return found

    def _behind(self, lead: Lead) -> Lead | Event:
        """A bad input may be an earlier graph's output, and a bad gradient a later graph's."""
        event, call, fault, _ = lead
        source = None if fault is None else fault.source
        if fault is not None and (source is None or source.role in ("weight", "constant")):
            return lead.in_full()
        half: Half = "backward" if event.phase == "backward" else "forward"
        before = _before(call, half, self._calls)
        if source is not None and source.role == "buffer":
            writers = {c: [a for a in each if a.role == "buffer"] for c, each in before.items() if c.key == call.key}
            return self.first_event(writers, half) or lead.in_full()
        feeders = {other: [alarm for alarm in alarms if call.takes(other, alarm)] for other, alarms in before.items()}
        if any(other.has(Gone) for other in feeders if feeders[other]) and self._trial.birth:
            return self._trial.birth
        if (origin := self._first_lead(feeders)) is not None:
            return origin
        if fault is None or (half == "forward" and _as_an_argument(call, fault) is not None):
            return lead.in_full()
        if (found := self._trial.birth) is not None:
            return found
        handed_on = {other: [a for a in alarms if a.position is not None] for other, alarms in before.items()}
        if (origin := self._first_lead(handed_on)) is not None:
            return origin
        if half == "forward":
            return from_between_graphs(lead.in_full())
        return replace(lead.in_full(), stack=self._backward_caller or event.stack)


def in_time(alarms: Alarms, half: Half) -> Alarms:
    """Give the alarms of one half of the step, in the order in which the calls ran that half."""
    found = {call: own for call, each in alarms.items() if (own := [a for a in each if half_of(a) == half])}
    return dict(sorted(found.items(), key=lambda item: item[0].readings[half].time))


def explain_error(call: GraphCall) -> Event | None:
    """Find the event behind an exception from a forward graph, if one of PyTorch's domain checks raised it."""
    step, inputs = call.plan.step, call.inputs
    lead = None if step is None else _replayed(call, [], inputs, replay(step, inputs))
    return None if lead is None else lead.in_full()


def _before(call: GraphCall, half: Half, calls: Sequence[GraphCall]) -> Alarms:
    """Give the alarms that came before the call ran this half, and the nearest first."""
    earlier = in_time({other: other.alarms for other in calls}, half).items()
    time = call.readings[half].time if half in call.readings else call.time
    return {other: alarms for other, alarms in reversed(earlier) if other.readings[half].time < time}


def _replayed(call: GraphCall, alarms: list[ExitCheck], inputs: dict[str, Any], tracer: Tracer) -> Lead | None:
    step, alarmed = call.plan.step, {alarm.key for alarm in alarms}
    assert step is not None
    sinks = [sink for sink in step.sinks if sink.key in alarmed]
    if not (faults := tracer.faults(step, sinks)):
        return None
    fault = next((fault for fault in faults if fault.reaches), faults[0])

    def samples() -> tuple[int, ...]:
        size = batch_size(call.function.inputs.values() if call.function and call.is_part else _arguments(call))
        found = samples_of(fault, step, tracer.shapes.get, size)
        # Other dropout masks than the step's may fail in other samples.
        if found and any(is_random(node.target) for node in ancestors([fault.node])):
            second = replay(step, inputs, draws=1)
            again = [each for each in second.faults(step, sinks) if each.node is fault.node]
            return found if again and samples_of(again[0], step, second.shapes.get, size) == found else ()
        return found

    return Lead(event_in(call, _as_an_argument(call, fault) or fault), call, fault, samples)


def _arguments(call: GraphCall) -> list[torch.Tensor]:
    pairs = zip(call.graph.names, call.args, strict=False)
    return [value for (role, _), value in pairs if role == "input" and isinstance(value, torch.Tensor)]


def _as_an_argument(call: GraphCall, fault: Fault) -> Fault | None:
    """Give the fault the user's name for the input in which it arrived, or None if the user did not pass that."""
    if call.function is None or not call.is_part or fault.source is None or fault.source.role != "input":
        return fault
    storage = local(call.inputs[fault.node.meta[ORIGINAL]]).untyped_storage()
    names = (name for name, tensor in call.function.inputs.items() if local(tensor).untyped_storage() is storage)
    return None if (name := next(names, None)) is None else replace(fault, source=replace(fault.source, name=name))
