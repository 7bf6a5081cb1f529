"""Note the calls of a thread. This runs on every healthy step, and an error in it never reaches the user's code."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from fxnan._torch import autograd, interception
from fxnan._torch.distributed import reduces_next_backward
from fxnan._torch.interception import Arguments, Keywords, Listener
from fxnan._torch.ops import has_modes, outside_modes
from fxnan.errors import FxnanError, GuardWarning
from fxnan.findings import Event
from fxnan.graph.devices import current_autocast
from fxnan.graph.generators import random_state, torch_random_state
from fxnan.graph.nested import map_tensors, named_tensors
from fxnan.graph.sites import positions_to_caller
from fxnan.runtime.buffers import CLOCK
from fxnan.runtime.journal.entries import LONGEST_STRETCH, Call, Nested, NotedTensor, Stretch, Trait, traits_of
from fxnan.runtime.journal.models import facts_of
from fxnan.runtime.policy import Action
from fxnan.runtime.state import STATE

_SMALL_SOURCES = 2**22  # bytes of data that a stretch keeps before it knows whether a model reads them
_MOST_BACKWARDS = 4  # that a value with a gradient is followed through
_SCALARS = frozenset({int, float, bool, str, slice, type(None), type(...), torch.dtype, torch.device})
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Reader:
    """Whoever acts on what the journal notes. Each method runs unseen by it."""

    def wants_measures(self, call: Call) -> bool:
        """Of the modules inside a unit that is about to run."""
        return False

    def after_unit(self, call: Call, results: Sequence[torch.Tensor]) -> None: ...

    def measure(self, module: nn.Module, args: Arguments, result: Any) -> None: ...

    def after_read(self, call: Call) -> None: ...

    def before_backward(self, roots: list[torch.Tensor]) -> None: ...

    def after_backward(self, roots: list[torch.Tensor]) -> None: ...

    def after_pass(self) -> None:
        """The stretch is ending without a `backward()`."""

    def after_update(self, optimizer: Optimizer) -> None: ...

    def hear(self, event: Event, action: Action, message: str) -> None:
        """Of a fault in this thread, whoever has caught it."""

    def after_backward_alone(self, roots: list[torch.Tensor]) -> None:
        """In place of `after_backward`, once the journal has stepped aside."""


def _safely(
    method: Callable[Concatenate["Journal", Parameters], Result],
) -> Callable[Concatenate["Journal", Parameters], Result | None]:
    @autograd.untraced
    @functools.wraps(method)
    def run(journal: "Journal", /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result | None:
        try:
            if journal.has_failed:
                return None
            if has_modes():  # such as that of `watch`, which is to see the user's ops alone
                with outside_modes():
                    return method(journal, *args, **kwargs)
            return method(journal, *args, **kwargs)
        except (FxnanError, Warning):  # the user's policy at work, or their filter of warnings
            raise
        except Exception as error:
            if journal.is_in_users_code:
                journal.is_in_users_code = False
                raise
            journal.step_aside(error)
            return None

    return run


class Journal(Listener):
    def __init__(self) -> None:
        super().__init__()
        self.reader = Reader()
        self.users = 0
        self.stretch = Stretch()
        self.earlier: tuple[list[NotedTensor], Stretch] | None = None
        """The roots of the last `backward()`, with their stretch."""
        self.scaler: torch.amp.GradScaler | None = None
        """The one that has scaled a loss of this stretch."""
        self.replicas: dict[nn.Module, bool] = {}
        """The DDP and FSDP modules that were called, each with whether `backward()` will reduce its gradients."""
        self.unit: Call | None = None
        """The one that is running."""
        self.has_failed = self.is_in_users_code = False
        self._known: dict[int, NotedTensor] = {}
        self._backwards, self._is_in_backward = 0, False

    def step_aside(self, error: Exception) -> None:
        self.has_failed, self.measures = True, False
        self.clear()
        with contextlib.suppress(GuardWarning):
            warnings.warn(f"fxnan failed, and no longer follows this run: {error!r}", GuardWarning, stacklevel=1)

    def clear(self) -> None:
        self.stretch, self.earlier, self._known = Stretch(), None, {}

    def known(self, tensor: torch.Tensor) -> NotedTensor | None:
        value = self._known.get(id(tensor))
        return value if value is not None and value.reference() is tensor else None

    def writer_of(self, weight: torch.Tensor) -> Call | None:
        """The last call of this stretch that wrote to the weight, or to a view of it."""
        for call in reversed(self.stretch.calls):
            target = next(iter(call.written), None)
            while target is not None and target.reference() is not weight:
                target = next(iter(target.call.operands), None) if target.call else None
            if target is not None:
                return call
        return None

    @autograd.passed_through
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or self.is_inside or (traits := traits_of(function))[0] is Trait.IGNORED:
            return function(*args, **kwargs)
        self.is_inside = True
        try:
            if traits[0] is Trait.MOVES:  # most often it has nothing to do
                if (result := function(*args, **kwargs)) is args[0]:
                    return result
                call = self._before_function(function, args, kwargs, *traits)
            else:
                call = self._before_function(function, args, kwargs, *traits)
                result = function(*args, **kwargs)
            if call is not None:
                self._after_function(call, traits[0], args, kwargs, result)
            return result
        finally:
            self.is_inside = False

    @autograd.passed_through
    def call(self, function: Any, run: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        was_on_top = self.suspend()
        try:
            if (call := self._before_unit(function, args, kwargs)) is not None or self.has_failed:
                result = run(*args, **kwargs)
                if call is not None:
                    self._after_unit(call, result)
                return result
        finally:
            self.unit, self.measures = None, False
            self.resume(was_on_top)
        return run(*args, **kwargs)

    @_safely
    def measure(self, module: nn.Module, args: Arguments, result: Any) -> None:
        self.reader.measure(module, args, result)

    @autograd.passed_through
    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        if self._is_in_backward:  # a reentrant checkpoint's own
            return run()
        tensors = [each for each in roots if isinstance(each, torch.Tensor)]
        was_inside, was_on_top = self.is_inside, self.suspend()
        self._is_in_backward, self.measures = True, False
        try:
            self._before_backward(tensors)
            result = run()
            self.reader.after_backward_alone(tensors) if self.has_failed else self._after_backward(tensors)
            return result
        finally:
            self._is_in_backward, self.scaler = False, None
            self._backwards += 1
            self._turn_over()
            self.resume(was_on_top)
            self.is_inside = was_inside

    @_safely
    def updated(self, optimizer: Optimizer) -> None:
        try:
            self.reader.after_update(optimizer)
        finally:
            if (
                self.stretch.calls and not self.stretch.results and self.unit is None
            ):  # clipping has put the gradients among its sources
                self._turn_over()

    @autograd.passed_through
    def scale(self, scaler: torch.amp.GradScaler, run: Callable[[], Any], outputs: Any) -> Any:
        """A scaled loss stands for the loss itself, since a second run is to go without the scale."""
        with self.suspended():
            self._note_scaled(scaler, outputs, scaled := run())
        return scaled

    @_safely
    def end_pass(self) -> None:
        if self.stretch.results or self.stretch.modules:
            try:
                self.reader.after_pass()
            finally:
                self._turn_over()

    @_safely
    def do(self, work: Callable[[], None]) -> None:
        work()

    @_safely
    def _before_backward(self, roots: list[torch.Tensor]) -> None:
        self.reader.before_backward(roots)

    @_safely
    def _after_backward(self, roots: list[torch.Tensor]) -> None:
        self.reader.after_backward(roots)
        values = list(filter(None, map(self.known, roots)))
        self.earlier = (values, self.stretch) if values and not self.stretch.is_spoiled else self.earlier

    @_safely
    def _turn_over(self) -> None:
        """A value with a gradient may still reach a later `backward()`, as a generator's result does."""
        since = self._backwards - _MOST_BACKWARDS
        self._known = {
            key: each
            for key, each in self._known.items()
            if each.is_float
            and each.call
            and each.call.oldest >= since
            and getattr(each.reference(), "requires_grad", False)
        }
        self.stretch = Stretch()

    @_safely
    def _note_scaled(self, scaler: torch.amp.GradScaler, outputs: Any, scaled: Any) -> None:
        self.scaler = scaler
        for loss, result in zip(named_tensors(outputs).values(), named_tensors(scaled).values(), strict=False):
            if (value := self.known(loss)) is not None:
                self._known[id(result)] = NotedTensor(result, value.call, value.position)

    @_safely
    def _before_function(self, function: Any, args: Any, kwargs: Any, trait: Trait, is_random: bool) -> Call | None:
        if interception.is_tracing():
            return None
        if len(self.stretch.calls) > LONGEST_STRETCH:
            self.end_pass() if self.stretch.results else self._turn_over()
        call = self._new_call(function, args, kwargs, is_unit=False)
        if is_random:
            generator = kwargs.get("generator")
            call.random = torch_random_state() if generator is None else random_state(generator)
        if (trait is Trait.WRITES or kwargs.get("inplace")) and call.operands:
            call.written = self._written(call.operands[0].reference())
        elif isinstance(out := kwargs.get("out"), torch.Tensor):
            call.written = self._written(out)
        return call

    def _written(self, tensor: Any) -> tuple[NotedTensor, ...]:
        return tuple(filter(None, map(self.known, (tensor, autograd.base_of(tensor)))))

    @_safely
    def _after_function(self, call: Call, trait: Trait, args: Any, kwargs: Any, result: Any) -> None:
        call.has_ended = True
        if trait is Trait.READS:
            call.read = result if type(result) in _SCALARS else None
            if call.is_derived:
                self.reader.after_read(call)
        elif call.written:
            target = call.written[0].reference()
            if target is not None:
                self._add_result(target, call, -1)
        elif isinstance(result, torch.Tensor):
            if not args or result is not args[0]:
                value = self._add_result(result, call, 0)
                if trait is Trait.MOVES and value is not None and (origin := call.operands[0].origin) is not None:
                    value.origin = origin
                    STATE.batches.note(result, origin)
        elif isinstance(result, list | tuple):
            for position, tensor in enumerate(named_tensors(result).values()):
                self._add_result(tensor, call, position)

    @_safely
    def _before_unit(self, function: Any, args: Arguments, kwargs: Keywords) -> Call | None:
        if interception.is_tracing():
            return None
        facts = facts_of(function) if isinstance(function, nn.Module) else None
        if facts is not None:
            stretch = self.stretch
            if function in stretch.modules and (stretch.is_full or not stretch.awaits_backward()):
                self._end_pass_before_unit()
            for reference in facts.replicas if torch.is_grad_enabled() else ():
                if (replica := reference()) is not None:
                    self.replicas[replica] = reduces_next_backward(replica)
            if facts.is_open:
                return None
        self.unit = call = self._new_call(function, args, kwargs, is_unit=True)
        call.random = torch_random_state() if facts is None else facts.random_state()
        if facts is not None:
            self.stretch.modules[function] = None
            if (saved := facts.holders.save(function)) is not None:
                self.stretch.saved.append(saved)
                call.saved = saved
        call.numbers = range(number := autograd.next_sequence_number(), number)
        self.measures = facts is not None and not facts.is_compiled and self.reader.wants_measures(call)
        return call

    def _end_pass_before_unit(self) -> None:
        """The data that has been prepared for this call belongs to the next stretch."""
        stretch = self.stretch
        last = max((call.time for call in reversed(stretch.calls) if call.is_derived), default=-1)
        data = {key: each for key, each in self._known.items() if each.call and each.call.time > last}
        self.end_pass()
        self._known |= data
        self.stretch.calls += (call for call in stretch.calls if call.time > last)

    @_safely
    def _after_unit(self, call: Call, result: Any) -> None:
        call.has_ended, call.numbers = True, range(call.numbers.start, autograd.next_sequence_number())
        if call.saved is not None:
            call.saved.note_end()
        tensors = [result] if isinstance(result, torch.Tensor) else list(named_tensors(result).values())
        for position, tensor in enumerate(tensors):
            self._add_result(tensor, call, position)
        if isinstance(call.function, nn.Module):
            facts_of(call.function).note_draws(call.random or {})
        if self.measures:
            self.reader.measure(call.function, (), result)
        self.reader.after_unit(call, tensors)

    def _new_call(self, function: Any, args: Any, kwargs: Any, *, is_unit: bool) -> Call:
        operands: list[NotedTensor] = []
        noted = self._noted(args, operands)
        named = {key: each if type(each) in _SCALARS else self._noted(each, operands) for key, each in kwargs.items()}
        is_derived, oldest, has_gradients = is_unit, self._backwards, torch.is_grad_enabled()
        for value in operands:
            if value.is_derived and (has_gradients or value.call is not None):
                is_derived = True
                if value.call is not None and value.call.oldest < oldest:
                    oldest = value.call.oldest
        for value in operands if is_derived else ():
            if value.kept is None and (value.call is None or not value.is_derived):
                self._keep(value)
        positions = positions_to_caller(sys._getframe(4))
        call = Call(
            function, noted, named, operands, positions, next(CLOCK), oldest, is_derived, has_gradients, is_unit
        )
        if interception.has_autocast():
            call.autocast = current_autocast()
        self.stretch.calls.append(call)
        return call

    def _noted(self, argument: Any, operands: list[NotedTensor]) -> Any:
        if isinstance(argument, torch.Tensor):
            value = self._known.get(id(argument))
            if value is None or value.reference() is not argument:
                value = self._add_source(argument)
            operands.append(value)
            return value
        if (kind := type(argument)) in _SCALARS:
            return argument
        if kind is tuple or kind is list:
            return kind([each if type(each) in _SCALARS else self._noted(each, operands) for each in argument])
        if not (tensors := named_tensors(argument)):
            return argument
        values = {name: self._noted(each, operands) for name, each in tensors.items()}
        return Nested(map_tensors(lambda _, tensor: tensor, argument), values)

    def _add_source(self, tensor: torch.Tensor) -> NotedTensor:
        value = self._known[id(tensor)] = NotedTensor(tensor)
        if isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
            value.kept = tensor
            return value
        value.version = autograd.version_of(tensor)
        value.origin = STATE.batches.origin_of(tensor)
        if value.origin is not None or self.stretch.bytes + _size(tensor) <= _SMALL_SOURCES:
            self._keep(value)
        return value

    def _keep(self, value: NotedTensor) -> None:
        value.kept = tensor = value.reference()
        if tensor is not None:
            value.version = autograd.version_of(tensor)
            self.stretch.bytes += _size(tensor)

    def _add_result(self, tensor: torch.Tensor, call: Call, position: int) -> NotedTensor | None:
        """A new leaf, such as a weight that is kept outside any module, is a source from here on."""
        # A view of a weight that is made without gradients claims to have them, and raises if asked for its node.
        if tensor.requires_grad and (call.has_gradients or autograd.base_of(tensor) is tensor):
            if tensor.grad_fn is None:
                value = self.known(tensor)
                self._known.pop(id(tensor), None)
                if value is not None and value.origin is not None:
                    STATE.batches.note(tensor, value.origin)
                return None
            self.stretch.has_gradients = True
        value = self._known[id(tensor)] = NotedTensor(tensor, call, position)
        if call.is_derived and tensor.is_floating_point():
            value.is_float = True
            self.stretch.results.append(value)
        return value


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize


@contextlib.contextmanager
def journal_for(reader: Callable[[Journal], Reader], *, takes_over: bool = False) -> Iterator[Journal]:
    """This thread's journal, which is started if need be. It keeps the reader that it has, unless this `takes_over`."""
    with contextlib.ExitStack() as exits:
        if is_new := (journal := interception.listener()) is None:
            journal = Journal()
            exits.callback(journal.clear)
            exits.enter_context(interception.listening(journal))
        if is_new or takes_over:
            exits.callback(setattr, journal, "reader", journal.reader)
            journal.reader = reader(journal)
        journal.users += 1
        try:
            yield journal
        finally:
            journal.users -= 1
