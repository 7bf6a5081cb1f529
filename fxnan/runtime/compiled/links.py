"""Let go of what passes between graphs on an accelerator, and remember how a replay can get it back.

The host learns that a step was healthy only when it ends. To keep each graph's inputs and incoming gradients until
then would double the largest tensors of the step, such as a language model's logits.
"""

import weakref
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxnan._torch.autograd import version_of
from fxnan.graph.aliases import Layout
from fxnan.graph.step import SinkRole

Half = Literal["forward", "backward"]
_ORIGIN = "fxnan_origin"
_MOST_KEPT = 2**16  # bytes of a gradient from uncompiled code


@dataclass(frozen=True, slots=True)
class GraphOrigin:
    """One half of this call has made a result."""

    call: weakref.ref[Any]
    half: Half
    key: tuple[SinkRole, str]
    """Its `Sink` has this key."""
    layout: Layout
    version: int


def can_let_go(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.is_cpu and value.layout is torch.strided


def note_origin(tensor: torch.Tensor, call: Any, half: Half, key: tuple[SinkRole, str]) -> None:
    """The note stands on the tensor's memory, and so ends with it."""
    vars(tensor.untyped_storage())[_ORIGIN] = GraphOrigin(
        weakref.ref(call), half, key, Layout.of(tensor), version_of(tensor)
    )


@dataclass(frozen=True, slots=True)
class ResultLink:
    """Stands for a result of another call, or a view of one. A replay of that call makes it again."""

    storage: weakref.ref[torch.UntypedStorage]
    call: Any
    origin: GraphOrigin
    layout: Layout

    def rebuilt(self, result: torch.Tensor) -> torch.Tensor:
        made, seen = self.origin.layout, self.layout
        if made == seen:
            return result
        memory = result.new_empty(made.end)
        memory.as_strided(made.shape, made.stride, made.offset).copy_(result)
        return memory.as_strided(seen.shape, seen.stride, seen.offset)


def link_to(tensor: torch.Tensor, half: Half) -> ResultLink | None:
    """There is a link if the same half of a known call has made the tensor, and nothing has written to it."""
    storage, layout = tensor.untyped_storage(), Layout.of(tensor)
    if (origin := vars(storage).get(_ORIGIN)) is None or (call := origin.call()) is None or origin.half != half:
        return None
    is_intact = origin.version == version_of(tensor) and (origin.layout == layout or origin.layout.covers(layout))
    return ResultLink(weakref.ref(storage), call, origin, layout) if is_intact and half in call.readings else None


class Outline:
    """Stands for a large gradient from uncompiled code, by the largest magnitude in each of its rows."""

    __slots__ = ("_peaks", "_shape", "storage")

    def __init__(self, gradient: torch.Tensor) -> None:
        self.storage, self._shape = weakref.ref(gradient.untyped_storage()), gradient.shape
        self._peaks = torch.linalg.vector_norm(gradient.detach(), torch.inf, -1, keepdim=True)

    @staticmethod
    def suits(gradient: torch.Tensor) -> bool:
        is_large = min(gradient.nbytes, gradient.untyped_storage().nbytes()) > _MOST_KEPT
        return is_large and gradient.is_floating_point() and gradient.itemsize > 1

    def rebuilt(self) -> torch.Tensor:
        """A row gets both signs, since equal numbers cancel in the gradients of softmax and of the norms."""
        signs = torch.randint(2, self._shape[-1:], generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        return torch.mul(self._peaks, signs.to(self._peaks.dtype).to(self._peaks.device, non_blocking=True))
