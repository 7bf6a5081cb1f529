"""Judge the stretches of a run that end without a `backward()`: validation, inference, and a step that raised.

On a device the judgement is put off until the host waits anyway, or until the batches that it needs take up much room.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fxnan._torch import interception
from fxnan.findings import Event
from fxnan.graph import sites
from fxnan.graph.later import Later
from fxnan.graph.step import SinkRole
from fxnan.report.text import listed, render_event
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.failed_ops import birth_of, failed_among, first_failed, results_held_unseen
from fxnan.runtime.diagnosis.trial import Trial, trial_unfinished
from fxnan.runtime.journal.entries import (
    MOST_KEPT,
    Call,
    NotedTensor,
    Stretch,
    calls_behind,
    comes_from_floats,
    name_of,
)
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.models import facts_of, is_trained, names_in_running_code
from fxnan.runtime.journal.notices import notify
from fxnan.runtime.monitor.logged import new_parts_of, spoils_a_loss
from fxnan.runtime.monitor.refusals import Refusals, any_was_set
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.respond.verdict import respond
from fxnan.runtime.state.finite import FiniteCheck, largest_of, spoiled_among

_MOST_RESULTS = 4  # of one module; a language model also returns its whole cache
_MOST_INNOCENT = 3  # alarms of one module or line, each of which costs a second run
_MOST_PUT_OFF, _MOST_PLACES, _LARGEST_READ = 1024, 4096, 4096
_PLAIN_READS = ("item", "tolist", "__bool__", "__float__", "__int__", "__index__")


@dataclass(slots=True)
class _Pass:
    """Holds the checks of one stretch."""

    outputs: list[tuple[Call, Later]] = field(default_factory=list)
    reads: list[NotedTensor] = field(default_factory=list)
    """These gave Python an Inf or NaN."""
    tested: list[tuple[list[NotedTensor], FiniteCheck]] = field(default_factory=list)
    """The script has tested these numbers, or still held them as the stretch ended."""
    refusals: list[Later] = field(default_factory=list)
    buffers: FiniteCheck | None = None

    @property
    def is_ready(self) -> bool:
        checks = (*(top for _, top in self.outputs), *(check for _, check in self.tested), *self.refusals, self.buffers)
        return all(check is None or check.is_ready for check in checks)

    def spoiled_numbers(self) -> list[NotedTensor]:
        return [*self.reads, *(values[at] for values, check in self.tested for at in check.read())]


class Passes:
    def __init__(self, journal: Journal, masks: set[int]) -> None:
        """The buffers whose ids are among the `masks` held Inf or NaN from the start."""
        self._journal, self._masks, self._now = journal, masks, _Pass()
        self.refusals = Refusals()
        self.put_off: list[tuple[_Pass, Stretch, Policy]] = []
        self.count = self._room_taken = 0
        self._trained: set[object] = set()
        """A `backward()` has run through the calls at these places. A module's place also stands with its mode."""
        self._innocent: Counter[object] = Counter()

    def forget(self) -> list[Later]:
        """Hear that a `backward()` will judge the stretch, and give the flags of the refusals so far."""
        refusals, self._now = self._now.refusals, _Pass()
        return refusals

    def note_training(self, roots: Sequence[NotedTensor]) -> None:
        for call in calls_behind(roots, self._journal.stretch) if len(self._trained) < _MOST_PLACES else ():
            self._trained |= {tuple(call.positions[:1]), (*call.positions, call.was_training)}

    def spoiled_buffers(self) -> list[torch.Tensor]:
        """Give the buffers that this stretch has spoiled. One that held Inf or NaN before it is a mask."""
        stretch = self._journal.stretch
        olds = {id(tensor): old for snapshot in reversed(stretch.snapshots) for tensor, old in snapshot.pairs()}
        before, now = FiniteCheck(list(olds.values())), spoiled_among(stretch.buffers())
        self._masks.update(map(list(olds).__getitem__, before.read()))
        return [buffer for buffer in now if id(buffer) not in self._masks]

    def note_results(self, call: Call, results: Sequence[torch.Tensor]) -> None:
        if call.has_gradients and call.was_training is not False:  # a `backward()` will follow
            return
        if call.was_training is None or facts_of(call.function).innocent_alarms < _MOST_INNOCENT:
            floats = [result for result in results if result.is_floating_point()][:_MOST_RESULTS]
            for largest in filter(None, map(largest_of, floats)):
                self._now.outputs.append((call, largest))
                if largest.is_ready and not largest.read()[0] < math.inf:
                    self._journal.stretch.hold_on()

    def note_read(self, call: Call) -> None:
        is_spoiled = str(call.read).strip() in ("nan", "inf", "-inf")
        if is_spoiled and not call.follows_fault and comes_from_floats(value := call.operands[0]):
            self._now.reads.append(value)
            self._journal.stretch.hold_on()

    def note_test(self, call: Call) -> None:
        """The script looks for NaN, perhaps in order to pass over the batch."""
        if not call.follows_fault and call.operands[0].call and comes_from_floats(value := call.operands[0]):
            check = FiniteCheck([value.reference()])
            if not check.is_ready or check.read():
                self._now.tested.append(([value], check))
            if check.is_ready and check.read():
                self._journal.stretch.hold_on()

    def has_met_nan(self) -> bool:
        """Tell, without a wait, whether the script has read or found an Inf or NaN in this stretch."""
        return bool(self._now.reads) or any(check.is_ready and check.read() for _, check in self._now.tested)

    def knows_of_nan(self) -> bool:
        """It also counts the script's tests of what no model has made, such as a weight or a batch."""
        tests = (
            call for call in self._journal.stretch.calls if name_of(call.function) in ("isnan", "isinf", "isfinite")
        )
        tested = [tensor for call in tests for value in call.operands if (tensor := value.reference()) is not None]
        return bool(self._now.spoiled_numbers() or spoiled_among(tested))

    def read(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Bring the checks to the host with the values that the script reads, so that both cost one wait."""
        tensor = args[0]
        if (self.put_off or self._now.tested or self.refusals.touched) and name_of(function) in _PLAIN_READS:
            is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta
            if is_plain and 0 < tensor.numel() <= _LARGEST_READ and not (tensor.is_complex() or tensor.is_quantized):
                self._now.refusals += self.refusals.take()
                return function(Later(tensor.detach()).on_host(), *args[1:], **kwargs)
        return function(*args, **kwargs)

    def was_refused(self) -> bool:
        self._now.refusals += self.refusals.take()
        if not (was_refused := any_was_set(self._now.refusals)):
            self._now.refusals.clear()
        return was_refused

    def judge(self, policy: Policy | None, *, with_numbers: bool, with_survivors: bool = False) -> None:
        """Besides outputs and buffers, it may count the numbers that were read or kept, or all results that are."""
        own, self._now, stretch = self._now, _Pass(), self._journal.stretch
        own.refusals += self.refusals.take()
        self.count += 1
        if policy is None or stretch.is_spoiled or interception.is_tracing():  # a guard may have reported it
            return None
        if not with_numbers:
            own.reads, own.tested = [], []
        elif numbers := [value for value in stretch.results if _is_a_number(value)]:
            used = {operand for result in stretch.results if result.call for operand in result.call.operands}
            ends = [value for value in numbers if value not in used and comes_from_floats(value)]
            own.tested.append((ends, FiniteCheck([value.reference() for value in ends])))
        if stretch.snapshots and (buffers := stretch.buffers()):
            own.buffers = FiniteCheck(buffers)
        self._room_taken = stretch.kept_bytes + (self._room_taken if self.put_off else 0)
        has_room = self._room_taken < MOST_KEPT and len(self.put_off) < _MOST_PUT_OFF
        can_wait = with_numbers and has_room and (own.buffers is None or policy.on_fault in ("raise", "warn"))
        if can_wait and not own.is_ready:
            return self.put_off.append((own, stretch, policy))
        self.settle()
        return self._judge(own, policy, with_numbers=with_numbers, with_survivors=with_survivors)

    def settle(self) -> None:
        """Judge the passes that were put off. After a fault, the later ones may only have inherited its state."""
        put_off, self.put_off, has_failed = self.put_off, [], False
        for own, stretch, policy in put_off:
            if not (has_failed and stretch.snapshots):
                with self._journal.revisiting(stretch):
                    self._judge(own, policy, with_numbers=True, with_survivors=False)
                has_failed |= stretch.is_spoiled

    def _judge(self, own: _Pass, policy: Policy, *, with_numbers: bool, with_survivors: bool) -> None:
        stretch = self._journal.stretch
        alarmed, numbers = [call for call, top in own.outputs if not top.read()[0] < math.inf], own.spoiled_numbers()
        metrics = [call for call in alarmed if with_numbers and _is_a_metric(call)]
        alarmed, numbers = [call for call in alarmed if call not in metrics], [*numbers, *map(Call.results, metrics)]
        ends = self._spoiled_ends([*stretch.results, *stretch.data]) if with_survivors else []
        buffers = self.spoiled_buffers() if own.buffers is not None and own.buffers.read() else []
        is_unseen = with_survivors and bool(spoiled_among(results_held_unseen(stretch.notes)))
        has_failed = with_survivors and bool(failed_among(stretch.notes))  # then a -inf need not be a mask
        if any_was_set(own.refusals) or alarmed or ends or buffers or is_unseen or has_failed:
            UPDATES.judge()
            trial = trial_unfinished(self._journal, forward_only=True, with_data=with_survivors)
            if (event := birth_of(trial) or self._unexplained(trial, alarmed, ends, is_unseen=is_unseen)) is not None:
                return respond(_with_buffers(event, trial, buffers), trial, policy)
            for model in (model for call in alarmed for model in call.models[:1]):
                facts_of(model).innocent_alarms += 1
        return self._judge_numbers(numbers, policy) if numbers else None

    def _judge_numbers(self, numbers: Sequence[NotedTensor], policy: Policy) -> None:
        """A spoiled loss is a fault, unless it is a training loop's, which has then passed over its batch."""
        UPDATES.judge()
        places = {tuple(value.call.positions): value for value in reversed(numbers) if value.call}
        for place, value in reversed(places.items()):
            if self._innocent[place] >= _MOST_INNOCENT:
                continue
            event = birth_of(trial := Trial(self._journal, parts := new_parts_of(value), forward_only=True))
            is_loss = (event is not None or parts == [value]) and spoils_a_loss(event, trial, self._trained)
            is_training = self._is_training(trial)
            self._innocent[place] += is_training or not is_loss
            if is_loss or (is_training and event is not None and _is_tested(value, self._journal.stretch)):
                event = event or _reached(value.call, "Inf or NaN has reached this line")
                if not is_training:
                    return respond(_with_buffers(event, trial, []), trial, policy)
                event = policy._placed(diagnosed(events.with_damage(event, [("loss", "loss")]), trial))
                return notify(render_event(event, "note", "the script has left this step out by itself"))
        return None

    def _is_training(self, trial: Trial) -> bool:
        calls = [call for call in trial.noted.units or trial.noted.calls if call.has_gradients and call.is_derived]
        calls = [call for call in calls if any(map(is_trained, call.models))] or ([] if trial.noted.units else calls)
        if self._trained:
            return any((*call.positions, call.was_training) in self._trained for call in calls)
        return any(call.was_training is not False for call in calls)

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

    def _unexplained(self, trial: Trial, alarmed: list[Call], ends: list[Call], *, is_unseen: bool) -> Event | None:
        """There is no event if the value is a mask, or if later code has dropped it."""
        if not (ends or is_unseen):
            whole = Trial(self._journal, [call.results() for call in alarmed], forward_only=True)
            if not alarmed or (trial.again.fails is not None and (whole.again.fails is not False or whole.doubts)):
                return None
        if (event := first_failed(trial, "forward")) is not None or not (alarmed or ends):
            return event
        cause = "Inf or NaN leaves this call" if alarmed else "Inf or NaN has reached this line"
        return _reached((alarmed or ends)[0], cause)


def _reached(call: Call | None, cause: str) -> Event:
    stack = () if call is None else sites.caller_among(call.positions)
    return events.unexplained(stack, "forward", cause, "run this batch under fxnan.watch()")


def _is_a_number(value: NotedTensor) -> bool:
    """Recognise a single number that was computed after the model, and that a trainer may log."""
    tensor, call = value.reference(), value.call
    if tensor is None or tensor.dim() or call is None or call.follows_fault:
        return False
    return not call.is_unit or (call.has_gradients and _is_a_metric(call))


def _is_a_metric(call: Call) -> bool:
    """Recognise a module without weights, or a `vmap`, that works on what a model has given."""
    is_plain = interception.is_transform(call.function) or call.was_training is not None
    has_weights = any(facts_of(model).has_weights for model in call.models) or call.function is None
    return is_plain and not has_weights and any(value.call and value.is_derived for value in call.operands)


def _is_tested(value: NotedTensor, stretch: Stretch) -> bool:
    return any(value in call.operands and name_of(call.function).startswith("is") for call in stretch.calls)


def _with_buffers(event: Event, trial: Trial, buffers: Sequence[torch.Tensor]) -> Event:
    """Add what the pass has spoiled. Buffers move only if the model was left in training mode."""
    names = list(map(names_in_running_code(trial.noted.root), buffers))
    damage: list[tuple[SinkRole, str]] = [("buffer", name) for name in names]
    event = events.with_damage(event, [("output", "output"), *damage])
    if not names or (event := diagnosed(event, trial)).diagnosis is None:
        return event
    spoiled, fix = f"spoiled {listed([f'`{name}`' for name in names])}", event.fix
    line = f"no backward() has followed, but the forward pass has {spoiled}"
    if not any(call.has_gradients for call in trial.noted.units):
        line = f"a pass without gradients ran in training mode, and {spoiled}"
        fix += "; and call model.eval() before an evaluation"
    return replace(event, diagnosis=replace(event.diagnosis, evidence=(*event.diagnosis.evidence, line)), fix=fix)
