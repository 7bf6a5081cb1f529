"""Find which of many tensors hold Inf or NaN, in a few kernels and without waiting for an accelerator."""

import cmath
import math
from collections.abc import Sequence
from typing import Any

import torch

from fxnan._torch.tensors import flattened, is_freed, local, peaks
from fxnan.graph.later import Later
from fxnan.graph.tensors import dense, peak_of
from fxnan.runtime.state.snapshot import holds_plain_floats

_FEW = 2**19  # up to so many elements, one copy of them all is quicker than a call for each tensor


class FiniteCheck:
    """Looks at the tensors as they are now, and keeps none of them. What is no tensor of floats passes."""

    __slots__ = ("_found", "_pending")

    def __init__(self, values: Sequence[Any]) -> None:
        self._found: dict[int, float] = {}
        groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
        for position, tensor in enumerate(values):
            if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.layout is not torch.strided:
                if not isinstance(tensor, torch.Tensor):
                    continue
                tensor = local(tensor.detach())
            if tensor.itemsize == 1:  # a mask, or float8, which few kernels read
                if not tensor.is_floating_point():
                    continue
                tensor = dense(tensor)
            if (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() and not tensor.is_meta:
                groups.setdefault((tensor.device, tensor.dtype), {})[position] = tensor
        self._pending: list[tuple[list[int], Later]] = []
        for (device, _), group in groups.items():
            if device.type == "cpu":
                self._look_now(group)
            else:
                self._pending.append((list(group), Later(peaks(list(group.values())))))

    def _look_now(self, group: dict[int, torch.Tensor]) -> None:
        """A sum is the quickest pass. It can overflow on finite data, so a bad one is confirmed."""
        tensors = list(group.values())
        if sum(map(torch.numel, tensors)) <= _FEW and cmath.isfinite(flattened(tensors).sum().item()):
            return
        sums = torch.stack([tensor.sum() for tensor in tensors]).tolist()
        for (position, tensor), total in zip(group.items(), sums, strict=True):
            if not cmath.isfinite(total) and not math.isfinite(peak := peak_of(tensor)):
                self._found[position] = peak

    @property
    def is_ready(self) -> bool:
        return all(later.is_ready for _, later in self._pending)

    def read(self) -> dict[int, float]:
        """Give the position of each spoiled tensor, with NaN if it holds one, and otherwise inf."""
        while self._pending:
            positions, later = self._pending.pop()
            found = zip(positions, later.read(), strict=True)
            self._found.update((position, peak) for position, peak in found if not math.isfinite(peak))
        return self._found


def spoiled_among(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A tensor whose memory FSDP has taken away passes."""
    tensors = [tensor for tensor in tensors if not is_freed(local(tensor))]
    return [tensors[position] for position in sorted(FiniteCheck(tensors).read())]


def spoiled_gradients(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Give the weights whose `.grad` holds Inf or NaN."""
    return [weights[position] for position in FiniteCheck([weight.grad for weight in weights]).read()]


def largest_of(result: Any) -> Later | None:
    """Start to read the largest element of a result, which is NaN if any is. Of several, -inf is taken for a mask."""
    if type(result) is not torch.Tensor or not holds_plain_floats(result) or not result.numel():
        return None
    return Later(result.detach().max() if result.dim() else result.detach().abs())
