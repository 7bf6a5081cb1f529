"""Put a fault into words, as the event that names the guilty line."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

from fxnan import kinds
from fxnan.errors import GuardWarning
from fxnan.findings import Event, Frame, Phase, Spoiled
from fxnan.fixes.advice import advice
from fxnan.graph.devices import is_out_of_memory
from fxnan.graph.step import SinkRole, info
from fxnan.hazards.causes import reach, seen_cause
from fxnan.hazards.faults import Fault

NOT_REPLAYED = "; a replay did not fail, as happens when a fault depends on random numbers or on fused rounding"
WATCH_IT = "run the whole step under fxnan.watch()"
_SPOILED: dict[SinkRole, Spoiled] = {
    "loss": "loss",
    "output": "outputs",
    "gradient": "gradients",
    "buffer": "buffers",
    "weight": "weights",
}


def failed_replay(error: Exception) -> str:
    """Warn that a replay raised, and give the words with which the event's cause says so."""
    warnings.warn(f"fxnan could not replay the step: {error!r}", GuardWarning, stacklevel=1)
    return "; the replay ran out of memory" if is_out_of_memory(error) else "; the step could not be replayed"


def event_of(fault: Fault, samples: tuple[int, ...] = ()) -> Event:
    place, seen, role = info(fault.node), fault.sighting, fault.source.role if fault.source else None
    return Event(
        stack=place.site.stack,
        module=place.site.module,
        kind=fault.kind.name,
        phase=place.phase,
        op=place.op,
        cause=seen_cause(fault) if seen else "this op's guard saw Inf or NaN",
        fix=advice(fault),
        operands=seen.operands if seen else (),
        index=seen.index if seen else None,
        source=fault.source.name if fault.source else None,
        arrived_in="gradient" if role == "seed" else role,
        replayed=seen is not None,
        spoiled=("weights",) if role == "weight" else (),
        samples=samples,
    )


def unexplained(stack: tuple[Frame, ...], phase: Phase, cause: str, fix: str) -> Event:
    return Event(stack=stack, kind=kinds.UNEXPLAINED.name, phase=phase, op="", cause=cause, fix=fix, replayed=False)


def with_damage(event: Event, sinks: Iterable[tuple[SinkRole, str]]) -> Event:
    """Add what the value reached."""
    sinks = list(sinks)
    roles = {role for role, _ in sinks}
    spoiled = tuple(word for role, word in _SPOILED.items() if role in roles or word in event.spoiled)
    return replace(event, reaches=reach(sinks), spoiled=spoiled)
