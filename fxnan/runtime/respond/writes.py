"""Check what a script writes into weights by itself: an update by hand, a projection, or an average of weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from fxnan import kinds
from fxnan._torch.frames import Position
from fxnan._torch.weak import Ref
from fxnan.findings import Diagnosis, Event
from fxnan.graph.sites import caller_among
from fxnan.graph.step import SinkRole
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.history.history import HISTORIES, History
from fxnan.runtime.history.past import Past
from fxnan.runtime.journal.entries import Call, NotedTensor, holder_of, name_of, sources_shaped_like
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.models import names_in_running_code
from fxnan.runtime.respond.policy import Policy, announce, choose
from fxnan.runtime.respond.skips import SKIPS
from fxnan.runtime.state.finite import FiniteCheck, largest_of, spoiled_among
from fxnan.runtime.state.snapshot import holds_plain_floats

_ARITHMETIC = "add sub mul div truediv pow lerp addcmul addcdiv addmm index_add sqrt clamp clip renorm".split()
_COMPUTING = frozenset(form for name in _ARITHMETIC for form in (f"{name}_", f"__i{name}__", f"_foreach_{name}_"))
_MOST_UNREAD = 4096
_FIX = "look for a division by 0 or the root of a negative number in this update, and check its step size"


class _Write(NamedTuple):
    check: FiniteCheck
    holders: list[Ref[torch.Tensor]]
    op: str
    positions: list[Position]
    is_computed: bool
    is_in_place: bool = True


class WeightWrites:
    """Each write is checked as it is made, and judged at the next gate. By then a later line may have mended it."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self.pending = journal, list[_Write]()

    def note(self, call: Call) -> None:
        name, targets = name_of(call.function), call.targets
        if name in ("requires_grad_", "detach_", "register_hook"):
            return
        others = [holder_of(value) for value in call.operands if value not in targets]
        is_computed = is_arithmetic(call) or any(value.call is not None and value.call.operands for value in others)
        pairs = list(_state_among(targets, others, is_computed=is_computed))
        if (history := HISTORIES.latest()) is not None and history.past is not None:
            _tell_past(history, history.past, targets, others if is_computed else [])
        if pairs and (not (check := FiniteCheck([target for target, _ in pairs])).is_ready or check.read()):
            op = "assignment" if name.startswith("__set") else name.removeprefix("__i").removeprefix("_foreach")
            holders = [Ref(holder) for _, holder in pairs]
            self.pending.append(_Write(check, holders, op.strip("_"), call.positions, is_computed))
            self._journal.is_unsettled |= check.is_ready or len(self.pending) > _MOST_UNREAD

    def note_average(self, call: Call, result: torch.Tensor) -> None:
        """An average may also take the place of the old one. It is mixed from that and a weight of its shape."""
        history = HISTORIES.latest()
        if history is None or result.shape not in history.shapes or not holds_plain_floats(result):
            return
        if history.past is not None:
            near = (weight for weight in _tensors_near(call.operands) if id(weight) in history.past.weights)
            history.past.rebound |= {id(weight): Ref(result) for weight in near if _lies_near(weight, result, call)}
        if not (check := FiniteCheck([result])).is_ready or check.read():
            alike = sources_shaped_like(result, call, self._journal.stretch)
            weights = [source for source in alike if HISTORIES.find([source]) and not HISTORIES.has_given_up(source)]
            if weights and len(alike) > len(weights) and all(map(_is_new, alike)):
                self.pending.append(
                    _Write(check, [Ref(result)], name_of(call.function).strip("_"), call.positions, True, False)
                )
                self._journal.is_unsettled |= check.is_ready or len(self.pending) > _MOST_UNREAD

    def judge(self, policy: Policy) -> None:
        pending, self.pending = self.pending, []
        for write in pending:
            holders = [write.holders[position]() for position in write.check.read()]
            spoiled = [holder for holder in spoiled_among([h for h in holders if h is not None]) if _is_new(holder)]
            spoiled = [holder for holder in spoiled if not _takes_as_mask(holder, write)]
            if spoiled or (write.is_in_place and any(holder is None for holder in holders)):
                event = _event_for(write, spoiled)
                for holder in spoiled:
                    HISTORIES.give_up(holder)
                return announce(event, choose(policy, event), policy)
        return None


