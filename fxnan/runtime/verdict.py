"""Judge one `backward()` from its evidence: diagnose it, agree with the other ranks, protect the model, and tell."""

import abc
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from fxnan._torch import frames
from fxnan._torch.interception import listener
from fxnan.errors import GuardWarning
from fxnan.findings import Diagnosis, Event
from fxnan.graph import sites
from fxnan.graph.step import SinkRole
from fxnan.runtime import events
from fxnan.runtime.buffers import Copy, restore, still_spoiled
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import Trial, trial_of, trial_unfinished
from fxnan.runtime.finite import spoiled_gradients
from fxnan.runtime.policy import ACTIONS, Action, Policy, announce, choose
from fxnan.runtime.ranks import Ranks
from fxnan.runtime.scaling import CANNOT_SKIP, deepspeed_engine, loss_scale
from fxnan.runtime.skips import Weights
from fxnan.runtime.state import STATE


class StepEvidence(abc.ABC):
    """What the guard, `watch` or a callback knows of a `backward()` that has ended, or of a call without gradients."""

    policy: Policy
    start: frames.BackwardStart
    weights: Weights
    """Those to whose gradients it adds."""
    saved: Sequence[Copy]
    """The buffers from before the step."""
    modules: Sequence[nn.Module] = ()
    """The outermost that the step called."""
    replicas: Sequence[tuple[nn.Module, bool]] = ()
    """The DDP or FSDP modules that it ran through, each with whether it reduced their gradients."""
    supervisor: Callable[[Event], None] | None = None
    """A trainer's callback that takes the fault, and responds by its own policy."""

    @abc.abstractmethod
    def is_suspect(self) -> bool:
        """Whether Inf or NaN has escaped. It may still turn out to be a mask, or an overflow of the loss scale."""

    @abc.abstractmethod
    def forward_fault(self, scale: float) -> Event | None:
        """For what the forward pass has spoiled, which no loss scale excuses."""

    @abc.abstractmethod
    def backward_fault(self, scale: float) -> Event | None:
        """For the spoiled gradients. None if there are none, or if they would be finite without the scale."""

    @abc.abstractmethod
    def damage(self, scale: float) -> Iterable[tuple[SinkRole, str]]:
        """The role and the name of all that is spoiled."""

    @abc.abstractmethod
    def model_call(self) -> ModelCall | None:
        """For a capture."""

    def trial(self) -> Trial:
        """For the diagnosis."""
        return Trial() if (journal := listener()) is None else trial_of(journal, self.start.roots)

    def modules_to_replay(self) -> Sequence[nn.Module]:
        """Those whose weights FSDP has to gather for the diagnosis."""
        return ()

    def weights_read(self) -> Weights:
        return self.weights

    def deepspeed(self) -> Any:
        return deepspeed_engine(self.modules, self.start.frame)

    def scale(self) -> float:
        return loss_scale(self.start.roots, self.deepspeed())


class Verdict(NamedTuple):
    event: Event | None = None
    is_overflow: bool = False
    """Gradients overflowed under a loss scale, and that is all."""


def conclude(evidence: StepEvidence) -> bool:
    """Act on the evidence, and say whether the step was healthy."""
    if STATE.experimenters and threading.get_ident() in STATE.experimenters:
        return True
    STATE.judgements += 1
    is_suspect = evidence.is_suspect()
    STATE.updates.judge()
    if not (is_suspect or evidence.replicas or STATE.skips.has_pending_fault()):
        return True
    return _Judge(evidence, is_suspect).conclude() == Verdict()


def stop(event: Event, policy: Policy, saved: Iterable[Copy | None], call: ModelCall | None) -> None:
    """Raise for an op that PyTorch refused, after which the step cannot go on under any policy."""
    event = diagnosed(event, trial_unfinished)
    restore(filter(None, saved))
    announce(event, "raise", policy, model_call=call)


