"""Judge the stretches of a run that end without a `backward()`: validation, inference, and a step that raised."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from fxnan._torch import interception
from fxnan.findings import Event
from fxnan.graph import sites
from fxnan.graph.checks import Refusal
from fxnan.graph.later import Later
from fxnan.graph.step import SinkRole
from fxnan.runtime import events
from fxnan.runtime.buffers import Saved, restore
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import Trial, trial_behind, trial_unfinished
from fxnan.runtime.finite import FiniteCheck
from fxnan.runtime.journal.entries import Call, NotedTensor, Stretch, comes_from_floats
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.models import facts_of, holder_of, names_in_running_code
from fxnan.runtime.policy import Policy, announce, choose
from fxnan.runtime.state import STATE
from fxnan.runtime.verdict import stop

_MOST_RESULTS = 4  # of one module; a language model also returns its whole cache
_MOST_NAMES = 4
_MOST_INNOCENT = 3  # alarms of one module, each of which costs a second run


class Passes:
    def __init__(self, journal: Journal, policy: Policy) -> None:
        self._journal, self._policy = journal, policy
        self._largest: list[tuple[Call, Later]] = []
        """The largest element of each result, which is NaN if any is. -inf is taken for a mask."""
        self._reads: list[Call] = []
        """Those that gave Python an Inf or NaN."""
        self.refusals: list[Refusal] = []
        """Of the kernels on an accelerator that have been given harmless values where theirs were out of range."""
        self.count = 0
        self.masks: set[int] = set()
        """The ids of the buffers that held Inf or NaN from the start."""

    def forget(self) -> None:
        self._largest, self._reads = [], []

    def was_refused(self) -> bool:
        refusals, self.refusals[:] = list(self.refusals), []
        return any(each.holds() for each in refusals)

    def note_results(self, call: Call, results: Sequence[torch.Tensor]) -> None:
        module = call.function if isinstance(call.function, nn.Module) else None
        if call.has_gradients and (module is None or module.training):  # a `backward()` will follow
            return
        if module is None or facts_of(module).innocent_alarms < _MOST_INNOCENT:
            dense = (each for each in results if type(each) is torch.Tensor and each.layout is torch.strided)
            floats = [each for each in dense if each.is_floating_point() and each.itemsize > 1 and not each.is_nested]
            readable = (each for each in floats[:_MOST_RESULTS] if each.numel() and not each.is_meta)
            self._largest += (
                (call, Later(each.detach().max() if each.dim() else each.detach().abs())) for each in readable
            )

    def note_read(self, call: Call) -> None:
        """A training loop may read a NaN loss in order to pass over that batch, which is its own affair."""
        is_spoiled = (
            call.read.strip() in ("nan", "inf", "-inf")
            if isinstance(call.read, str)
            else isinstance(call.read, float) and not math.isfinite(call.read)
        )
        tensor = call.operands[0].reference()
        if is_spoiled and tensor is not None and not (tensor.requires_grad or self._journal.stretch.awaits_backward()):
            self._reads += [call] * comes_from_floats(call.operands[0])

    def judge(self) -> None:
        masks = self.masks
        largest, reads, stretch = self._largest, self._reads, self._journal.stretch
        self.forget()
        self.count += 1
        is_training = stretch.awaits_backward()
        if interception.is_tracing() or stretch.is_spoiled:  # a guard has reported it
            return
        present = [] if is_training else [each for saved in stretch.saved for each in saved.present()]
        check = FiniteCheck(buffers := [each for each in present if id(each) not in masks])
        ends = [value for value in stretch.results if value.call and not (value.call.is_unit or is_training)]
        losses = [(value, tensor) for value in ends if (tensor := value.reference()) is not None and not tensor.dim()]
        kept = FiniteCheck([tensor for _, tensor in losses])
        alarmed = [call for call, each in largest if not each.read()[0] < math.inf]
        masks |= spoiled_from_the_start(stretch.saved) if check.read() else set()
        reads += (
            value.call for value, _ in (losses[at] for at in kept.read()) if value.call and _is_an_end(value, stretch)
        )
        spoiled = [buffers[at] for at in check.read() if id(buffers[at]) not in masks]
        if self.was_refused() or alarmed or reads or spoiled:
            STATE.updates.judge()
            trial = trial_unfinished(forward_only=True)
            if (event := trial.birth() or self._unexplained(trial, alarmed, reads)) is not None:
                self._respond(event, trial, spoiled)
            for call in alarmed if event is None else ():
                if isinstance(call.function, nn.Module):
                    facts_of(call.function).innocent_alarms += 1

    def judge_unfinished(self) -> None:
        """Raise for what the stretch has spoiled, now that an error has ended it or its weights are lost."""
        self.forget()
        calls = self._journal.stretch.calls
        if any(call.is_derived for call in calls):
            trial = trial_unfinished()
            if (event := trial.birth()) is not None:
                stop(diagnosed(event, lambda: trial), self._policy, self._journal.stretch.saved, trial.model_call())

    def _unexplained(self, trial: Trial, alarmed: list[Call], reads: list[Call]) -> Event | None:
        """None if the value is a mask, or later code has dropped it."""
        if not alarmed and not reads:
            return None
        if trial.program is not None and not reads:
            whole = trial_behind(
                self._journal, [each for each in self._journal.stretch.results if each.call in alarmed]
            )
            if whole.again.fails is not False or whole.doubts:
                return None
        cause = "Inf or NaN leaves this call" if alarmed else "Inf or NaN has reached this line"
        stack = sites.caller_among((alarmed or reads)[0].positions)
        return replace(
            events.unexplained(stack, "forward", cause, "run this batch under fxnan.watch()"), spoiled=("outputs",)
        )

    def _respond(self, event: Event, trial: Trial, buffers: list[torch.Tensor]) -> None:
        stretch = self._journal.stretch
        name_of = names_in_running_code(holder_of(stretch.modules))
        damage: list[tuple[SinkRole, str]] = [("buffer", name_of(each)) for each in buffers]
        event = events.with_damage(event, [("output", "output"), *damage])
        event = diagnosed(event, lambda: trial)
        if buffers and event.diagnosis is not None:
            names = [f"`{name}`" for _, name in damage]
            more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
            line = f"a pass without gradients ran in training mode, and spoiled {', '.join(names[:_MOST_NAMES])}{more}"
            diagnosis = replace(event.diagnosis, evidence=(*event.diagnosis.evidence, line))
            event = replace(event, diagnosis=diagnosis, fix=f"{event.fix}; and call model.eval() before an evaluation")
        if (action := choose(self._policy, event)) != "warn":
            restore(stretch.saved)
        announce(event, action, self._policy, model_call=trial.model_call())


def _is_an_end(value: NotedTensor, stretch: Stretch) -> bool:
    """A number that is still held and from which nothing was computed, as is a loss that a trainer will log."""
    return comes_from_floats(value) and not any(each.call and value in each.call.operands for each in stretch.results)


def spoiled_from_the_start(copies: Sequence[Saved]) -> set[int]:
    """The ids of the buffers that held Inf or NaN before the first of these copies, as a mask does."""
    pairs = list({id(buffer): old for saved in reversed(copies) for buffer, old in saved.pairs()}.items())
    return {pairs[at][0] for at in FiniteCheck([old for _, old in pairs]).read()}
