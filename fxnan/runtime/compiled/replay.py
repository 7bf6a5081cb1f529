"""After a fault, run a call's graph again op by op, to see where the value was born."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from fxnan._torch.autograd import without_autocast
from fxnan._torch.ops import changes_in_place, is_collective
from fxnan._torch.tensors import is_freed
from fxnan.graph.checks import run_past_check
from fxnan.graph.devices import raise_if_out_of_memory
from fxnan.graph.execute import MISSING, execute, on_copies
from fxnan.graph.generators import drawing_from, random_state
from fxnan.graph.joint import ORIGINAL
from fxnan.graph.step import Step, info
from fxnan.trace.tracer import Tracer


def replay(step: Step, inputs: Mapping[str, Any], *, draws: int = 0) -> Tracer:
    """Run the nodes whose operands there are, so without incoming gradients only forward. It changes nothing.

    Replays that differ in `draws` get different random numbers. None waits for an accelerator until it is asked.
    """
    tracer, nodes, given = Tracer(waits=False), list(step.graph.nodes), {}
    for node in (node for node in nodes if node.op != "call_function"):
        value = node.meta.get("constant", inputs.get(node.meta[ORIGINAL], MISSING))
        if value is not MISSING and not (isinstance(value, torch.Tensor) and is_freed(value)):
            given[node] = value
        elif getattr(info(node).result, "shape", None) == (0,):  # a token, which the compiler makes itself
            given[node] = torch.empty(0)
    devices = {tensor.device for tensor in given.values() if isinstance(tensor, torch.Tensor)}
    with torch.no_grad(), without_autocast(), drawing_from(random_state()):
        for device in devices | {torch.device("cpu")} if draws else ():
            torch.rand(draws, device=device)
        for node, value in given.items():
            if node in step.sources and value is not None:  # Inductor's token is None
                tracer.arrived(node, step.sources[node], value)
        execute(nodes, given, (), partial(_run, tracer))
    return tracer


def _run(tracer: Tracer, node: fx.Node, args: Any, kwargs: Any) -> Any:
    """A write would change the user's buffers, and a collective would wait for ranks that are not replaying."""
    op: Any = node.target
    if changes_in_place(op) or is_collective(op):
        return MISSING
    try:
        result, refusals = run_past_check(op, *on_copies(op, args, kwargs)[:2], waits=False)
    except (RuntimeError, IndexError) as error:  # eager kernels refuse some bad values; what ran still explains them
        raise_if_out_of_memory(error)
        return MISSING
    tracer.ran(node, args, kwargs, result)
    if refusals:
        tracer.refused(node, args, refusals)
    return result
