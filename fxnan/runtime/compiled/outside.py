"""Check what a step leaves behind outside every graph: an uncompiled loss, and the gradients of uncompiled layers."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.autograd.graph import Node

from fxnan._torch import autograd
from fxnan._torch.frames import BackwardStart
from fxnan._torch.tensors import local
from fxnan.graph.later import Later
from fxnan.graph.step import SinkRole
from fxnan.runtime.compiled.calls import GraphCall
from fxnan.runtime.compiled.invocation import Invocation
from fxnan.runtime.compiled.plan import Plan
from fxnan.runtime.finite import LossAndGradients
from fxnan.runtime.state import STATE


class Outside:
    def __init__(
        self, calls: Sequence[GraphCall], start: BackwardStart, call_of: Callable[[Node], GraphCall | None]
    ) -> None:
        self.start = start
        self._plans = {call.invocation: call.plan for call in reversed(calls) if call.invocation is not None}
        roots = ((root, autograd.behind_factors(root.grad_fn)) for root in start.roots if root.numel() == 1)
        self.leaves = _leaves_beyond(start.roots, call_of) if start.accumulates else []
        """The weights and inputs whose gradients uncompiled code finishes."""
        losses = [root for root, node in roots if node is not None and call_of(node) is None]
        self._left = LossAndGradients(losses, STATE.skips.untainted(self.leaves))
        self.sees_every_leaf = bool(start.roots) and start.accumulates and self._left.has_every_gradient

    def spoiled(self, scale: float = 1.0) -> list[tuple[SinkRole, torch.Tensor | str]]:
        """Each result of a compiled function by its name, each loss, and each leaf whose gradient is spoiled."""
        results = [each for invocation, plan in self._plans.items() for each in _spoiled_results(invocation, plan)]
        return [*results, *self._left.spoiled(scale)]

    def learn_masks(self) -> bool:
        """Take +inf in a result of several numbers for a mask from now on. True if forward has nothing worse."""
        if any(role == "loss" for role, _ in self.spoiled()):
            return False
        for invocation, plan in self._plans.items():
            plan.masks |= {(name, "made") for name, (top, _) in invocation.made.items() if top.read() == [math.inf]}
        return all(role == "gradient" for role, _ in self.spoiled())


def is_all_guarded(calls: Sequence[GraphCall], start: BackwardStart) -> bool:
    """Whether one graph is the whole step, from its leaves to the loss. Then there is nothing outside to check."""
    if len(calls) != 1 or len(start.roots) != 1:
        return False
    call = calls[0]
    is_root = call.node is not None and call.node() is start.roots[0].grad_fn
    return is_root and call.invocation is None and not call.upstream


def note_result(invocation: Invocation, result: dict[str, torch.Tensor]) -> None:
    """Sort the result of a function into the outputs of its graphs, and what uncompiled code made."""
    outputs = {
        id(tensor): (call.time, f"output.{position}")
        for call in invocation.calls
        for position, reference in enumerate(call.outputs)
        if reference is not None and (tensor := reference()) is not None
    }
    invocation.returned = {outputs[id(tensor)] for tensor in result.values() if id(tensor) in outputs}
    rest = {name: tensor for name, tensor in result.items() if id(tensor) not in outputs}
    for name, tensor in rest.items():
        is_readable = type(tensor) is torch.Tensor and not (tensor.is_nested or tensor.is_meta or tensor.is_mkldnn)
        if is_readable and tensor.is_floating_point() and tensor.itemsize > 1 and local(tensor).numel():
            # Of more than one number, -inf is taken for a mask.
            values = local(tensor.detach())
            invocation.made[name] = (Later(values.amax()), False) if tensor.dim() else (Later(values.abs()), True)


def _spoiled_results(invocation: Invocation, plan: Plan) -> Iterable[tuple[SinkRole, str]]:
    for name, (largest, is_loss) in invocation.made.items():
        value = largest.read()[0]
        if math.isnan(value) or (value == math.inf and (is_loss or (name, "made") not in plan.masks)):
            yield "loss" if is_loss else "output", name


def _leaves_beyond(roots: Sequence[torch.Tensor], call_of: Callable[[Node], GraphCall | None]) -> list[torch.Tensor]:
    """A guarded graph checks its own leaves, so the walk steps over them."""
    pending, seen, leaves = [root.grad_fn for root in roots], set(), []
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
