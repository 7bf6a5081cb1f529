"""Tell when a `backward()` runs under a loss scale, which is a `GradScaler`'s or DeepSpeed's own."""

import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from fxnan._torch import autograd, frames

CANNOT_SKIP = "DeepSpeed keeps its own copy of the gradients and steps on it, so fxnan cannot skip a step there"
SCALER = "fxnan_scaler"
"""The autograd node of a scaled loss has its scaler under this key."""


def loss_scale(roots: Sequence[torch.Tensor], engine: Any) -> float:
    """Give the scale, or 1. It walks the autograd graph and waits for the device, so call it only after a fault."""
    if engine is not None:
        return float(getattr(engine.optimizer, "cur_scale", None) or 1.0)
    notes: Iterable[Any] = (node.metadata for node in autograd.walk_graph(roots))
    return next((float(note[SCALER].get_scale()) for note in notes if SCALER in note), 1.0)


def is_multiplied(loss: torch.Tensor) -> bool:
    """Tell whether the loss is another times something without a gradient, as under a loss scale made by hand."""
    node = loss.grad_fn
    while node is not None and node.name() in ("MulBackward0", "MulBackward1", "DivBackward0", "ToCopyBackward0"):
        if len(following := [after for after, _ in node.next_functions if after is not None]) != 1:
            return False
        if node.name().startswith("Mul"):
            return True
        node = following[0]
    return False


def deepspeed_engine(modules: Iterable[nn.Module], frame: FrameType | None) -> Any:
    """Look for it among the modules that a step called, and the objects whose methods led to the frame."""
    if (kind := getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)) is None:
        return None
    owners = (outer.f_locals.get("self") for outer in frames.outward(frame))
    return next((owner for owner in (*modules, *owners) if isinstance(owner, kind)), None)
