"""Keep the calls behind a loss, with copies of their data on the host, so that they can run again much later."""

from collections.abc import Callable, Container, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from fxnan._torch.autograd import version_of
from fxnan._torch.loaders import Draw
from fxnan._torch.weak import Ref
from fxnan.runtime.journal.batches import BATCHES
from fxnan.runtime.journal.entries import Call, Nested, NotedTensor, Stretch, calls_behind
from fxnan.runtime.journal.inputs import Preparation
from fxnan.runtime.journal.ledger import SCALARS
from fxnan.runtime.journal.rerun import results_of
from fxnan.runtime.state.checkpoint import HostCopy, is_small
from fxnan.runtime.state.snapshot import is_plain

_MOST_CALLS = 512
_ALWAYS_COPIED = 2**16  # bytes; a larger tensor that comes again unchanged is only referred to
_NO_TENSOR = torch.empty(0, device="cpu")


class Unrecordable(Exception):
    """The step has a part that cannot be kept."""


class RecordedLoss:
    __slots__ = ("calls", "constants", "data", "draw", "root", "size")

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.data: dict[NotedTensor, HostCopy] = {}
        self.constants: list[NotedTensor] = []
        """These stand for weights and large constants, and refer to them weakly."""
        self.draw: Draw | None = None
        """A loader gave the batch in this draw, whose data set may be a `Ref`."""
        self.size = 0
        self.root: NotedTensor

    @property
    def is_whole(self) -> bool:
        """Tell whether all that it refers to is still alive."""
        held = (thing for call in self.calls for thing in (call.target, *call.args, *call.kwargs.values()))
        references = (*(thing for thing in held if type(thing) is Ref), *(value.reference for value in self.constants))
        return all(reference() is not None for reference in references)

    def loss(self, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Run the calls, after the `change` to each tensor of the data."""
        given: dict[NotedTensor, Any] = {value: value.reference() for value in self.constants}
        given |= {value: change(old.tensor()).requires_grad_(old.requires_grad) for value, old in self.data.items()}
        loss: torch.Tensor = results_of(self.calls, given, [self.root])[0]
        return loss


class LossRecorder:
    """Makes the recordings of one model. Each may take so many bytes as its `room` says."""

    def __init__(self, weights: Container[int]) -> None:
        self._weights, self.room, self.wanted = weights, 0, 0
        """The last recording took so many bytes, or would have taken at least so many."""
        self._large: dict[int, tuple[Ref[torch.Tensor], int]] = {}
        self._large_before = self._large

    def _begin(self) -> RecordedLoss:
        self._large_before, self._large, self.wanted = self._large, {}, 0
        return RecordedLoss()

    def of_stretch(self, root: NotedTensor, stretch: Stretch) -> RecordedLoss:
        calls = [call for call in calls_behind([root], stretch) if call.is_derived]
        if not 0 < len(calls) <= _MOST_CALLS or not all(call.has_ended for call in calls):
            raise Unrecordable
        recording, values, new = self._begin(), dict[NotedTensor, NotedTensor](), dict[Call | None, Call]()
        preparation = Preparation(stretch)

        def value_for(value: NotedTensor) -> NotedTensor:
            if value not in values and value.call in new:
                values[value] = NotedTensor(_NO_TENSOR, new[value.call], value.position)
            elif value not in values:
                if (tensor := preparation.tensor_of(value)) is None:
                    raise Unrecordable
                values[value] = self._source(recording, tensor)
                if recording.draw is None and (origin := _origin_behind(value)) is not None:
                    recording.draw = _weakened(origin.draw)
            return values[value]

        for call in calls:
            kwargs = {name: _mapped(thing, value_for) for name, thing in call.kwargs.items()}
            twin = new[call] = _call(call.target, _mapped(call.args, value_for), kwargs, call.positions, call.random)
            twin.operands, twin.written = list(map(value_for, call.operands)), tuple(map(value_for, call.written[:1]))
            twin.has_gradients, twin.autocast, twin.kernels = call.has_gradients, call.autocast, call.kernels
            twin.is_unit, twin.was_training, twin.owners = call.is_unit, call.was_training, call.owners
        recording.calls, recording.root = list(new.values()), value_for(root)
        return recording

    def of_jottings(self, jottings: Sequence[Sequence[Any]]) -> RecordedLoss:
        """The last of them has made the loss."""
        if len(jottings) > _MOST_CALLS:
            raise Unrecordable
        recording, made = self._begin(), dict[int, NotedTensor]()
        for function, args, kwargs, positions, random, _, _, result in jottings:
            given, is_unit = (*args, *kwargs.values()) if kwargs else args, type(function) is Ref
            if is_unit or any(map(self._is_derived, given, [made] * len(given))):
                operands: list[NotedTensor] = []
                args = self._jotted(args, recording, made, operands)
                kwargs = {name: self._jotted(arg, recording, made, operands) for name, arg in (kwargs or {}).items()}
                recording.calls.append(call := _call(function, args, kwargs, positions, random))
                call.operands = operands
                if is_unit:
                    call.is_unit, call.was_training, call.owners = True, True, [function]
                for position, part in enumerate(result if type(result) is tuple else [result]):
                    made[id(part)] = recording.root = NotedTensor(_NO_TENSOR, call, position)
        return recording

    def _is_derived(self, thing: Any, made: dict[int, NotedTensor]) -> bool:
        if type(thing) in (tuple, list):
            return any(self._is_derived(part, made) for part in thing)
        return id(thing) in made or getattr(thing, "requires_grad", False)

    def _jotted(self, thing: Any, recording: RecordedLoss, made: dict[int, NotedTensor], operands: list[Any]) -> Any:
        if (kind := type(thing)) in SCALARS:
            return thing
        if kind is tuple or kind is list:
            return kind([self._jotted(part, recording, made, operands) for part in thing])
        if (value := made.get(id(thing))) is None:
            if not isinstance(thing, torch.Tensor):
                raise Unrecordable
            value = self._source(recording, thing)
            if recording.draw is None and (origin := BATCHES.origin_of(thing)) is not None:
                recording.draw = _weakened(origin.draw)
        operands.append(value)
        return value

    def _source(self, recording: RecordedLoss, tensor: torch.Tensor) -> NotedTensor:
        value, size = NotedTensor(tensor), tensor.numel() * tensor.itemsize
        is_constant = id(tensor) in self._weights or isinstance(tensor, nn.Parameter) or not is_plain(tensor)
        if size > _ALWAYS_COPIED and not is_constant:
            self._large[id(tensor)] = mark = value.reference, version_of(tensor)
            before = self._large_before.get(id(tensor))
            is_constant = before is not None and before[0]() is tensor and before[1] == mark[1]
        if is_constant:
            recording.constants.append(value)
            return value
        recording.size = self.wanted = recording.size + size
        if recording.size > self.room:
            raise Unrecordable
        recording.data[value] = HostCopy(tensor, is_small=is_small(recording.size))
        return value


def _mapped(thing: Any, value_for: Callable[[NotedTensor], NotedTensor]) -> Any:
    if (kind := type(thing)) in SCALARS:
        return thing
    if kind is NotedTensor:
        return value_for(thing)
    if kind is Nested:
        return Nested(thing.template, {name: value_for(value) for name, value in thing.values.items()})
    if kind is tuple or kind is list:
        return kind([_mapped(part, value_for) for part in thing])
    return _weak_if_it_may_hold_a_model(thing)


def _call(target: Any, args: Any, kwargs: Any, positions: Any, random: Any) -> Call:
    return Call(target, args, kwargs, [], positions, 0, 0, True, True, random=random, has_ended=True)


def _origin_behind(value: NotedTensor) -> Any:
    for _ in range(8):
        if value.origin is not None or value.call is None or not value.call.operands:
            break
        value = value.call.operands[0]
    return value.origin


def _weakened(draw: Draw) -> Draw:
    """A data set that cannot be referred to weakly is a plain list, and its indices need no unwrapping."""
    dataset = Ref(draw.dataset) if hasattr(draw.dataset, "__weakref__") else None
    return Draw(dataset, draw.indices, default_collate if draw.collate is default_collate else None)


def _weak_if_it_may_hold_a_model(thing: Any) -> Any:
    is_safe = isinstance(thing, type | BuiltinFunctionType | Ref) or not hasattr(thing, "__dict__")
    return thing if is_safe or not type(thing).__weakrefoffset__ else Ref(thing)
