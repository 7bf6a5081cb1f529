"""Put a fault in a compiled graph into words. Its names and stacks are relative to the frame that Dynamo compiled."""

from dataclasses import replace

from fxnan._torch.modules import uncompiled
from fxnan.findings import Event, Frame, Site
from fxnan.graph.program import positional_names
from fxnan.graph.step import Source
from fxnan.hazards.faults import Fault
from fxnan.runtime.compiled.calls import GraphCall, half_of
from fxnan.runtime.compiled.flags import ExitCheck
from fxnan.runtime.compiled.stand_ins import Outline
from fxnan.runtime.diagnosis import events

_OUTLINED = "; the replay knew only the largest magnitude in each row of the incoming gradient"
_BETWEEN = "; it came with the batch, or was made by uncompiled code before this line"


def event_in(call: GraphCall, fault: Fault) -> Event:
    if fault.source is not None:
        fault = replace(fault, source=replace(fault.source, name=_full_name(call, fault.source)))
    event = events.event_of(fault)
    role = None if fault.source is None else fault.source.role
    if event.replayed and call.has(Outline) and (event.phase == "backward" or role == "gradient"):
        event = replace(event, cause=event.cause + _OUTLINED)
    if role == "gradient":
        return replace(event, stack=call.caller, module="", phase="backward")
    if role == "input" and call.is_part:  # Dynamo's name for it would mean nothing to the user
        event = replace(event, cause=event.cause + _BETWEEN, fix=events.WATCH_IT)
        event = replace(event, source=None, replayed=False, arrived_in=None)
    return replace(event, stack=_whole_stack(call, event), module=_joined(call.prefix, event.module))


def event_from_flags(call: GraphCall, alarms: list[ExitCheck], excuse: str) -> Event:
    """Blame the first guard that fired and can reach an alarm; failing that, name what left the graph.

    The `excuse` ends the cause, and says why no replay showed more.
    """
    alarmed = {alarm.key for alarm in alarms}
    for suspect in call.fired:
        if any(sink.key in alarmed for sink in suspect.fault.reaches):
            event = event_in(call, suspect.fault)
            return replace(event, cause=event.cause + excuse)
    first = alarms[0]
    cause = "Inf or NaN leaves the graph at this line, and may have been born before it"
    cause = ("an operand is outside the domain of the op on this line" if first.test == "domain" else cause) + excuse
    event = events.unexplained(_whole_stack(call, first.site), half_of(first), cause, "run fxnan.analyze on this batch")
    return replace(event, module=_joined(call.prefix, first.site.module))


def _full_name(call: GraphCall, source: Source) -> str:
    if source.role in ("weight", "buffer"):
        return _joined(call.prefix, source.name)
    # Dynamo calls one of torch's own modules through a function of `*args`.
    head, _, position = source.name.partition(".")
    modules = call.stack.modules
    names = positional_names(uncompiled(modules[0])) if modules and head == "args" else []
    return names[int(position)] if position.isdecimal() and int(position) < len(names) else source.name


def _whole_stack(call: GraphCall, site: Site) -> tuple[Frame, ...]:
    """The caller's last frame is usually the compiled function, with which the graph's own stack begins."""
    caller = call.caller
    overlaps = bool(site.stack and caller) and caller[-1].file == site.stack[0].file
    is_same = overlaps and site.stack[0].function in caller[-1].function
    return caller[: -1 if is_same else None] + site.stack


def _joined(prefix: str, name: str) -> str:
    return ".".join(filter(None, (prefix, name)))
