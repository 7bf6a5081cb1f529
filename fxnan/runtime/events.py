"""Put a fault into words, as the event that names the guilty line. If need be, run the user's code again for it."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from fxnan import kinds
from fxnan._torch.ops import DispatchMode, Op, is_collective
from fxnan.errors import INTERNAL_ERRORS, GuardWarning
from fxnan.findings import Event, Frame, Phase, Spoiled
from fxnan.fixes.advice import advice
from fxnan.graph.devices import is_out_of_memory
from fxnan.graph.program import Program
from fxnan.graph.record import record
from fxnan.graph.run import runs_clean
from fxnan.graph.step import SinkRole, info
from fxnan.hazards.causes import reach, seen_cause
from fxnan.hazards.faults import Fault
from fxnan.ranges.registry import has_rule
from fxnan.trace.samples import batch_size, samples_of
from fxnan.trace.tracer import Tracer

NOT_REPLAYED = "; a replay did not fail, as happens when a fault depends on random numbers or on fused rounding"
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
    """For a fault in a recorded step, whose nodes have their whole stacks."""
    place, seen = info(fault.node), fault.sighting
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
        replayed=seen is not None,
        spoiled=("weights",) if fault.source and fault.source.role == "weight" else (),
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


def rerun(program: Program, *, is_likely_clean: bool = False) -> Event | None:
    """The first fault of an uncompiled run, which leaves modules, gradients and random numbers as they were."""
    try:
        with _NoCollectives():
            if is_likely_clean and runs_clean(program):  # a plain run is quicker than a recorded one
                return None
            step, tracer = record(program, has_rule, partial(Tracer, waits=False))
    except (MemoryError, *INTERNAL_ERRORS) as error:  # the user's code need not be fit to run twice
        if is_out_of_memory(error):
            failed_replay(error)
        return None
    if not (faults := tracer.faults(step)):
        return None
    return event_of(faults[0], samples_of(faults[0], step, tracer.shapes.get, batch_size(program.inputs.values())))


class _NoCollectives(DispatchMode):
    """A collective raises here, where it would wait for ever."""

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op):
            raise RuntimeError("the other ranks are not running this step again")
        return op(*args, **(kwargs or {}))
