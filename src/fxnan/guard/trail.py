"""Follow an alarm back through the calls of a step, and through the code between them, to the value's birth."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fxnan._torch.autograd import storage_of
from fxnan._torch.ops import is_random
from fxnan.errors import GuardWarning
from fxnan.findings import Event, Frame
from fxnan.graph.joint import ORIGINAL
from fxnan.graph.sites import caller_among
from fxnan.graph.step import Step
from fxnan.guard import events
from fxnan.guard.calls import Call, Half, half_of
from fxnan.guard.flags import Sentinel
from fxnan.guard.replay import replay
from fxnan.guard.rerun import can_rerun, rerun
from fxnan.guard.screen import Screen
from fxnan.hazards.faults import Fault, may_leave
from fxnan.hazards.samples import batch_size, samples_of
from fxnan.hazards.trace import Tracer

Alarms = dict[Call, list[Sentinel]]


class Lead(NamedTuple):
    """What one call's own graph has to say."""

    event: Event
    call: Call
    fault: Fault | None = None


class Trail:
    def __init__(self, calls: Sequence[Call], backward_caller: tuple[Frame, ...] = ()) -> None:
        self._calls, self._backward_caller = calls, backward_caller
        self._tracers: dict[Call, Tracer] = {}

    def first_event(self, alarms: Alarms, half: Half) -> Event | None:
        """Explain the earliest alarm of this half of the step. None if they are all a mask's infinities."""
        lead = self._first_lead(in_time(alarms, half))
        return None if lead is None else self._followed_back(lead)

    def event_outside(self, half: Half) -> Event | None:
        """For a value that escaped in uncompiled code. None if it cannot be told where it came from."""
        return self.rerun(self._calls) or self.first_event({call: call.alarms for call in self._calls}, half)

    def singularity(self, scale: float) -> Event | None:
        """A fault in the gradients that does not go away with the loss scale."""
        for call, alarms in in_time({call: call.alarms for call in self._calls}, "backward").items():
            if call.plan.step is not None and (call.fired or Screen(_arguments(call)).read()):
                incoming = zip(*call.given["backward"], strict=True)
                inputs = call.inputs | {name: each.nan_to_num(0, 0, 0) / scale for name, each in incoming}
                if (lead := _replayed(call, alarms, inputs, replay(call.plan.step, inputs))) is not None:
                    return self._followed_back(lead)
        return None

    def _first_lead(self, alarms: Alarms) -> Lead | None:
        return next(filter(None, (self._lead(call, each) for call, each in alarms.items())), None)

    def _lead(self, call: Call, alarms: list[Sentinel]) -> Lead | None:
        """None if the alarms are only a mask's infinities, which are then ignored from here on."""
        if (step := call.plan.step) is None:
            return Lead(events.event_from_flags(call, alarms), call)
        try:
            inputs = call.inputs
            if call not in self._tracers:
                self._tracers[call] = replay(step, inputs)
            lead = _replayed(call, alarms, inputs, self._tracers[call])
        except Exception as error:  # whatever went wrong, the fault must still be reported
            warnings.warn(f"fxnan could not replay the step: {error!r}", GuardWarning, stacklevel=1)
            return Lead(events.event_from_flags(call, alarms), call)
        if lead is not None:
            return lead
        origins = self._tracers[call].origins
        masks = {sink.name for sink in step.sinks if sink.node in origins and may_leave(sink, deliberate=True)}
        call.plan.masks |= {(alarm.name, alarm.test) for alarm in alarms if alarm.name in masks and "inf" in alarm.test}
        rest = [alarm for alarm in alarms if call.is_alarm(alarm)]
        return Lead(events.event_from_flags(call, rest), call) if rest else None

    def _followed_back(self, lead: Lead) -> Event:
        """A bad input may be an earlier graph's output, and a bad gradient a later graph's."""
        event, call, fault = lead
        source = None if fault is None else fault.source
        if fault is not None and (source is None or source.role in ("weight", "constant")):
            return event
        half: Half = "backward" if event.phase == "backward" else "forward"
        before = _before(call, half, self._calls)
        if source is not None and source.role == "buffer":
            writers = {c: [a for a in each if a.role == "buffer"] for c, each in before.items() if c.key == call.key}
            return self.first_event(writers, half) or event
        feeders = {
            other: taken for other, each in before.items() if (taken := [a for a in each if call.takes(other, a)])
        }
        if (origin := self._first_lead(feeders)) is not None:
            return self._followed_back(origin)
        if fault is None or (half == "forward" and _as_an_argument(call, fault) is not None):
            return event
        if (found := self.rerun([call, *before])) is not None:
            return found
        handed_on = {other: on for other, each in before.items() if (on := [a for a in each if a.position is not None])}
        if (origin := self._first_lead(handed_on)) is not None:
            return self._followed_back(origin)
        if half == "forward":
            return events.from_between_graphs(event)
        return replace(event, stack=self._backward_caller or event.stack)

    def rerun(self, calls: Iterable[Call]) -> Event | None:
        """The fault that shows when the functions of these calls run again, uncompiled."""
        for entry, call in {call.entry: call for call in calls}.items():
            if entry is not None and can_rerun(entry):
                try:
                    event = rerun(entry, caller_among(call.stack.positions[call.stack.depth :]))
                except Exception:  # the user's code need not be fit to run twice
                    continue
                if event is not None:
                    return event
        return None


