"""Work on many tensors in one call, and see through the ones that are sharded or fake."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

_ONE = torch.ones(1, dtype=torch.float32, device="cpu")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's dense values, read without a collective."""
    if type(tensor) is not torch.Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.layout == torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def peaks(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The largest magnitude in each of the tensors, which share a device and a dtype."""
    return torch.stack(torch._foreach_norm(list(tensors), math.inf))


def are_surely_finite(tensors: list[torch.Tensor]) -> bool:
    """GradScaler's check, the quickest for many small tensors of floats on the CPU. It stores each value again."""
    found = torch.zeros_like(_ONE)
    try:
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, _ONE)
    except RuntimeError:  # it cannot store into an expanded tensor
        return False
    return not found.item()


flattened: Callable[[list[torch.Tensor]], torch.Tensor] = torch._C._nn.flatten_dense_tensors
"""All the elements of tensors that share a device and a dtype. Of a single tensor it gives a view."""


def flat_copy(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One copy of all the tensors, which share a device and a dtype."""
    return flattened(tensors).clone() if len(tensors) == 1 else flattened(tensors)


def pieces(flat: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._C._nn.unflatten_dense_tensors(flat, like))


negative_view: Callable[[torch.Tensor], torch.Tensor] = torch._neg_view


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP keeps a gathered weight's shape, and takes its memory away. Reading it would crash the process."""
    return tensor.layout == torch.strided and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


fake_mode: Callable[[], object] = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)
"""None, unless the tensors are fake: under DDP, Dynamo runs each piece of a graph once on such."""
