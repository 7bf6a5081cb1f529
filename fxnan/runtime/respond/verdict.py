"""Judge a step from its evidence: diagnose it, agree with the other ranks, protect the model, and tell the user."""

import contextlib
import math
import sys
import warnings
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch

from fxnan._torch import frames
from fxnan._torch.distributed import is_gathered, is_tensor_parallel
from fxnan._torch.interception import paused
from fxnan.errors import GuardWarning
from fxnan.findings import Diagnosis, Event
from fxnan.graph import sites
from fxnan.graph.devices import is_the_users
from fxnan.graph.tensors import peaks_of
from fxnan.kinds.kind import KINDS
from fxnan.report.text import render_event
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.edits import with_edit
from fxnan.runtime.diagnosis.in_step import birth_in_step
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.history.history import HISTORIES
from fxnan.runtime.history.past import PastStep
from fxnan.runtime.journal.entries import Stretch
from fxnan.runtime.journal.recording import Unrecordable
from fxnan.runtime.journal.step import SHARDED, ModelCall
from fxnan.runtime.respond.aftermath import Aftermath
from fxnan.runtime.respond.draws import lies_in_the_batch, take_back_draws
from fxnan.runtime.respond.evidence import StepEvidence
from fxnan.runtime.respond.policy import ACTIONS, Action, Policy, announce, call_to_capture, choose
from fxnan.runtime.respond.ranks import Council, Ranks, replica_of
from fxnan.runtime.respond.rewind import Rescue, look_into_worry, passes_over
from fxnan.runtime.respond.scaling import CANNOT_SKIP, deepspeed_engine, is_multiplied, loss_scale
from fxnan.runtime.respond.skips import SKIPS, Overflow, Weights
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.state.finder import still_spoiled
from fxnan.runtime.state.finite import spoiled_among, spoiled_gradients
from fxnan.runtime.state.snapshot import Snapshot, is_plain, restore


class Judgement(NamedTuple):
    event: Event | None = None
    is_overflow: bool = False
    """Gradients overflowed under a loss scale, and that is all."""
    order: int = 0
    """So many ops came before the one that failed, if the ranks ran the step again together."""
    is_rewound: bool = False
    """The step is finite, and is left out for the sake of a rewind."""


_LARGEST_CARRIED = 1e4
_CALM, _WORRIED, _ALARMED = range(3)


def conclude(evidence: StepEvidence) -> bool:
    """Act on the evidence, and say whether the step was healthy."""
    is_suspect = evidence.is_suspect()
    if UPDATES.judge():  # the step has run on the weights from before a rewind
        return False
    is_pending = evidence.is_worried or (evidence.weights and SKIPS.has_pending_fault())
    if not (is_suspect or evidence.replicas or is_pending):
        return True
    with paused():
        return _Judge(evidence, is_suspect).conclude() == Judgement()


def respond(event: Event, trial: Trial, policy: Policy, action: Action | None = None, *, obstacle: str = "") -> None:
    """Act on a fault that has left no gradients to drop. Without an `action`, the policy chooses one."""
    event = diagnosed(UPDATES.fault_among(list(trial.noted.root.parameters())) or event, trial)
    rescue = Rescue(event, policy, list(trial.noted.root.parameters()))
    event = rescue.event
    action, outcome = rescue.decide(action or choose(policy, event), can_skip=not obstacle)
    if action != "warn":
        restore(trial.snapshots, with_counters=action == "skip" and lies_in_the_batch(event, trial))
    if action == "rewind":
        return _announce_rewind(rescue, policy, call_to_capture(policy, trial))
    return announce(event, action, policy, call=call_to_capture(policy, trial), obstacle=obstacle, outcome=outcome)


def _announce_rewind(
    rescue: Rescue, policy: Policy, call: ModelCall | None, gradients: Weights = (), *, is_own: bool = True
) -> None:
    """A capture needs the weights that failed, so they are put back only after it."""
    try:
        announce(rescue.event, "rewind", policy, call=call, is_own=is_own, outcome=rescue.words)
    finally:
        rescue.rewind(gradients)


def _stop_update(event: Event, policy: Policy) -> None:
    obstacle = "the step cannot be skipped after all: the script is about to update a weight by hand, with Inf or NaN"
    announce(event, "skip", policy, is_own=False, obstacle=obstacle)