def in_time(alarms: Alarms, half: Half) -> Alarms:
    """The alarms of one half of the step, in the order in which the calls ran that half."""
    found = {call: own for call, each in alarms.items() if (own := [a for a in each if half_of(a) == half])}
    return dict(sorted(found.items(), key=lambda item: item[0].readings[half].time))


def explain_error(call: Call) -> Event | None:
    """The event behind an exception from a forward graph, if one of PyTorch's domain checks raised it."""
    step, inputs = call.plan.step, call.inputs
    lead = None if step is None else _replayed(call, [], inputs, replay(step, inputs))
    return None if lead is None else lead.event


def _before(call: Call, half: Half, calls: Sequence[Call]) -> Alarms:
    """The alarms that came before the call ran this half, the nearest first."""
    earlier = in_time({other: other.alarms for other in calls}, half).items()
    time = call.readings[half].time if half in call.readings else call.time
    return {other: alarms for other, alarms in reversed(earlier) if other.readings[half].time < time}


def _replayed(call: Call, alarms: list[Sentinel], inputs: dict[str, Any], tracer: Tracer) -> Lead | None:
    step, alarmed = call.plan.step, {alarm.key for alarm in alarms}
    assert step is not None
    sinks = [sink for sink in step.sinks if sink.key in alarmed]
    if not (faults := tracer.faults(step, sinks)):
        return None
    fault = next((fault for fault in faults if fault.reaches), faults[0])
    size = batch_size(call.entry.inputs.values() if call.entry else _arguments(call))
    samples = samples_of(fault, step, tracer.shapes.get, size)
    if samples and _draws(step, fault.node):  # other dropout masks than the step's may fail in other samples
        second = replay(step, inputs, draws=1)
        again = [each for each in second.faults(step, sinks) if each.node is fault.node]
        samples = samples if again and samples_of(again[0], step, second.shapes.get, size) == samples else ()
    return Lead(events.event_in(call, _as_an_argument(call, fault) or fault, samples), call, fault)


def _arguments(call: Call) -> list[torch.Tensor]:
    pairs = zip(call.subject.names, call.args, strict=False)
    return [value for (role, _), value in pairs if role == "input" and isinstance(value, torch.Tensor)]


def _as_an_argument(call: Call, fault: Fault) -> Fault | None:
    """The fault with the user's name for the input in which it arrived. None if the user did not pass that input."""
    if call.entry is None or fault.source is None or fault.source.role != "input":
        return fault
    storage = storage_of(call.inputs[fault.node.meta[ORIGINAL]])
    name = next((name for name, tensor in call.entry.inputs.items() if storage_of(tensor) == storage), None)
    return None if name is None else replace(fault, source=replace(fault.source, name=name))


def _draws(step: Step, last: fx.Node) -> bool:
    """Whether the node depends on random numbers."""
    needed = {last}
    for node in reversed(step.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return any(is_random(node.target) for node in needed)
