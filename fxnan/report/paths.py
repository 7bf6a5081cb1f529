"""Each finding's way through the graph: from an input, through the hazard, to what it spoils."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import fx

from fxnan.findings import Finding, Hop
from fxnan.graph.step import Sink, info
from fxnan.graph.walks import Steps, breadth_first
from fxnan.hazards.causes import only_rearranges, subject_of
from fxnan.hazards.faults import OpLine
from fxnan.ranges.value import Value
from fxnan.report.collect import rank
from fxnan.witness.evidence import Path
from fxnan.witness.survey import Survey

_KEPT_AT_EACH_END = 5


def with_path(finding: Finding, found: Survey) -> Finding:
    """A finding that only a run on another branch showed has no node in the graph, and gets no path."""
    place = finding.file, finding.line, finding.op
    for spot, suspect in found.suspects.items():
        if spot[:3] == place and suspect.possible and spot.is_update == (finding.phase == "update"):
            fault, path = min(suspect.possible, key=rank), suspect.path
            if fault.node in path.ranges.values:
                subject = subject_of(fault, path.ranges)
                operands = [subject.node] if subject is not None and subject.node else fault.node.all_input_nodes
                return replace(finding, path=_hops(path, operands, fault.node, fault.reaches))
    path = found.paths[0]
    for node in path.step.graph.nodes:
        if node.op == "call_function" and info(node).phase == finding.phase and OpLine.at(info(node))[:3] == place:
            return replace(finding, path=_hops(path, node.all_input_nodes, node, ()))
    return finding


def _hops(path: Path, operands: list[fx.Node], hazard: fx.Node, reached: Iterable[Sink]) -> tuple[Hop, ...]:
    sources, spoiled = path.step.sources, {sink.node: sink for sink in reached}
    sinks = spoiled or {sink.node: sink for sink in path.step.sinks}

    def onward(node: fx.Node) -> list[fx.Node]:
        return [each for each in node.users if not spoiled or any(v.range.blame for v in _values(path, each))]

    inputs = {node for node, source in sources.items() if source.role == "input"}
    before = _route(operands, lambda node: node.all_input_nodes, inputs, set(sources))[::-1]
    results = {node for node, sink in sinks.items() if sink.role in ("loss", "output")}
    after = _route([hazard], onward, results, set(sinks))
    hops = [*_stretch(path, before), replace(_hop(path, hazard), role="hazard"), *_stretch(path, after[1:])]
    if after:
        hops.append(Hop(role="sink", text=_name(sinks[after[-1]])))
    return tuple(hops)


def _route(starts: list[fx.Node], steps: Steps, *goals: set[fx.Node]) -> list[fx.Node]:
    """The shortest way to the first set of goals that can be reached."""
    came_from = breadth_first(starts, steps)
    end = next((node for wanted in goals for node in came_from if node in wanted), None)
    route = [] if end is None else [end]
    while route and (before := came_from[route[-1]]) is not None:
        route.append(before)
    return route[::-1]


def _stretch(path: Path, nodes: list[fx.Node]) -> list[Hop]:
    """Without views, with one hop for all the pieces of an op, and with a gap in place of a long middle."""
    hops: list[Hop] = []
    for node in nodes:
        if not any(map(only_rearranges, _values(path, node))):
            hop = _hop(path, node)
            if hops and replace(hops[-1], range=hop.range) == hop:
                hops.pop()
            hops.append(hop)
    if (skipped := len(hops) - 2 * _KEPT_AT_EACH_END) > 1:
        gap = Hop(role="gap", text=f"{skipped:,} more ops", range=hops[-_KEPT_AT_EACH_END - 1].range)
        hops[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END] = [gap]
    return hops


def _hop(path: Path, node: fx.Node) -> Hop:
    leaving = next((str(value.range) for value in _values(path, node)), "")
    if (source := path.step.sources.get(node)) is not None:
        return Hop(role="source", text=str(source), range=leaving)
    place = info(node)
    text = f"gradient of {place.op}" if place.forward is not None else place.op
    stack = (place.site.frame,) if place.site.frame else ()
    return Hop(role="op", text=text, range=leaving, stack=stack, module=place.site.module)


def _values(path: Path, node: fx.Node) -> Iterator[Value]:
    result: Any = path.ranges.values.get(node)
    return (each for each in (result if isinstance(result, tuple | list) else [result]) if isinstance(each, Value))


def _name(sink: Sink) -> str:
    if sink.role == "loss" or sink.name in ("", sink.role):
        return f"the {sink.role}"
    return f"gradient of `{sink.name}`" if sink.role == "gradient" else f"{sink.role} `{sink.name}`"
