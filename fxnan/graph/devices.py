"""The accelerator that this process uses, whichever kind it is: its autocast, and its lack of memory."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fxnan._torch.tensors import built_for
from fxnan.errors import USERS_OWN


def accelerator_type() -> str | None:
    """The kind for which PyTorch was built. Asking starts nothing."""
    device = built_for()
    return None if device is None else device.type


def started_accelerator() -> str | None:
    """The kind that is in use. To touch the generator of any other would start it."""
    if (kind := accelerator_type()) is None:
        return None
    module: Any = torch.get_device_module(kind)
    return kind if getattr(module, "is_initialized", module.is_available)() else None


def room_on(device: torch.device) -> int:
    """Give the bytes that weights may take for a second run: a quarter of what is free, or 1 GiB if that is unknown."""
    ask = None if device.type == "cpu" else getattr(torch.get_device_module(device), "mem_get_info", None)
    return 2**30 if ask is None else int(ask(device)[0]) // 4


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA and its kin have a class for it."""
    words = ("out of memory", "can't allocate memory")
    is_worded = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return is_worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


def is_the_users(error: BaseException) -> bool:
    """A device's error or a collective's comes up wherever the host next looks, and that may be in fxnan's code."""
    kinds = (torch.AcceleratorError, getattr(torch.distributed, "DistError", torch.AcceleratorError))
    is_worded = isinstance(error, RuntimeError) and re.match(r"(CUDA|HIP|NCCL|XPU) [a-z ]*error", str(error))
    return hasattr(error, USERS_OWN) or ((isinstance(error, kinds) or bool(is_worded)) and not is_out_of_memory(error))


@contextlib.contextmanager
def as_the_users() -> Iterator[None]:
    """Have an error in this block passed on. It is for a wait, and for a function that the user has given."""
    try:
        yield
    except Exception as error:
        setattr(error, USERS_OWN, True)
        raise


def raise_if_out_of_memory(error: BaseException) -> None:
    """For code that goes on past an op's error. This one says nothing about the op, and must not pass for a result."""
    if is_out_of_memory(error):
        raise error


def current_autocast() -> dict[str, torch.dtype]:
    """The dtype for each kind of device on which it is enabled."""
    devices = filter(torch.amp.is_autocast_available, ("cpu", accelerator_type() or "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}


@contextlib.contextmanager
def under_autocast(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    with contextlib.ExitStack() as contexts:
        for device in dtypes.keys() | current_autocast().keys():
            contexts.enter_context(torch.autocast(device, dtypes.get(device), enabled=device in dtypes))
        yield
