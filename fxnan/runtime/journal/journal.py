"""Note the calls of a thread. This runs on every healthy step, and an error in it never reaches the user's code."""

import cmath
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fxnan._torch import autograd, interception
from fxnan._torch.distributed import reduces_next_backward
from fxnan._torch.interception import Arguments, Keywords
from fxnan._torch.ops import has_modes, outside_modes
from fxnan._torch.tensors import fake_mode
from fxnan._torch.weak import Ref
from fxnan.errors import FxnanError
from fxnan.graph.checks import is_overwritten
from fxnan.graph.devices import current_autocast, is_the_users
from fxnan.graph.generators import random_state, torch_random_state
from fxnan.graph.nested import named_tensors
from fxnan.graph.sites import positions_to_caller
from fxnan.runtime.journal.batches import BATCHES
from fxnan.runtime.journal.entries import (
    LONGEST_STRETCH,
    MIXING,
    Call,
    NotedTensor,
    Stretch,
    Trait,
    name_of,
    traits_of,
)
from fxnan.runtime.journal.jottings import FLAT, Jotter
from fxnan.runtime.journal.ledger import SCALARS, Hold
from fxnan.runtime.journal.models import facts_of, models_of
from fxnan.runtime.journal.notices import notify
from fxnan.runtime.journal.reader import Reader
from fxnan.runtime.state.finite import FiniteCheck
from fxnan.runtime.state.snapshot import CLOCK, Snapshot

_MOST_BACKWARDS = 4  # that a value with a gradient is followed through
_NUMBERS = {torch.Tensor.item, torch.Tensor.__float__, torch.Tensor.__int__, torch.Tensor.__bool__}
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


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


