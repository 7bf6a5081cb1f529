"""After a fault, run a call's graph again op by op, to see where the value was born."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxnan._torch.autograd import without_autocast
from fxnan._torch.ops import changes_in_place, is_collective
from fxnan._torch.tensors import is_freed
from fxnan.graph.checks import run_past_check
from fxnan.graph.joint import ORIGINAL
from fxnan.graph.step import Step, info
from fxnan.hazards.trace import Tracer


def replay(step: Step, inputs: Mapping[str, Any], *, draws: int = 0) -> Tracer:
    """Runs the nodes whose operands there are, so without incoming gradients only forward. It changes nothing.

    Replays that differ in `draws` get different random numbers.
    """
    tracer = Tracer()
    values: dict[fx.Node, Any] = {}
    waiting = {node: len(node.users) for node in step.graph.nodes}
    inputs = {name: each for name, each in inputs.items() if not (isinstance(each, torch.Tensor) and is_freed(each))}
    devices = {each.device for each in inputs.values() if isinstance(each, torch.Tensor) and each.is_cuda}
    with torch.no_grad(), without_autocast(), torch.random.fork_rng(devices):
        for device in (torch.device("cpu"), *devices):
            torch.rand(draws, device=device)
        for node in step.graph.nodes:
            if node.op == "call_function":
                _run(node, values, tracer)
            elif node.op == "get_attr" or node.meta[ORIGINAL] in inputs:
                values[node] = node.meta["constant"] if node.op == "get_attr" else inputs[node.meta[ORIGINAL]]
                if node in step.sources and values[node] is not None:  # Inductor's token is None
                    tracer.arrived(node, step.sources[node], values[node])
            elif getattr(info(node).result, "shape", None) == (0,):  # a token, which the compiler makes itself
                values[node] = torch.empty(0)
            for operand in node.all_input_nodes:
                waiting[operand] -= 1
                if not waiting[operand]:
                    values.pop(operand, None)
    return tracer


def _run(node: fx.Node, values: dict[fx.Node, Any], tracer: Tracer) -> None:
    """A write would change the user's buffers, and a collective would wait for ranks that are not replaying."""
    op: Any = node.target
    if changes_in_place(op) or is_collective(op) or not all(operand in values for operand in node.all_input_nodes):
        return
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    try:
        result, complaint = run_past_check(op, args, kwargs)
    except (RuntimeError, IndexError):  # eager kernels refuse some bad values; what ran before still explains them
        return
    values[node] = result
    tracer.ran(node, args, kwargs, result)
    if complaint is not None:
        tracer.refused(node, args, complaint)
