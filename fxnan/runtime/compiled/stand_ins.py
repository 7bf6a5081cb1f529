"""Stand in for the large tensors that pass into a graph on an accelerator.

The host learns that a step was healthy only when it ends. To keep each graph's inputs and incoming gradients until
then would double the largest tensors of the step, such as a language model's logits.
"""

import weakref
from typing import Any

import torch

from fxnan._torch.tensors import local

_MOST_KEPT = 2**16  # bytes


def is_too_large(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and not value.is_cpu and value.layout is torch.strided
    is_large = is_plain and min(value.nbytes, value.untyped_storage().nbytes()) > _MOST_KEPT
    return is_large and value.is_floating_point() and value.itemsize > 1


class Gone:
    """Stands for a tensor that is not kept. Only a second run of the whole step can make it again."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage = weakref.ref(local(tensor).untyped_storage())
        """Python gives the same object for the same memory, so this tells two tensors apart when both are gone."""


class Outline(Gone):
    """Stands for a gradient by the largest magnitude in each of its rows, which is enough to find an infinite slope."""

    def __init__(self, gradient: torch.Tensor) -> None:
        super().__init__(gradient)
        self._shape, self._peaks = gradient.shape, torch.linalg.vector_norm(gradient.detach(), torch.inf, -1, True)

    def rebuilt(self) -> torch.Tensor:
        """A row gets both signs, since equal numbers cancel in the gradients of softmax and of the norms."""
        signs = torch.randint(2, self._shape[-1:], generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        return torch.mul(self._peaks, signs.to(self._peaks.dtype).to(self._peaks.device, non_blocking=True))
