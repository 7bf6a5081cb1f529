"""Judge each `backward()` and each update of a thread, from the few numbers that the history takes anyway."""

import math
import sys
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch import autograd, frames
from fxnan._torch.distributed import has_store, is_distributed, is_sharded, unreduced_gradients
from fxnan._torch.interception import is_transform
from fxnan._torch.tensors import built_for, has_values
from fxnan._torch.weak import Ref
from fxnan.graph.later import Later
from fxnan.graph.sites import caller_among
from fxnan.graph.step import SinkRole
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.failed_ops import birth_of, first_failed
from fxnan.runtime.diagnosis.overwrites import Update
from fxnan.runtime.diagnosis.transient import first_spoiled
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.history.history import HISTORIES, History, Norms, past_of, trained_by
from fxnan.runtime.history.vitals import Vitals
from fxnan.runtime.journal.entries import MOST_KEPT, Call, Stretch, name_of
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.reader import Reader
from fxnan.runtime.journal.step import copy_of_batch
from fxnan.runtime.monitor.keeper import Healthy, keep_backward
from fxnan.runtime.monitor.passes import Passes
from fxnan.runtime.monitor.refusals import any_was_set
from fxnan.runtime.monitor.routine import Routine, can_become_routine
from fxnan.runtime.respond.evidence import StepEvidence
from fxnan.runtime.respond.policy import MonitorPolicy, Policy
from fxnan.runtime.respond.ranks import Council, Presence, Replicas, replicas_among
from fxnan.runtime.respond.skips import SKIPS, Weights
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.respond.verdict import conclude, respond
from fxnan.runtime.respond.wipes import Wipes
from fxnan.runtime.respond.writes import WeightWrites
from fxnan.runtime.state.finite import spoiled_among
from fxnan.runtime.state.snapshot import weights_of

_COPIED_EVERY = 64  # steps, at which a batch is kept for the diagnosis of a later one
_GRADIENT: list[tuple[SinkRole, str]] = [("gradient", "0")]


@dataclass(eq=False, kw_only=True)
class Door:
    """Says how `run`, `watch`, a callback or an audit wants a thread followed."""

    policy: Policy | None
    """Without one nothing is judged."""
    is_watchful: bool = False
    """It pays for more checks: of the gradients before each update and of the weights after it, and none is put off."""
    takes_notes: bool = False
    """Each risky op notes its extremes, and compiled code runs uncompiled."""
    supervises: bool = False
    """Its policy also takes the faults that a guard catches."""
    on_backward: Callable[[list[torch.Tensor], list[torch.Tensor]], None] | None = None
    """It hears of the roots and the weights of each `backward()` once that has been judged."""
    on_update: Callable[[Optimizer], None] | None = None
    on_forward: Callable[[Stretch], None] | None = None
    """It hears of the stretch after each unit, and as the stretch ends without a `backward()`."""


@dataclass(slots=True)
class _Backward:
    """Holds what is needed to judge a `backward()`, which may be done only at the end of its step."""

    roots: list[torch.Tensor]
    weights: list[torch.Tensor]
    history: History | None
    stretch: Stretch
    refusals: list[Later]
    loss: float | None
    first_spoiled: int | None
    is_fresh: bool
    gradients: list[torch.Tensor] | None = None
    """`autograd.grad` has given these."""
    measured: Norms | None = None
    replicas: Replicas = ()
    key: Hashable = None