class _Judge:
    def __init__(self, evidence: StepEvidence, is_suspect: bool) -> None:
        self._evidence, self._is_suspect, self._policy = evidence, is_suspect, evidence.policy
        self._ranks = Ranks(list(dict.fromkeys(module for module, reduces in evidence.replicas if reduces)))
        self._weights = list(dict.fromkeys((*evidence.weights, *self._ranks.weights)))
        self._engine = deepspeed_engine(evidence.models, evidence.start.frame)
        self._held: tuple[Event, ModelCall | None] | None = None
        self._overflow: Event | None = None

    def conclude(self) -> Judgement:
        evidence = self._evidence
        can_talk = bool(self._ranks.modules or not evidence.replicas)
        council = evidence.council if self._is_suspect and not evidence.replicas and self._scale == 1 else None
        if council is not None:
            council.raise_alarm()
        try:
            judgement = self._agreed() if can_talk else self._diagnosed()
        except RuntimeError as error:
            if is_the_users(error) and self._ranks.modules and self._is_suspect:
                self._tell_what_is_known(error)
            raise
        if judgement.is_rewound:
            return judgement
        if judgement.event is None:
            if judgement.is_overflow:
                SKIPS.taint(self._weights, Overflow(self._policy, self._overflow))
            if can_talk and SKIPS.joins_a_spoiled_step(self._weights):
                self._roll_back()
                self._follow_aftermath(SKIPS.skipped)
        elif council is not None:  # the others learn of it only as the step goes on
            SKIPS.taint(self._weights, "skip")
            own = self._policy._placed(judgement.event)
            council.held = council.held or partial(self._meet, council, own, evidence.journal.stretch)
            if not evidence.start.roots:
                council.meet()
        elif can_talk:
            self._respond(judgement.event)
        else:  # the response is left to the next `backward()` that all ranks run
            SKIPS.taint(self._weights, "skip")
            replica = replica_of(evidence.replicas[0][0])
            replica.held = replica.held or (self._policy._placed(judgement.event), self._call())
        return judgement

    def _tell_what_is_known(self, error: RuntimeError) -> None:
        """Another rank has died, or has not answered within the group's timeout."""
        with contextlib.suppress(RuntimeError):  # the device may be lost too
            if (event := self._diagnosed().event) is not None:
                error.add_note(render_event(self._policy._placed(event), "error", "the other ranks did not answer"))

    def _meet(self, council: Council, own: Event, stretch: Stretch) -> None:
        self._ranks, council.obstacle = council, ""
        with paused(), self._evidence.journal.revisiting(stretch):
            self._respond(min(council.gather(own), key=_vagueness))

    @cached_property
    def _scale(self) -> float:
        return loss_scale(self._evidence.start.roots, self._engine)

    def _diagnosed(self) -> Judgement:
        if not self._is_suspect:
            return Judgement()
        evidence = self._evidence
        try:
            event = evidence.fault(self._scale)
        except Exception as error:  # the fault must still be reported, and other ranks are waiting
            if is_the_users(error):
                raise
            warnings.warn(f"fxnan could not explain a fault: {error!r}", GuardWarning, stacklevel=1)
            cause, stack = "Inf or NaN escaped from the step that ends here", sites.caller_of(evidence.start.frame)
            event = events.unexplained(stack, "forward", cause, "run fxnan.analyze on this batch")
        if event is None:
            return Judgement(is_overflow=self._scale > 1)
        damage = list(evidence.damage(self._scale))
        read = list(dict.fromkeys((*self._weights, *evidence.trial.noted.root.parameters())))
        event = UPDATES.fault_among(read) or (events.with_damage(event, damage) if damage else event)
        event = diagnosed(event, evidence.trial, self._weights)
        if self._is_left_to_the_script(event):
            self._overflow = event
            return Judgement(is_overflow=True)
        return Judgement(event)

    def _is_left_to_the_script(self, event: Event) -> bool:
        """Recognise an overflow of float16 under a loss scale made by hand. It does harm only if it is used."""
        roots, trial = self._evidence.start.roots, self._evidence.trial
        is_overflow = KINDS[event.kind].goal == "overflow"
        is_scaled_loss = is_overflow and event.op == "mul" and event.index == ()
        if self._scale > 1 or not roots or not (event.spoiled == ("gradients",) or is_scaled_loss):
            return False
        is_scaled = any(map(is_multiplied, roots)) if is_overflow else not event.op and trial.again.fails is False
        return is_scaled and torch.float16 in {*(weight.dtype for weight in self._weights), *trial.again.narrow}

    def _agreed(self) -> Judgement:
        """Take the event of the lowest rank among those that can tell most. Reduced gradients alarm the others too."""
        ranks = self._ranks
        for replica in map(replica_of, ranks.modules):
            self._held, replica.held = self._held or replica.held, None
        own_state = _ALARMED if self._is_suspect or self._held else _WORRIED if self._evidence.is_worried else _CALM
        if (state := ranks.highest(own_state)) == _WORRIED:
            gradients = self._evidence.gradients or ()
            if passes_over(self._weights, self._policy, ranks):
                for gradient in (*gradients, *(weight.grad for weight in self._weights if weight.grad is not None)):
                    gradient.detach().zero_()  # an update by hand cannot be kept from them
                self._protect("skip")
                return Judgement(is_rewound=True)
            return Judgement(is_rewound=look_into_worry(self._weights, self._policy, ranks, gradients))
        if state == _CALM:
            is_heard = ranks.are_uneven and spoiled_gradients(ranks.weights)
            return self._heard_through_gradients() if is_heard else Judgement()
        with ranks.lending(self._evidence.modules_to_replay()):
            order = self._run_in_step()
            own = Judgement(self._held[0]) if self._held else self._diagnosed()
        judgements = ranks.gather(
            own if own.event is None else Judgement(replace(own.event, rank=ranks.own), False, order)
        )
        found = ((judgement.event, judgement.order) for judgement in judgements if judgement.event is not None)
        best = min(found, key=lambda pair: _vagueness(*pair), default=(None, 0))[0]
        return Judgement(best, any(other.is_overflow for other in judgements))

    def _run_in_step(self) -> int:
        """Have all ranks run a step with collectives again, if all can. A spoiled batch explains itself."""
        evidence, ranks, can_run = self._evidence, self._ranks, False
        if ranks.modules and not (self._held or evidence.journal.has_failed or evidence.journal.stretch.is_judged):
            trial = evidence.trial
            can_run = not (trial.doubts or trial.noted.is_compiled or spoiled_among(list(trial.inputs.values())))
            if any(map(is_tensor_parallel, ranks.modules)):
                can_run = can_run and trial.obstacle == SHARDED and all(map(is_gathered, ranks.modules))
            else:
                can_run = can_run and trial.needs_other_ranks
        answers = ranks.gather(can_run)
        if not all(answers) or len(answers) < torch.distributed.get_world_size():
            return 0
        evidence.found, order = birth_in_step(evidence.trial) or (None, sys.maxsize)
        return order

    def _heard_through_gradients(self) -> Judgement:
        if self._scale > 1:
            return Judgement(is_overflow=True)
        cause = "the reduced gradients hold Inf or NaN from another rank; under Join the ranks cannot tell which"
        stack = sites.caller_of(self._evidence.start.frame)
        event = events.unexplained(stack, "backward", cause, "read the other ranks' messages")
        diagnosis = Diagnosis(cause="unknown", summary="the fault is another rank's")
        return Judgement(replace(event, spoiled=("gradients",), diagnosis=diagnosis))

    def _respond(self, event: Event) -> None:
        policy, ranks = self._policy, self._ranks
        rescue = Rescue(event, policy, self._weights, ranks, self._failed_step())
        if policy._keeps_past and policy.on_fault == "raise" and not ranks.modules:
            rescue.event = with_edit(rescue.event, self._evidence.trial)
        event, outcome = rescue.event, ""
        action: Action = "raise"
        try:
            action = choose(policy, event)
        finally:  # also if the user's callable fails: the others are waiting, and the step must not be taken
            action, outcome = rescue.decide(max(ranks.gather(action), key=ACTIONS.index))
            if ranks.are_uneven and not spoiled_gradients(ranks.weights):
                action = "warn"  # the other ranks have seen nothing, and will take the step
            is_repeated = SKIPS.with_counters and SKIPS.follows_a_skip(self._weights)
            trial = self._evidence.trial
            SKIPS.with_counters = action == "skip" and lies_in_the_batch(event, trial, is_repeated=is_repeated)
            skipped = self._protect(action)
        obstacle, is_own = self._obstacle() if action == "skip" else "", event.rank in (None, ranks.own)
        gathered = ranks.whole_weights(0 if policy.capture_dir is None else policy.max_capture_bytes)
        call = (call := self._call()) and replace(call, gathered=gathered)
        if action == "rewind":
            spent = [*(self._evidence.gradients or ()), *self._carried()]
            return _announce_rewind(rescue, policy, call, spent, is_own=is_own)
        announce(event, action, policy, skipped, call, is_own=is_own, obstacle=obstacle, outcome=outcome)
        if action == "skip":
            SKIPS.skipped = policy._placed(event)
            self._follow_aftermath(SKIPS.skipped)
            if SKIPS.with_counters:
                take_back_draws(self._evidence.trial)
        return None

    def _carried(self) -> list[torch.Tensor]:
        """Give the spoiled results of the models that the loop may carry into its next step, as a hidden state."""
        results = (
            value.reference() for value in self._evidence.journal.stretch.results if value.call and value.call.is_unit
        )
        alive = [result.detach() for result in results if result is not None and result.dim() and is_plain(result)]
        return [result for result, peak in zip(alive, peaks_of(alive), strict=True) if not peak < _LARGEST_CARRIED]

    def _failed_step(self) -> PastStep | None:
        """Record the `backward()` that has failed, so that it can be the last of the steps that are run again."""
        evidence, history = self._evidence, HISTORIES.find(self._weights)
        if history is None or (past := history.past) is None or not past.steps or len(evidence.start.roots) != 1:
            return None
        if (root := evidence.journal.known(evidence.start.roots[0])) is None:
            return None
        past.recorder.room, recording = past.room_for_batch(is_urgent=True), None
        with contextlib.suppress(Unrecordable):
            recording = past.recorder.of_stretch(root, evidence.journal.stretch)
        last = next((backward for step in past.last_steps(2)[::-1] for backward in step.backwards[::-1]), None)
        failed = [] if last is None else [replace(last, loss=math.nan, is_fresh=False, recording=recording)]
        return PastStep(history.step, list(failed)) if failed else None

    def _follow_aftermath(self, event: Event | None) -> None:
        evidence = self._evidence
        if event is not None and evidence.start.frame is not None:
            evidence.journal.end_aftermath()
            models, stop = [*evidence.models, *evidence.trial.noted.models], partial(_stop_update, event, self._policy)
            evidence.journal.aftermath = Aftermath(evidence.journal, self._weights, models, stop)
            evidence.journal.aftermath.added = evidence.trial.added
            evidence.journal.aftermath.begin(evidence.start.frame)

    def _call(self) -> ModelCall | None:
        return self._held[1] if self._held else call_to_capture(self._policy, self._evidence.trial)

    def _protect(self, action: Action) -> int:
        """Give the number of steps in a row that are skipped, with this one."""
        SKIPS.taint(self._weights, "warn" if action == "warn" else "skip")
        if action == "warn":
            self._intercept()
            return 0
        skipped = SKIPS.spoil(self._weights, accumulates=self._evidence.start.accumulates) if self._weights else 0
        self._roll_back()
        if action == "skip" and (history := HISTORIES.find(self._weights)) is not None:
            history.leave_out_step()
        return skipped

    def _roll_back(self) -> None:
        restore(self._snapshots, with_counters=SKIPS.with_counters)
        self._intercept()

    @cached_property
    def _snapshots(self) -> list[Snapshot]:
        return list(dict.fromkeys((*self._evidence.trial.snapshots, *SKIPS.at_start(self._weights))))

    def _obstacle(self) -> str:
        """Say why it would be untrue that the step is skipped."""
        if self._engine is not None or self._ranks.obstacle:
            return self._ranks.obstacle or CANNOT_SKIP
        if SKIPS.were_updated_inside_backward(self._weights):
            return "the step cannot be skipped: an optimizer inside backward() has already updated some weights"
        if any(call.carries_fault for call in self._evidence.trial.noted.units):
            return "skipping cannot mend what the script carries from step to step"
        for name in still_spoiled({*self._evidence.models, *self._evidence.trial.noted.models}, self._snapshots):
            return f"skipping cannot mend `{name}`, which holds NaN and of which there is no copy: load a checkpoint"
        return self._policy._obstacle()

    def _intercept(self) -> None:
        """Inside a closure or a hook, the optimizer is already past the hook that would do this."""
        if (step := frames.step_around(self._evidence.start.frame)) is not None:
            UPDATES.intercept(step.f_locals["self"])


def _vagueness(event: Event, order: int = 0) -> tuple[int, ...]:
    is_unknown = event.diagnosis is None or event.diagnosis.cause == "unknown"
    is_named = event.diagnosis is not None and bool(event.diagnosis.dataset_indices)
    is_handed_on = event.arrived_in in ("input", "gradient", "constant")  # by another rank, perhaps
    is_late = event.spoiled == ("gradients",)
    is_update = event.phase == "update" and not is_late
    return not is_update, not (event.op or is_named), is_handed_on, order, is_late, is_unknown, event.rank or 0
