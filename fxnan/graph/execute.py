"""Run the nodes of a step's graph again, without changing any tensor that is given."""

import contextlib
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any

import torch
from torch import fx

from fxnan._torch import ops
from fxnan.graph.checks import run_past_check
from fxnan.graph.step import Spec, Step, info
from fxnan.graph.walks import cone_of

MISSING: Any = object()
"""The result of a node that cannot be run."""
_BY_STRIDES = ("aten::view", "aten::_unsafe_view")


def execute(
    nodes: Collection[fx.Node],
    given: Mapping[fx.Node, Any],
    wanted: Container[fx.Node],
    run: Callable[[fx.Node, Any, Any], Any],
) -> dict[fx.Node, Any]:
    """`run` gets each node whose operands there are. Each value but the `wanted` is dropped after its last use."""
    values = dict(given)
    last_use = {operand: node for node in nodes for operand in (node, *node.all_input_nodes)}
    for node in nodes:
        if node.op == "call_function" and node not in values and all(each in values for each in node.all_input_nodes):
            result = run(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
            if result is not MISSING:
                values[node] = result
        for each in (node, *node.all_input_nodes):
            if last_use[each] is node and each not in wanted:
                values.pop(each, None)
    return {node: value for node, value in values.items() if node in wanted}


def on_copies(op: Any, args: Any, kwargs: Any) -> tuple[Any, Any, list[torch.Tensor]]:
    """The arguments with a copy of each tensor that the op writes, and those copies."""
    written = ops.written_tensors(op, args, kwargs) or args[: ops.changes_in_place(op)]
    copies = {id(tensor): tensor.clone() for tensor in written}
    arguments: Any = fx.node.map_aggregate((args, kwargs), lambda item: copies.get(id(item), item))
    return arguments[0], arguments[1], list(copies.values())


def run_recorded(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Give the op's results as the recorder lists them."""
    op: Any = node.target
    if not isinstance(op, ops.Op):
        return op(*args, **kwargs)
    if ops.qualified_name(op) in _BY_STRIDES and not isinstance(args[1], torch.dtype):
        return args[0].reshape(args[1])  # a copy may have other strides than the tensor that was recorded
    args, kwargs, copies = on_copies(op, args, kwargs)
    outputs = outputs_in(run_past_check(op, args, kwargs)[0], copies)
    return outputs[0] if isinstance(info(node).result, Spec) else outputs


def outputs_in(result: Any, written: list[torch.Tensor]) -> list[Any]:
    """An op's results, however they nest, and then the other tensors that it wrote."""
    if not isinstance(result, list | tuple):
        returned = [result] * (result is not None)
    else:
        returned = [item for each in result for item in ([None] if each is None else outputs_in(each, []))]
    return returned + [tensor for tensor in written if not any(tensor is each for each in returned)]


def stand_in(tensor: torch.Tensor, node: fx.Node, step: Step, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """For a meta tensor: its real values, if they follow from constants and real `inputs`. Otherwise False, or ones.

    A test is most often one for a short cut, such as "nothing is masked", so False takes the general path.
    """

    def run(each: fx.Node, *arguments: Any) -> Any:
        moved: Any = fx.node.map_aggregate(arguments, lambda x: torch.device("cpu") if type(x) is torch.device else x)
        return MISSING if ops.is_random(each.target) else run_recorded(each, *moved)

    nodes = cone_of([node])
    sources = ((each, step.sources[each]) for each in nodes if each in step.sources)
    known = {each: inputs.get(source.name) if source.role == "input" else source.tensor for each, source in sources}
    given = {each: value.detach().cpu() for each, value in known.items() if value is not None and not value.is_meta}
    with contextlib.suppress(RuntimeError, KeyError):
        values: torch.Tensor = execute(nodes if len(given) == len(known) else (), given, [node], run)[node]
        return values
    return torch.full(tensor.shape, tensor.dtype != torch.bool, dtype=tensor.dtype, device="cpu")
