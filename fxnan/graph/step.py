"""A step of training as an FX graph, with what flows into it and out of it."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import fx

from fxnan._torch.ops import is_view
from fxnan.findings import Phase, Site, Unchecked

_ELEMENTS_OF_AN_OP = 100_000


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)


@dataclass(slots=True)
class Info:
    """What fxnan knows about a node. A backward node has the site and the op of its forward line."""

    site: Site
    op: str
    phase: Phase
    result: Spec | tuple[Spec | None, ...] | float | None
    """A spec for each tensor that the node gives, or the Python number."""
    forward: fx.Node | None = None
    """The node whose gradient this one computes."""
    branch: bool | None = None
    """For a tensor that Python tested: whether it was true."""
    whole: tuple[fx.Node, ...] = ()
    """For the result of a decomposed op: that op's operands. Its kernel may pass on a NaN that the pieces drop."""
    tf32: bool = False
    """CUDA may round the factors of this product to 10 bits."""

    @property
    def float_dtype(self) -> torch.dtype:
        """The dtype of the first floating-point result, or float32 if there is none."""
        specs = [self.result] if isinstance(self.result, Spec | float | int | None) else self.result
        return next((s.dtype for s in specs if isinstance(s, Spec) and s.dtype.is_floating_point), torch.float32)


def info(node: fx.Node) -> Info:
    known: Info = node.meta["fxnan"]
    return known


def set_info(node: fx.Node, known: Info) -> None:
    node.meta["fxnan"] = known


def called_as(op: str, function: str) -> str:
    """The name of an op, given the function that called it: instance norm runs as a batch norm."""
    return "instance_norm" if op == "batch_norm" and "instancenorm" in function.lower().replace("_", "") else op


Role = Literal["input", "weight", "buffer", "constant", "gradient", "seed"]
"""A gradient arrives at an output from outside; the seed is the 1 that backward starts from at the loss."""
_NAMELESS = {"input": "a tensor from outside the step", "weight": "a weight"}


@dataclass
class Source:
    """A tensor that the step reads and does not make."""

    role: Role
    name: str
    tensor: torch.Tensor | None = None
    moves: bool = False
    """The step itself changes it, as it does running statistics."""

    def __str__(self) -> str:
        if self.role == "gradient":
            return f"the incoming gradient of {self.name}"
        return f"{self.role} `{self.name}`" if self.name else _NAMELESS.get(self.role, "a constant")


SinkRole = Literal["loss", "output", "gradient", "buffer", "weight"]


@dataclass(frozen=True)
class Sink:
    """A value that outlives the step."""

    node: fx.Node
    role: SinkRole
    name: str

    @property
    def key(self) -> tuple[SinkRole, str]:
        return self.role, self.name


class Conflict(NamedTuple):
    """A tensor saved for backward by one line, and overwritten by another."""

    writer: Info
    reader: Info
    name: str


@dataclass
class Step:
    graph: fx.Graph = field(default_factory=fx.Graph)
    sources: dict[fx.Node, Source] = field(default_factory=dict)
    sinks: list[Sink] = field(default_factory=list)
    reads: list[tuple[fx.Node, Unchecked]] = field(default_factory=list)
    """Tensors that became Python values, and so constants of the graph."""
    conflicts: list[Conflict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How the run differed from training, for a report's assumptions."""
    error: Exception | None = None
    """What ended the step early."""
    suspects: list[fx.Node] = field(default_factory=list)
    """The values that the op or the Python test before `error` looked at."""

    @cached_property
    def cost(self) -> int:
        """What another run of the whole step takes, in ops on small tensors. Unlike a time, it is always the same."""
        results = (info(node).result for node in self.graph.nodes if node.op != "output" and not is_view(node.target))
        elements = sum(math.prod(each.shape) for each in results if isinstance(each, Spec))
        return len(self.graph.nodes) + elements // _ELEMENTS_OF_AN_OP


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
