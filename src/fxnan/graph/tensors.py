"""Look at real tensors."""

import math
from typing import Any

import torch

from fxnan._torch.autograd import has_no_memory


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The values, in a form that any kernel can read."""
    if has_no_memory(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()


def peak_of(value: Any) -> float:
    """The largest magnitude in a tensor of floats: NaN or inf if it has one."""
    if not isinstance(value, torch.Tensor) or value.is_meta or not value.numel():
        return 0.0
    if value.is_complex():
        return peak_of(torch.view_as_real(dense(value).resolve_conj()))
    if not value.is_floating_point():
        return 0.0
    low, high = map(float, (dense(value) if value.itemsize > 1 else value.float()).aminmax())
    return math.nan if math.isnan(low) or math.isnan(high) else max(-low, high)


def first_index(mask: torch.Tensor) -> tuple[int, ...]:
    flat = int(mask.flatten().byte().argmax())
    index = []
    for size in reversed(mask.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))
