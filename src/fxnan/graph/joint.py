"""A `Step` from the joint forward and backward graph that `torch.compile` traced."""

import operator
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxnan._torch import provenance
from fxnan._torch.ops import effectful_op, short_name
from fxnan.findings import TORCH_FOLDER, Frame, Site
from fxnan.graph.sites import is_plumbing
from fxnan.graph.step import Info, Role, Sink, Source, Spec, Step, called_as, info, set_info

Names = Sequence[tuple[Role, str]]
"""The role and name of each input of the Dynamo graph."""
ORIGINAL = "fxnan_name"
"""The key under which a node keeps its name in the joint graph, through passes and the partition."""
_OPTIMIZERS = os.path.join(TORCH_FOLDER, "optim", "")


def step_of(joint: fx.Graph, names: Names) -> Step:
    """A copy, since the compiler goes on to change the graph. A constant's tensor is in its node's `meta`."""
    step = Step()
    copies: dict[fx.Node, fx.Node] = {}
    forward_ops: dict[int | None, fx.Node] = {}
    from_gradients: set[fx.Node] = set()  # the backward of a custom Function has no tag of its own
    for node in joint.nodes:
        if node.op == "output":
            continue
        node.meta[ORIGINAL] = node.name
        copy = copies[node] = step.graph.node_copy(node, copies.__getitem__)
        copy.meta = {ORIGINAL: node.name}
        is_backward = provenance.is_backward(node) or not from_gradients.isdisjoint(node.all_input_nodes)
        if is_backward or (node.op == "placeholder" and provenance.describe_placeholder(node)[0]):
            from_gradients.add(node)
        set_info(copy, _describe(node, forward_ops if is_backward else None))
        if node.op == "get_attr":
            copy.meta["constant"] = constant = operator.attrgetter(str(node.target))(joint.owning_module)
            if isinstance(constant, torch.Tensor):
                step.sources[copy] = Source("constant", "", constant)
        elif node.op == "placeholder":
            if isinstance(info(copy).result, Spec):
                step.sources[copy] = _source(node, names)
        elif info(copy).phase == "forward":
            forward_ops.setdefault(provenance.autograd_number(node), copy)
    for node in step.sources:
        if user := next((user for user in node.users if info(user).site.stack), None):
            info(node).site, info(node).op = info(user).site, info(user).op
    step.sinks = [Sink(copies[sink.node], sink.role, sink.name) for sink in sinks_of(joint, names)]
    return step


def sinks_of(graph: fx.Graph, names: Names) -> list[Sink]:
    """What leaves the joint graph, or one of its halves. A sink has the same role and name in both."""
    sinks = []
    for node, role, position in provenance.describe_outputs(graph):
        if not isinstance(spec := _result(provenance.example_of(node)), Spec):
            continue
        if role == "output":
            sinks.append(Sink(node, "output" if spec.shape else "loss", f"output.{position}"))
        else:
            sinks.append(Sink(node, role, _named(names, position)[1]))
    return sinks + [Sink(new, "buffer", _source(old, names).name) for old, new in mutations(graph)]


def mutations(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    """Each input that the graph overwrites, with the node that it stores there."""
    copies: Any = [node.args[:2] for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)]
    return [(old, new) for old, new in copies if old.op == "placeholder"]


def site_of(node: fx.Node) -> Site:
    frames = (Frame(*frame) for frame in provenance.stack_of(node) if not is_plumbing(frame[0]))
    return Site(stack=tuple(frames), module=provenance.module_of(node))


def _named(names: Names, position: int | None) -> tuple[Role, str]:
    return names[position] if position is not None and position < len(names) else ("input", "")


def _source(placeholder: fx.Node, names: Names) -> Source:
    is_gradient, position = provenance.describe_placeholder(placeholder)
    return Source("gradient", f"output {position}") if is_gradient else Source(*_named(names, position))


def _describe(node: fx.Node, forward_ops: dict[int | None, fx.Node] | None) -> Info:
    """`forward_ops` is given for a backward node only."""
    op = called_as(
        short_name(effectful_op(node.target, node.args) or provenance.original_op(node)),
        provenance.called_function(node),
    )
    result = _result(provenance.example_of(node))
    if forward_ops is None:
        site = site_of(node)
        return Info(
            site, op, "update" if any(f.file.startswith(_OPTIMIZERS) for f in site.stack) else "forward", result
        )
    number = provenance.autograd_number(node)
    if number is None or number not in forward_ops:
        return Info(site_of(node), op, "backward", result)
    forward = info(forward_ops[number])
    return Info(site_of(node), forward.op, "backward", result, forward_ops[number])


def _result(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return Spec(tuple(map(provenance.size_hint, example.shape)), example.dtype)
    if isinstance(example, list | tuple):
        return tuple(spec if isinstance(spec := _result(each), Spec) else None for each in example)
    number = provenance.size_hint(example)
    return number if isinstance(number, int | float) else None
