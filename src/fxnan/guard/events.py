"""From the flags of a step's calls to the event that names the guilty line."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from fxnan import kinds
from fxnan._torch.modules import uncompiled
from fxnan.errors import GuardWarning
from fxnan.findings import Event, Frame, Site
from fxnan.fixes.advice import advice
from fxnan.graph.program import positional_names
from fxnan.graph.step import Source, info
from fxnan.guard.calls import Call
from fxnan.guard.flags import Sentinel
from fxnan.guard.plan import Suspect
from fxnan.guard.replay import replay
from fxnan.hazards.causes import reach, seen_cause
from fxnan.hazards.faults import Fault, may_leave


def explain_step(calls: Sequence[Call], counted: Sequence[Call]) -> Event | None:
    """`calls` ran in this order. Only the `counted` ones can raise an alarm; the others may be where it began."""
    events, spoiled = [], []
    for call in calls:
        if call in counted and (alarms := _final(call, calls)) and (event := _explain(call, alarms)):
            events.append(_followed_back(event, call, calls))
            spoiled += [alarm.key for alarm in alarms if call.is_alarm(alarm)]
    if not events:
        return None
    # Backward runs the calls in reverse, so of its faults the last call's is the first to happen.
    forward = [event for event in events if event.phase == "forward"]
    first = forward[0] if forward else min(reversed(events), key=lambda event: event.kind == kinds.ARRIVED.name)
    return replace(first, reaches=reach(spoiled))


def explain_error(call: Call) -> Event | None:
    """The event behind an exception from a forward graph, if one of PyTorch's domain checks raised it."""
    step = call.plan.step
    faults = [] if step is None else replay(step, call.inputs).faults(step, [])
    return _event(call, faults[0]) if faults else None


def _final(call: Call, calls: Sequence[Call]) -> list[Sentinel]:
    """An output or a gradient that another graph takes in has not escaped yet: that graph may mask it."""
    position = calls.index(call)
    taken = {"output": _addresses(calls[position + 1 :]), "gradient": _addresses(calls[:position])}
    return [
        alarm
        for alarm in call.alarms
        if alarm.position is None or call.addresses[alarm.role][alarm.position] not in taken[alarm.role]
    ]


def _addresses(calls: Sequence[Call]) -> set[int]:
    return {each.data_ptr() for call in calls for each in call.inputs.values() if isinstance(each, torch.Tensor)}


def _followed_back(event: Event, call: Call, calls: Sequence[Call]) -> Event:
    """After a graph break, a bad input may be an earlier graph's output, and a bad gradient a later graph's."""
    if event.kind != kinds.ARRIVED.name:
        return event
    position, is_forward = calls.index(call), event.phase == "forward"
    for other in calls[:position][::-1] if is_forward else calls[position + 1 :]:
        handed_on = [
            alarm
            for alarm in other.alarms
            if (alarm.role == "gradient") != is_forward and (alarm.position is not None or alarm.role == "loss")
        ]
        if handed_on and (origin := _explain(other, handed_on)):
            return _followed_back(origin, other, calls)
    return event


def _explain(call: Call, alarms: list[Sentinel]) -> Event | None:
    """None if the alarms are only a mask's infinities, which are then ignored from here on."""
    step = call.plan.step
    if step is None:
        return _from_flags(call, alarms)
    alarmed = {alarm.key for alarm in alarms}
    sinks = [sink for sink in step.sinks if sink.key in alarmed]
    try:
        tracer = replay(step, call.inputs)
        faults = tracer.faults(step, sinks)
    except Exception as error:  # whatever went wrong, the fault must still be reported
        warnings.warn(f"fxnan could not replay the step: {error!r}", GuardWarning, stacklevel=1)
        return _from_flags(call, alarms)
    if faults:
        return _event(call, next((fault for fault in faults if fault.reaches), faults[0]))
    spoiled = [sink for sink in sinks if sink.node in tracer.origins]
    masks = {sink.name for sink in spoiled if may_leave(sink, deliberate=True)}
    call.plan.masks |= {(alarm.name, alarm.test) for alarm in alarms if alarm.name in masks and "inf" in alarm.test}
    rest = [alarm for alarm in alarms if call.is_alarm(alarm)]
    return _from_flags(call, rest) if rest else None


def _event(call: Call, fault: Fault) -> Event:
    place, seen = info(fault.node), fault.sighting
    if fault.source is not None:
        fault = replace(fault, source=replace(fault.source, name=_full_name(call, fault.source)))
    from_outside = fault.source is not None and fault.source.role == "gradient"
    return Event(
        stack=call.caller if from_outside else _whole_stack(call, place.site),
        module="" if from_outside else _joined(call.prefix, place.site.module),
        kind=fault.kind.name,
        phase="backward" if from_outside else place.phase,
        op=place.op,
        cause=seen_cause(fault) if seen else "this op's guard saw Inf or NaN" + _NOT_REPLAYED,
        fix=advice(fault),
        operands=seen.operands if seen else (),
        index=seen.index if seen else None,
        source=fault.source.name if fault.source else None,
        replayed=seen is not None,
    )


_NOT_REPLAYED = "; a replay did not fail, as happens when a fault depends on random numbers or on fused rounding"


def _from_flags(call: Call, alarms: list[Sentinel]) -> Event:
    """Blame the first guard that fired and can reach an alarm; failing that, name what left the graph."""
    alarmed = {alarm.key for alarm in alarms}
    for suspect in call.raised:
        if isinstance(suspect, Suspect) and any(sink.key in alarmed for sink in suspect.fault.reaches):
            return _event(call, suspect.fault)
    first = alarms[0]
    return Event(
        stack=_whole_stack(call, first.site),
        module=_joined(call.prefix, first.site.module),
        kind=kinds.UNEXPLAINED.name,
        phase="backward" if first.role == "gradient" else "forward",
        op="",
        cause="Inf or NaN leaves the graph at this line, and may have been born before it"
        + (_NOT_REPLAYED if call.plan.step is not None else ""),
        fix="run fxnan.analyze on this batch",
        replayed=False,
    )


def _full_name(call: Call, source: Source) -> str:
    if source.role in ("weight", "buffer"):
        return _joined(call.prefix, source.name)
    # Dynamo calls one of torch's own modules through a function of `*args`.
    head, _, position = source.name.partition(".")
    names = positional_names(uncompiled(call.modules[0])) if call.modules and head == "args" else []
    return names[int(position)] if position.isdecimal() and int(position) < len(names) else source.name


def _whole_stack(call: Call, site: Site) -> tuple[Frame, ...]:
    """The caller's last frame is usually the compiled function, with which the graph's own stack begins."""
    overlaps = bool(site.stack and call.caller) and call.caller[-1].file == site.stack[0].file
    is_same = overlaps and site.stack[0].function in call.caller[-1].function
    return call.caller[: -1 if is_same else None] + site.stack


def _joined(prefix: str, name: str) -> str:
    return ".".join(filter(None, (prefix, name)))