def is_arithmetic(call: Call) -> bool:
    return name_of(call.function) in _COMPUTING


def _tensors_near(values: Sequence[NotedTensor], depth: int = 2) -> Iterator[torch.Tensor]:
    """Give the tensors from before the stretch of which the values are made, by a few calls."""
    for holder in map(holder_of, values):
        if holder.call is None and (tensor := holder.reference()) is not None:
            yield tensor
        elif holder.call is not None and depth:
            yield from _tensors_near(holder.call.operands[:3], depth - 1)


def _lies_near(weight: torch.Tensor, result: torch.Tensor, call: Call) -> bool:
    """Tell an average of a weight from its gradient with a decay."""
    return weight.shape == result.shape and not any(near is weight.grad for near in _tensors_near(call.operands))


def _tell_past(history: History, past: Past, targets: list[NotedTensor], others: list[NotedTensor]) -> None:
    """A rewind has to know what the script writes into the weights, and what it computes from them."""
    holders = [
        tensor for root in map(holder_of, targets) if root.call is None and (tensor := root.reference()) is not None
    ]
    if any(id(holder) in past.weights for holder in holders):
        past.written_at = history.step if history.has_optimizer else past.written_at
    elif new := [holder for holder in holders if id(holder) not in past.copies and holder.shape in history.shapes]:
        near = set(map(id, _tensors_near(others)))
        weights = [weight for key in near & past.weights.keys() if (weight := past.weights[key]()) is not None]
        if not history.has_optimizer and len(past.steps) < 3:  # an update by hand may keep a momentum
            weights += (weight for weight in past.trained() if id(weight.grad) in near)
        shapes, gradients = {weight.shape for weight in weights}, {id(weight.grad) for weight in weights}
        past.take_in([own for own in new if own.shape in shapes and id(own) not in gradients], past.copies)


def _state_among(
    targets: list[NotedTensor], others: list[NotedTensor], *, is_computed: bool
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Give each target that is state, with its holder. A weight that has not trained may be loaded with anything."""
    weights = (value.reference() for value in others if value.is_weight)
    shapes = {weight.shape for weight in weights if weight is not None}
    for value in targets:
        target, holder = value.reference(), (root := holder_of(value)).reference()
        if target is not None and holder is not None and root.call is None and holds_plain_floats(target):
            is_state = holder.is_leaf and (
                isinstance(holder, nn.Parameter) or holder.requires_grad or holder.shape in shapes
            )
            if (is_state and is_computed) or HISTORIES.find([holder]) is not None:
                yield target, holder


def _is_new(holder: torch.Tensor) -> bool:
    return not HISTORIES.has_given_up(holder)


def _takes_as_mask(holder: torch.Tensor, write: _Write) -> bool:
    largest = largest_of(holder.detach()) if "fill" in write.op or not write.is_computed else None
    if is_mask := largest is not None and largest.read()[0] < torch.inf:
        HISTORIES.take_as_mask(holder)
    return is_mask


def _event_for(write: _Write, spoiled: list[torch.Tensor]) -> Event:
    names = [names_in_running_code(None)(holder) or str(number) for number, holder in enumerate(spoiled)] or ["0"]
    damage: list[tuple[SinkRole, str]] = [("weight", name) for name in names]
    if (overflow := SKIPS.overflow_among(spoiled)) is not None:
        return events.with_damage(overflow, damage)
    whose = "a weight, or an average of one" if names[0].isdigit() else f"`{names[0]}`"
    event = events.unexplained(
        caller_among(write.positions), "update", f"this line wrote Inf or NaN into {whose}", _FIX
    )
    event = events.with_damage(replace(event, kind=kinds.UPDATE.name, op=write.op), damage)
    if write.is_computed:
        return diagnosed(event, Trial(Journal()), spoiled)
    diagnosis = Diagnosis(cause="weights", summary="the values that this line copies were spoiled already")
    return replace(event, diagnosis=diagnosis, fix="mend the checkpoint or the code that these values come from")
