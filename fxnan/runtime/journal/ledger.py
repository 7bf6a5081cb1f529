"""Turn the arguments and results of calls into noted values, and decide which of them to keep alive."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fxnan._torch import autograd
from fxnan._torch.frames import Position
from fxnan._torch.tensors import has_values
from fxnan._torch.weak import Ref
from fxnan.graph.nested import map_tensors, named_tensors
from fxnan.runtime.journal.batches import BATCHES
from fxnan.runtime.journal.entries import Call, Nested, NotedTensor, Stretch, calls_behind
from fxnan.runtime.state.finite import FiniteCheck
from fxnan.runtime.state.snapshot import CLOCK, is_plain

SCALARS = frozenset({int, float, bool, str, slice, type(None), type(...), torch.dtype, torch.device})
SMALL = 2**22  # bytes that a stretch keeps although no `backward()` would
_IN_ITS_PLACE = torch.empty(0, device="cpu")


class Ledger:
    def __init__(self) -> None:
        super().__init__()
        self.stretch = Stretch()
        self._known = self.stretch.known
        self._backwards = self._spent_below = 0
        """A `backward()` has run through all the autograd nodes whose numbers are below the latter."""

    def known(self, tensor: torch.Tensor) -> NotedTensor | None:
        value = self._known.get(id(tensor))
        return value if value is not None and value.reference() is tensor else None

    def results_among(self, tensors: Sequence[torch.Tensor]) -> list[NotedTensor]:
        return [value for value in map(self.known, tensors) if value is not None and value.call is not None]

    def writers_of(self, tensors: Sequence[torch.Tensor | None]) -> Iterator[Call]:
        """Give the calls of this stretch that wrote to any of the tensors or to a view of one, and the last first."""
        wanted = {id(tensor) for tensor in tensors if tensor is not None}
        for call in reversed(self.stretch.calls):
            target = next(iter(call.written), None)
            while target is not None and id(target.reference()) not in wanted:
                target = next(iter(target.call.operands), None) if target.call else None
            if target is not None:
                yield call

    def _new_call(
        self, function: Any, args: Any, kwargs: Any, positions: list[Position], *, is_unit: bool, has_gradients: bool
    ) -> Call:
        operands: list[NotedTensor] = []
        noted = self._noted(args, operands)
        named = {key: arg if type(arg) in SCALARS else self._noted(arg, operands) for key, arg in kwargs.items()}
        is_derived, oldest, follows_fault = is_unit, self._backwards, False
        for value in operands:
            if value.is_derived and (has_gradients or value.call is not None):
                is_derived = True
                if value.call is not None:
                    oldest, follows_fault = min(oldest, value.call.oldest), follows_fault or value.call.follows_fault
        for value in operands:
            if value.is_weight or (value.is_derived and value.call is not None):
                continue
            if is_derived and has_gradients:
                self._keep(value)
            elif value.kept is None and (is_derived or value.call is None):
                self._keep_values(value, is_needed=is_derived)
        time = next(CLOCK)
        call = Call(function, noted, named, operands, positions, time, oldest, is_derived, has_gradients, is_unit)
        if follows_fault:
            call.follows_fault, call.carries_fault = not is_unit, is_unit and _carries_fault(call, self.stretch)
        self.stretch.calls.append(call)
        return call

    def _noted(self, argument: Any, operands: list[NotedTensor]) -> Any:
        if isinstance(argument, torch.Tensor):
            value = self._known.get(id(argument))
            if value is None or value.reference() is not argument:
                value = self._add_source(argument)
            operands.append(value)
            return value
        if (kind := type(argument)) in SCALARS:
            return argument
        if kind is tuple or kind is list:
            return kind([value if type(value) in SCALARS else self._noted(value, operands) for value in argument])
        if (value := self._known.get(id(argument))) is not None and value.reference() is argument:
            operands.append(value)  # it is a distribution
            return value
        if not (tensors := named_tensors(argument)):
            if torch.is_grad_enabled() or callable(argument) or not hasattr(argument, "__weakref__"):
                return argument
            self.stretch.has_loose_ends = True
            return Ref(argument)  # it may be a cache of keys and values
        values = {name: self._noted(tensor, operands) for name, tensor in tensors.items()}
        return Nested(map_tensors(lambda _, tensor: _IN_ITS_PLACE, argument), values)

    def _add_source(self, tensor: torch.Tensor) -> NotedTensor:
        value = self._known[id(tensor)] = NotedTensor(tensor)
        if isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
            value.is_weight = True
        else:
            value.version, value.origin = autograd.version_of(tensor), BATCHES.origin_of(tensor)
            if value.is_derived and (node := tensor.grad_fn) is not None:
                value.is_derived = autograd.sequence_number(node) >= self._spent_below
        return value

    def _keep(self, value: NotedTensor) -> None:
        """Keep the tensor itself, as autograd most often does until `backward()`."""
        if (tensor := value.reference()) is not None and value.kept is not tensor:
            if value.kept is None:
                value.version = autograd.version_of(tensor)
                self.stretch.kept_bytes += _size(tensor)
            value.kept = tensor

    def _keep_values(self, value: NotedTensor, *, is_needed: bool) -> None:
        """Without gradients, only small data is kept, and the batches that a loader or a wait will soon let go of."""
        if (tensor := value.reference()) is None:
            return None
        if tensor.requires_grad or not is_plain(tensor):
            if tensor.requires_grad and tensor.is_leaf:
                value.is_weight = not torch.is_grad_enabled()
            return self._keep(value) if is_needed and not value.is_weight else None
        size = tensor.untyped_storage().nbytes() + (0 if is_needed else self.stretch.kept_bytes)
        if size <= SMALL or value.origin is not None or (is_needed and not tensor.is_cpu):
            value.kept, value.version = tensor.detach(), autograd.version_of(tensor)
            self.stretch.kept_bytes += _size(tensor)
        else:
            self.stretch.has_loose_ends |= is_needed
        return None

    def _add_result(self, tensor: torch.Tensor, call: Call, position: int) -> NotedTensor | None:
        """A new leaf, such as a weight that is kept outside any module, is a source from here on."""
        if type(tensor) is not torch.Tensor and not has_values(tensor):
            return None
        # A view of a weight that is made without gradients claims to have them, and raises if asked for its node.
        if tensor.requires_grad and (call.has_gradients or autograd.base_of(tensor) is tensor):
            if tensor.grad_fn is None:
                value = self.known(tensor)
                self._known.pop(id(tensor), None)
                if value is not None and value.origin is not None:
                    BATCHES.note(tensor, value.origin)
                return None
            self.stretch.has_gradients = True
        value = self._known[id(tensor)] = NotedTensor(tensor, call, position)
        if tensor.is_floating_point():
            value.is_float = True
            (self.stretch.results if call.is_derived else self.stretch.data).append(value)
        return value


def _carries_fault(unit: Call, stretch: Stretch) -> bool:
    """Tell whether a unit is given what it spoiled itself in an earlier step, as a recurrent cell is."""
    values = [value for value in unit.operands if value.call is not None and value.call.follows_fault]
    spoiled = [values[at] for at in FiniteCheck([value.reference() for value in values]).read()]
    return any(call.function is unit.function for call in calls_behind(spoiled, stretch))


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize


class Hold:
    """Keeps a thing alive until the stretch that has this ends, or the autograd node does."""

    def __init__(self, thing: Any, node: Any = None) -> None:
        self.thing, own = thing, weakref.ref(self)
        if node is not None:
            token = node.metadata.setdefault("fxnan_token", Hold(None))
            self.watch = weakref.ref(token, lambda _: setattr(own() or Hold(None), "thing", None))
