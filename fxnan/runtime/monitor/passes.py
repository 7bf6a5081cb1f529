"""Judge the stretches of a run that end without a `backward()`: validation, inference, and a step that raised."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fxnan._torch import interception
from fxnan.findings import Event
from fxnan.graph import sites
from fxnan.graph.checks import Refusal
from fxnan.graph.later import Later
from fxnan.graph.step import SinkRole
from fxnan.report.text import listed
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.failed_ops import birth_of, failed_among, first_failed, results_held_unseen
from fxnan.runtime.diagnosis.trial import Trial, trial_unfinished
from fxnan.runtime.journal.entries import Call, NotedTensor, comes_from_floats
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.models import facts_of, names_in_running_code
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.respond.verdict import respond
from fxnan.runtime.state.finite import FiniteCheck, largest_of, spoiled_among

_MOST_RESULTS = 4  # of one module; a language model also returns its whole cache
_MOST_INNOCENT = 3  # alarms of one module, each of which costs a second run


class Passes:
    def __init__(self, journal: Journal, masks: set[int]) -> None:
        """The buffers whose ids are among the `masks` held Inf or NaN from the start."""
        self._journal, self._masks = journal, masks
        self._largest: list[tuple[Call, Later]] = []
        self._reads: list[Call] = []
        """These gave Python an Inf or NaN."""
        self.refusals: list[Refusal] = []
        """Each tells whether a kernel was given harmless values in place of some that were out of range."""
        self.count = 0

    def forget(self) -> None:
        self._largest, self._reads = [], []

    def was_refused(self) -> bool:
        refusals, self.refusals = self.refusals, []
        return any(refusal.holds() for refusal in refusals)

    def spoiled_buffers(self) -> list[torch.Tensor]:
        """Give the buffers that this stretch has spoiled. One that held Inf or NaN before it is a mask."""
        stretch = self._journal.stretch
        olds = {id(tensor): old for snapshot in reversed(stretch.snapshots) for tensor, old in snapshot.pairs()}
        before, now = FiniteCheck(list(olds.values())), spoiled_among(stretch.buffers())
        self._masks.update(map(list(olds).__getitem__, before.read()))
        return [buffer for buffer in now if id(buffer) not in self._masks]

    def note_results(self, call: Call, results: Sequence[torch.Tensor]) -> None:
        module = call.function if call.models and call.function is call.models[0] else None
        if call.has_gradients and (module is None or module.training):  # a `backward()` will follow
            return
        if module is None or facts_of(module).innocent_alarms < _MOST_INNOCENT:
            floats = [result for result in results if result.is_floating_point()][:_MOST_RESULTS]
            self._largest += ((call, largest) for largest in filter(None, map(largest_of, floats)))

    def note_read(self, call: Call) -> None:
        """A training loop may read a NaN loss in order to pass over that batch, which is its own affair."""
        if str(call.read).strip() in ("nan", "inf", "-inf") and comes_from_floats(value := call.operands[0]):
            is_training = getattr(value.reference(), "requires_grad", True) or self._journal.stretch.awaits_backward()
            self._reads += [] if is_training else [call]

    def judge(self, policy: Policy | None, *, with_numbers: bool, with_survivors: bool = False) -> None:
        """Besides outputs and buffers, it may count the numbers that were read or kept, or all results that are."""
        largest, reads, stretch = self._largest, self._reads if with_numbers else [], self._journal.stretch
        self.forget()
        self.count += 1
        if policy is None or stretch.is_spoiled or interception.is_tracing():  # a guard may have reported it
            return
        is_over = with_survivors or not stretch.awaits_backward()
        if with_survivors:
            reads = self._spoiled_ends([*stretch.results, *stretch.data])
        elif with_numbers and is_over:
            reads += self._spoiled_ends([value for value in stretch.results if _is_a_loss(value)])
        buffers = self.spoiled_buffers() if is_over else []
        alarmed = [call for call, top in largest if not top.read()[0] < math.inf]
        is_unseen = with_survivors and bool(spoiled_among(results_held_unseen(stretch.notes)))
        has_failed = with_survivors and bool(failed_among(stretch.notes))  # then a -inf need not be a mask
        if self.was_refused() or alarmed or reads or buffers or is_unseen or has_failed:
            UPDATES.judge()
            trial = trial_unfinished(self._journal, forward_only=True, with_data=with_survivors)
            if (event := birth_of(trial) or self._unexplained(trial, alarmed, reads, is_unseen=is_unseen)) is not None:
                respond(_with_buffers(event, trial, buffers), trial, policy)
            for call in alarmed if event is None else ():
                for model in call.models[:1]:
                    facts_of(model).innocent_alarms += 1

    def _spoiled_ends(self, values: Sequence[NotedTensor]) -> list[Call]:
        """Find the calls whose spoiled result is still held, and was not computed with. A mask's -inf is left out."""
        stretch, tensors = self._journal.stretch, [value.reference() for value in values]
        tops = ((values[at], largest_of(tensors[at])) for at in FiniteCheck(tensors).read())
        spoiled = [value for value, top in tops if top is None or not top.read()[0] < math.inf]
        later = (result.call for result in (*stretch.results, *stretch.data) if spoiled and result.call)
        used = {operand for call in later for operand in call.operands}
        return [value.call for value in spoiled if value.call and value not in used]

    def judge_unfinished(self, policy: Policy, *, with_data: bool) -> None:
        """Raise for what the stretch has spoiled, now that an error has ended it."""
        self.forget()
        if any(with_data or call.is_derived for call in self._journal.stretch.calls):
            trial = trial_unfinished(self._journal, with_data=with_data)
            if (event := birth_of(trial)) is not None:
                respond(event, trial, policy, "raise")

    def _unexplained(self, trial: Trial, alarmed: list[Call], reads: list[Call], *, is_unseen: bool) -> Event | None:
        """There is no event if the value is a mask, or if later code has dropped it."""
        if not (reads or is_unseen):
            whole = Trial(self._journal, [call.results() for call in alarmed], forward_only=True)
            if not alarmed or (trial.again.fails is not None and (whole.again.fails is not False or whole.doubts)):
                return None
        if (event := first_failed(trial, "forward")) is not None or not (alarmed or reads):
            return event
        cause = "Inf or NaN leaves this call" if alarmed else "Inf or NaN has reached this line"
        stack = sites.caller_among((alarmed or reads)[0].positions)
        return events.unexplained(stack, "forward", cause, "run this batch under fxnan.watch()")


def _is_a_loss(value: NotedTensor) -> bool:
    """Recognise a single number that was computed from a model's floats, and that a trainer may log."""
    tensor, call = value.reference(), value.call
    is_number = tensor is not None and not tensor.dim()
    return is_number and call is not None and not call.is_unit and comes_from_floats(value)


def _with_buffers(event: Event, trial: Trial, buffers: Sequence[torch.Tensor]) -> Event:
    """Add what the pass has spoiled. Buffers move only if the model was left in training mode."""
    names = list(map(names_in_running_code(trial.noted.root), buffers))
    damage: list[tuple[SinkRole, str]] = [("buffer", name) for name in names]
    event = events.with_damage(event, [("output", "output"), *damage])
    if not names or trial.journal.stretch.has_gradients or (event := diagnosed(event, trial)).diagnosis is None:
        return event
    line = f"a pass without gradients ran in training mode, and spoiled {listed([f'`{name}`' for name in names])}"
    diagnosis = replace(event.diagnosis, evidence=(*event.diagnosis.evidence, line))
    return replace(event, diagnosis=diagnosis, fix=f"{event.fix}; and call model.eval() before an evaluation")
