"""Tell when a `backward()` runs under a loss scale: a `GradScaler`'s, or DeepSpeed's own."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler

from fxnan._torch import autograd, frames
from fxnan._torch.interception import listener
from fxnan.graph.aliases import tensors_in

CANNOT_SKIP = "DeepSpeed keeps its own copy of the gradients and steps on it, so fxnan cannot skip a step there"
_KEY = "fxnan_scaler"


@contextlib.contextmanager
def noting_scalers(kind: type[GradScaler] = GradScaler) -> Iterator[None]:
    """Meanwhile, a scaler of this class or of a subclass leaves itself on the autograd node of what it scales."""

    original = kind.scale

    def scale(scaler: GradScaler, outputs: Any) -> Any:
        own = None if torch.compiler.is_compiling() or not scaler.is_enabled() else listener()
        run = functools.partial(original, scaler, outputs)
        scaled = run() if own is None else own.scale(scaler, run, outputs)
        for each in () if torch.compiler.is_compiling() or not scaler.is_enabled() else tensors_in(scaled):
            if each.grad_fn is not None:
                each.grad_fn.metadata[_KEY] = scaler  # type: ignore[index]
        return scaled

    with contextlib.ExitStack() as exits:
        if "scale" in vars(kind):
            exits.callback(setattr, kind, "scale", original)
            kind.scale = functools.wraps(original)(scale)  # type: ignore[method-assign, assignment]
        for subclass in kind.__subclasses__():
            exits.enter_context(noting_scalers(subclass))
        yield


def loss_scale(roots: Sequence[torch.Tensor], engine: Any) -> float:
    """1 if there is none. It walks the autograd graph and waits for the device, so call it after a fault."""
    if engine is not None:
        return float(getattr(engine.optimizer, "cur_scale", None) or 1.0)
    notes: Iterable[Any] = (node.metadata for node in autograd.walk_graph(roots))
    return next((float(each[_KEY].get_scale()) for each in notes if _KEY in each), 1.0)


def deepspeed_engine(modules: Iterable[nn.Module], frame: FrameType | None) -> Any:
    """Among the modules that a step called, or the objects whose methods led to the frame."""
    if (kind := getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)) is None:
        return None
    owners = (each.f_locals.get("self") for each in frames.outward(frame))
    return next((each for each in (*modules, *owners) if isinstance(each, kind)), None)
