"""The dispatch mode that writes the tape. This runs for every op of a healthy step."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from fxnan._torch import autograd, frames, ops
from fxnan.graph.checks import confine_values, spoiled_if
from fxnan.graph.domains import domains_of
from fxnan.graph.raw import UNINITIALISED
from fxnan.guard.updates import call_closure
from fxnan.ranges.registry import scratch_of
from fxnan.watching.suspects import can_fail, extremes_of
from fxnan.watching.tape import LONGEST_TAPE, Entry, Tape, View, view_of

_MOST_NODES = 64  # that autograd makes between two ops; each thread numbers its own, so more means another thread
_NONE: dict[str, Any] = {}
_BCE = torch.ops.aten.binary_cross_entropy.default


class Listener(Protocol):
    def backward_changed(self, number: int) -> None: ...

    def start_tape(self) -> None: ...


class _Traits:
    """What is the same at every call of an op."""

    def __init__(self, op: Any) -> None:
        name = ops.qualified_name(op)
        # `set_` takes memory that no op made, so the tensor is a source when it is first read.
        # What `detach` gives has the same name on the tape as its operand.
        self.is_ignored = name in ("aten::set", "aten::detach") or name.startswith("profiler::")
        self.run = ops.kernel_of(op)
        self.is_view, self.may_write, self.is_random = ops.is_view(op), ops.may_write(op), ops.is_random(op)
        self.is_blank, self.has_domain, self.scratch = name in UNINITIALISED, bool(domains_of(op)), scratch_of(op)
        # These only move data between ranks, into buffers that are not full yet when they return.
        self.is_transfer = ops.is_collective(op) or name.startswith("fsdp::")
        self.can_fail: dict[torch.dtype | None, bool] = {}


_traits: dict[Any, _Traits] = {}


class Taping(ops.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, listener: Listener, anchor: FrameType | None, *, passes_bce: bool) -> None:
        """`anchor` is the frame that holds the block. With `passes_bce`, a BCE out of range gives NaN."""
        super().__init__()
        self.tape = Tape()
        self.module: nn.Module | None = None
        self.is_paused = False
        self.optimizer_may_run = False
        self.anchor = anchor
        self._listener, self._passes_bce = listener, passes_bce
        self._backward = -1
        self._next_number = autograd.next_sequence_number()
        self._follows_write = False

    @autograd.untraced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and isinstance(op, ops.Op) and any(map(ops.is_wrapper, types)):
            return NotImplemented  # a subclass, such as a sharded tensor, comes back with its plain tensors
        kwargs = kwargs or _NONE
        traits = _traits.get(op) or _traits.setdefault(op, _Traits(op))
        if not self.is_paused and (backward := autograd.running_backward()) != self._backward:
            self._backward = backward
            self._listener.backward_changed(backward)
        if self.is_paused or traits.is_ignored or (self.optimizer_may_run and self._is_optimizers_own()):
            return traits.run(*args, **kwargs)
        if len(self.tape.entries) >= LONGEST_TAPE:
            self._listener.start_tape()

        tape = self.tape
        named = {key: tape.operand(value) for key, value in kwargs.items()} if kwargs else _NONE
        entry = Entry(op, list(map(tape.operand, args)), named, self.positions(sys._getframe().f_back), self.module)
        entry.has_gradients = torch.is_grad_enabled()
        if backward >= 0 and (node := autograd.running_node()) is not None:
            entry.running = autograd.sequence_number(node)
        if (number := autograd.next_sequence_number()) != self._next_number:
            is_same_thread = 0 < number - self._next_number <= _MOST_NODES
            entry.numbers = range(self._next_number if is_same_thread else number - 1, number)
            self._next_number = number
        if self._follows_write:
            entry.is_differentiated = entry.has_gradients and any(getattr(each, "requires_grad", 0) for each in args)
        self._follows_write = traits.may_write
        if traits.may_write:
            self._before_writes(entry, ops.written_tensors(op, args, kwargs), is_backward=backward >= 0)
        if tape.blank and not (traits.is_view or traits.is_blank):
            self._check_blanks(entry, is_filling=traits.is_transfer)
        if traits.is_random:
            entry.rewind = _rewinder(args, kwargs)
        tape.entries.append(entry)

        result = self._run_confined(entry, args, kwargs) if traits.has_domain else traits.run(*args, **kwargs)

        results = tape.result(result)
        entry.results = results if type(results) is list else [results]
        if not (traits.is_view or traits.is_transfer):
            first = entry.results[0] if entry.results else None
            dtype = first.dtype if type(first) is View else None
            if (is_suspect := traits.can_fail.get(dtype)) is None:
                is_suspect = traits.can_fail[dtype] = can_fail(op, args, kwargs, result)
            if is_suspect:
                entry.extremes = extremes_of(result, traits.scratch)
            elif traits.is_blank and type(first) is View and 0 not in first.shape:
                tape.blank[first.memory] = entry
        return result

    def run_opaque(self, op: Callable[..., Any], operands: Sequence[Any], run: Callable[[], Any]) -> Any:
        """Put on the tape a kernel that the dispatcher does not see. A replay cannot run it, so it is checked."""
        if self.is_paused:
            return run()
        entry = Entry(op, self.tape.operand(operands), _NONE, self.positions(sys._getframe()), self.module)
        if (node := autograd.running_node()) is not None:
            entry.running = autograd.sequence_number(node)
        first, result = autograd.next_sequence_number(), run()
        entry.has_gradients, self._next_number = torch.is_grad_enabled(), autograd.next_sequence_number()
        entry.numbers, entry.extremes = range(first, self._next_number), extremes_of(result)
        entry.results = self.tape.result(result if isinstance(result, tuple) else [result])
        self.tape.entries.append(entry)
        return result

    def _run_confined(self, entry: Entry, args: Any, kwargs: Any) -> Any:
        """The CPU's kernel may raise. An accelerator's would assert, so it gets other values, and the tape a note."""
        is_bce = entry.op is _BCE
        if args[domains_of(entry.op)[0].position].is_cpu and not (is_bce and self._passes_bce):
            return entry.op(*args, **kwargs)
        args, refusals = confine_values(entry.op, args)
        self.tape.refusals += ((entry, each) for each in refusals)
        return spoiled_if(entry.op(*args, **kwargs), refusals) if is_bce else entry.op(*args, **kwargs)

    def positions(self, frame: FrameType | None) -> list[frames.Position]:
        """From the frame out to the block, or to the autograd engine."""
        found, anchor, engine = [], self.anchor, frames.ENGINE
        while frame is not None and (code := frame.f_code) is not engine:
            found.append((code, frame.f_lasti))
            frame = None if frame is anchor else frame.f_back
        return found

    def _before_writes(self, entry: Entry, tensors: list[torch.Tensor], *, is_backward: bool) -> None:
        """Backward adds to the gradients, of which a copy would be as large as the model."""
        views = ((view_of(tensor), tensor) for tensor in tensors)
        entry.writes = tuple((view, autograd.version_of(tensor)) for view, tensor in views if view is not None)
        for view, _ in entry.writes:
            self.tape.before_write(view.memory, may_copy=not is_backward)

    def _check_blanks(self, entry: Entry, *, is_filling: bool) -> None:
        """An op reads memory that none has written, so it was filled by a kernel that the dispatcher does not see."""
        for view in entry.operands:
            if (maker := self.tape.blank.pop(view.memory, None)) is not None and view.is_float and not is_filling:
                maker.extremes = extremes_of(view.on(view.memory()))

    def _is_optimizers_own(self) -> bool:
        for frame in frames.outward(sys._getframe()):
            if frame.f_code is call_closure.__code__ or frame.f_code is frames.ENGINE:
                return False
            if frames.is_optimizer_step(frame.f_code):
                return True
        self.optimizer_may_run = autograd.running_backward() >= 0  # which may have a thread of its own
        return False


def _rewinder(args: Any, kwargs: Any) -> Callable[[], Callable[[], None]] | None:
    """The function sets the generator back to where it is now, and gives another that undoes that."""
    generator = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None)
    if generator is None:
        device = kwargs.get("device") or next((each.device for each in args if isinstance(each, torch.Tensor)), None)
        if device is not None and device.type == "meta":
            return None
        if device is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            get = functools.partial(module.get_rng_state, device)
            return functools.partial(_rewind, get, functools.partial(module.set_rng_state, device=device), get())
        generator = torch.default_generator
    return functools.partial(_rewind, generator.get_state, generator.set_state, generator.get_state())


def _rewind(get: Callable[[], Any], put: Callable[[Any], Any], state: Any) -> Callable[[], None]:
    present = get()
    put(state)
    return functools.partial(put, present)
