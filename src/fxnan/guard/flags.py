"""Add guards to one half of a partitioned graph, as reductions into flags that stay on the device."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import fx

from fxnan._torch.provenance import append_outputs, call_on_fakes, example_of, is_surely_positive
from fxnan.findings import Site
from fxnan.graph.joint import ORIGINAL, Names, mutations, sinks_of, site_of
from fxnan.graph.step import Sink, SinkRole
from fxnan.guard.plan import Plan, Suspect
from fxnan.ranges.floats import compute_dtype, format_of

aten = torch.ops.aten
_PLAIN = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
Test = Literal["any", "NaN", "inf", "+inf", "-inf"]


@dataclass(frozen=True, eq=False)
class Sentinel:
    """A check on something that leaves the graph. Only these raise an alarm."""

    role: SinkRole
    name: str
    test: Test
    site: Site
    position: int | None
    """Where it stands among the graph's outputs, if other code may take it in: not so a weight's gradient."""

    @property
    def key(self) -> tuple[SinkRole, str]:
        """The same as that of the `Sink` that it checks."""
        return self.role, self.name


@dataclass
class FlagLayout:
    """How one half of a graph is checked.

    Buffers and the weights' gradients get no flags. They are many and lie in memory anyway, so a `Screen` takes them
    all at once: a kernel for each would be slow to compile, and on an accelerator slow to launch.
    """

    sentinels: list[list[Sentinel]] = field(default_factory=list)
    """What the flags mean in the first of the appended outputs, of which each device has one."""
    suspects: list[Suspect] = field(default_factory=list)
    """One for each further output. These flags are read only after an alarm, so no kernel gathers them."""
    written: dict[int, dict[Test, Sentinel]] = field(default_factory=dict)
    """The inputs that the graph overwrites, by position."""
    gradients: dict[int, dict[Test, Sentinel]] = field(default_factory=dict)
    """The weights' gradients, by their position among the outputs."""
    is_plain: bool = True
    """Whether all of those two are dense and real, and on the CPU."""
    handed_on: list[int] = field(default_factory=list)
    """The outputs that other code may take in."""
    scalars: list[int] = field(default_factory=list)
    """Further such outputs. From a graph that is a whole function, they are losses, and nothing excuses them."""
    count: int = 0
    """Of the graph's own outputs."""


def add_flags(module: fx.GraphModule, plan: Plan, names: Names, done: set[str]) -> FlagLayout:
    """Append the flags to the outputs.

    `done` holds the suspects that the forward half already guards, which backward may compute again.
    """
    graph, layout = module.graph, FlagLayout()
    suspects, sentinels = list(_suspects(graph, plan, done)), list(_sentinels(graph, names, layout))
    by_device: dict[torch.device, dict[Sentinel, fx.Node]] = {}
    for node, each in sentinels:
        flags = _flags(node, [sentinel.test for sentinel in each])
        by_device.setdefault(example_of(node).device, {}).update(zip(each, flags, strict=True))
    with graph.inserting_before(graph.output_node()):
        outputs = [_gathered(graph, list(flags.values())) for flags in by_device.values()]
    layout.sentinels = [list(flags) for flags in by_device.values()]

    # A kernel on the CPU would keep the graph from becoming a CUDA graph.
    is_accelerated = any(example_of(node).device.type != "cpu" for node in graph.nodes if _holds_floats(node))
    for node, suspect in suspects:
        if not (is_accelerated and example_of(node).device.type == "cpu"):
            outputs += _flags(node, [suspect.test])
            layout.suspects.append(suspect)
    layout.count = append_outputs(module, outputs)
    return layout


def _gathered(graph: fx.Graph, flags: list[fx.Node]) -> fx.Node:
    if len(flags) == 1:
        return flags[0]
    return call_on_fakes(
        graph, aten.cat.default, [call_on_fakes(graph, aten.view.default, flag, [1]) for flag in flags]
    )


def _suspects(graph: fx.Graph, plan: Plan, done: set[str]) -> Iterator[tuple[fx.Node, Suspect]]:
    for node in graph.nodes:
        name = node.meta.get(ORIGINAL)
        if node.op == "call_function" and name in plan.suspects and name not in done:
            done.add(name)
            results = [user for user in node.users if user.target is operator.getitem] or [node]
            yield from ((result, plan.suspects[name]) for result in results if _holds_floats(result))


def _sentinels(graph: fx.Graph, names: Names, layout: FlagLayout) -> Iterator[tuple[fx.Node, list[Sentinel]]]:
    """Those that are flags. The others go into `layout`."""
    outputs = graph.output_node().args[0]
    assert isinstance(outputs, list | tuple)
    positions = {node: position for position, node in reversed(list(enumerate(outputs))) if isinstance(node, fx.Node)}
    inputs = graph.find_nodes(op="placeholder")
    stored = {new: inputs.index(old) for old, new in mutations(graph)}
    for sink in (sink for sink in sinks_of(graph, names) if _holds_floats(sink.node)):
        if sink.role == "buffer" and sink.node in stored:
            layout.written[stored[sink.node]] = _screened(sink, layout)
        elif sink.role == "gradient" and ("input", sink.name) not in names:
            layout.gradients[positions[sink.node]] = _screened(sink, layout)
        else:
            position = None if sink.role == "buffer" else positions[sink.node]
            if position is not None:
                (layout.scalars if sink.role == "loss" else layout.handed_on).append(position)
            # An output may hold a mask, so each of its infinities has a flag that can be ignored.
            tests: tuple[Test, ...] = ("any",) if sink.role in ("loss", "gradient") else ("NaN", "+inf", "-inf")
            yield sink.node, [Sentinel(sink.role, sink.name, test, site_of(sink.node), position) for test in tests]


def _screened(sink: Sink, layout: FlagLayout) -> dict[Test, Sentinel]:
    example = example_of(sink.node)
    layout.is_plain &= example.layout == torch.strided and example.device.type == "cpu" and example.dtype in _PLAIN
    tests: tuple[Test, ...] = ("NaN", "inf")
    return {test: Sentinel(sink.role, sink.name, test, site_of(sink.node), None) for test in tests}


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


def _flags(x: fx.Node, tests: list[Test]) -> list[fx.Node]:
    graph, place = x.graph, _next_op(x)

    def call(op: object, *args: object) -> fx.Node:
        with graph.inserting_before(place):
            return call_on_fakes(graph, op, *args)

    if example_of(x).is_complex():
        x = call(aten.view_as_real.default, x)
    dtype, limit = example_of(x).dtype, math.inf
    if dtype != compute_dtype(dtype):
        # A fused kernel holds the value in float32, so compare with the least that rounds to inf when stored.
        limits = format_of(dtype)
        limit = limits.largest + math.ldexp(limits.ulp, math.frexp(limits.largest)[1] - 2)
        x = call(torch.ops.prims.convert_element_type.default, x, torch.float32)

    # A maximum is a quicker reduction than `any` and passes NaN on, but an empty tensor has none.
    highest = lowest = x
    if len(tests) > 1 and all(is_surely_positive(size) for size in example_of(x).shape):
        highest, lowest = call(aten.amax.default, x), call(aten.amin.default, x)

    def failing(test: Test) -> fx.Node:
        if test == "any":
            return call(aten.logical_not.default, call(aten.lt.Scalar, call(aten.abs.default, x), limit))
        if test == "NaN":
            return call(aten.isnan.default, highest)
        return call(aten.ge.Scalar, highest, limit) if test == "+inf" else call(aten.le.Scalar, lowest, -limit)

    return [call(aten.any.default, failing(test)) for test in tests]
