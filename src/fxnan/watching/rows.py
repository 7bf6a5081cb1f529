"""Find the batch in a replay, so that a fault can be put down to its rows."""

import torch
from torch import nn

from fxnan._torch.modules import unwrapped
from fxnan.graph.step import Spec
from fxnan.hazards.faults import Fault
from fxnan.hazards.samples import batch_size, samples_of
from fxnan.watching.modules import RootCall
from fxnan.watching.replay import Replay
from fxnan.watching.tape import Entry


def rows_of(fault: Fault, replay: Replay, roots: list[RootCall], model: nn.Module | None) -> tuple[int, ...]:
    """The batch is what the model was last called with, and whatever else came from outside, such as a target."""
    calls = [call for call in roots if call.arguments]
    own = [call for call in calls if unwrapped(call.module) is model] or calls[:1]
    arguments = {entry: call for call in own for entry in call.arguments.values()}
    time_first = {entry for entry, call in arguments.items() if _has_time_first(call, entry)}
    inputs = [node for node, source in replay.step.sources.items() if source.role == "input"]
    given = [node for node, entry in replay.entries.items() if entry in arguments and node.op == "call_function"]
    batch = {node for node in (*inputs, *given) if replay.entries.get(node) not in time_first}
    last = [node for node in given if arguments[replay.entries[node]] is own[-1]] if roots else inputs
    size = batch_size(Spec(replay.tracer.shapes.get(node, ()), torch.bool) for node in last if node in batch)
    return samples_of(fault, replay.step, replay.tracer.shapes.get, size, batch)


def _has_time_first(call: RootCall, argument: Entry) -> bool:
    """As PyTorch's attention and recurrent layers take a sequence by default."""
    return getattr(call.module, "batch_first", True) is False and len(argument.operands[0].shape) == 3
