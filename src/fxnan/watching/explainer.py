"""What the checks of a step need from whoever has seen it: `watch` with its tape, or a trainer's callback."""

from collections.abc import Sequence
from typing import Protocol

import torch

from fxnan.capture.scene import Scene
from fxnan.findings import Event
from fxnan.graph.step import SinkRole
from fxnan.guard import events

Spoiled = Sequence[tuple[SinkRole, torch.Tensor]]
"""For a gradient, the tensor is its weight."""


class Explainer(Protocol):
    def explain(self, spoiled: Spoiled, scale: float) -> Event | None:
        """None if all that is spoiled is a mask, or goes away without the loss scale."""

    def has_doubts(self) -> bool:
        """Whether it has seen a fault that need not show in the loss or the gradients."""

    def may_have_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether anything but PyTorch's own clipping may have written to their gradients since `backward()`."""

    def name_of(self, tensor: torch.Tensor) -> str: ...

    def scene(self) -> Scene | None: ...


def with_names(event: Event, spoiled: Spoiled, explainer: Explainer) -> Event:
    """`reach` leaves out a name that is a number."""
    sinks = [(role, explainer.name_of(each) or str(at)) for at, (role, each) in enumerate(spoiled)]
    return events.with_damage(event, sinks) if sinks else event