class Follower(Reader):
    """Reads the journal for all the doors that are open in a thread. The innermost door judges."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self.doors = journal, list[Door]()
        self.vitals, self._presence, self._writes = Vitals(journal), Presence(), WeightWrites(journal)
        self.council, self._wipes = Council(), Wipes(journal)
        self.passes = Passes(journal, self.vitals.masks)
        self.wants_measures, self.measure = self.vitals.wants_measures, self.vitals.measure
        self.after_test, self.read, self.has_met_nan = self.passes.note_test, self.passes.read, self.passes.has_met_nan
        self.after_write, self.after_mixing = self._writes.note, self._writes.note_average
        self.backwards = self.updates = 0
        self.histories: weakref.WeakSet[History] = weakref.WeakSet()
        self.last_update: Update | None = None
        self._backward: _Backward | None = None
        self._put_off: list[_Backward] = []
        """These micro-batches ran on a device, and will be judged with the last of their step."""
        self._has_new_gradients = False
        self._routine: Routine | None = None

    @property
    def door(self) -> Door:
        return self.doors[-1]

    @property
    def has_seen_anything(self) -> bool:
        return bool(self.backwards or self.updates or self.passes.count or self.journal.has_failed)

    def settle(self, *, waits: bool = False) -> None:
        """Judge what has been written by hand and, if it `waits`, all that has been put off."""
        self.journal.is_unsettled, policy = False, self.door.policy
        if waits and self.passes.put_off:
            self.passes.settle()
        if self._writes.pending:
            self.council.meet()
            self._writes.pending.clear() if policy is None else self._writes.judge(policy)
        put_off, self._put_off = (self._put_off, []) if waits else ([], self._put_off)
        for backward in put_off:
            with self.journal.revisiting(backward.stretch):
                self._conclude(backward)

    def before_unit(self) -> None:
        if self.journal.is_unsettled:
            self.settle()
        if is_distributed():
            self._presence.announce()
        if built_for() is not None:
            self.passes.refusals.prepare()

    def after_unit(self, call: Call, results: Sequence[torch.Tensor]) -> None:
        if self.door.on_forward is not None:
            self.door.on_forward(self.journal.stretch)
        if call.owners or not is_transform(call.function):
            self.passes.note_results(call, results)
        elif (
            self.journal.has_differentiated
            and not self.door.is_watchful
            and not any(result.requires_grad for result in results)
        ):
            self._judge_transform(call, results)

    def _judge_transform(self, call: Call, results: Sequence[torch.Tensor]) -> None:
        """`torch.func.grad` has returned. What the script does with the gradients cannot be seen, nor kept from it."""
        self.backwards += 1
        spoiled, policy = spoiled_among(results), self.door.policy
        self.settle(waits=True)
        if spoiled and policy is not None:
            trial = Trial(self.journal, [call.results()], forward_only=True)
            cause, stack = "Inf or NaN leaves this call", caller_among(call.positions)
            event = birth_of(trial) or first_failed(trial, "forward")
            event = events.with_damage(
                event or events.unexplained(stack, "backward", cause, events.WATCH_IT), _GRADIENT
            )
            try:
                respond(event, trial, policy, obstacle="a step cannot be skipped when torch.func gives its gradients")
            finally:
                self.journal.turn_over()

    def after_read(self, call: Call) -> None:
        """The script has waited for the device, so this is the time for the passes that were put off."""
        passes, policy = self.passes, self.door.policy
        passes.note_read(call)
        if passes.put_off:
            passes.settle()
        if policy is not None and not call.has_gradients and passes.was_refused():  # it has read harmless values
            self.journal.end_pass()

    def after_pass(self) -> None:
        if self.door.on_forward is not None:
            self.door.on_forward(self.journal.stretch)
        history = HISTORIES.latest()
        past = past_of(history)
        if history and past and any(model in past.models for model in self.journal.stretch.models):
            past.note_thread()
            past.guessed_at += [] if history.step in past.guessed_at else [history.step]
        self.passes.judge(self.door.policy, with_numbers=not self.door.is_watchful)

    def before_backward(
        self,
        roots: list[torch.Tensor],
        *,
        is_nested: bool = False,
        only: list[torch.Tensor] | None = None,
        is_late: bool = False,
    ) -> None:
        vitals, journal = self.vitals, self.journal
        if is_nested:
            return vitals.add_weights(roots)
        if journal.is_unsettled:
            self.settle()
        vitals.before_backward(roots, only, is_late=is_late)
        if SKIPS.has_pending_fault():
            if vitals.weights and vitals.weights[0].grad is None:  # no optimizer has stepped on the faulty gradients
                self.council.meet()
            SKIPS.forget_cleared(vitals.weights)
        journal.stretch.is_judged = False
        is_fresh = is_late or (bool(vitals.weights) and vitals.weights[0].grad is None)
        first = None if math.isfinite(vitals.loss or 0.0) else first_spoiled(roots)
        self._backward = _Backward(roots, [], None, journal.stretch, self.passes.forget(), vitals.loss, first, is_fresh)
        return None

    def before_routine(self, root: torch.Tensor, positions: list[frames.Position]) -> bool:
        routine = self._routine
        if routine is None or positions != routine.positions or root.numel() != 1 or not routine.is_fresh():
            return False
        routine.value, routine.is_quiet = root.item(), False
        routine.loss = abs(routine.value)
        return routine.loss < math.inf and not (self.journal.is_unsettled or self.passes.refusals.touched)

    def after_routine(self, root: torch.Tensor) -> None:
        """Only a step with something to note or to judge takes the long way."""
        journal, routine, policy = self.journal, self._routine, self.doors[-1].policy
        history, size = (routine.history(), routine.gradient_size()) if routine else (None, math.nan)
        if routine is None or history is None or policy is None or not (size < math.inf and journal.plain_models):
            journal.catch_up()
        elif not (
            journal.stretch.snapshots or UPDATES.unread or history.is_worried or history.is_on_guard
        ) and history.is_uneventful(routine.key, routine.loss, size):
            history.backwards, history.since_update = history.backwards + 1, history.since_update + 1
            history.gradient_size, self.backwards, routine.is_quiet = size, self.backwards + 1, True
            history.cleared[routine.first], history.loss = history.step, routine.value
            if history.past is not None and isinstance(policy, MonitorPolicy):
                keep_backward(history, policy, journal, Healthy(root, routine.key, True))
            if self.vitals.is_due(history):
                journal.trust([])
            return None
        self.before_backward([root], only=routine.weights() if routine and journal.jottings else None, is_late=True)
        return self.after_backward([root])

    def after_gradients(self, roots: Sequence[Any], inputs: Sequence[Any], gradients: Sequence[Any]) -> bool:
        """The gradient of an input, as in an attack or a saliency map, does not train anything."""
        pairs = [pair for pair in zip(inputs, gradients, strict=False) if all(map(torch.is_tensor, pair))]
        is_bare = not (self.journal.stretch.owners or self.door.is_watchful)  # `watch` sees what is left at its end
        pairs = [pair for pair in pairs if isinstance(pair[0], nn.Parameter) or (is_bare and pair[0].is_leaf)]
        if pairs and all(map(torch.is_tensor, roots)):
            self.before_backward(list(roots), only=[weight for weight, _ in pairs])
            self.after_backward(list(roots), [gradient for _, gradient in pairs])
        return bool(pairs)

    def after_backward(self, roots: list[torch.Tensor], gradients: list[torch.Tensor] | None = None) -> None:
        journal, vitals, backward, self._backward = self.journal, self.vitals, self._backward, None
        self.backwards, self._has_new_gradients = self.backwards + 1, gradients is None
        if backward is not None and self.passes.refusals.touched:
            backward.refusals += self.passes.refusals.take()
        measured = journal.do(vitals.take_measures, roots, gradients) if backward is not None else None
        if backward is None or journal.has_failed:  # the other ranks still wait for this one's word
            if journal.has_failed and journal.replicas and (policy := self.door.policy) is not None:
                backward = _Backward(roots, autograd.leaves_behind(roots), None, journal.stretch, [], None, None, False)
                backward.replicas = self._replicas(dict(journal.replicas), backward.weights)
                self._judge(backward, policy, is_clear=True)
            return None
        backward.weights, backward.history, backward.measured = vitals.weights, vitals.history, measured
        backward.gradients, backward.key, vitals.weights = gradients, vitals.key, []
        if not journal.stretch.is_judged and self.door.policy is not None:
            if journal.replicas:
                backward.replicas = self._replicas(journal.replicas, backward.weights)
            if journal.stretch.snapshots and backward.weights:
                SKIPS.note_start(backward.weights[0], journal.stretch.snapshots, is_fresh=backward.is_fresh)
            if measured is not None and not measured.is_ready and self._can_put_off(backward):
                return self._put_off.append(backward)
        if self._put_off or self.passes.put_off or self._writes.pending:
            self.settle(waits=True)
        return self._conclude(backward)

    def _replicas(self, called: MutableMapping[nn.Module, bool], weights: Weights) -> Replicas:
        replicas = replicas_among(called, weights)
        return replicas if self.door.is_watchful else self._presence.among(replicas)

    def _can_put_off(self, backward: _Backward) -> bool:
        """Tell whether more micro-batches will follow, to judge by the step before."""
        history, room = backward.history, sum(other.stretch.kept_bytes for other in self._put_off)
        if history is None or self.door.is_watchful or backward.gradients is not None or room > 4 * MOST_KEPT:
            return False
        return history.since_update < history.per_update and not any(reduces for _, reduces in backward.replicas)

    def _conclude(self, backward: _Backward) -> None:
        journal, history, measured = self.journal, backward.history, backward.measured
        policy = None if backward.stretch.is_judged else self.door.policy
        trusted, journal.plain_models = journal.plain_models, {}
        if self._routine is not None:
            self._routine.is_quiet = False
        try:
            if measured is not None and history is not None and policy is not None:
                is_clear = math.isfinite(sum(measured.read(), backward.loss or 0.0))
                history.settle(waits=True)
                if self._judge(backward, policy, is_clear=is_clear):
                    UPDATES.vouch(history, policy)
                    self._keep(backward, history)
            elif history is not None and not backward.stretch.is_spoiled:  # a guard has judged it
                history.settle(waits=True)
                self._keep(backward, history)
        finally:
            for door in self.doors:
                if door.on_backward is not None:
                    door.on_backward(backward.roots, backward.weights)
            self.vitals.new_weights = []
        if history is not None and not backward.stretch.is_spoiled:
            journal.earlier = backward.stretch if journal.op_mode is not None else None
            count = history.step - history.first_step if history.has_optimizer else history.backwards
            if count.bit_count() <= 1 or not count % _COPIED_EVERY or history.backwards <= 2:
                self.histories.add(history)
                journal.catch_up()
                self.passes.note_training(journal.results_among(backward.roots))
                if history.shock is None or history.shock[0] != history.step:
                    history.earlier = dict(list((history.earlier | copy_of_batch(backward.stretch)).items())[-32:])
            if policy is not None and not (self.vitals.is_due(history) or SKIPS.awaits_optimizer(backward.weights)):
                self._expect_routine(backward, history, trusted)

    def _keep(self, backward: _Backward, history: History) -> None:
        policies = (door.policy for door in reversed(self.doors) if door.policy and door.policy._keeps_past)
        is_plain = len(backward.roots) == 1 and backward.roots[0].numel() == 1 and math.isfinite(history.loss)
        is_kept = is_plain and not SKIPS.is_being_skipped(backward.weights)
        if is_kept and isinstance(policy := next(policies, None), MonitorPolicy):
            healthy = Healthy(backward.roots[0], backward.key, backward.is_fresh, backward.weights, backward.gradients)
            keep_backward(history, policy, self.journal, healthy)

    def _expect_routine(self, backward: _Backward, history: History, trusted: dict[int, Ref[nn.Module]]) -> None:
        journal, stretch, door = self.journal, backward.stretch, self.door
        if journal.jottings or not journal.walked:
            journal.plain_models = trusted
        elif (
            history.per_update == 1
            and backward.is_fresh
            and len(self.doors) == 1
            and not (door.is_watchful or door.supervises)
        ):
            last = stretch.calls[-1] if stretch.calls and backward.loss is not None else None
            is_root = last is not None and [value.call for value in journal.results_among(backward.roots)] == [last]
            if last is not None and is_root and can_become_routine(journal, stretch, backward.weights):
                was_alike, history.last_loss = history.last_loss == last.positions, last.positions
                self._routine = Routine(last.positions, self.vitals.key, history, backward.weights)
                return journal.trust(stretch.models if was_alike else [])
            self._routine = history.last_loss = None
        return None

    def _judge(self, backward: _Backward, policy: Policy, *, is_clear: bool) -> bool:
        journal, roots, weights, replicas = self.journal, backward.roots, backward.weights, backward.replicas
        was_refused = bool(backward.refusals) and any_was_set(backward.refusals)
        is_worried = policy._keeps_past and backward.history is not None and backward.history.is_worried
        if is_clear and not (was_refused or replicas or is_worried or SKIPS.has_pending_fault() or UPDATES.unread):
            return True
        journal.catch_up()
        if any(is_sharded(module) for module, _ in replicas):  # autograd reaches other tensors than the optimizer steps
            weights = [*weights, *autograd.leaves_behind(roots)]
        leaves, gradients = () if is_clear else weights, backward.gradients
        unreduced = [
            pair for module, _ in replicas if is_sharded(module) for pair in unreduced_gradients(module).items()
        ]
        if unreduced and not SKIPS.is_being_skipped(weights):
            leaves, gradients = [weight for weight, _ in unreduced], [gradient for _, gradient in unreduced]
        evidence = StepEvidence(
            journal=journal,
            policy=policy,
            start=frames.BackwardStart(roots, backward.gradients is None, sys._getframe(1)),
            weights=weights,
            losses=() if is_clear else [root for root in roots if root.numel() == 1],
            leaves=leaves,
            gradients=gradients,
            buffers=() if is_clear else journal.stretch.buffers(),
            masks=self.vitals.masks,
            models=journal.stretch.models,
            replicas=replicas,
            was_refused=was_refused,
            council=self._council_for(policy) if backward.gradients is None else None,
            first_spoiled=backward.first_spoiled,
            is_worried=is_worried,
            is_accumulated=not backward.is_fresh and backward.history is not None and backward.history.since_update > 1,
            is_inherited=self.backwards == 1 and not backward.is_fresh,
        )
        if not is_clear:
            self.passes.spoiled_buffers()  # which learns of the masks among them
        return conclude(evidence)

    def _council_for(self, policy: Policy) -> Council | None:
        is_alone = not has_store() or torch.distributed.get_world_size() == 1
        return None if is_alone or self.door.is_watchful or policy.on_fault == "warn" else self.council

    def before_update(self, optimizer: Optimizer) -> None:
        """Hear that the optimizer's gradients are final. Code after `backward()` may have spoiled them."""
        if self.journal.jottings:
            self.journal.catch_up()
        if self.council.held is not None:
            self.council.meet()
            UPDATES.intercept(optimizer)
        door, calls = self.doors[-1], self.journal.stretch.calls
        if calls and door.policy is not None:
            self._wipes.look_at(optimizer, door.policy)
        if door.policy is None or door.is_watchful or calls or self._put_off or not self._has_new_gradients:
            for other in self.doors:
                if other.on_update is not None:
                    other.on_update(optimizer)
            if self._put_off or self.journal.is_unsettled:
                self.settle(waits=bool(self._put_off))
                self.council.meet()
                if SKIPS.has_pending_fault():
                    UPDATES.intercept(optimizer)
            if door.policy is not None and (door.is_watchful or self._may_have_changed(weights_of(optimizer))):
                open_gate(
                    optimizer,
                    door.policy,
                    self.journal,
                    self._may_have_changed,
                    has_seen_backward=self.backwards > 0,
                    council=self._council_for(door.policy),
                )
            if door.is_watchful:
                stepped = [Ref(weight) for weight in weights_of(optimizer) if weight.grad is not None]
                self.last_update = type(optimizer).__name__, frames.positions_to_user(sys._getframe(1)), stepped

    def _may_have_changed(self, weights: Weights) -> bool:
        """PyTorch's own clipping is trusted, unless a look costs little and `watch` is to pay for it."""
        journal, gradients = self.journal, [weight.grad for weight in weights if weight.grad is not None]
        if journal.is_in_backward or not self._has_new_gradients:
            return not journal.is_in_backward
        if self.door.is_watchful and all(weight.is_cpu for weight in weights):
            return bool(journal.stretch.calls or journal.stretch.notes)
        calls = (*journal.writers_of(gradients), *(value.call for value in journal.results_among(gradients)))
        return any(call and not frames.is_clipping(name_of(call.function), call.positions) for call in calls)

    def counts_update(self, optimizer: Optimizer) -> bool:
        """Count an update of a quiet step that cannot have failed. Any other is left to `after_update`."""
        routine = self._routine
        if routine is None or not routine.is_quiet or (history := routine.history()) is None:
            return False
        if self.journal.stretch.calls or not UPDATES.passes_unchecked(optimizer, history):
            return False
        history.count_update(optimizer)
        routine.is_quiet, self.updates = False, self.updates + 1
        return True

    def after_update(self, optimizer: Optimizer, frame: FrameType) -> None:
        journal, self.updates = self.journal, self.updates + 1
        if (history := HISTORIES.find(optimizer.param_groups[0]["params"])) is None:
            weights = [weight for weight in trained_by(optimizer) if has_values(weight)]
            self.histories.add(history := HISTORIES.take_in(weights)[0]) if weights else None
        if (routine := self._routine) and routine.is_quiet and history and history is routine.history():
            routine.is_quiet = False
            if (policy := self.door.policy) is not None:
                UPDATES.vouch(history, policy)
        UPDATES.after_step(optimizer, history, frame)
        if journal.stretch.calls and not (journal.stretch.results or journal.unit or journal.is_in_backward):
            journal.turn_over()  # clipping has put the gradients among its sources


def supervisor_of(journal: Journal) -> Policy | None:
    """Give the policy of the trainer's callback, if one takes the faults that a guard catches in this thread."""
    door: Door | None = getattr(journal.reader, "door", None)
    return door.policy if door is not None and door.supervises else None


def open_gate(
    optimizer: Optimizer,
    policy: Policy,
    journal: Journal,
    is_due: Callable[[Weights], bool],
    *,
    has_seen_backward: bool = True,
    council: Council | None = None,
) -> None:
    """Check the final gradients if that `is_due`, and have the weights checked after the update."""
    weights, start = UPDATES.unchecked_gradients(optimizer), frames.BackwardStart([], True, sys._getframe(1))
    leaves = weights if weights and is_due(weights) else ()
    if conclude(
        StepEvidence(
            journal=journal,
            policy=policy,
            start=start,
            weights=leaves,
            leaves=leaves,
            has_seen_backward=has_seen_backward,
            council=council,
        )
    ):
        UPDATES.vouch(HISTORIES.take_in(trained_by(optimizer))[0], policy, checks_each=True)
