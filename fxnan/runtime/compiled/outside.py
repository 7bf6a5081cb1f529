"""Find what a step leaves behind outside every graph: uncompiled results, losses and the gradients of other layers."""

from collections.abc import Sequence

import torch

from fxnan._torch import autograd
from fxnan._torch.frames import BackwardStart
from fxnan.runtime.compiled.calls import FunctionCall, GraphCall, call_of
from fxnan.runtime.state.finite import largest_of


def is_all_guarded(calls: Sequence[GraphCall], start: BackwardStart) -> bool:
    """Tell whether one graph is the whole step, from its leaves to the loss. Then there is nothing outside to check."""
    if len(calls) != 1 or len(start.roots) != 1:
        return False
    call = calls[0]
    return call.node is not None and call.node() is start.roots[0].grad_fn and not (call.is_part or call.upstream)


def note_result(function: FunctionCall, calls: Sequence[GraphCall], result: dict[str, torch.Tensor]) -> None:
    """Sort the result of a function into the outputs of its graphs, and what uncompiled code made."""
    outputs = {
        id(tensor): (call.time, f"output.{position}")
        for call in calls
        for position, reference in enumerate(call.outputs)
        if reference is not None and (tensor := reference()) is not None
    }
    function.returned = {outputs[id(tensor)] for tensor in result.values() if id(tensor) in outputs}
    for name, tensor in result.items():
        if id(tensor) not in outputs and (largest := largest_of(tensor)) is not None:
            function.made[name] = largest, "output" if tensor.dim() else "loss"


def losses_beyond(start: BackwardStart) -> list[torch.Tensor]:
    nodes = ((root, autograd.behind_factors(root.grad_fn)) for root in start.roots if root.numel() == 1)
    return [root for root, node in nodes if node is not None and call_of(node) is None]


def leaves_beyond(start: BackwardStart) -> list[torch.Tensor]:
    """Give the weights and inputs whose gradients uncompiled code finishes. A guarded graph checks its own."""
    pending, seen, leaves = [root.grad_fn for root in start.roots if start.accumulates], set(), []
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if (leaf := autograd.leaf_of(node)) is not None:
            leaves.append(leaf)
        elif (call := call_of(node)) is not None and call.args:
            pending += call.upstream.values()
        else:
            pending += [following for following, _ in node.next_functions]
    return leaves
