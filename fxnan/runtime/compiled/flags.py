"""Add guards to one half of a partitioned graph, as reductions into flags that stay on the device."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from fxnan._torch.provenance import append_outputs, call_before, example_of, is_backward
from fxnan.findings import Site
from fxnan.graph.joint import ORIGINAL, InputNames, mutations, sinks_of, site_of
from fxnan.graph.later import Later
from fxnan.graph.refusals import confined, demands_of
from fxnan.graph.step import Sink, SinkRole
from fxnan.ranges.registry import scratch_of
from fxnan.runtime.compiled.plan import GuardedOp, Plan
from fxnan.runtime.compiled.reductions import Test, gathered, row_flags, whole_flags

_PLAIN = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class ExitCheck:
    """Checks something that leaves the graph, or that a kernel would refuse. Only these raise an alarm."""

    role: SinkRole
    name: str
    test: Test
    site: Site
    position: int | None
    """It stands here among the graph's outputs, if other code may take it in. A weight's gradient has none."""

    @property
    def key(self) -> tuple[SinkRole, str]:
        """The `Sink` that it checks has the same."""
        return self.role, self.name


@dataclass
class FlagLayout:
    """Says how one half of a graph is checked.

    Buffers and the weights' gradients get no flags. They are many and lie in memory anyway, so a `FiniteCheck` takes
    them all at once: a kernel for each would be slow to compile, and on an accelerator slow to launch.
    """

    exit_checks: list[ExitCheck] = field(default_factory=list)
    """These are on the CPU. The first of the appended outputs has an element for each."""
    suspects: list[GuardedOp] = field(default_factory=list)
    """These are on the CPU, with a further output each. They are read only after an alarm, so nothing gathers them."""
    rows: list[list[Sequence[ExitCheck | GuardedOp]]] = field(default_factory=list)
    """The accelerators' outputs come last. This says what the bits of each mean, from the lowest up."""
    written: dict[int, dict[Test, ExitCheck]] = field(default_factory=dict)
    """The graph overwrites the inputs at these positions."""
    gradients: dict[int, dict[Test, ExitCheck]] = field(default_factory=dict)
    """The weights' gradients have these positions among the outputs."""
    is_plain: bool = True
    """All the written inputs and the gradients are dense and real, and on the CPU."""
    handed_on: list[int] = field(default_factory=list)
    """Other code may take in these outputs."""
    scalars: list[int] = field(default_factory=list)
    """It may take these too, unless the graph is a whole function. Then they are losses, and nothing excuses them."""
    count: int = 0
    """The graph has so many outputs of its own."""


class Flags:
    """Reads the appended outputs of one run."""

    __slots__ = ("_layout", "_on_cpu", "_rows")

    def __init__(self, layout: FlagLayout, outputs: Sequence[torch.Tensor]) -> None:
        start = bool(layout.exit_checks) + len(layout.suspects)
        self._layout, self._on_cpu = layout, outputs[:start]
        self._rows: list[tuple[Later, list[int]]] = []
        for meanings in layout.rows:
            own, start = outputs[start : start + len(meanings)], start + len(meanings)
            # It is a copy even of one, since a CUDA graph writes to the same memory when it runs again.
            self._rows.append((Later(torch.cat(list(own))), [flags.numel() for flags in own]))

    @property
    def is_on_cpu(self) -> bool:
        return not self._rows

    def raised(self) -> list[ExitCheck]:
        exit_checks = self._layout.exit_checks
        found = list(itertools.compress(exit_checks, self._on_cpu[0].tolist())) if exit_checks else []
        return [*found, *(flag for flag in self._set() if isinstance(flag, ExitCheck))] if self._rows else found

    def fired(self) -> list[GuardedOp]:
        """Give the suspects whose flags are set, in the order in which they ran."""
        found = itertools.compress(self._layout.suspects, self._on_cpu[bool(self._layout.exit_checks) :])
        return [*found, *(flag for flag in self._set() if isinstance(flag, GuardedOp))]

    def _set(self) -> Iterator[ExitCheck | GuardedOp]:
        for (later, sizes), meanings in zip(self._rows, self._layout.rows, strict=True):
            if (data := later.on_host()).any():
                for rows, bits in zip(data.split(sizes), meanings, strict=True):
                    yield from (flag for bit, flag in enumerate(bits) if (rows & 2**bit).any())


