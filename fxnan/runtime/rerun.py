"""After a fault that no replay explains, run the user's code again, uncompiled and under the recorder."""

from functools import partial
from typing import Any

from fxnan._torch.ops import DispatchMode, Op, is_collective
from fxnan.findings import Event
from fxnan.graph.program import Program
from fxnan.graph.record import record
from fxnan.ranges.registry import has_rule
from fxnan.runtime.events import event_of
from fxnan.trace.samples import batch_size, samples_of
from fxnan.trace.tracer import Tracer


def first_event(program: Program) -> Event | None:
    step, tracer = record(program, has_rule, partial(Tracer, waits=False))
    if not (faults := tracer.faults(step)):
        return None
    return event_of(faults[0], samples_of(faults[0], step, tracer.shapes.get, batch_size(program.inputs.values())))


class NoCollectives(DispatchMode):
    """A collective raises here, where it would wait for ever."""

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op):
            raise RuntimeError("the other ranks are not running this step again")
        return op(*args, **(kwargs or {}))
