"""What a step started from: the model, its arguments, the random numbers and autocast."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxnan._torch.modules import unwrapped
from fxnan.graph.autocast import current_autocast
from fxnan.graph.devices import accelerator_type, started_accelerator


def random_state() -> dict[str, Any]:
    """Of PyTorch, Python and NumPy, in tensors and plain numbers. Reading a GPU's does not wait for it."""
    state: dict[str, Any] = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    if (kind := started_accelerator()) is not None:
        state[kind] = torch.get_device_module(kind).get_rng_state()
    if numpy := sys.modules.get("numpy"):
        found = numpy.random.get_state()
        if isinstance(found, tuple):  # any other bit generator than the default gives a dict
            state["numpy"] = (found[0], found[1].tolist(), *found[2:])
    return state


def _set_random_state(state: Mapping[str, Any]) -> None:
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if "python" in state:
        random.setstate(state["python"])
    if (kind := accelerator_type()) is not None and kind in state and torch.accelerator.is_available():
        torch.get_device_module(kind).set_rng_state(state[kind])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


@contextlib.contextmanager
def drawing_from(state: Mapping[str, Any]) -> Iterator[None]:
    """Draw the same random numbers again, and go on afterwards from where the generators were."""
    present = random_state()
    try:
        _set_random_state(state)
        yield
    finally:
        _set_random_state(present)


@dataclass
class Scene:
    """Made as the model is called. It refers to the tensors, and copies none."""

    model: Any = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    others: tuple[torch.Tensor, ...] = ()
    """What the step used after the model's call, and the model did not make: the loss's target, above all."""
    random: Mapping[str, Any] = field(default_factory=random_state)
    autocast: Mapping[str, torch.dtype] = field(default_factory=current_autocast)

    @property
    def module(self) -> nn.Module | None:
        model = unwrapped(self.model)
        owner = getattr(model, "__self__", model)
        return owner if isinstance(owner, nn.Module) else None
