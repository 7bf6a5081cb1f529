"""A fault, whether the ranges allow it or a run showed it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.findings import Operand, Site
from fxnan.graph.step import Info, Sink, Source, info
from fxnan.ranges.range import Range

NORMS = frozenset({"batch_norm", "instance_norm", "layer_norm", "group_norm", "fused_rms_norm"})
FUSED_ATTENTION = ("multi_head_attention", "transformer_encoder_layer_fwd")
"""What PyTorch's attention layers run in eval mode without gradients."""


class Spread(NamedTuple):
    """Which elements of a node's result failed: for each dimension, a mask of the positions that have one."""

    node: fx.Node
    along: tuple[torch.Tensor, ...]

    @classmethod
    def of(cls, node: fx.Node, bad: torch.Tensor) -> "Spread":
        others = ([each for each in range(bad.dim()) if each != dim] for dim in range(bad.dim()))
        return cls(node, tuple(bad.any(dims) if dims else bad for dims in others))


@dataclass(frozen=True)
class Sighting:
    """What a real run showed at the op where the value was born."""

    value: float
    operands: tuple[Operand, ...] = ()
    index: tuple[int, ...] | None = None
    complaint: str = ""
    """PyTorch's own error, if a domain check failed."""
    growth: float = 0.0
    """For a gradient that overflowed further on: log10 of the factor by which this line multiplied it."""
    is_close_call: bool = False
    """Nothing failed: `value` is a float16 result that is near the limit."""
    spread: Spread | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Fault:
    node: fx.Node
    kind: kinds.Kind
    operand: Range | None = None
    sighting: Sighting | None = None
    source: Source | None = None
    deliberate: bool = False
    reaches: tuple[Sink, ...] = field(default=(), compare=False)
    selection: tuple[Site, int] | None = None
    """The fault happens if the mask at this site keeps only so many elements."""

    @property
    def is_close_call(self) -> bool:
        return self.sighting is not None and self.sighting.is_close_call


class OpLine(NamedTuple):
    """One op on one line. The faults at a spot make one finding, however many blocks run it."""

    file: str | None
    line: int | None
    op: str
    source: str | None
    is_update: bool

    @classmethod
    def at(cls, place: Info, source: Source | None = None) -> "OpLine":
        name = None if source is None else str(source)
        return cls(place.site.file, place.site.line, place.op, name, place.phase == "update")

    @classmethod
    def of(cls, fault: Fault) -> "OpLine":
        return cls.at(info(fault.node), fault.source)


def distinct_faults(faults: Iterable[Fault]) -> list[Fault]:
    """The first for each expression and kind: poles before overflows, and forward before backward."""
    firsts: dict[object, Fault] = {}
    for fault in faults:
        firsts.setdefault((info(fault.node).site.frame, fault.kind), fault)
    return sorted(firsts.values(), key=lambda fault: (fault.kind.magnitude, info(fault.node).phase != "forward"))


def as_users_know_it(kind: kinds.Kind, node: fx.Node) -> kinds.Kind:
    """Name a fault after the op that the user called, not after the piece of it or of its gradient that failed."""
    place = info(node)
    if place.op == "binary_cross_entropy" and kind.is_pole and "backward" not in qualified_name(node.target):
        # Outside the kernel for the prediction's gradient, only the target's has a pole.
        return kinds.BCE_SWAPPED if place.phase == "backward" else kinds.BCE_DOMAIN
    if place.op in ("softmax", "log_softmax", *FUSED_ATTENTION) and kind is kinds.INF_MINUS_INF:
        return kinds.MASKED_SOFTMAX
    if place.op in ("nll_loss", "nll_loss2d", "mean") and kind is kinds.ZERO_DENOMINATOR:
        return kinds.EMPTY_MEAN
    if place.op in NORMS and kind.is_pole:
        return kinds.ZERO_VARIANCE
    return kinds.INFINITE_GRADIENT if place.forward is not None and kind.is_pole else kind


def may_leave(sink: Sink, *, deliberate: bool) -> bool:
    """Masked logits and the like may be returned or stored with their infinities; a loss or a gradient may not."""
    return deliberate and sink.role in ("output", "buffer")