def add_flags(module: fx.GraphModule, plan: Plan, names: InputNames, done: set[str]) -> FlagLayout:
    """Append the flags to the outputs.

    `done` holds the suspects that the forward half already guards, which backward may compute again.
    """
    graph, layout = module.graph, FlagLayout()
    suspects, exit_checks = list(_suspects(graph, plan, done)), list(_exit_checks(graph, names, layout))
    # A kernel on the CPU would keep the graph from becoming a CUDA graph.
    is_accelerated = any(not example_of(node).is_cpu for node in graph.nodes if _holds_floats(node))
    rows: dict[torch.device, dict[fx.Node, Sequence[ExitCheck | GuardedOp]]] = defaultdict(dict)
    for flag, exit_check in list(_confine(graph)):
        rows[example_of(flag).device][flag] = [exit_check]
    on_cpu = []
    for node, checks in exit_checks:
        tests = [exit_check.test for exit_check in checks]
        if example_of(node).is_cpu:
            on_cpu += whole_flags(node, tests)
            layout.exit_checks += checks
        else:
            rows[example_of(node).device][row_flags(node, tests)] = checks
    outputs = [gathered(on_cpu)] if on_cpu else []
    for node, suspect in suspects:
        if not example_of(node).is_cpu:
            rows[example_of(node).device][row_flags(node, [suspect.test])] = [suspect]
        elif not is_accelerated:
            outputs += whole_flags(node, [suspect.test])
            layout.suspects.append(suspect)
    layout.rows = [list(flags.values()) for flags in rows.values()]
    layout.count = append_outputs(module, [*outputs, *itertools.chain(*rows.values())])
    return layout


def _confine(graph: fx.Graph) -> Iterator[tuple[fx.Node, ExitCheck]]:
    """Keep from an accelerator's kernels the values on which they would assert, and flag those."""
    for node in graph.nodes:
        for demand in demands_of(node.target):
            x = node.args[demand.domain.operand]
            if isinstance(x, fx.Node) and _holds_floats(x) and not example_of(x).is_cpu:
                inside, is_outside = confined(call_before(node, example_of(x)), demand, x, example_of(x))
                node.update_arg(demand.domain.operand, inside)
                role: SinkRole = "gradient" if is_backward(node) else "loss"
                yield row_flags(is_outside, ["domain"]), ExitCheck(role, "", "domain", site_of(node), None)


def _suspects(graph: fx.Graph, plan: Plan, done: set[str]) -> Iterator[tuple[fx.Node, GuardedOp]]:
    for node in graph.nodes:
        name = node.meta.get(ORIGINAL)
        if node.op == "call_function" and name in plan.suspects and name not in done:
            done.add(name)
            parts = (user for user in node.users if user.target is operator.getitem)
            results = [node, *(part for part in parts if part.args[1] not in scratch_of(node.target))]
            yield from ((result, plan.suspects[name]) for result in results if _holds_floats(result))


def _exit_checks(graph: fx.Graph, names: InputNames, layout: FlagLayout) -> Iterator[tuple[fx.Node, list[ExitCheck]]]:
    """Give the checks that are flags, and put the others into `layout`."""
    outputs = graph.output_node().args[0]
    assert isinstance(outputs, list | tuple)
    positions = {node: position for position, node in reversed(list(enumerate(outputs))) if isinstance(node, fx.Node)}
    inputs = graph.find_nodes(op="placeholder")
    stored = {new: inputs.index(old) for old, new in mutations(graph)}
    for sink in (sink for sink in sinks_of(graph, names) if _holds_floats(sink.node)):
        if sink.role == "buffer" and sink.node in stored:
            layout.written[stored[sink.node]] = _checked_in_memory(sink, layout)
        elif sink.role == "gradient" and ("input", sink.name) not in names:
            layout.gradients[positions[sink.node]] = _checked_in_memory(sink, layout)
        else:
            position = None if sink.role == "buffer" else positions[sink.node]
            if position is not None:
                (layout.scalars if sink.role == "loss" else layout.handed_on).append(position)
            # An output may hold a mask, so each of its infinities has a flag that can be ignored.
            tests: tuple[Test, ...] = ("any",) if sink.role in ("loss", "gradient") else ("NaN", "+inf", "-inf")
            yield sink.node, [ExitCheck(sink.role, sink.name, test, site_of(sink.node), position) for test in tests]


def _checked_in_memory(sink: Sink, layout: FlagLayout) -> dict[Test, ExitCheck]:
    example = example_of(sink.node)
    layout.is_plain &= example.layout == torch.strided and example.device.type == "cpu" and example.dtype in _PLAIN
    tests: tuple[Test, ...] = ("NaN", "inf")
    return {test: ExitCheck(sink.role, sink.name, test, site_of(sink.node), None) for test in tests}


def _holds_floats(node: fx.Node) -> bool:
    """An empty tensor has nothing to check, and may be a token that only orders side effects."""
    example = example_of(node)
    if not isinstance(example, torch.Tensor) or any(isinstance(size, int) and size == 0 for size in example.shape):
        return False
    return example.is_floating_point() or example.is_complex()
