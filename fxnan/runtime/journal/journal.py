"""Note the calls of a thread. This runs on every healthy step, and an error in it never reaches the user's code."""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fxnan._torch import autograd, interception
from fxnan._torch.distributed import reduces_next_backward
from fxnan._torch.interception import Arguments, Keywords, Listener, Outside
from fxnan._torch.ops import has_modes, outside_modes
from fxnan.errors import FxnanError, GuardWarning
from fxnan.graph.checks import is_overwritten
from fxnan.graph.devices import current_autocast
from fxnan.graph.generators import random_state, torch_random_state
from fxnan.graph.nested import map_tensors, named_tensors
from fxnan.graph.sites import positions_to_caller
from fxnan.runtime.journal.batches import BATCHES
from fxnan.runtime.journal.entries import LONGEST_STRETCH, Call, Nested, NotedTensor, Stretch, Trait, traits_of
from fxnan.runtime.journal.models import facts_of, models_of
from fxnan.runtime.state.snapshot import CLOCK, Snapshot

USERS_OWN = "fxnan_users_own"
"""An error with this attribute comes from the user's own code, such as their `on_fault`, and is passed on."""
_SMALL_SOURCES = 2**22  # bytes of data that a stretch keeps before it knows whether a model reads them
_MOST_BACKWARDS = 4  # that a value with a gradient is followed through
_SCALARS = frozenset({int, float, bool, str, slice, type(None), type(...), torch.dtype, torch.device})
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Reader(Protocol):
    """Acts on what the journal notes. The journal does not see what these methods do."""

    wants_measures: Callable[..., bool]
    """It says whether to measure the modules inside a unit that is about to run."""
    measure: Callable[..., None]
    after_unit: Callable[..., None]
    after_read: Callable[..., None]

    def after_pass(self) -> None:
        """Hear that the stretch is ending without a `backward()`."""

    def before_backward(self, roots: list[torch.Tensor], *, is_nested: bool) -> None:
        """A reentrant checkpoint runs a nested `backward()` of its own."""

    def after_backward(self, roots: list[torch.Tensor]) -> None:
        """This is called even after the journal has stepped aside, since other ranks may be waiting."""


