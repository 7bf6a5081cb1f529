"""Find where a value was born, by replaying the graphs of a step that raised an alarm."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fxnan._torch.ops import is_random
from fxnan.findings import Event
from fxnan.graph.nested import named_tensors
from fxnan.graph.walks import ancestors
from fxnan.hazards.faults import may_leave
from fxnan.runtime.compiled.calls import GraphCall, Half, half_of
from fxnan.runtime.compiled.events import event_from_flags, event_in
from fxnan.runtime.compiled.flags import ExitCheck
from fxnan.runtime.compiled.replay import replay
from fxnan.runtime.compiled.stand_ins import Gone
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.state.finite import FiniteCheck
from fxnan.trace.samples import batch_size, samples_of
from fxnan.trace.tracer import Tracer

Alarms = dict[GraphCall, list[ExitCheck]]


def explain(escapes: Alarms, calls: Sequence[GraphCall], half: Half, trial: Trial) -> Event | None:
    """Explain the first value that escaped from this half of a step. There is no event for a mask's infinities."""
    event = first_event(escapes, half, trial)
    return None if event is None else _followed_back(event, calls, half, trial)


def _followed_back(event: Event, calls: Sequence[GraphCall], half: Half, trial: Trial) -> Event:
    """A value that came into its graph is looked for in a second run, and failing that in the graphs before."""
    is_only_graph = len(calls) == 1 and not calls[0].is_part
    if event.arrived_in in ("weight", "constant") or (event.replayed and event.arrived_in is None):
        return event
    if is_only_graph and event.arrived_in != "gradient":
        return event
    return trial.birth or first_event({call: call.alarms for call in calls}, half, trial) or event


def first_event(alarms: Alarms, half: Half, trial: Trial) -> Event | None:
    return next(filter(None, (_event_of(call, own, trial) for call, own in in_time(alarms, half).items())), None)


def singularity(calls: Sequence[GraphCall], scale: float, trial: Trial) -> Event | None:
    """Find a fault in the gradients that does not go away with the loss scale."""
    alarmed = in_time({call: call.alarms for call in calls if call.plan.step is not None}, "backward")
    checks = {call: FiniteCheck(_inputs(call)) for call in alarmed}
    replays = (_without_scale(call, scale) for call in alarmed if call.fired or checks[call].read())
    # On an accelerator all are replayed before any is read, which takes one wait.
    for call, inputs, tracer in replays if all(call.is_on_cpu for call in alarmed) else list(replays):
        if (event := _replayed(call, alarmed[call], inputs, tracer)) is not None:
            return _followed_back(event, calls, "forward", trial)
    return None


def _without_scale(call: GraphCall, scale: float) -> tuple[GraphCall, dict[str, Any], Tracer]:
    inputs, incoming = call.inputs, call.given["backward"][0]
    inputs |= {name: inputs[name].nan_to_num(0, 0, 0) / scale for name in incoming if name in inputs}
    assert call.plan.step is not None
    return call, inputs, replay(call.plan.step, inputs)


def _event_of(call: GraphCall, alarms: list[ExitCheck], trial: Trial) -> Event | None:
    """If the alarms are only a mask's infinities, they are ignored from here on."""
    if (step := call.plan.step) is None:
        return event_from_flags(call, alarms, "")
    try:
        tracer = replay(step, inputs := call.inputs)
        if (event := _replayed(call, alarms, inputs, tracer)) is not None:
            return event
    except Exception as error:  # the fault must still be reported
        return event_from_flags(call, alarms, events.failed_replay(error))
    masks = {sink.name for sink in step.sinks if sink.node in tracer.origins and may_leave(sink, deliberate=True)}
    if call.has(Gone) and trial.again.fails and trial.birth is None:  # a second run has the infinities, and no fault
        masks = {alarm.name for alarm in alarms}
    call.plan.masks |= {(alarm.name, alarm.test) for alarm in alarms if alarm.name in masks and "inf" in alarm.test}
    rest = [alarm for alarm in alarms if call.is_alarm(alarm)]
    return event_from_flags(call, rest, events.NOT_REPLAYED) if rest else None


def in_time(alarms: Alarms, half: Half) -> Alarms:
    """Give the alarms of one half of the step, in the order in which the calls ran that half."""
    found = {call: own for call, every in alarms.items() if (own := [a for a in every if half_of(a) == half])}
    return dict(sorted(found.items(), key=lambda item: item[0].readings[half].time))


def explain_error(call: GraphCall) -> Event | None:
    """Find the event behind an exception from a forward graph, if one of PyTorch's domain checks raised it."""
    step, inputs = call.plan.step, call.inputs
    return None if step is None else _replayed(call, [], inputs, replay(step, inputs))


def _replayed(call: GraphCall, alarms: list[ExitCheck], inputs: dict[str, Any], tracer: Tracer) -> Event | None:
    step, alarmed = call.plan.step, {alarm.key for alarm in alarms}
    assert step is not None
    sinks = [sink for sink in step.sinks if sink.key in alarmed]
    if not (faults := tracer.faults(step, sinks)):
        return None
    fault, function = next((fault for fault in faults if fault.reaches), faults[0]), call.is_part and call.function
    size = batch_size(named_tensors((function.args, function.kwargs)).values() if function else _inputs(call))
    samples = samples_of(fault, step, tracer.shapes.get, size)
    # Other dropout masks than the step's may fail in other samples.
    if samples and any(is_random(node.target) for node in ancestors([fault.node])):
        second = replay(step, inputs, draws=1)
        again = [other for other in second.faults(step, sinks) if other.node is fault.node]
        samples = samples if again and samples_of(again[0], step, second.shapes.get, size) == samples else ()
    return replace(event_in(call, fault), samples=samples)


def _inputs(call: GraphCall) -> list[torch.Tensor]:
    pairs = zip(call.graph.names, call.args, strict=False)
    return [value for (role, _), value in pairs if role == "input" and isinstance(value, torch.Tensor)]
