"""The dispatch mode that writes the tape. This runs for every op of a healthy step."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import nn

from fxnan._torch import autograd, flex, frames, ops
from fxnan._torch.ops import outside_modes
from fxnan.graph.checks import confine_values, spoiled_if
from fxnan.graph.generators import random_state
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.refusals import demands_of
from fxnan.ranges.registry import scratch_of
from fxnan.runtime.eager.suspects import can_fail, extremes_of
from fxnan.runtime.eager.tape import LONGEST_TAPE, Tape, TapedOp, View, view_of
from fxnan.runtime.updates import call_closure

_MOST_NODES = 64  # that autograd makes between two ops; each thread numbers its own, so more means another thread
_NONE: dict[str, Any] = {}
_BCE = torch.ops.aten.binary_cross_entropy.default


@cache
class _Traits:
    """What is the same at every call of an op."""

    def __init__(self, op: Any) -> None:
        name = ops.qualified_name(op)
        # `set_` takes memory that no op made, so the tensor is a source when it is first read.
        # What `detach` gives has the same name on the tape as its operand.
        self.is_ignored = name in ("aten::set", "aten::detach") or name.startswith("profiler::")
        self.run = ops.kernel_of(op)
        self.is_view, self.may_write, self.is_random = ops.is_view(op), ops.may_write(op), ops.is_random(op)
        self.is_blank, self.has_demands, self.scratch = name in UNINITIALISED, bool(demands_of(op)), scratch_of(op)
        # These only move data between ranks, into buffers that are not full yet when they return.
        self.is_transfer = ops.is_collective(op) or name.startswith("fsdp::")
        self.can_fail: dict[torch.dtype | None, bool] = {}


class Taping(ops.DispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        on_backward: Callable[[int], None],
        on_full: Callable[[], None],
        anchor: FrameType | None,
        *,
        passes_bce: bool,
    ) -> None:
        """`on_backward` hears the number of each `backward()` as it starts, or -1, and `on_full` that the tape is full.

        `anchor` is the frame that holds the block. With `passes_bce`, a BCE out of range gives NaN.
        """
        super().__init__()
        self.tape = Tape()
        self.module: nn.Module | None = None
        self.is_paused = False
        self.optimizer_may_run = False
        self.anchor = anchor
        self._on_backward, self._on_full, self._passes_bce = on_backward, on_full, passes_bce
        self._backward = -1
        self._next_number = autograd.next_sequence_number()
        self._follows_write = False

    @autograd.untraced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and isinstance(op, ops.Op) and any(map(ops.is_wrapper, types)):
            return NotImplemented  # a subclass, such as a sharded tensor, comes back with its plain tensors
        kwargs = kwargs or _NONE
        traits = _Traits(op)
        if not self.is_paused and (backward := autograd.running_backward()) != self._backward:
            self._backward = backward
            self._on_backward(backward)
        if self.is_paused or traits.is_ignored or (self.optimizer_may_run and self._is_optimizers_own()):
            return traits.run(*args, **kwargs)
        if len(self.tape.entries) >= LONGEST_TAPE:
            self._on_full()

        tape = self.tape
        named = {key: tape.operand(value) for key, value in kwargs.items()} if kwargs else _NONE
        entry = TapedOp(op, list(map(tape.operand, args)), named, self.positions(sys._getframe().f_back), self.module)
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
            entry.random = random_state(_generator_of(args, kwargs))
        tape.entries.append(entry)

        result = self._run_confined(entry, args, kwargs) if traits.has_demands else traits.run(*args, **kwargs)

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
        entry = TapedOp(op, self.tape.operand(operands), _NONE, self.positions(sys._getframe()), self.module)
        if (node := autograd.running_node()) is not None:
            entry.running = autograd.sequence_number(node)
        first, result = autograd.next_sequence_number(), run()
        entry.has_gradients, self._next_number = torch.is_grad_enabled(), autograd.next_sequence_number()
        entry.numbers, entry.extremes = range(first, self._next_number), extremes_of(result)
        entry.results = self.tape.result(result if isinstance(result, tuple) else [result])
        self.tape.entries.append(entry)
        return result

    def _run_confined(self, entry: TapedOp, args: Any, kwargs: Any) -> Any:
        """The CPU's kernel may raise. An accelerator's would assert, so it gets other values, and the tape a note."""
        is_bce = entry.op is _BCE
        if args[demands_of(entry.op)[0].domain.operand].is_cpu and not (is_bce and self._passes_bce):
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

    def _before_writes(self, entry: TapedOp, tensors: list[torch.Tensor], *, is_backward: bool) -> None:
        """Backward adds to the gradients, of which a copy would be as large as the model."""
        views = ((view_of(tensor), tensor) for tensor in tensors)
        entry.writes = tuple((view, autograd.version_of(tensor)) for view, tensor in views if view is not None)
        for view, _ in entry.writes:
            self.tape.before_write(view.memory, may_copy=not is_backward)

    def _check_blanks(self, entry: TapedOp, *, is_filling: bool) -> None:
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


def _generator_of(args: Any, kwargs: Any) -> Any:
    """The one from which a random op draws."""
    generator = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None)
    device = kwargs.get("device") or next((each.device for each in args if isinstance(each, torch.Tensor)), None)
    return generator or ("cpu" if device is None or device.type in ("cpu", "meta") else str(device))


def flex_attention() -> None:
    """Names the op on the tape."""


def taped_flex_attention(mode: Taping, fused: Any, *args: Any) -> Any:
    """Keep it one kernel, and one op each way on the tape. Op by op, it would hold every score at once."""

    def taped(operands: Any, run: Callable[[], Any]) -> Any:
        with outside_modes():
            return mode.run_opaque(flex_attention, operands, run)

    backend, results = "inductor" if flex.was_compiled() else "eager", []

    def forward() -> torch.Tensor:
        """Only the first result is checked: the others are -inf for a row that the mask closes."""
        results.extend(flex.run_compiled(fused, backend, *args))
        return results[0]  # type: ignore[no-any-return]

    def backward(gradients: Any, incoming: Any) -> None:
        taped(incoming[:1], lambda: gradients)

    if (node := taped(args[:3], forward).grad_fn) is not None:
        node.register_hook(backward)
    return tuple(results)
