"""Find which of many tensors hold Inf or NaN, in a few kernels and without waiting for an accelerator."""

import cmath
import math
from collections.abc import Sequence
from typing import Any

import torch

from fxnan._torch.tensors import local, peaks
from fxnan.graph.tensors import peak_of


class Screen:
    """Looks at the tensors as they are now, and keeps none of them. What is no tensor of floats passes."""

    __slots__ = ("_found", "_pending")

    def __init__(self, values: Sequence[Any]) -> None:
        self._found: dict[int, float] = {}
        groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
        for position, value in enumerate(values):
            if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.is_complex()):
                continue
            tensor = local(value.detach() if value.requires_grad else value)
            if tensor.is_cpu:
                # A sum is the quickest pass. It can overflow on finite data, so a bad one is confirmed.
                if not cmath.isfinite(tensor.sum().item()) and not math.isfinite(peak := peak_of(tensor)):
                    self._found[position] = peak
            elif tensor.numel() and not tensor.is_meta:
                groups.setdefault((tensor.device, tensor.dtype), {})[position] = tensor
        self._pending = [(list(group), peaks(list(group.values()))) for group in groups.values()]

    @property
    def is_ready(self) -> bool:
        """Whether `read` would return without waiting."""
        return not self._pending

    def read(self) -> dict[int, float]:
        """The position of each spoiled tensor, with NaN if it holds one, and otherwise inf."""
        while self._pending:
            positions, tensor = self._pending.pop()
            found = zip(positions, tensor.tolist(), strict=True)
            self._found.update((position, peak) for position, peak in found if not math.isfinite(peak))
        return self._found


def spoiled_gradients(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The weights whose `.grad` holds Inf or NaN."""
    return [weights[position] for position in Screen([weight.grad for weight in weights]).read()]
