"""The caller's autocast, so that later work can run under it again."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from fxnan.graph.devices import accelerator_type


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
