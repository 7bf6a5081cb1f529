"""The checks of an uncompiled step, or of one whose compiler tells nothing, for the core to judge."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch import frames
from fxnan.findings import Event
from fxnan.graph.step import SinkRole
from fxnan.runtime.buffers import Copy
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.finite import FiniteCheck, LossAndGradients
from fxnan.runtime.policy import Policy
from fxnan.runtime.skips import Weights
from fxnan.runtime.state import STATE
from fxnan.runtime.verdict import StepEvidence, conclude

SpoiledTensors = Sequence[tuple[SinkRole, torch.Tensor]]
"""For a gradient, the tensor is its weight."""


class Explainer(Protocol):
    """Whoever has seen the step: `watch` with its tape, or a trainer's callback."""

    def explain(self, spoiled: SpoiledTensors, scale: float) -> Event | None:
        """None if all that is spoiled is a mask, or goes away without the loss scale."""

    def has_doubts(self) -> bool:
        """Whether it has seen a fault that need not show in the loss or the gradients."""

    def may_have_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether anything but PyTorch's own clipping may have written to their gradients since `backward()`."""

    def name_of(self, tensor: torch.Tensor) -> str: ...

    def model_call(self) -> ModelCall | None: ...

    def trial(self) -> Trial | None:
        """If it has a better one than the journal's."""


@dataclass
class EagerEvidence(StepEvidence):
    explainer: Explainer
    policy: Policy
    start: frames.BackwardStart
    weights: Weights
    saved: Sequence[Copy] = ()
    buffers: Sequence[torch.Tensor] = ()
    """Those that the step has changed."""
    is_fresh: bool = False
    """Its weights had no gradients, so that no step is being accumulated."""
    modules: Sequence[nn.Module] = ()
    replicas: Sequence[tuple[nn.Module, bool]] = ()
    scaler: torch.amp.GradScaler | None = None
    """A trainer's, whose loss may come without its autograd graph."""
    is_clear: bool = False
    """Its numbers have been looked at already, and it is here only for the other ranks or for an earlier fault."""

    def __post_init__(self) -> None:
        # A step that is being skipped may keep its NaN where no `.grad` shows it yet, as FSDP does until it reduces.
        is_passed = self.is_clear or STATE.skips.is_being_skipped(self.weights)
        losses = [root for root in self.start.roots if root.numel() == 1 and not self.is_clear]
        self._left = LossAndGradients(losses, () if is_passed else STATE.skips.untainted(self.weights))
        self._buffers = FiniteCheck(self.buffers)
        for saved in self.saved if self.weights else ():
            STATE.skips.note_start(self.weights[0], saved, is_fresh=self.is_fresh)

    def is_suspect(self) -> bool:
        return bool(self._spoiled(1.0)) or self.explainer.has_doubts()

    def forward_fault(self, scale: float) -> Event | None:
        forward = [each for each in self._spoiled(scale) if each[0] != "gradient"]
        is_wanted = forward or not self._spoiled(scale) or self.explainer.has_doubts()
        return self.explainer.explain(forward, 1.0) if is_wanted else None

    def backward_fault(self, scale: float) -> Event | None:
        gradients = [each for each in self._spoiled(scale) if each[0] == "gradient"]
        return self.explainer.explain(gradients, scale) if gradients else None

    def damage(self, scale: float) -> list[tuple[SinkRole, str]]:
        """`reach` leaves out a name that is a number."""
        return [(role, self.explainer.name_of(each) or str(at)) for at, (role, each) in enumerate(self._spoiled(scale))]

    def model_call(self) -> ModelCall | None:
        return self.explainer.model_call() if self.start.roots else None

    def trial(self) -> Trial:
        return self.explainer.trial() or super().trial()

    def scale(self) -> float:
        if self.scaler is not None:
            return self.scaler.get_scale()
        return super().scale() if self.start.roots else 1.0

    def _spoiled(self, scale: float) -> SpoiledTensors:
        return [*self._left.spoiled(scale), *(("buffer", self.buffers[at]) for at in self._buffers.read())]


def begin_update(
    optimizer: Optimizer, policy: Policy, explainer: Explainer, *, look: bool | None
) -> Callable[[], None]:
    """Call this when the gradients are final, and its result after the step.

    Code after `backward()` can spoil the gradients too. If `look` is None, they are checked again where that is free
    or they may have changed.
    """
    weights = STATE.updates.begin(optimizer)
    if look is None:
        look = all(each.is_cpu for each in weights) or explainer.may_have_changed(weights)
    start = frames.BackwardStart([], True, sys._getframe(1))
    if look and weights and not conclude(EagerEvidence(explainer, policy, start, weights)):
        return lambda: None
    return partial(STATE.updates.check, optimizer, weights, policy, explainer.name_of)
