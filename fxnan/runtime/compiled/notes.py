"""Write a graph's plan for PyTorch's cache, and read it back in a later process."""

import hashlib
import io
import pickle
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from torch import fx

from fxnan._torch import provenance
from fxnan._torch.ops import Op, op_named
from fxnan.errors import INTERNAL_ERRORS
from fxnan.findings import Frame
from fxnan.graph.joint import InputNames
from fxnan.graph.sites import is_plumbing
from fxnan.kinds import KINDS
from fxnan.kinds.kind import Kind
from fxnan.ranges.registry import RULES


class Notes:
    """A frame is written as its number among those of the Dynamo graph, so a note still holds when lines have moved."""

    def __init__(self, module: fx.GraphModule, names: InputNames) -> None:
        graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
        numbers: dict[Frame, int] = {}
        places = [
            (
                [numbers.setdefault(Frame(*frame), len(numbers)) for frame in provenance.stack_of(node)],
                provenance.module_of(node),
                provenance.called_function(node),
            )
            for graph in graphs
            for node in graph.nodes
        ]
        owners = [(frame.function, frame.in_torch and frame.file, is_plumbing(frame.file)) for frame in numbers]
        registered = sorted((name, rule.assumes) for name, rule in RULES.items() if not rule.family)
        self.key = hashlib.sha256(repr((_own_code(), registered, names, places, owners)).encode()).hexdigest()[:16]
        """It covers all that a plan depends on and that PyTorch's own key leaves out."""
        self._frames = list(numbers)
        self._nodes: list[fx.Node] = []
        self._graph = fx.Graph()

    def written(self, content: Any, graph: fx.Graph | None) -> bytes | None:
        """The content may refer to the `graph`, or with None to that of the last note. Some cannot be written."""
        if graph is not None:
            self._graph, self._nodes = graph, list(graph.nodes)
        nodes = [] if graph is None else self._nodes
        writer = _NoteWriter(file := io.BytesIO(), self._graph, self._nodes, self._frames)
        try:
            writer.dump(len(nodes))
            for node in nodes:
                writer.dump((node.op, node.target, node.args, node.kwargs, node.name))
            writer.dump(([node.meta for node in nodes], content))
        except (pickle.PicklingError, *INTERNAL_ERRORS):
            return None
        return file.getvalue()

    def read(self, note: bytes) -> Any:
        reader = _NoteReader(io.BytesIO(note), self._graph, self._nodes, self._frames)
        if count := reader.load():
            self._graph, self._nodes = reader.graph, reader.nodes = fx.Graph(), []
        for _ in range(count):
            self._nodes.append(self._graph.create_node(*reader.load()))
        metas, content = reader.load()
        for node, meta in zip(self._nodes, metas, strict=False):
            node.meta = meta
        return content


class _NoteWriter(pickle.Pickler):
    def __init__(self, file: io.BytesIO, graph: fx.Graph, nodes: Sequence[fx.Node], frames: Sequence[Frame]) -> None:
        super().__init__(file)
        self._graph = graph
        self._nodes, self._frames = ({item: at for at, item in enumerate(items)} for items in (nodes, frames))

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, fx.Node):
            return "node", self._nodes[thing]
        if isinstance(thing, Frame) and thing in self._frames:
            return "frame", self._frames[thing]
        if isinstance(thing, Op):
            return "op", str(thing)
        if isinstance(thing, Kind):
            return "kind", thing.name
        if isinstance(thing, fx.GraphModule) or (isinstance(thing, Frame) and not thing.in_torch):
            raise pickle.PicklingError("a subgraph would lose its lines, and a line of unknown origin may move")
        return ("graph", None) if thing is self._graph else None


class _NoteReader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, graph: fx.Graph, nodes: list[fx.Node], frames: Sequence[Frame]) -> None:
        super().__init__(file)
        self.graph, self.nodes, self._frames = graph, nodes, frames

    def persistent_load(self, key: Any) -> Any:
        sort, name = key
        tables: dict[str, Any] = {"node": self.nodes, "frame": self._frames, "kind": KINDS, "graph": {None: self.graph}}
        return op_named(name) if sort == "op" else tables[sort][name]


@cache
def _own_code() -> str:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