class Journal(Jotter):
    def __init__(self) -> None:
        super().__init__()
        self.reader: Reader | None
        """Without one the journal serves the guard alone, and stops as soon as no `backward()` can follow."""
        self.earlier: Stretch | None = None
        """Under `watch`, the last healthy `backward()` had this stretch."""
        self.walked: set[Any] = set()
        """The running `backward()` goes through these autograd nodes."""
        self.scaler: torch.amp.GradScaler | None = None
        """This one has scaled a loss of the stretch."""
        self.replicas: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        """These DDP and FSDP modules were called. The value says whether `backward()` will reduce the gradients."""
        self.running: Call | None = None
        """This unit or tensor function is being called."""
        self.is_blind = False
        """A function is running on tensors that have no values to note, as inside `torch.func`."""
        self.around_second_run: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.has_failed = self.is_unsettled = False
        """The latter says that the reader has something to judge before the next model runs."""
        self.keeps_numbers = False
        """The single numbers that calls give are kept to the end of the stretch, to find one that overflows."""
        self._began = 0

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
        self._known, self.jottings, self.plain_models = self.stretch.known, [], {}

    @contextlib.contextmanager
    def revisiting(self, stretch: Stretch) -> Iterator[None]:
        """Go back to a stretch whose judgement has been put off."""
        present, self.stretch, self._known = self.stretch, stretch, stretch.known
        try:
            yield
        finally:
            self.stretch, self._known = present, present.known

    def stop_if_done(self) -> None:
        self.catch_up()
        if self.stretch.is_full or not (self.stretch.awaits_backward() or self.stretch.follows_fault):
            self.stop()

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
        if is_dynamo_compiling() or self.is_inside:
            return function(*args, **kwargs)
        if (traits := traits_of(function))[0] is Trait.IGNORED:
            if function is torch.Tensor.dim:
                self.hide_from_fast_path(sys._getframe(1))
            return function(*args, **kwargs)
        self.is_inside = True
        try:
            if traits[0] is Trait.MOVES:  # most often it has nothing to do
                if (result := function(*args, **kwargs)) is args[0]:
                    return result
                call = self._before_function(function, args, kwargs, *traits)
            elif self.jottings and traits[0] is Trait.PLAIN and self._jot(function, args, kwargs, draws=traits[1]):
                return self._jot_result(function(*args, **kwargs))
            elif self.jottings and function in _NUMBERS and type(args[0]) is torch.Tensor and args[0].is_cpu:
                if cmath.isfinite(result := function(*args, **kwargs)):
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
            is_plain = id(function) in self.plain_models and (self.jottings or not self.stretch.results)
            reference = self.plain_models[id(function)] if is_plain and function.training else None
            if reference is not None and self._jot(reference, args, kwargs, draws=self._draws):
                return self._jot_result(run(*args, **kwargs))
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
            if self.jottings and self._jot(function, args[is_new:], kwargs, draws=draws, is_method=not is_new):
                result = run(*args, **kwargs)
                self._jot_result(args[0] if is_new else result)
                return result
            call = self.running = self._before_function(function, args[is_new:], kwargs, Trait.PLAIN, draws)
            first, result = autograd.next_sequence_number(), run(*args, **kwargs)
            if call is not None:
                call.numbers = range(first, autograd.next_sequence_number())
                self._after_function(call, Trait.PLAIN, args[is_new:], kwargs, args[0] if is_new else result)
            return result
        finally:
            self.running, self.is_blind = None, False
            self.resume(outside)

    def _note_jottings(self) -> None:
        jottings, self.jottings = self.jottings, []
        for function, args, kwargs, positions, random, first, *ending in jottings:
            is_unit = type(function) is Ref
            call = self._new_call(function, args, kwargs or {}, positions, is_unit=is_unit, has_gradients=True)
            call.random = random
            if is_unit:
                call.owners, call.was_training, self.stretch.owners[id(function())] = [function], True, function
                call.snapshots = list(filter(None, [self.stretch.firsts.get((id(function()), True, True))]))
            if is_unit or isinstance(function, type) or (args[:1] and type(args[0]) not in FLAT):
                call.numbers = range(first, ending[0] if ending else first)
            if ending and is_unit:
                self._add_results(call, ending[1])
            elif ending:
                self._after_function(call, Trait.PLAIN, args, kwargs or {}, ending[1])
            elif is_unit and self.module is not None:
                self.unit = self.running = call

    def _note(self, function: Any, args: Any, kwargs: Any, *, is_unit: bool) -> Call:
        positions, has_gradients = positions_to_caller(sys._getframe(4)), torch.is_grad_enabled()
        call = self._new_call(function, args, kwargs, positions, is_unit=is_unit, has_gradients=has_gradients)
        if interception.has_autocast():
            call.autocast = current_autocast()
        return call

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
        """Note what has been jotted down or sketched. Of the latter no argument with a gradient is kept."""
        if self.jottings:
            self.do(self._note_jottings)
        if self.sketched is not None:
            (call, result), self.sketched, self.stretch = self.sketched, None, Stretch(known=self._known)
            noted = self._note(call.function, call.args, call.kwargs, is_unit=True)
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
    def routine_backward(self, root: torch.Tensor, backward: Callable[[torch.Tensor], None]) -> bool:
        if self.is_inside or self.jottings[-1][-1] is not root or (reader := self.reader) is None:
            return False
        outside = self.suspend()
        try:
            if not reader.before_routine(root, self.jottings[-1][3]):
                return False
            self.is_in_backward = True
            try:
                backward(root)
                self.do(reader.after_routine, root)
            finally:
                self.is_in_backward = False
                self._backwards, walked, self.walked = self._backwards + 1, self.walked, set()
                is_spent = self.jottings or not (walked or self.stretch.is_spoiled)  # its graph was not walked
                if is_spent and sys.exception() is None:
                    self.stretch, self.jottings, self._spent_below = Stretch(), [], autograd.next_sequence_number()
                    self._known = self.stretch.known
                elif not self.jottings:
                    self.turn_over(walked)
            return True
        finally:
            self.resume(outside)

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
            if self.jottings:
                self.catch_up()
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
                is_healthy = not self.stretch.is_spoiled
                self.turn_over(() if retains else walked)
                self.stretch.follows_fault &= not is_healthy
            self.resume(outside)

    @_safely
    def nested_backward(self, roots: Sequence[Any]) -> None:
        if self.reader is not None:
            self.plain_models = {}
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
        self.catch_up()
        for loss, result in zip(named_tensors(outputs).values(), named_tensors(scaled).values(), strict=False):
            if (value := self.known(loss)) is not None and value.call is not None:
                self._add_result(result, value.call, value.position)

    def before_batch(self) -> None:
        if self.jottings or self.stretch.calls or self.is_unsettled or self.aftermath is not None:
            self.end_pass()

    @_safely
    def end_pass(self) -> None:
        if self.jottings:
            self.catch_up()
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
                    stretch.follows_fault |= value.call.follows_fault
                elif tensor.requires_grad and autograd.base_of(tensor).grad_fn is not None:
                    stretch.known[key] = value if tensor.grad_fn not in spent else NotedTensor(tensor)
                    stretch.known[key].is_derived = stretch.known[key].call is not None
        self.stretch, self._known, self.jottings = stretch, stretch.known, []

    @_safely
    def _before_function(self, function: Any, args: Any, kwargs: Any, trait: Trait, is_random: bool) -> Call | None:
        if interception.is_tracing():
            self.is_blind = True
            return None
        if self.sketched is not None or self.jottings:
            self.catch_up()
        if len((stretch := self.stretch).calls) > LONGEST_STRETCH or (stretch.is_full and not stretch.owners):
            self.end_pass() if stretch.results and self.reader else self.turn_over()
        call = self._note(function, args, kwargs, is_unit=False)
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
            call.read = result if type(result) in SCALARS else None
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
                if self.keeps_numbers and not result.dim():
                    self.stretch.holds.append(result)
                if trait is Trait.MOVES and value is not None and (origin := call.operands[0].origin) is not None:
                    value.origin = origin
                    BATCHES.note(result, origin)
                if call.is_derived and self.reader is not None:
                    self._after_derived(call, trait, result)
                if not result.requires_grad and name_of(call.target) in MIXING:
                    if self.reader is not None:
                        self.reader.after_mixing(call, result)
                    if self.aftermath is not None:
                        self.aftermath.after(call, result)
        elif isinstance(call.target, type):
            if call.is_derived:
                value = self._known[id(result)] = NotedTensor(result, call)
                value.is_float = True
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
        if self.sketched is not None or self.jottings:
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
        call = self._note(function, args, kwargs, is_unit=True)
        call.random = torch_random_state() if facts is None else facts.random_state()
        call.kernels = interception.kernel_choice()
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

    def _add_results(self, call: Call, result: Any) -> list[torch.Tensor]:
        call.has_ended, tensors = True, list(named_tensors(result).values())
        for position, tensor in enumerate(tensors):
            self._add_result(tensor, call, position)
        return tensors

    @_safely
    def _after_unit(self, call: Call, result: Any) -> None:
        call.numbers = range(call.numbers.start, autograd.next_sequence_number())
        for snapshot in call.snapshots:
            snapshot.note_end()
        tensors = self._add_results(call, result)
        if (model := call.owners[0]() if call.owners else None) is not None:
            (facts := facts_of(model)).note_draws(call.random or {})
            if facts.calls == 1 and call.has_gradients:  # it may have been made for this call alone
                nodes = filter(None, (tensor.grad_fn for tensor in tensors))
                self.stretch.holds += (Hold(call.function, node) for node in list(nodes)[:1])
        if self.reader is not None:
            if self.measures:
                self.reader.measure(call.function, (), result)
            self.reader.after_unit(call, tensors)


class _PerThreadJournal(threading.local):
    def __init__(self) -> None:
        self.journal = Journal()


THIS_THREAD = _PerThreadJournal()
"""Each thread has one journal, whether or not it is listening."""


def _has_weights(model: nn.Module) -> bool:
    return facts_of(model).has_weights
