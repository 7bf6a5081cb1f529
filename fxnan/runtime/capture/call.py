"""What a step started from: the model, its arguments, the random numbers and autocast."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxnan._torch.modules import unwrapped
from fxnan.graph.devices import current_autocast
from fxnan.graph.generators import random_state


@dataclass
class ModelCall:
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
