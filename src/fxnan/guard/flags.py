"""Add guards to one half of a partitioned graph, as reductions into one small tensor of flags on each device."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx

from fxnan._torch.provenance import append_outputs, call_on_fakes, example_of
from fxnan.findings import Site
from fxnan.graph.joint import ORIGINAL, Names, sinks_of, site_of
from fxnan.graph.step import SinkRole
from fxnan.guard.plan import Plan, Suspect
from fxnan.ranges.floats import compute_dtype, format_of

aten = torch.ops.aten
Test = Literal["any", "NaN", "+inf", "-inf"]


@dataclass(frozen=True)
class Sentinel:
    """A check on something that leaves the graph. Only these raise an alarm."""

    role: SinkRole
    name: str
    test: Test
    site: Site
    position: int | None
    """Where it stands among the graph's outputs, if another graph may take it in: not so a weight's gradient."""

    @property
    def key(self) -> tuple[SinkRole, str]:
        """The same as that of the `Sink` that it checks."""
        return self.role, self.name


Meaning = Sentinel | Suspect


def add_flags(module: fx.GraphModule, plan: Plan, names: Names, done: set[str]) -> list[list[Meaning]]:
    """Append a flag tensor for each device to the outputs, and say what each flag means.

    `done` holds the suspects that the forward half already guards, which backward may compute again.
    """
    graph = module.graph
    checks = [(node, test, meaning) for node, test, meaning in _checks(graph, plan, names, done) if _holds_floats(node)]
    accelerated = any(example_of(node).device.type != "cpu" for node, _, _ in checks)
    by_device: dict[torch.device, list[tuple[fx.Node, Meaning]]] = {}
    for node, test, meaning in checks:
        device = example_of(node).device
        if isinstance(meaning, Sentinel) or not (accelerated and device.type == "cpu"):
            with graph.inserting_before(_next_op(node)):
                by_device.setdefault(device, []).append((_flag(graph, node, test), meaning))
    with graph.inserting_before(graph.output_node()):
        tensors = [call_on_fakes(graph, aten.cat.default, [flag for flag, _ in each]) for each in by_device.values()]
    append_outputs(module, tensors)
    return [[meaning for _, meaning in each] for each in by_device.values()]


def _checks(graph: fx.Graph, plan: Plan, names: Names, done: set[str]) -> Iterator[tuple[fx.Node, Test, Meaning]]:
    for node in graph.nodes:
        name = node.meta.get(ORIGINAL)
        if node.op == "call_function" and name in plan.suspects and name not in done:
            done.add(name)
            suspect = plan.suspects[name]
            results = [user for user in node.users if user.target is operator.getitem] or [node]
            yield from ((result, "NaN" if suspect.nan_only else "any", suspect) for result in results)
    outputs = graph.output_node().args[0]
    assert isinstance(outputs, list | tuple)
    for sink in sinks_of(graph, names):
        # An output or a buffer may hold a mask, so each of its infinities has a flag that can be ignored.
        tests: tuple[Test, ...] = ("any",) if sink.role in ("loss", "gradient") else ("NaN", "+inf", "-inf")
        is_handed_on = sink.role == "output" or (sink.role == "gradient" and ("input", sink.name) in names)
        position = outputs.index(sink.node) if is_handed_on else None
        site = site_of(sink.node)
        yield from ((sink.node, test, Sentinel(sink.role, sink.name, test, site, position)) for test in tests)


def _holds_floats(node: fx.Node) -> bool:
    """An empty tensor has nothing to check, and may be a token that only orders side effects."""
    example = example_of(node)
    if not isinstance(example, torch.Tensor) or any(isinstance(size, int) and size == 0 for size in example.shape):
        return False
    return example.is_floating_point() or example.is_complex()


def _next_op(node: fx.Node) -> fx.Node:
    """Where a check goes: right behind its value, so that it fuses and keeps nothing alive."""
    following = node.next
    while following.op == "placeholder":
        following = following.next
    return following


def _flag(graph: fx.Graph, x: fx.Node, test: Test) -> fx.Node:
    def call(op: object, *args: object) -> fx.Node:
        return call_on_fakes(graph, op, *args)

    if example_of(x).is_complex():
        x = call(aten.view_as_real.default, x)
    dtype, limit = example_of(x).dtype, math.inf
    if dtype != compute_dtype(dtype):
        # A fused kernel holds the value in float32, so compare with the least that rounds to inf when stored.
        limits = format_of(dtype)
        limit = limits.largest + math.ldexp(limits.ulp, math.frexp(limits.largest)[1] - 2)
        x = call(torch.ops.prims.convert_element_type.default, x, torch.float32)
    if test == "any":
        bad = call(aten.logical_not.default, call(aten.lt.Scalar, call(aten.abs.default, x), limit))
    elif test == "NaN":
        bad = call(aten.isnan.default, x)
    else:
        bad = call(aten.ge.Scalar, x, limit) if test == "+inf" else call(aten.le.Scalar, x, -limit)
    return call(aten.view.default, call(aten.any.default, bad), [1])