def _safely(
    method: Callable[Concatenate["Journal", Parameters], Result],
) -> Callable[Concatenate["Journal", Parameters], Result | None]:
    @autograd.untraced
    @functools.wraps(method)
    def run(journal: "Journal", /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result | None:
        try:
            if journal.has_failed:
                return None
            if has_modes():  # they are to see the user's ops alone
                with outside_modes():
                    return method(journal, *args, **kwargs)
            return method(journal, *args, **kwargs)
        except (FxnanError, Warning):  # the user's policy at work, or their filter of warnings
            raise
        except Exception as error:
            if getattr(error, USERS_OWN, False):
                raise
            journal.step_aside(error)
            return None

    return run


class Journal(Listener):
    def __init__(self) -> None:
        super().__init__()
        self.reader: Reader | None = None
        """Without one the journal serves the guard alone, and stops as soon as no `backward()` can follow."""
        self.stretch = Stretch()
        self.earlier: tuple[list[NotedTensor], Stretch] | None = None
        """The last healthy `backward()` had these roots and this stretch."""
        self.scaler: torch.amp.GradScaler | None = None
        """This one has scaled a loss of the stretch."""
        self.replicas: dict[nn.Module, bool] = {}
        """These DDP and FSDP modules were called. The value says whether `backward()` will reduce the gradients."""
        self.unit: Call | None = None
        self.running: Call | None = None
        """This unit or tensor function is being called."""
        self.is_blind = False
        """A function is running on tensors that have no values to note, as inside `torch.func`."""
        self.around_second_run: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.has_failed = self.is_in_backward = False
        self._known: dict[int, NotedTensor] = {}
        self._backwards = 0

    def step_aside(self, error: Exception) -> None:
        self.has_failed, self.measures = True, False
        self.forget()
        with contextlib.suppress(GuardWarning):
            warnings.warn(f"fxnan failed, and no longer follows this run: {error!r}", GuardWarning, stacklevel=1)

    @contextlib.contextmanager
    def read_by(self, reader: Reader) -> Iterator[None]:
        self.stop()
        self.reader, self.has_failed = reader, False
        self.start()
        self.hear_functions()
        try:
            yield
        finally:
            self.reader = None
            self.stop()

    def stop(self) -> None:
        super().stop()
        self.forget()
        self.replicas = {}

    def forget(self) -> None:
        self.stretch, self.earlier, self._known, self.sketched = Stretch(), None, {}, None

    def resume(self, outside: Outside) -> None:
        super().resume(outside)
        if self.reader is None and not outside[0] and (outside[1] or not self.hears_functions):
            self.catch_up()
            if self.stretch.is_full or not self.stretch.awaits_backward():
                self.stop()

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

    def keep_state(self, model: nn.Module) -> Snapshot | None:
        """Take a snapshot of a model whose code is about to run."""
        self.stretch.models[model] = None
        if (snapshot := facts_of(model).state.snapshot(model)) is not None:
            self.stretch.snapshots.append(snapshot)
        return snapshot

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
                call = self.running = self._before_function(function, args, kwargs, *traits)
                result = function(*args, **kwargs)
            if call is not None:
                self._after_function(call, traits[0], args, kwargs, result)
            return result
        finally:
            self.is_inside, self.is_blind, self.running = False, False, None

    @autograd.passed_through
    def call(self, function: Any, run: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        outside = self.suspend()
        try:
            call = self.unit = self.running = self._before_unit(function, args, kwargs)
            if call is not None or self.has_failed:
                result = run(*args, **kwargs)
                if call is not None:
                    self._after_unit(call, result)
                return result
        finally:
            self.unit, self.running, self.measures = None, None, False
            self.resume(outside)
        return run(*args, **kwargs)

    def sketch(self, function: Any, models: Sequence[nn.Module], args: Arguments, kwargs: Keywords) -> Call:
        """Keep the least of a call that is one graph, which itself copies what it overwrites. The rest can wait."""
        call = Call(function, args, kwargs, [], [], next(CLOCK), self._backwards, True, torch.is_grad_enabled(), True)
        call.models, self.sketched = models, (call, None)
        call.snapshots = [kept for model in models if (kept := facts_of(model).state.snapshot(model, copies=False))]
        if interception.has_autocast():
            call.autocast = current_autocast()
        return call

    @_safely
    def catch_up(self) -> None:
        """Note the call that has been sketched. An argument with a gradient is not kept, since it may be large."""
        if self.sketched is not None:
            (call, result), self.sketched, self.stretch = self.sketched, None, Stretch()
            noted = self._new_call(call.function, call.args, call.kwargs, is_unit=True)
            call.args, call.kwargs, call.operands, self.stretch.calls = noted.args, noted.kwargs, noted.operands, [call]
            self.stretch.models, self.stretch.snapshots = dict.fromkeys(call.models), list(call.snapshots)
            for value in call.operands:
                value.kept = value.kept if getattr(value.kept, "grad_fn", None) is None else None
            for position, tensor in enumerate(named_tensors(result).values()):
                self._add_result(tensor, call, position)

    @_safely
    def measure(self, module: nn.Module, args: Arguments, result: Any) -> None:
        if self.reader is not None:
            self.reader.measure(module, args, result)

    @autograd.passed_through
    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        tensors, reader = [root for root in roots if isinstance(root, torch.Tensor)], self.reader
        outside, is_nested = self.suspend(), self.is_in_backward
        self.is_in_backward, self.measures = True, False
        try:
            if reader is not None:
                self.do(reader.before_backward, tensors, is_nested=is_nested)
            with self.op_mode.in_backward(tensors) if self.op_mode and not is_nested else contextlib.nullcontext():
                result = run()
            if reader is not None and not is_nested:
                reader.after_backward(tensors) if self.has_failed else self.do(reader.after_backward, tensors)
            return result
        finally:
            if not is_nested:
                self.is_in_backward, self.scaler = False, None
                self._backwards += 1
                if not is_overwritten(sys.exception()):  # the stretch will explain that error
                    self.turn_over()
            self.resume(outside)

    @_safely
    def note_scaled(self, scaler: torch.amp.GradScaler, outputs: Any, scaled: Any) -> None:
        """A scaled loss stands for the loss itself, since a second run is to go without the scale."""
        self.scaler = scaler
        for loss, result in zip(named_tensors(outputs).values(), named_tensors(scaled).values(), strict=False):
            if (value := self.known(loss)) is not None and value.call is not None:
                self._add_result(result, value.call, value.position)

    @_safely
    def end_pass(self) -> None:
        if self.reader is not None and (self.stretch.results or self.stretch.models):
            try:
                self.reader.after_pass()
            finally:
                self.turn_over()

    @_safely
    def do(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Do some work of fxnan's own. If it fails, the journal steps aside and the run goes on."""
        if self.is_inside:
            return work(*args, **kwargs)
        outside = self.suspend()
        try:
            return work(*args, **kwargs)
        finally:
            self.resume(outside)

    @_safely
    def turn_over(self) -> None:
        """A value with a gradient may still reach a later `backward()`, as a generator's result does."""
        since = self._backwards - _MOST_BACKWARDS
        recent = ((key, value) for key, value in self._known.items() if value.call and value.call.oldest >= since)
        self._known = {key: value for key, value in recent if getattr(value.reference(), "requires_grad", False)}
        self.stretch = Stretch()

    @_safely
    def _before_function(self, function: Any, args: Any, kwargs: Any, trait: Trait, is_random: bool) -> Call | None:
        if interception.is_tracing():
            self.is_blind = True
            return None
        if self.sketched is not None:
            self.catch_up()
        if len(self.stretch.calls) > LONGEST_STRETCH:
            self.end_pass() if self.stretch.results and self.reader else self.turn_over()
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
            if call.is_derived and self.reader is not None:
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
                    BATCHES.note(result, origin)
        elif isinstance(result, list | tuple):
            for position, tensor in enumerate(named_tensors(result).values()):
                self._add_result(tensor, call, position)

    @_safely
    def _before_unit(self, function: Any, args: Arguments, kwargs: Keywords) -> Call | None:
        if interception.is_tracing():
            return None
        if self.sketched is not None:
            self.catch_up()
        models = models_of(function, args, kwargs)
        if facts := facts_of(models[0]) if models else None:
            stretch = self.stretch
            if models[0] in stretch.models and (stretch.is_full or not stretch.awaits_backward()):
                self._end_pass_before_unit()
            for reference in facts.replicas if torch.is_grad_enabled() else ():
                if (replica := reference()) is not None:
                    self.replicas[replica] = reduces_next_backward(replica)
            if facts.is_open and function is models[0]:
                return None
        call = self._new_call(function, args, kwargs, is_unit=True)
        call.random = torch_random_state() if facts is None else facts.random_state()
        call.models, call.snapshots = models, list(filter(None, map(self.keep_state, models)))
        call.numbers = range(number := autograd.next_sequence_number(), number)
        if self.reader is not None and facts is not None and function is models[0] and not facts.is_compiled:
            self.measures = self.reader.wants_measures(call)
        return call

    def _end_pass_before_unit(self) -> None:
        """The data that has been prepared for this call belongs to the next stretch."""
        stretch = self.stretch
        last = max((call.time for call in reversed(stretch.calls) if call.is_derived), default=-1)
        data = {key: value for key, value in self._known.items() if value.call and value.call.time > last}
        self.end_pass() if self.reader else self.turn_over()
        self._known |= data
        self.stretch.calls += (call for call in stretch.calls if call.time > last)

    @_safely
    def _after_unit(self, call: Call, result: Any) -> None:
        call.has_ended, call.numbers = True, range(call.numbers.start, autograd.next_sequence_number())
        for snapshot in call.snapshots:
            snapshot.note_end()
        tensors = [result] if isinstance(result, torch.Tensor) else list(named_tensors(result).values())
        for position, tensor in enumerate(tensors):
            self._add_result(tensor, call, position)
        if call.models:
            facts_of(call.models[0]).note_draws(call.random or {})
        if self.reader is not None:
            if self.measures:
                self.reader.measure(call.function, (), result)
            self.reader.after_unit(call, tensors)

    def _new_call(self, function: Any, args: Any, kwargs: Any, *, is_unit: bool) -> Call:
        operands: list[NotedTensor] = []
        noted = self._noted(args, operands)
        named = {key: arg if type(arg) in _SCALARS else self._noted(arg, operands) for key, arg in kwargs.items()}
        is_derived, oldest, has_gradients = is_unit, self._backwards, torch.is_grad_enabled()
        for value in operands:
            if value.is_derived and (has_gradients or value.call is not None):
                is_derived = True
                if value.call is not None and value.call.oldest < oldest:
                    oldest = value.call.oldest
        for value in operands if is_derived else ():
            if value.kept is None and (value.call is None or not value.is_derived):
                self._keep(value)
        positions, time = positions_to_caller(sys._getframe(4)), next(CLOCK)
        call = Call(function, noted, named, operands, positions, time, oldest, is_derived, has_gradients, is_unit)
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
            return kind([value if type(value) in _SCALARS else self._noted(value, operands) for value in argument])
        if not (tensors := named_tensors(argument)):
            return argument
        values = {name: self._noted(tensor, operands) for name, tensor in tensors.items()}
        return Nested(map_tensors(lambda _, tensor: tensor, argument), values)

    def _add_source(self, tensor: torch.Tensor) -> NotedTensor:
        value = self._known[id(tensor)] = NotedTensor(tensor)
        if isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
            value.kept = tensor
            return value
        value.version = autograd.version_of(tensor)
        value.origin = BATCHES.origin_of(tensor)
        if value.origin is not None or self.stretch.kept_bytes + _size(tensor) <= _SMALL_SOURCES:
            self._keep(value)
        return value

    def _keep(self, value: NotedTensor) -> None:
        if (tensor := value.reference()) is not None:
            value.kept, value.version = tensor, autograd.version_of(tensor)
            self.stretch.kept_bytes += _size(tensor)

    def _add_result(self, tensor: torch.Tensor, call: Call, position: int) -> NotedTensor | None:
        """A new leaf, such as a weight that is kept outside any module, is a source from here on."""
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


class _PerThreadJournal(threading.local):
    def __init__(self) -> None:
        self.journal = Journal()


THIS_THREAD = _PerThreadJournal()
"""Each thread has one journal, whether or not it is listening."""


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize
