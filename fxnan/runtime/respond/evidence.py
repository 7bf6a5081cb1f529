"""Gather what a step has left behind, and find the line behind whatever of it is spoiled."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from fxnan._torch.distributed import device_for_collectives, gathered_bytes
from fxnan._torch.frames import BackwardStart
from fxnan.findings import Event, Phase
from fxnan.graph import sites
from fxnan.graph.devices import room_on
from fxnan.graph.step import SinkRole
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.failed_ops import birth_of, first_failed
from fxnan.runtime.diagnosis.trial import Trial, trial_of, trial_unfinished
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.models import names_in_running_code
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.respond.ranks import Council, Replicas
from fxnan.runtime.respond.skips import SKIPS, Weights
from fxnan.runtime.state.finite import FiniteCheck

_LARGEST_LOSS = 2**16  # a scaled loss is taken to have overflowed if one of this size would


@dataclass(eq=False, kw_only=True)
class StepEvidence:
    """Knows a `backward()` that has ended or, if its `start` has no roots, gradients that are about to be used."""

    journal: Journal
    policy: Policy
    start: BackwardStart
    weights: Weights
    """The step adds to their gradients."""
    losses: Sequence[torch.Tensor] = ()
    leaves: Weights = ()
    buffers: Sequence[torch.Tensor] = ()
    """These, the `losses` and the gradients of the `leaves` have yet to be checked."""
    masks: Container[int] = ()
    """The buffers with these ids held Inf or NaN before the step."""
    models: Sequence[nn.Module] = ()
    replicas: Replicas = ()
    was_refused: bool = False
    """A kernel was kept from values on which it would have asserted, so the results need not show the fault."""
    first_spoiled: int | None = None
    is_inherited: bool = False
    """The weights had gradients already, which no check has seen."""
    is_accumulated: bool = False
    has_seen_backward: bool = True
    council: Council | None = None
    """The ranks have no module that ties them together, and meet in this after a fault."""
    found: Event | None = None
    """All ranks have run the step again together, and this op has failed first here."""
    gradients: Sequence[torch.Tensor] | None = None
    """`autograd.grad` has given these for the `leaves`."""
    is_worried: bool = False
    """The step may well be finite, but the losses before it call for a look at the run."""

    def __post_init__(self) -> None:
        # A step that is being skipped may keep its NaN where no `.grad` shows it yet, as FSDP does until it reduces.
        if self.gradients is None:
            self.leaves = () if SKIPS.is_being_skipped(self.leaves) else SKIPS.untainted(self.leaves)
        gradients = [leaf.grad for leaf in self.leaves] if self.gradients is None else self.gradients
        self._check = FiniteCheck([*self.losses, *gradients[: len(self.leaves)], *self.buffers])

    def spoiled(self, scale: float = 1.0) -> list[tuple[SinkRole, torch.Tensor]]:
        """Give each spoiled tensor with its role. A gradient is given by its leaf."""
        if not (peaks := self._check.read()):
            return []
        groups: dict[SinkRole, Weights] = {"loss": self.losses, "gradient": self.leaves, "buffer": self.buffers}
        checked = [(role, tensor) for role, tensors in groups.items() for tensor in tensors]
        narrow = (at for at, loss in enumerate(self.losses) if scale * _LARGEST_LOSS >= torch.finfo(loss.dtype).max)
        overflows = [at for at in narrow if scale > 1 and peaks.get(at) == math.inf]
        return [checked[at] for at in sorted(peaks) if at not in overflows and id(checked[at][1]) not in self.masks]

    def is_suspect(self) -> bool:
        """Tell whether Inf or NaN has escaped. It may still turn out to be a mask, or an overflow of the loss scale."""
        return self.was_refused or bool(self.spoiled())

    def fault(self, scale: float) -> Event | None:
        """Explain the step. There is no event for a mask, nor for gradients that are finite without the scale."""
        roles = {role for role, _ in self.spoiled(scale)}
        phase: Phase = "forward" if self.was_refused or roles - {"gradient"} else "backward"
        if not (roles or self.was_refused):
            return None
        if (event := birth_of(self.trial)) is not None or (phase == "backward" and scale > 1):
            return event
        if roles == {"buffer"} and self.trial.again.fails:  # the second run has shown the infinities to be deliberate
            return None
        has_overflowed = self.is_accumulated and not any(map(math.isnan, self._check.read().values()))
        if phase == "backward" and (self.replicas or self.is_inherited or has_overflowed):
            others = "other ranks'" if self.replicas else "those that were there before"
            self.trial.doubts.append(f"the gradients are summed with {others}")
        event = self.found or first_failed(self.trial, phase) or self._unexplained(phase)
        is_update = self.has_seen_backward and not (self.start.roots or self.trial.noted.units)
        return replace(event, phase="update") if is_update else event

    def _unexplained(self, phase: Phase) -> Event:
        cause, fix = "Inf or NaN escaped from the step that ends here", events.WATCH_IT
        if not self.start.roots:
            cause = "the gradients hold Inf or NaN as the optimizer steps, and no backward() was seen to leave it there"
            fix = "look at the code that makes, clips or changes the gradients before this line"
            gradients = [leaf.grad for role, leaf in self.spoiled() if role == "gradient"]
            makers = (value.call for value in self.journal.results_among([g for g in gradients if g is not None]))
            if self.has_seen_backward and (
                call := next(self.journal.writers_of(gradients), None) or next(makers, None)
            ):
                cause = "this line was the last to write a gradient that holds Inf or NaN as the optimizer steps"
                fix = "look for a division by 0 here or just before, as by the norm of a gradient that is all 0"
                return events.unexplained(sites.caller_among(call.positions), phase, cause, fix)
        elif self.trial.obstacle:
            cause += f"; {self.trial.obstacle}"
        return events.unexplained(sites.users(sites.caller_of(self.start.frame)), phase, cause, fix)

    def damage(self, scale: float) -> Iterable[tuple[SinkRole, str]]:
        """Give the role and the name of all that is spoiled. A message leaves out a name that is a number."""
        name_of = names_in_running_code(self.trial.noted.root)
        for number, (role, tensor) in enumerate(self.spoiled(scale)):
            yield role, (name_of(tensor) if tensor.is_leaf else "") or str(number)

    @cached_property
    def trial(self) -> Trial:
        if not self.start.roots:
            return trial_unfinished(self.journal)
        trial = trial_of(self.journal, self.start.roots)
        trial.first_spoiled = self.first_spoiled
        return trial

    def modules_to_replay(self) -> Sequence[nn.Module]:
        """Give those whose weights FSDP has to gather for the explanation. That is all of them, if they fit."""
        models = [module for module, _ in self.replicas if self.is_suspect()]
        if not models or sum(map(gathered_bytes, models)) > room_on(device_for_collectives(models[0])):
            return ()
        return [module for model in models for module in model.modules()]
