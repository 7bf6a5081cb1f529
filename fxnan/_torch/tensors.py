"""Work on many tensors in one call, and see through the ones that are sharded or fake."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fxnan._torch.autograd import is_transformed

_ONE = torch.ones(1, dtype=torch.float32, device="cpu")
_PLAIN = {(kind, torch.float32, torch.strided) for kind in (torch.Tensor, torch.nn.Parameter)}
_NARROW = (torch.float16, torch.bfloat16, torch.float32)


_CLEAR_FLAGS: list[torch.Tensor] = []  # to make one takes as long as the check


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
    try:
        found = _CLEAR_FLAGS.pop()
    except IndexError:
        found = torch.zeros_like(_ONE)
    try:
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, _ONE)
    except RuntimeError:  # it cannot store into an expanded tensor
        return False
    if is_clear := not found.item():
        _CLEAR_FLAGS.append(found)
    return is_clear


flattened: Callable[[list[torch.Tensor]], torch.Tensor] = torch._C._nn.flatten_dense_tensors
"""All the elements of tensors that share a device and a dtype. Of a single tensor it gives a view."""


each_norm: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]] = torch._foreach_norm


def flat_copy(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One copy of all the tensors, which share a device and a dtype."""
    return flattened(tensors).clone() if len(tensors) == 1 else flattened(tensors)


def has_values(tensor: torch.Tensor) -> bool:
    """A fake tensor claims a real device, and has no more values than one on the meta device."""
    return not (tensor.is_meta or (type(tensor) is not torch.Tensor and hasattr(tensor, "fake_device")))


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP keeps a gathered weight's shape, and takes its memory away. Reading it would crash the process."""
    has_storage = tensor.layout == torch.strided and not is_transformed(tensor)
    return has_storage and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


fake_mode: Callable[[], object] = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)
"""None, unless the tensors are fake: under DDP, Dynamo runs each piece of a graph once on such."""


built_for: Callable[[], torch.device | None] = torch._C._accelerator_getAccelerator
"""`torch.accelerator.current_accelerator`, without a Python frame."""


def scale_of(scaler: torch.amp.GradScaler) -> torch.Tensor:
    """Without the wait of `get_scale`, for a scaler that has scaled a loss."""
    assert scaler._scale is not None
    return scaler._scale


def state_of(scaler: torch.amp.GradScaler) -> list[torch.Tensor]:
    return [tensor for tensor in (scaler._scale, scaler._growth_tracker) if tensor is not None]


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The Euclidean norm of each of the tensors, which share a device. That of a sharded one is this rank's."""
    has_gradients = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # a healthy step calls this, and `no_grad` takes as long as the rest
    try:
        if {(type(each), each.dtype, each.layout) for each in tensors} <= _PLAIN:
            return torch.stack(torch._foreach_norm(tensors))
        values = [local(each) for each in tensors]
        if all(each.dtype in _NARROW for each in values):
            return torch.stack(torch._foreach_norm(values, dtype=torch.float32))
        wide = (each if each.itemsize > 2 else each.float() for each in values)
        return torch.stack([torch.linalg.vector_norm(each).float() for each in wide])
    finally:
        torch._C._set_grad_enabled(has_gradients)
