"""After a fault between graphs, run the whole compiled function again, uncompiled and under the recorder."""

from functools import partial
from typing import Any

from fxnan._torch.distributed import is_distributed
from fxnan._torch.ops import DispatchMode, Op, is_collective
from fxnan.findings import Event, Frame
from fxnan.graph.program import Program, argument_names
from fxnan.graph.record import record
from fxnan.guard.entry import Entry
from fxnan.guard.events import event_of
from fxnan.guard.ranks import replicated
from fxnan.hazards.samples import batch_size, samples_of
from fxnan.hazards.trace import Tracer
from fxnan.ranges.registry import has_rule


def can_rerun(entry: Entry) -> bool:
    """Not from inside the function, as when it calls `backward()` itself; nor if it may run DDP or FSDP."""
    is_alone = not is_distributed() if entry.module is None else replicated(list(entry.module.modules())) is None
    return entry.has_ended and is_alone


def rerun(entry: Entry, caller: tuple[Frame, ...]) -> Event | None:
    """It leaves the modules, the gradients and the random numbers as they were."""
    function = entry.function
    names = argument_names(function, entry.args)
    program = Program(
        function,
        entry.args,
        entry.kwargs,
        None,
        None,
        names,
        caller,
        forward_only=not entry.trains,
        around=entry.as_it_ran,
    )
    with alone():
        return first_event(program)


def first_event(program: Program) -> Event | None:
    step, tracer = record(program, has_rule, partial(Tracer, waits=False))
    if not (faults := tracer.faults(step)):
        return None
    return event_of(faults[0], samples_of(faults[0], step, tracer.shapes.get, batch_size(program.inputs.values())))


def alone() -> DispatchMode:
    """A context in which a collective raises, where it would wait for ever."""
    return _Alone()


class _Alone(DispatchMode):
    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op):
            raise RuntimeError("the other ranks are not running this step again")
        return op(*args, **(kwargs or {}))
