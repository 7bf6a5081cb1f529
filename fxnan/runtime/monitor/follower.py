"""Judge each `backward()` and each update of a thread, from the few numbers that the history takes anyway."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

import torch
from torch.optim import Optimizer

from fxnan._torch import autograd, frames
from fxnan._torch.distributed import is_sharded
from fxnan.runtime.diagnosis.overwrites import Update
from fxnan.runtime.diagnosis.transient import first_spoiled
from fxnan.runtime.history.history import HISTORIES, trained_by
from fxnan.runtime.history.vitals import Vitals
from fxnan.runtime.journal.journal import Journal, Reader
from fxnan.runtime.monitor.passes import Passes
from fxnan.runtime.respond.evidence import SAFE_SCALE, StepEvidence
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.respond.ranks import Presence, replicas_among
from fxnan.runtime.respond.skips import SKIPS, Weights
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.respond.verdict import conclude
from fxnan.runtime.state.snapshot import weights_of


@dataclass(eq=False, kw_only=True)
class Door:
    """Says how `run`, `watch`, a callback or an audit wants a thread followed."""

    policy: Policy | None
    """Without one nothing is judged."""
    is_watchful: bool = False
    """It pays for more checks: of the gradients before each update, of the weights after it, and at any loss scale."""
    takes_notes: bool = False
    """Each risky op notes its extremes, and compiled code runs uncompiled."""
    supervises: bool = False
    """Its policy also takes the faults that a guard catches."""
    on_backward: Callable[[list[torch.Tensor]], None] | None = None
    """It hears of the roots of each `backward()` once that has been judged."""
    on_update: Callable[[Optimizer], None] | None = None


class Follower(Reader):
    """Reads the journal for all the doors that are open in a thread. The innermost door judges."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self.doors = journal, list[Door]()
        self.vitals, self._presence = Vitals(journal), Presence()
        self.passes = Passes(journal, self.vitals.masks)
        self.wants_measures, self.measure = self.vitals.wants_measures, self.vitals.measure
        self.after_unit, self.after_read = self.passes.note_results, self.passes.note_read
        self.backwards = self.updates = 0
        self.last_update: Update | None = None
        self._first_spoiled: int | None = None
        self._is_fresh = False

    @property
    def door(self) -> Door:
        return self.doors[-1]

    @property
    def has_gate(self) -> bool:
        """Gradients that came by no `backward()`, as from `autograd.grad`, can be checked only at the update."""
        return self.doors[-1].is_watchful or not self.backwards or self.doors[0].on_update is not None

    def after_pass(self) -> None:
        self.passes.judge(self.door.policy, with_numbers=not self.door.is_watchful)

    def before_backward(self, roots: list[torch.Tensor], *, is_nested: bool) -> None:
        vitals = self.vitals
        if is_nested:
            return vitals.add_weights(roots)
        self.passes.forget()
        if self.journal.replicas:
            self._presence.announce()
        vitals.before_backward(roots)
        if SKIPS.has_pending_fault():
            SKIPS.forget_cleared(vitals.weights)
        self.journal.stretch.is_judged, self._is_fresh = False, bool(vitals.weights) and vitals.weights[0].grad is None
        self._first_spoiled = None if math.isfinite(vitals.loss or 0.0) else first_spoiled(roots)
        return None

    def after_backward(self, roots: list[torch.Tensor]) -> None:
        journal, vitals, door = self.journal, self.vitals, self.door
        self.backwards += 1
        measured, policy = journal.do(vitals.take_measures, roots), None if journal.stretch.is_judged else door.policy
        if journal.has_failed:  # the other ranks still wait for this one's word
            if journal.replicas and policy is not None:
                self._judge(policy, roots, autograd.leaves_behind(roots), is_clear=True)
            return
        try:
            if measured is not None and vitals.history is not None and policy is not None:
                is_clear = math.isfinite(sum(measured.read(), vitals.loss or 0.0))
                vitals.history.settle(waits=True)
                if self._judge(policy, roots, vitals.weights, is_clear=is_clear):
                    UPDATES.vouch(vitals.history, policy)
        finally:
            for door in self.doors:
                if door.on_backward is not None:
                    door.on_backward(roots)
            vitals.weights = vitals.new_weights = []
        if not journal.stretch.is_spoiled and (values := journal.results_among(roots)):
            journal.earlier = values, journal.stretch

    def _judge(self, policy: Policy, roots: list[torch.Tensor], weights: Weights, *, is_clear: bool) -> bool:
        journal, is_watchful = self.journal, self.door.is_watchful
        called = dict(journal.replicas) if journal.has_failed else journal.replicas  # no further call will be noted
        snapshots, replicas = journal.stretch.snapshots, replicas_among(called, weights)
        if replicas and not (is_watchful or self._presence.is_everywhere(replicas)):
            replicas = ()
        if snapshots and weights:
            SKIPS.note_start(weights[0], snapshots, is_fresh=self._is_fresh)
        was_refused = self.passes.was_refused()
        if is_clear and not (was_refused or replicas or SKIPS.has_pending_fault() or UPDATES.has_unread):
            return True
        if any(is_sharded(module) for module, _ in replicas):  # autograd reaches other tensors than the optimizer steps
            weights = [*weights, *autograd.leaves_behind(roots)]
        evidence = StepEvidence(
            journal=journal,
            policy=policy,
            start=frames.BackwardStart(roots, True, sys._getframe(1)),
            weights=weights,
            losses=() if is_clear else [root for root in roots if root.numel() == 1],
            leaves=() if is_clear else weights,
            buffers=() if is_clear else journal.stretch.buffers(),
            masks=self.vitals.masks,
            models=list(journal.stretch.models),
            replicas=replicas,
            was_refused=was_refused,
            first_spoiled=self._first_spoiled,
            is_inherited=self.backwards == 1 and not self._is_fresh,
            highest_scale=math.inf if is_watchful else SAFE_SCALE,
        )
        if not is_clear:
            self.passes.spoiled_buffers()  # which learns of the masks among them
        return conclude(evidence)

    def before_update(self, optimizer: Optimizer) -> None:
        """Hear that the optimizer's gradients are final. Code after `backward()` may have spoiled them."""
        for door in self.doors:
            if door.on_update is not None:
                door.on_update(optimizer)
        if (self.door.is_watchful or not self.backwards) and self.door.policy is not None:
            open_gate(optimizer, self.door.policy, self.journal, self._may_have_changed)
            stepped = [weight for weight in weights_of(optimizer) if weight.grad is not None]
            self.last_update = type(optimizer).__name__, frames.positions_to_user(sys._getframe(1)), stepped

    def _may_have_changed(self, weights: Weights) -> bool:
        """On an accelerator a look costs a wait, so PyTorch's own clipping is trusted there."""
        journal, gradients = self.journal, [weight.grad for weight in weights if weight.grad is not None]
        if journal.is_in_backward or not self.backwards:
            return not journal.is_in_backward
        if all(weight.is_cpu for weight in weights):
            return bool(journal.stretch.calls or journal.stretch.notes)
        calls = (*journal.writers_of(gradients), *(value.call for value in journal.results_among(gradients)))
        return any(call and not frames.is_clipping(call.positions) for call in calls)

    def after_update(self, optimizer: Optimizer, frame: FrameType) -> None:
        journal, self.updates = self.journal, self.updates + 1
        history = HISTORIES.find(optimizer.param_groups[0]["params"]) or HISTORIES.take_in(trained_by(optimizer))[0]
        UPDATES.after_step(optimizer, history, frame)
        if journal.stretch.calls and not (journal.stretch.results or journal.unit or journal.is_in_backward):
            journal.turn_over()  # clipping has put the gradients among its sources


def supervisor_of(journal: Journal) -> Policy | None:
    """Give the policy of the trainer's callback, if one takes the faults that a guard catches in this thread."""
    door: Door | None = getattr(journal.reader, "door", None)
    return door.policy if door is not None and door.supervises else None


def open_gate(optimizer: Optimizer, policy: Policy, journal: Journal, is_due: Callable[[Weights], bool]) -> None:
    """Check the final gradients if that `is_due`, and have the weights checked after the update."""
    weights, start = UPDATES.unchecked_gradients(optimizer), frames.BackwardStart([], True, sys._getframe(1))
    leaves = weights if weights and is_due(weights) else ()
    if conclude(StepEvidence(journal=journal, policy=policy, start=start, weights=leaves, leaves=leaves)):
        UPDATES.vouch(HISTORIES.take_in(trained_by(optimizer))[0], policy, checks_each=True)
