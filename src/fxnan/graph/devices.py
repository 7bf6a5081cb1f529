"""The accelerator that this process uses, whichever kind it is: its random numbers, and its lack of memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def accelerator_type() -> str | None:
    """The kind for which PyTorch was built. Asking starts nothing."""
    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


def started_accelerator() -> str | None:
    """The kind that is in use. To touch the generator of any other would start it."""
    if (kind := accelerator_type()) is None:
        return None
    module: Any = torch.get_device_module(kind)
    return kind if getattr(module, "is_initialized", module.is_available)() else None


def generator_restorers() -> list[Callable[[], object]]:
    """For the CPU and each device in use: a function that sets its generator back to where it is now."""
    restorers: list[Callable[[], object]] = [partial(torch.set_rng_state, torch.get_rng_state())]
    if (kind := started_accelerator()) is not None:
        module: Any = torch.get_device_module(kind)
        devices = (torch.device(kind, index) for index in range(module.device_count()))
        restorers += (partial(module.set_rng_state, module.get_rng_state(each), each) for each in devices)
    return restorers


def seed_generators(seed: int) -> None:
    """Just those of `generator_restorers`: `torch.manual_seed` would also reach a GPU that starts later."""
    torch.default_generator.manual_seed(seed)
    if (kind := started_accelerator()) is not None:
        module: Any = torch.get_device_module(kind)
        (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA and its kin have a class for it."""
    words = ("out of memory", "can't allocate memory")
    is_worded = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return is_worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


def raise_if_out_of_memory(error: BaseException) -> None:
    """For code that goes on past an op's error. This one says nothing about the op, and must not pass for a result."""
    if is_out_of_memory(error):
        raise error
