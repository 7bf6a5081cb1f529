"""Judge each `backward()`, update and pass without gradients from the few numbers that the history takes anyway."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch import autograd, frames
from fxnan._torch.tensors import local
from fxnan.findings import Event, Forecast, Phase
from fxnan.graph import sites
from fxnan.runtime import events
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.suspects import Batch
from fxnan.runtime.diagnosis.transient import first_spoiled
from fxnan.runtime.diagnosis.trial import Trial, trial_of
from fxnan.runtime.eager.evidence import EagerEvidence, SpoiledTensors
from fxnan.runtime.history.history import History
from fxnan.runtime.journal.entries import Call
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.models import holder_of, names_in_running_code
from fxnan.runtime.journal.vitals import Vitals
from fxnan.runtime.policy import Action, Policy, announce, choose
from fxnan.runtime.ranks import replicas_among
from fxnan.runtime.script.forecast import forecast_for
from fxnan.runtime.script.passes import Passes, spoiled_from_the_start
from fxnan.runtime.script.presence import Presence
from fxnan.runtime.skips import weights_of
from fxnan.runtime.state import STATE
from fxnan.runtime.verdict import conclude

_SAFE_SCALE = 256.0  # above it an overflow is the scaler's affair, and the user's code is not run again to see
_LEAP = 100.0
_MOST_HISTORIES = 4


class Monitor(Vitals):
    def __init__(
        self, journal: Journal, policy: Policy, on_fault: Callable[..., None], on_forecast: Callable[[Forecast], None]
    ) -> None:
        super().__init__(journal)
        self.policy, self.passes = policy, Passes(journal, policy)
        self.masks = self.passes.masks
        self.histories: dict[History, dict[int, str]] = {}
        """The last few, each with the names of its weights. A report needs them after the model is gone."""
        self._on_forecast, self._presence, self._users = on_forecast, Presence(), journal.users + 1
        self._on_fault, self._judgements = on_fault, 0
        self._first_spoiled: int | None = None
        self._is_vouched = self._is_fresh = False

    @property
    def _defers(self) -> bool:
        """To a `watch` block or a callback that the script has itself."""
        return self.journal.users > self._users

    def meet(self, weights: Sequence[torch.Tensor]) -> None:
        assert self.history is not None
        name_of = names_in_running_code(holder_of(self.journal.stretch.modules))
        names = self.histories.setdefault(self.history, {})
        names |= {id(each): name_of(each) for each in weights}
        self.histories = dict(list(self.histories.items())[-_MOST_HISTORIES:])
        STATE.updates.claim([each for each in weights if id(each) not in STATE.updates.guarded], names, self.policy)

    def hear(self, event: Event, action: Action, message: str) -> None:
        self._on_fault(event, action, message)

    def finish(self) -> None:
        """Nothing may have read the last update's weights yet."""
        STATE.updates.judge()
        weights = [
            weight
            for history in self.histories
            for each in history.subjects.values()
            if isinstance(weight := each(), torch.Tensor)
        ]
        if (event := STATE.updates.fault_among(weights)) is not None:
            event = diagnosed(event, weights=weights)
            announce(event, choose(self.policy, event), self.policy)

    def after_unit(self, call: Call, results: Sequence[torch.Tensor]) -> None:
        if not self._defers:
            self.passes.note_results(call, results)

    def after_read(self, call: Call) -> None:
        self.passes.note_read(call)

    def after_pass(self) -> None:
        self.passes.judge() if not self._defers else self.passes.forget()

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        self.passes.forget()
        if self.journal.replicas:
            self._presence.announce()
        super().before_backward(roots)
        if STATE.skips.has_pending_fault():
            STATE.skips.forget_cleared(self.weights)
        self._judgements, self._is_fresh = STATE.judgements, bool(self.weights) and self.weights[0].grad is None
        self._first_spoiled = None if math.isfinite(self.loss or 0.0) else first_spoiled(roots)

    def after_backward(self, roots: list[torch.Tensor]) -> None:
        try:
            if (measured := self.take_measures(roots)) is not None and self.history is not None:
                is_clear = math.isfinite(sum(measured.read(), self.loss or 0.0))
                self.history.settle(waits=True)
                if not self._defers and STATE.judgements == self._judgements:
                    self._is_vouched = self._judge(roots, is_clear=is_clear)
                    STATE.updates.healthy_backwards += self._is_vouched
                if self.has_noted and not self.journal.stretch.is_spoiled:
                    self._look_ahead(self.history, roots)
        finally:
            self.weights = []

    def after_backward_alone(self, roots: list[torch.Tensor]) -> None:
        if self.journal.replicas and not self._defers:
            self.weights = autograd.leaves_behind(roots)
            self._judge(roots, is_clear=True)
            self.weights = []

    def _judge(self, roots: list[torch.Tensor], *, is_clear: bool) -> bool:
        journal, weights = self.journal, self.weights
        saved, replicas = journal.stretch.saved, replicas_among(journal.replicas, weights) if journal.replicas else []
        if replicas and not self._presence.is_everywhere(replicas):
            replicas = []
        is_refused = bool(self.passes.refusals) and self.passes.was_refused()
        if is_clear and not (is_refused or replicas or STATE.skips.has_pending_fault() or STATE.updates.has_unread):
            for each in saved:
                STATE.skips.note_start(weights[0], each, is_fresh=self._is_fresh and each is saved[0])
            return True
        buffers = [] if is_clear else self._newly_spoiled_buffers()
        step = _SeenStep(journal, roots, self._first_spoiled, is_refused=is_refused)
        start = frames.BackwardStart(roots, True, sys._getframe(1))
        modules = list(journal.stretch.modules)
        evidence = EagerEvidence(
            step,
            self.policy,
            start,
            weights,
            saved,
            buffers,
            self._is_fresh,
            modules,
            replicas,
            journal.scaler,
            is_clear,
        )
        return conclude(evidence)

    def _newly_spoiled_buffers(self) -> list[torch.Tensor]:
        self.masks |= spoiled_from_the_start(self.journal.stretch.saved)
        return [each for each in self.buffers() if id(each) not in self.masks]

    def _look_ahead(self, history: History, roots: list[torch.Tensor]) -> None:
        """At a leap of the loss the batch is looked at, since it is gone by the time that the run fails."""
        if history.backwards == 1 or any(each.has_leapt(history.step, _LEAP) for each in history.of("loss")):
            trial = trial_of(self.journal, roots)
            earlier = trial.earlier()
            is_new = history.shock is None or history.shock[0] < history.step - 8
            if is_new and (suspects := (batch := Batch(trial)).absurd({} if earlier is None else earlier.inputs)):
                history.shock = history.step, (suspects, batch)
        if history.has_warned:
            return
        if forecast := forecast_for(history, names_in_running_code(None), lambda: Batch(trial_of(self.journal, roots))):
            history.has_warned = True
            self._on_forecast(forecast)

    def after_update(self, optimizer: Optimizer) -> None:
        """Unless the new weights are read now, the next step that meets a spoiled one names the optimizer."""
        measured = self.note_update(optimizer)
        if measured is None or self._defers or not measured.is_ready or math.isfinite(sum(measured.read())):
            return
        weights = [each for each in weights_of(optimizer) if each.grad is not None]
        if not self.histories:  # the gradients come from `autograd.grad`, or from code that the journal does not see
            self.passes.judge_unfinished()
        elif self._is_vouched and all(local(each) is each for each in weights):
            STATE.updates.check(optimizer, weights, self.policy, names_in_running_code(None))


