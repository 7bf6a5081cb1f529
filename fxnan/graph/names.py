"""Names for nodes that hold from one recording of a step to the next."""

from collections import Counter
from collections.abc import Hashable, Mapping

from torch import fx

from fxnan.graph.step import Source, info


class NodeNames:
    """A node is known by its stack and its op, or by its source, and by how many such came before it."""

    def __init__(self, graph: fx.Graph | None = None, sources: Mapping[fx.Node, Source] | None = None) -> None:
        self.of: dict[fx.Node, Hashable] = {}
        self._seen: Counter[Hashable] = Counter()
        for node in () if graph is None else graph.nodes:
            if node.op != "output":
                self.add(node, (sources or {}).get(node))

    def add(self, node: fx.Node, source: Source | None = None) -> Hashable:
        place = (source.role, source.name) if source else (info(node).site.stack, node.target)
        self._seen[place] += 1
        self.of[node] = place, self._seen[place]
        return self.of[node]
