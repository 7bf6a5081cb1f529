"""A `Step` from the joint forward and backward graph that `torch.compile` traced."""

import operator
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxnan._torch import provenance
from fxnan._torch.ops import effectful_op, may_write, short_name, written_tensors
from fxnan.findings import TORCH_FOLDER, Frame, Site
from fxnan.graph.cuda import may_use_tf32
from fxnan.graph.sites import is_plumbing
from fxnan.graph.step import Info, Role, Sink, Source, Spec, Step, called_as, info, set_info
from fxnan.graph.walks import descendants

InputNames = Sequence[tuple[Role, str]]
"""The role and name of each input of the Dynamo graph."""
ORIGINAL = "fxnan_name"
"""The key under which a node keeps its name in the joint graph, through passes and the partition."""
_OPTIMIZERS = os.path.join(TORCH_FOLDER, "optim", "")


def step_of(joint: fx.Graph, names: InputNames) -> Step:
    """A copy, since the compiler goes on to change the graph. A constant's tensor is in its node's `meta`."""
    step = Step()
    copies: dict[fx.Node, fx.Node] = {}
    forward_ops: dict[int | None, fx.Node] = {}
    for node in (node for node in joint.nodes if node.op != "output"):
        node.meta[ORIGINAL] = node.name
        copies[node] = step.graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {ORIGINAL: node.name}
    tangents = {copies[node] for node in joint.find_nodes(op="placeholder") if provenance.describe_placeholder(node)[0]}
    tagged = [copy for node, copy in copies.items() if provenance.is_backward(node)]
    backward = descendants([*tagged, *tangents]) - tangents.difference(tagged)  # a custom Function's has no tag
    for node, copy in copies.items():
        set_info(copy, _describe(node, forward_ops if copy in backward else None))
        info(copy).tf32 = may_use_tf32(node.target, map(provenance.example_of, node.all_input_nodes))
        _by_position(node, copy)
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


def _by_position(node: fx.Node, copy: fx.Node) -> None:
    """A user's Triton kernel gives its results in a dict. In the copy they are a tuple, like any other op's."""
    if isinstance(results := provenance.example_of(node), dict):
        copy.target, info(copy).op = _InOrder(node.target, list(results)), "triton_kernel"
        info(copy).result = _result(list(results.values()))
    elif node.target is operator.getitem and isinstance(whole := copy.all_input_nodes[0].target, _InOrder):
        copy.args, info(copy).op = (copy.args[0], whole.keys.index(node.args[1])), "triton_kernel"


class _InOrder:
    __name__ = "triton_kernel"

    def __init__(self, op: Any, keys: list[Any]) -> None:
        self._op, self.keys = op, keys

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        return list(map(self._op(*args, **kwargs).__getitem__, self.keys))


def sinks_of(graph: fx.Graph, names: InputNames) -> list[Sink]:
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


def overwritten_inputs(graph: fx.Graph) -> list[int]:
    """Their positions. Some norms write to their statistics although they claim not to, and so have no `copy_`."""
    inputs, written = graph.find_nodes(op="placeholder"), {old for old, _ in mutations(graph)}
    for node in (node for node in graph.nodes if may_write(node.target)):
        tensors = written_tensors(node.target, *fx.node.map_arg((node.args, node.kwargs), provenance.example_of))
        written.update(each for each in node.all_input_nodes if any(provenance.example_of(each) is t for t in tensors))
    return [position for position, node in enumerate(inputs) if node in written]


def site_of(node: fx.Node) -> Site:
    frames = (Frame(*frame) for frame in provenance.stack_of(node) if not is_plumbing(frame[0]))
    return Site(stack=tuple(frames), module=provenance.module_of(node))


def _named(names: InputNames, position: int | None) -> tuple[Role, str]:
    return names[position] if position is not None and position < len(names) else ("input", "")


def _source(placeholder: fx.Node, names: InputNames) -> Source:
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