class _SeenStep:
    """Explains a step to the core."""

    def __init__(self, journal: Journal, roots: list[torch.Tensor], spoiled: int | None, *, is_refused: bool) -> None:
        self._journal, self._roots, self._first_spoiled, self._is_refused = journal, roots, spoiled, is_refused

    @cached_property
    def _trial(self) -> Trial:
        return replace(trial_of(self._journal, self._roots), first_spoiled=self._first_spoiled)

    def trial(self) -> Trial:
        return self._trial

    def explain(self, spoiled: SpoiledTensors, scale: float) -> Event | None:
        if scale > _SAFE_SCALE or not (spoiled or self._is_refused):
            return None
        if (event := self._trial.birth()) is not None or scale > 1:
            return event
        phase: Phase = "backward" if spoiled and spoiled[0][0] == "gradient" else "forward"
        self._trial.doubts += ["the gradients are summed with other ranks'"] * (
            bool(self._journal.replicas) and phase == "backward"
        )
        cause = "Inf or NaN escaped from the step that ends here" + f"; {self._trial.obstacle}" * (
            self._trial.program is None
        )
        return events.unexplained(sites.caller(), phase, cause, "run the step under fxnan.watch()")

    def has_doubts(self) -> bool:
        return self._is_refused

    def may_have_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        return False

    @cached_property
    def _name_of(self) -> Callable[[object], str]:
        holder: nn.Module = holder_of(self._journal.stretch.modules)
        return names_in_running_code(holder)

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._name_of(tensor) if tensor.is_leaf else ""

    def model_call(self) -> ModelCall | None:
        return self._trial.model_call()