class _Judge:
    def __init__(self, evidence: StepEvidence, is_suspect: bool) -> None:
        self._evidence, self._is_suspect, self._policy = evidence, is_suspect, evidence.policy
        self._ranks = Ranks(list(dict.fromkeys(module for module, reduces in evidence.replicas if reduces)))
        self._weights = list(dict.fromkeys((*evidence.weights, *self._ranks.weights)))
        self._held: tuple[Event, ModelCall | None] | None = None

    def conclude(self) -> Verdict:
        evidence = self._evidence
        can_talk = bool(self._ranks.modules or not evidence.replicas)
        verdict = self._agreed() if can_talk else self._diagnosed()
        if evidence.supervisor is not None:
            if verdict.event is not None:
                evidence.supervisor(verdict.event)
        elif verdict.is_overflow and verdict.event is None:
            STATE.skips.taint(self._weights, self._policy)
        elif verdict.event is not None and can_talk:
            self._respond(verdict.event)
        elif verdict.event is not None:  # the response is left to the next `backward()` that all ranks run
            STATE.skips.taint(self._weights, "skip")
            replica = STATE.replica(evidence.replicas[0][0])
            replica.held = replica.held or (self._policy._placed(verdict.event), self._model_call())
        is_own_affair = can_talk and evidence.supervisor is None and verdict.event is None
        if is_own_affair and STATE.skips.joins_a_spoiled_step(self._weights):
            self._roll_back()
        return verdict

    def _diagnosed(self) -> Verdict:
        evidence, event, scale = self._evidence, None, 1.0
        if not self._is_suspect:
            return Verdict()
        try:
            scale = evidence.scale()
            event = evidence.forward_fault(scale) or evidence.backward_fault(scale)
        except Exception as error:  # the fault must still be reported, and other ranks are waiting
            warnings.warn(f"fxnan could not explain a fault: {error!r}", GuardWarning, stacklevel=1)
            cause, stack = "Inf or NaN escaped from the step that ends here", sites.caller_of(evidence.start.frame)
            event = events.unexplained(stack, "forward", cause, "run fxnan.analyze on this batch")
        if event is None:
            return Verdict(is_overflow=scale > 1)
        damage = list(evidence.damage(scale))
        by_optimizer = STATE.updates.fault_among(list(dict.fromkeys((*evidence.weights_read(), *self._weights))))
        event = by_optimizer or (events.with_damage(event, damage) if damage else event)
        return Verdict(diagnosed(event, evidence.trial, self._weights))

    def _agreed(self) -> Verdict:
        """The event of the lowest rank, among those that can tell most. Reduced gradients alarm the others too."""
        ranks = self._ranks
        for replica in map(STATE.replica, ranks.modules):
            self._held, replica.held = self._held or replica.held, None
        if not ranks.any(self._is_suspect or self._held is not None):
            return self._heard_through_gradients() if ranks.are_uneven and self._are_reduced_spoiled() else Verdict()
        with ranks.lending(self._evidence.modules_to_replay()):
            own = Verdict(self._held[0]) if self._held else self._diagnosed()
        verdicts = ranks.gather(own if own.event is None else Verdict(replace(own.event, rank=ranks.own)))
        found = [verdict.event for verdict in verdicts if verdict.event is not None]
        return Verdict(min(found, key=_vagueness, default=None), any(verdict.is_overflow for verdict in verdicts))

    def _are_reduced_spoiled(self) -> bool:
        return bool(spoiled_gradients(self._ranks.weights))

    def _heard_through_gradients(self) -> Verdict:
        if self._evidence.scale() > 1:
            return Verdict(is_overflow=True)
        cause = "the reduced gradients hold Inf or NaN from another rank; under Join the ranks cannot tell which"
        stack = sites.caller_of(self._evidence.start.frame)
        event = events.unexplained(stack, "backward", cause, "read the other ranks' messages")
        diagnosis = Diagnosis(cause="unknown", summary="the fault is another rank's")
        return Verdict(replace(event, spoiled=("gradients",), diagnosis=diagnosis))

    def _respond(self, event: Event) -> None:
        policy, ranks = self._policy, self._ranks
        action: Action = "raise"
        try:
            action = choose(policy, event)
        finally:  # also if the user's callable fails: the others are waiting, and the step must not be taken
            action = max(ranks.gather(action), key=ACTIONS.index)
            if ranks.are_uneven and not self._are_reduced_spoiled():
                action = "warn"  # the other ranks have seen nothing, and will take the step
            skipped = self._protect(action)
        obstacle = self._obstacle() if action == "skip" else ""
        is_own = event.rank in (None, ranks.own)
        announce(event, action, policy, skipped, self._model_call(), is_own=is_own, obstacle=obstacle)

    def _model_call(self) -> ModelCall | None:
        if self._policy.capture_dir is None:
            return None
        return self._held[1] if self._held else self._evidence.model_call()

    def _protect(self, action: Action) -> int:
        STATE.skips.taint(self._weights, "warn" if action == "warn" else "skip")
        if action == "warn":
            self._intercept()
            return 0
        skipped = STATE.skips.spoil(self._weights, accumulates=self._evidence.start.accumulates) if self._weights else 0
        self._roll_back()
        return skipped

    def _roll_back(self) -> None:
        restore(self._copies)
        self._intercept()

    @cached_property
    def _copies(self) -> list[Copy]:
        noted = () if (journal := listener()) is None else journal.stretch.saved
        evidence = self._evidence
        return [*evidence.saved, *noted, *STATE.skips.saved_at_start(self._weights)]

    def _obstacle(self) -> str:
        """Why it would be untrue to say that the step is skipped."""
        if self._evidence.deepspeed() is not None:
            return CANNOT_SKIP
        if STATE.skips.were_updated_inside_backward(self._weights):
            return "the step cannot be skipped: an optimizer inside backward() has already updated some weights"
        if names := still_spoiled(dict.fromkeys(self._evidence.modules), self._copies):
            return (
                f"skipping cannot mend `{names[0]}`, which holds NaN and of which there is no copy: load a checkpoint"
            )
        return self._policy._obstacle()

    def _intercept(self) -> None:
        """Inside a closure or a hook, the optimizer is already past the hook that would do this."""
        if (optimizer := frames.stepping_optimizer(self._evidence.start.frame)) is not None:
            STATE.updates.intercept(optimizer)


def _vagueness(event: Event) -> tuple[int, ...]:
    is_unknown = event.diagnosis is None or event.diagnosis.cause == "unknown"
    return event.phase != "update", not event.op, event.spoiled == ("gradients",), is_unknown, event.rank or 0
