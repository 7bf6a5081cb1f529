"""Look at real tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxnan._torch.autograd import has_no_memory
from fxnan.graph.later import Later


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The values, in a form that any kernel can read. Few read float8, and the packed float4 has no Inf or NaN."""
    if has_no_memory(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    values = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    if values.itemsize > 1 or not values.is_floating_point():
        return values
    return values.view(torch.uint8) if values.dtype == torch.float4_e2m1fn_x2 else values.float()


def real_parts(tensor: torch.Tensor) -> torch.Tensor:
    """As `dense`, with a complex number as its two parts."""
    values = dense(tensor)
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


class Peak:
    """The largest magnitude in a tensor of floats: NaN or inf if it has one. Of anything else it is 0."""

    __slots__ = ("_ends", "_size")

    def __init__(self, value: Any) -> None:
        self._ends, self._size = None, 0.0
        is_readable = isinstance(value, torch.Tensor) and not value.is_meta and value.numel()
        if is_readable and (value.is_floating_point() or value.is_complex()):
            ends = _without_repeats(real_parts(value)).aminmax()
            if value.is_cpu:
                self._size = _magnitude(*map(float, ends))
            else:
                self._ends = Later(torch.stack(ends))

    @property
    def is_ready(self) -> bool:
        return self._ends is None or self._ends.is_ready

    def read(self) -> float:
        return self._size if self._ends is None else _magnitude(*self._ends.read())


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A reduction would first copy an expanded tensor in full."""
    if tensor.is_nested or 0 not in (strides := tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def _magnitude(low: float, high: float) -> float:
    return math.nan if math.isnan(low) or math.isnan(high) else max(-low, high)


def peak_of(value: Any) -> float:
    return Peak(value).read()


def peaks_of(values: Sequence[Any]) -> list[float]:
    """With one wait for them all."""
    return [peak.read() for peak in list(map(Peak, values))]


def unravel(flat: Any, shape: Sequence[int]) -> tuple[Any, ...]:
    """The index of an element from its position, which is a number or a tensor."""
    index = []
    for size in reversed(shape):
        index.append(flat % size)
        flat = flat // size
    return tuple(reversed(index))


def first_position(mask: torch.Tensor) -> torch.Tensor:
    return mask.flatten().byte().argmax()


def first_index(mask: torch.Tensor) -> tuple[int, ...]:
    return unravel(int(first_position(mask)), mask.shape)
