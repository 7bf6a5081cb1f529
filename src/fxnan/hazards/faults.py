"""A fault, whether the ranges allow it or a run showed it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.findings import Operand, Site
from fxnan.graph.step import Sink, Source, info
from fxnan.ranges.range import Range

NORMS = frozenset({"batch_norm", "instance_norm", "layer_norm", "group_norm", "fused_rms_norm"})
FUSED_ATTENTION = ("multi_head_attention", "transformer_encoder_layer_fwd")
"""What PyTorch's attention layers run in eval mode without gradients."""
_POLES = (kinds.ZERO_DENOMINATOR, kinds.LOG_DOMAIN, kinds.NEGATIVE_ROOT, kinds.INVERSE_DOMAIN, kinds.SPECIAL_DOMAIN)


class Spread(NamedTuple):
    """Which elements of a node's result failed: for each dimension, a mask of the positions that have one."""

    node: fx.Node
    along: tuple[torch.Tensor, ...]

    @classmethod
    def of(cls, node: fx.Node, bad: torch.Tensor) -> "Spread":
        return cls(node, tuple(bad.movedim(dim, 0).reshape(size, -1).any(1) for dim, size in enumerate(bad.shape)))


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


def as_users_know_it(kind: kinds.Kind, node: fx.Node) -> kinds.Kind:
    """Name a fault after the op that the user called, not after the piece of it or of its gradient that failed."""
    place = info(node)
    if place.op == "binary_cross_entropy" and kind in _POLES and "backward" not in qualified_name(node.target):
        # Outside the kernel for the prediction's gradient, only the target's has a pole.
        return kinds.BCE_SWAPPED if place.phase == "backward" else kinds.BCE_DOMAIN
    if place.op in ("softmax", "log_softmax", *FUSED_ATTENTION) and kind is kinds.INF_MINUS_INF:
        return kinds.MASKED_SOFTMAX
    if place.op in ("nll_loss", "nll_loss2d", "mean") and kind is kinds.ZERO_DENOMINATOR:
        return kinds.EMPTY_MEAN
    if place.op in NORMS and kind in _POLES:
        return kinds.ZERO_VARIANCE
    return kinds.INFINITE_GRADIENT if place.forward is not None and kind in _POLES else kind


def may_leave(sink: Sink, *, deliberate: bool) -> bool:
    """Masked logits and the like may be returned or stored with their infinities; a loss or a gradient may not."""
    return deliberate and sink.role in ("output", "buffer")
