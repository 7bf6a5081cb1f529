"""Note the calls of a thread. This runs on every healthy step, and an error in it never reaches the user's code."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fxnan._torch import autograd, interception
from fxnan._torch.distributed import reduces_next_backward
from fxnan._torch.interception import Arguments, Keywords, Listener, Outside
from fxnan._torch.ops import has_modes, outside_modes
from fxnan._torch.tensors import fake_mode, has_values
from fxnan._torch.weak import Ref
from fxnan.errors import FxnanError
from fxnan.graph.checks import is_overwritten
from fxnan.graph.devices import current_autocast, is_the_users
from fxnan.graph.generators import random_state, torch_random_state
from fxnan.graph.nested import map_tensors, named_tensors
from fxnan.graph.sites import positions_to_caller
from fxnan.runtime.journal.batches import BATCHES
from fxnan.runtime.journal.entries import (
    LONGEST_STRETCH,
    Call,
    Nested,
    NotedTensor,
    Stretch,
    Trait,
    calls_behind,
    traits_of,
)
from fxnan.runtime.journal.models import facts_of, models_of
from fxnan.runtime.journal.notices import notify
from fxnan.runtime.state.finite import FiniteCheck
from fxnan.runtime.state.snapshot import CLOCK, Snapshot

_SMALL_SOURCES = 2**22  # bytes of data that a stretch keeps although no `backward()` would
_MOST_BACKWARDS = 4  # that a value with a gradient is followed through
_SCALARS = frozenset({int, float, bool, str, slice, type(None), type(...), torch.dtype, torch.device})
_IN_ITS_PLACE = torch.empty(0, device="cpu")
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Reader(Protocol):
    """Acts on what the journal notes. The journal does not see what these methods do."""

    wants_measures: Callable[..., bool]
    """It says whether to measure the modules inside a unit that is about to run."""
    measure: Callable[..., None]
    before_unit: Callable[[], None]
    after_unit: Callable[..., None]
    after_read: Callable[..., None]
    after_test: Callable[..., None]
    after_write: Callable[..., None]
    read: Callable[..., Any]
    """It makes a call that gives Python the values of a tensor on a device."""
    has_met_nan: Callable[[], bool]

    def after_gradients(self, roots: Sequence[Any], inputs: Sequence[Any], gradients: Sequence[Any]) -> bool:
        """Hear that `autograd.grad` has returned, and say whether it has ended a step."""

    def settle(self) -> None:
        """Judge what has been left over."""

    def after_pass(self) -> None:
        """Hear that the stretch is ending without a `backward()`."""

    def before_backward(self, roots: list[torch.Tensor], *, is_nested: bool = False) -> None:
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
                if fake_mode() is not None:  # a dry run has no values
                    return None
                with outside_modes():
                    return method(journal, *args, **kwargs)
            return method(journal, *args, **kwargs)
        except (FxnanError, Warning):  # the user's policy at work, or their filter of warnings
            raise
        except Exception as error:
            if is_the_users(error):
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
        self.earlier: Stretch | None = None
        """Under `watch`, the last healthy `backward()` had this stretch."""
        self.walked: set[Any] = set()
        """The running `backward()` goes through these autograd nodes."""
        self.scaler: torch.amp.GradScaler | None = None
        """This one has scaled a loss of the stretch."""
        self.replicas: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        """These DDP and FSDP modules were called. The value says whether `backward()` will reduce the gradients."""
        self.unit: Call | None = None
        self.running: Call | None = None
        """This unit or tensor function is being called."""
        self.is_blind = False
        """A function is running on tensors that have no values to note, as inside `torch.func`."""
        self.around_second_run: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.has_failed = self.is_unsettled = False
        """The latter says that the reader has something to judge before the next model runs."""
        self._known = self.stretch.known
        self._backwards = self._began = 0

    def step_aside(self, error: Exception) -> None:
        self.has_failed, self.measures = True, False
        self.forget()
        notify(f"fxnan failed, and no longer follows this run: {error!r}")

    @contextlib.contextmanager
    def read_by(self, reader: Reader, *, is_lazy: bool = False) -> Iterator[None]:
        """If it `is_lazy`, it hears of tensor functions only once the thread has called a model."""
        self.stop()
        self.reader, self.has_failed = reader, False
        self.start()
        if not is_lazy:
            self.hear_functions()
        try:
            yield
        finally:
            self.end_aftermath()
            self.reader = None
            self.stop()

    def stop(self) -> None:
        super().stop()
        self.forget()
        if self.replicas.data:  # type: ignore[attr-defined]
            self.replicas.clear()

    def forget(self) -> None:
        self.stretch, self.earlier, self.sketched = Stretch(), None, None
        self._known = self.stretch.known

    @contextlib.contextmanager
    def revisiting(self, stretch: Stretch) -> Iterator[None]:
        """Go back to a stretch whose judgement has been put off."""
        present, self.stretch, self._known = self.stretch, stretch, stretch.known
        try:
            yield
        finally:
            self.stretch, self._known = present, present.known

    def resume(self, outside: Outside) -> None:
        super().resume(outside)
        if (
            self.reader is None
            and self.aftermath is None
            and not outside[0]
            and (outside[1] or not self.hears_functions)
        ):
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
        stretch, key = self.stretch, (id(model), model.training, torch.is_grad_enabled())
        if key not in stretch.firsts or stretch.owners[id(model)]() is not model:
            stretch.owners[id(model)], stretch.firsts[key] = Ref(model), facts_of(model).state.snapshot(model)
            stretch.snapshots += filter(None, [stretch.firsts[key]])
        return stretch.firsts[key]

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
                if traits[0] is Trait.READS and call is not None and self.reader is not None and not args[0].is_cpu:
                    result = self.reader.read(function, args, kwargs)
                else:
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
            self.unit, self.running, self.measures, self.has_differentiated = None, None, False, False
            self.resume(outside)
            if not self.hears_functions and self.reader is not None and any(map(_has_weights, self.stretch.models)):
                self.hear_functions()
        return run(*args, **kwargs)

    @autograd.passed_through
    def call_whole(self, function: Any, run: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        outside, is_new = self.suspend(), isinstance(function, type)
        try:
            draws = not is_new and "sample" in function.__name__
            call = self.running = self._before_function(function, args[is_new:], kwargs, Trait.PLAIN, draws)
            first, result = autograd.next_sequence_number(), run(*args, **kwargs)
            if call is not None:
                call.numbers, call.has_ended = range(first, autograd.next_sequence_number()), True
                if not is_new:
                    self._after_function(call, Trait.PLAIN, args, kwargs, result)
                elif call.is_derived:
                    value = self._known[id(args[0])] = NotedTensor(args[0], call)
                    value.is_float = True
            return result
        finally:
            self.running, self.is_blind = None, False
            self.resume(outside)

    def sketch(self, function: Any, models: Sequence[nn.Module], args: Arguments, kwargs: Keywords) -> Call:
        """Keep the least of a call that is one graph, which itself copies what it overwrites. The rest can wait."""
        call = Call(function, args, kwargs, [], [], next(CLOCK), self._backwards, True, torch.is_grad_enabled(), True)
        call.owners, self.sketched = list(map(Ref, models)), (call, None)
        call.snapshots = [kept for model in models if (kept := facts_of(model).state.snapshot(model, copies=False))]
        if interception.has_autocast():
            call.autocast = current_autocast()
        return call

    @_safely
    def catch_up(self) -> None:
        """Note the call that has been sketched. An argument with a gradient is not kept, since it may be large."""
        if self.sketched is not None:
            (call, result), self.sketched, self.stretch = self.sketched, None, Stretch(known=self._known)
            noted = self._new_call(call.function, call.args, call.kwargs, is_unit=True)
            call.args, call.kwargs, call.operands, self.stretch.calls = noted.args, noted.kwargs, noted.operands, [call]
            self.stretch.owners = {id(model): Ref(model) for model in call.models}
            self.stretch.snapshots, call.target = list(call.snapshots), Ref(call.function)
            for value in call.operands:
                value.kept = value.kept if getattr(value.kept, "grad_fn", None) is None else None
            for position, tensor in enumerate(named_tensors(result).values()):
                self._add_result(tensor, call, position)

    @_safely
    def measure(self, module: nn.Module, args: Arguments, result: Any) -> None:
        if self.reader is not None:
            self.reader.measure(module, args, result)

    @autograd.passed_through
    def backward(self, run: Callable[[], Any], roots: Sequence[Any], *, retains: bool) -> Any:
        if self.is_in_backward:
            self.nested_backward(roots)
            return run()
        tensors, reader = [root for root in roots if isinstance(root, torch.Tensor)], self.reader
        outside, self.is_in_backward, self.measures = self.suspend(), True, False
        try:
            if self.aftermath is not None:
                self.end_aftermath()
            if reader is not None:
                self.do(reader.before_backward, tensors)
            with self.op_mode.in_backward(tensors) if self.op_mode else contextlib.nullcontext():
                result = run()
            if reader is not None:
                reader.after_backward(tensors) if self.has_failed else self.do(reader.after_backward, tensors)
            return result
        finally:
            self.is_in_backward, self.scaler, walked, self.walked = False, None, self.walked, set()
            self._backwards += 1
            if not is_overwritten(sys.exception()):  # the stretch will explain that error
                self.turn_over(() if retains else walked)
            self.resume(outside)

    @_safely
    def nested_backward(self, roots: Sequence[Any]) -> None:
        if self.reader is not None:
            self.reader.before_backward([root for root in roots if isinstance(root, torch.Tensor)], is_nested=True)

    @_safely
    def end_aftermath(self) -> None:
        aftermath, self.aftermath = self.aftermath, None
        if aftermath is not None:
            self.do(aftermath.end)

    @_safely
    def note_scaled(self, scaler: torch.amp.GradScaler, outputs: Any, scaled: Any) -> None:
        """A scaled loss stands for the loss itself, since a second run is to go without the scale."""
        self.scaler = scaler
        for loss, result in zip(named_tensors(outputs).values(), named_tensors(scaled).values(), strict=False):
            if (value := self.known(loss)) is not None and value.call is not None:
                self._add_result(result, value.call, value.position)

    @_safely
    def end_pass(self) -> None:
        if self.aftermath is not None:
            self.end_aftermath()
        if self.is_unsettled and self.reader is not None:
            self.reader.settle()
        if self.reader is not None and (self.stretch.results or self.stretch.owners):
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
    def turn_over(self, spent: Container[Any] = ()) -> None:
        """Begin a new stretch. A value with a gradient may still reach a later `backward()`, as a generator's does.

        One whose autograd node is `spent` cannot, and is data from here on. All that a fault has left is followed on.
        """
        since, stretch = self._backwards - _MOST_BACKWARDS, Stretch()
        for call in self.stretch.calls if self.stretch.is_spoiled else ():
            call.follows_fault = True
        for key, value in self._known.items():
            if value.call and value.call.oldest >= since and isinstance(tensor := value.reference(), torch.Tensor):
                if (value.call.follows_fault and value.is_derived) or (tensor.requires_grad and not spent):
                    stretch.known[key] = value
                elif tensor.requires_grad and autograd.base_of(tensor).grad_fn is not None:
                    stretch.known[key] = value if tensor.grad_fn not in spent else NotedTensor(tensor)
                    stretch.known[key].is_derived = stretch.known[key].call is not None
        self.stretch, self._known = stretch, stretch.known

    @_safely
    def _before_function(self, function: Any, args: Any, kwargs: Any, trait: Trait, is_random: bool) -> Call | None:
        if interception.is_tracing():
            self.is_blind = True
            return None
        if self.sketched is not None:
            self.catch_up()
        if len((stretch := self.stretch).calls) > LONGEST_STRETCH or (stretch.is_full and not stretch.owners):
            self.end_pass() if stretch.results and self.reader else self.turn_over()
        call = self._new_call(function, args, kwargs, is_unit=False)
        if is_random:
            generator = kwargs.get("generator")
            call.random = torch_random_state() if generator is None else random_state(generator)
        if (trait is Trait.WRITES or kwargs.get("inplace")) and call.operands:
            call.written = self._written(call.operands[0].reference())
        elif isinstance(out := kwargs.get("out"), torch.Tensor):
            call.written = self._written(out)
        if self.aftermath is not None:
            self.aftermath.before(call)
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
            if self.reader is not None:
                self.reader.after_write(call)
            target = call.written[0].reference()
            if target is not None:
                self._add_result(target, call, -1)
        elif isinstance(result, torch.Tensor):
            if not args or result is not args[0]:
                value = self._add_result(result, call, 0)
                if trait is Trait.MOVES and value is not None and (origin := call.operands[0].origin) is not None:
                    value.origin = origin
                    BATCHES.note(result, origin)
                if call.is_derived and self.reader is not None:
                    self._after_derived(call, trait, result)
                if self.aftermath is not None:
                    self.aftermath.after(call, result)
        elif isinstance(result, list | tuple):
            for position, tensor in enumerate(named_tensors(result).values()):
                self._add_result(tensor, call, position)
            if call.target is torch.autograd.grad and self.reader is not None and not kwargs.get("create_graph"):
                self._after_gradients(self.reader, args[0], args[1], result, retains=bool(kwargs.get("retain_graph")))

    def _after_derived(self, call: Call, trait: Trait, result: torch.Tensor) -> None:
        assert self.reader is not None
        if trait is Trait.TESTS:
            self.reader.after_test(call)
        elif trait is Trait.MOVES and result.is_cpu and not getattr(call.operands[0].reference(), "is_cpu", True):
            self.reader.after_read(call)
        elif self.stretch.has_loose_ends and result.is_cpu and not result.dim() and FiniteCheck([result]).read():
            self.stretch.hold_on()

    def _after_gradients(self, reader: Reader, roots: Any, inputs: Any, gradients: Any, *, retains: bool) -> None:
        has_ended = True
        try:
            has_ended = reader.after_gradients(roots, inputs, gradients)
        finally:
            walked, self.walked = self.walked, set()
            self._backwards += has_ended
            if has_ended and not retains:
                self.turn_over(walked)

    @_safely
    def _before_unit(self, function: Any, args: Arguments, kwargs: Keywords) -> Call | None:
        if interception.is_tracing():
            return None
        if self.sketched is not None:
            self.catch_up()
        if self.aftermath is not None:
            self.end_aftermath()
        if self.reader is not None:
            self.reader.before_unit()
        models, stretch = models_of(function, args, kwargs), self.stretch
        if not models and stretch.is_full:
            self._end_pass_before_unit()
        if facts := facts_of(models[0]) if models else None:
            if id(models[0]) in stretch.owners and (stretch.is_full or self._is_given_up(stretch)):
                self._end_pass_before_unit()
            for reference in facts.replicas if torch.is_grad_enabled() else ():
                if (replica := reference()) is not None:
                    self.replicas[replica] = reduces_next_backward(replica)
            if facts.is_open and function is models[0]:
                return None
        call = self._new_call(function, args, kwargs, is_unit=True)
        call.random = torch_random_state() if facts is None else facts.random_state()
        call.owners, call.snapshots = list(map(Ref, models)), list(filter(None, map(self.keep_state, models)))
        if facts is not None and facts.has_weights:
            call.target = Ref(function)
        if facts is not None and function is models[0]:
            call.was_training = function.training
        call.numbers = range(number := autograd.next_sequence_number(), number)
        if self.reader is not None and facts is not None and function is models[0] and not facts.is_compiled:
            self.measures = self.reader.wants_measures(call)
        return call

    def _is_given_up(self, stretch: Stretch) -> bool:
        """Tell whether no `backward()` is to come. A loop that has read a NaN may have passed over its batch."""
        return not stretch.awaits_backward() or (self.reader is not None and self.reader.has_met_nan())

    def _end_pass_before_unit(self) -> None:
        """The data that has been prepared for this call belongs to the next stretch."""
        stretch = self.stretch
        last = max((call.time for call in reversed(stretch.calls) if call.is_derived), default=-1)
        data = {key: value for key, value in self._known.items() if value.call and value.call.time > last}
        self.end_pass() if self.reader and (stretch.results or stretch.owners) else self.turn_over()
        self.stretch.calls += (call for call in stretch.calls if call.time > last)
        older = (value for call in self.stretch.calls for value in call.operands if value.call)
        if not any(value.call and value.call.time < self._began for value in older):  # or each turn would keep the last
            self._known |= data
        self._began = next(CLOCK)

    @_safely
    def _after_unit(self, call: Call, result: Any) -> None:
        call.has_ended, call.numbers = True, range(call.numbers.start, autograd.next_sequence_number())
        for snapshot in call.snapshots:
            snapshot.note_end()
        tensors = [result] if isinstance(result, torch.Tensor) else list(named_tensors(result).values())
        for position, tensor in enumerate(tensors):
            self._add_result(tensor, call, position)
        if (model := call.owners[0]() if call.owners else None) is not None:
            (facts := facts_of(model)).note_draws(call.random or {})
            if facts.calls == 1 and call.has_gradients:  # it may have been made for this call alone
                nodes = filter(None, (tensor.grad_fn for tensor in tensors))
                self.stretch.holds += (_Hold(call.function, node) for node in list(nodes)[:1])
        if self.reader is not None:
            if self.measures:
                self.reader.measure(call.function, (), result)
            self.reader.after_unit(call, tensors)

    def _new_call(self, function: Any, args: Any, kwargs: Any, *, is_unit: bool) -> Call:
        operands: list[NotedTensor] = []
        noted = self._noted(args, operands)
        named = {key: arg if type(arg) in _SCALARS else self._noted(arg, operands) for key, arg in kwargs.items()}
        is_derived, oldest, has_gradients, follows_fault = is_unit, self._backwards, torch.is_grad_enabled(), False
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
        positions, time = positions_to_caller(sys._getframe(4)), next(CLOCK)
        call = Call(function, noted, named, operands, positions, time, oldest, is_derived, has_gradients, is_unit)
        if follows_fault:
            call.follows_fault, call.carries_fault = not is_unit, is_unit and _carries_fault(call, self.stretch)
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
        if tensor.requires_grad or type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            if tensor.requires_grad and tensor.is_leaf:
                value.is_weight = not torch.is_grad_enabled()
            return self._keep(value) if is_needed and not value.is_weight else None
        size = tensor.untyped_storage().nbytes() + (0 if is_needed else self.stretch.kept_bytes)
        if size <= _SMALL_SOURCES or value.origin is not None or (is_needed and not tensor.is_cpu):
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


class _PerThreadJournal(threading.local):
    def __init__(self) -> None:
        self.journal = Journal()


THIS_THREAD = _PerThreadJournal()
"""Each thread has one journal, whether or not it is listening."""


class _Hold:
    """Keeps a thing alive until the stretch that has this ends, or the autograd node does."""

    def __init__(self, thing: Any, node: Any = None) -> None:
        self.thing, own = thing, weakref.ref(self)
        if node is not None:
            token = node.metadata.setdefault("fxnan_token", _Hold(None))
            self.watch = weakref.ref(token, lambda _: setattr(own() or _Hold(None), "thing", None))


def _carries_fault(unit: Call, stretch: Stretch) -> bool:
    """Tell whether a unit is given what it spoiled itself in an earlier step, as a recurrent cell is."""
    values = [value for value in unit.operands if value.call is not None and value.call.follows_fault]
    spoiled = [values[at] for at in FiniteCheck([value.reference() for value in values]).read()]
    return any(call.function is unit.function for call in calls_behind(spoiled, stretch))


def _has_weights(model: nn.Module) -> bool:
    return facts_of(model).has_weights


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize
