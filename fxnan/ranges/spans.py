"""Bound one graph at every size between those of two recordings of it.

Both are interpreted in step. A rule's bounds move one way as a size grows, so after each node both values are widened
to hold all that lies between them. So are the numbers that Python worked out from a size.
"""

from dataclasses import replace
from typing import Any

from torch import fx

from fxnan._torch.ops import qualified_name
from fxnan.graph.aliases import found_in
from fxnan.graph.step import Step, info
from fxnan.ranges.interpreter import Interpreter, Ranges
from fxnan.ranges.range import Range, between, join
from fxnan.ranges.registry import RULES
from fxnan.ranges.value import Value


def spanned(small: tuple[Step, Ranges], large: tuple[Step, Ranges]) -> list[Ranges] | None:
    """For each of the two steps; or None if they do not run the same ops."""
    graphs = [step.graph for step, _ in (small, large)]
    if _outline(graphs[0]) != _outline(graphs[1]):
        return None
    pairs = [pair for pair in zip(graphs[0].nodes, graphs[1].nodes, strict=True) if pair[0].op != "output"]
    lanes = _Lane(dict(pairs)), _Lane({second: first for first, second in pairs})
    for nodes in pairs:
        for lane, node, (step, alone) in zip(lanes, nodes, (small, large), strict=True):
            lane.add_source(node, replace(alone.values[node])) if node in step.sources else lane.run(node)
        results = (found_in(Value, lane.ranges.values[node]) for lane, node in zip(lanes, nodes, strict=True))
        for first, second in zip(*results, strict=False):
            if first.range[:4] != second.range[:4]:
                both = _between(first.range, second.range)
                lanes[0].widen(first, both)
                lanes[1].widen(second, both)
    return [lane.ranges for lane in lanes]


def _outline(graph: fx.Graph) -> list[Any]:
    positions = {node: at for at, node in enumerate(graph.nodes)}
    calls = (node for node in graph.nodes if node.op == "call_function")
    return [
        (positions[node], node.target, info(node).branch, *map(positions.get, node.all_input_nodes)) for node in calls
    ]


def _between(first: Range, second: Range) -> Range:
    """If the signs change on the way from one to the other, so does any gap around zero."""
    both = join(first, second)
    signs = {(each.low < 0, each.zero, each.high > 0) for each in (first, second)}
    return both if len(signs) == 1 else between(both.low, both.high)


class _Lane(Interpreter):
    def __init__(self, twins: dict[fx.Node, fx.Node]) -> None:
        super().__init__()
        self._twins = twins

    def widen(self, value: Value, finite: Range) -> None:
        value.range, value.constant, value.patterned = value.range.with_finite(finite), None, False
        self._tightener.leave(value)

    def _arguments(self, node: fx.Node) -> tuple[Any, Any]:
        args, kwargs = super()._arguments(node)
        if (rule := RULES.get(qualified_name(node.target))) is None or not rule.pointwise:
            return args, kwargs
        twin = self._twins[node]
        spans = (self._span(own, other, node) for own, other in zip(args, twin.args, strict=True))
        return tuple(spans), {key: self._span(own, twin.kwargs.get(key), node) for key, own in kwargs.items()}

    def _span(self, own: Any, other: Any, node: fx.Node) -> Any:
        if not (isinstance(own, int | float) and isinstance(other, int | float)) or own == other:
            return own
        first, second = self._literal(own, node), self._literal(other, node)
        finite = first.range.with_finite(_between(first.range, second.range))
        return replace(first, range=finite, number=self._number((first.number, second.number, "between")))
