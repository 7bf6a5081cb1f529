"""Note the extremes of each op that can fail. Under `watch` they name the line of a fault that cannot be run again."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from fxnan._torch import autograd, flex, ops
from fxnan._torch.frames import ENGINE
from fxnan._torch.interception import is_paused
from fxnan._torch.ops import is_view, outside_modes, qualified_name
from fxnan._torch.tensors import fake_mode
from fxnan.errors import INTERNAL_ERRORS
from fxnan.findings import Site
from fxnan.graph.aliases import tensors_in
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.refusals import demands_of
from fxnan.graph.sites import positions_to_caller
from fxnan.graph.step import Info, Spec, set_info
from fxnan.graph.tensors import dense
from fxnan.ranges.interpreter import interpret
from fxnan.ranges.registry import RULES, scratch_of
from fxnan.ranges.sources import any_finite
from fxnan.ranges.value import Value
from fxnan.runtime.journal.entries import OpNote
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.state.snapshot import is_plain

_MOST_NOTES = 2**16  # in a stretch
_HAS_RISKY_OP: dict[type, bool] = {}
"""It says of each type of autograd node that has run whether any of its ops can fail."""


@contextlib.contextmanager
def noting_risky_ops(journal: Journal, confined: Callable[..., Any]) -> Iterator[None]:
    """Compiled functions run uncompiled meanwhile, since their ops could not be seen.

    An op whose kernel asserts on bad values is left to `confined`.
    """
    journal.op_mode = mode = _RiskyOps(journal, confined)
    with autograd.eager_only, autograd.on_this_thread(), flex.flex_attention_by(partial(_fused, mode)), mode:
        try:
            yield
        finally:
            journal.end_update()
            journal.op_mode = None


@cache
class _OpFacts:
    """Holds what is the same at every call of an op."""

    def __init__(self, op: Any) -> None:
        name = qualified_name(op)
        self.run, self.may_write, self.scratch = ops.kernel_of(op), ops.may_write(op), scratch_of(op)
        self.is_blank, self.may_assert = name in UNINITIALISED, bool(demands_of(op))
        # A transfer between ranks returns buffers that are not full yet.
        self.is_ignored = is_view(op) or ops.is_collective(op) or name.startswith(("fsdp::", "profiler::"))
        self.can_fail: dict[torch.dtype | None, bool] = {}


class _RiskyOps(ops.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, journal: Journal, confined: Callable[..., Any]) -> None:
        super().__init__()
        self._journal, self._confined, self._next_node = journal, confined, autograd.next_sequence_number()
        self._follows_every_node = False

    def in_backward(self, roots: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
        """Most of a step's ops run in backward, in nodes that are known to have nothing to note."""
        return autograd.mode_only_in(
            self, roots, lambda kind: self._follows_every_node or _HAS_RISKY_OP.get(kind, True)
        )

    @autograd.untraced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and isinstance(op, ops.Op) and any(map(ops.is_wrapper, types)):
            # A subclass, such as a sharded tensor, comes back with its plain tensors. A tracer's has none.
            return op(*args, **kwargs or {}) if fake_mode() is not None else NotImplemented
        facts, journal, kwargs = _OpFacts(op), self._journal, kwargs or {}
        if (running := autograd.running_node()) is not None and not autograd.is_foreign(running):
            _HAS_RISKY_OP.setdefault(type(running), False)
        if facts.is_ignored or (is_paused() and journal.reader is not None):
            return facts.run(*args, **kwargs)
        if facts.may_write and journal.unit is not None:
            for snapshot in journal.unit.snapshots:
                for target in ops.written_tensors(op, args, kwargs):
                    snapshot.before_write(target)
        result = self._confined(op, facts.run, args, kwargs) if facts.may_assert else facts.run(*args, **kwargs)
        dtype = getattr(result[0] if type(result) is tuple and result else result, "dtype", None)
        if (is_risky := facts.can_fail.get(dtype)) is None:
            is_risky = facts.can_fail[dtype] = can_fail(op, args, kwargs, result)
        is_unseen = journal.is_blind or (facts.may_write if journal.unit else facts.is_blank and not journal.is_inside)
        if is_risky or is_unseen or autograd.next_sequence_number() != self._next_node:
            self.note(op, result, extremes_of(result, facts.scratch) if is_risky else (), is_unseen=is_unseen)
        return result

    def note(self, op: Any, result: Any, extremes: tuple[torch.Tensor, ...], *, is_unseen: bool = False) -> None:
        journal, running, frame = self._journal, autograd.running_node(), sys._getframe(2)
        nodes: Sequence[int] = range(self._next_node, next_node := autograd.next_sequence_number())
        self._next_node, is_backward = next_node, False
        # With `create_graph` backward makes nodes too, as a checkpoint does when Python runs forward again.
        if running is not None and (not nodes or frame.f_code is ENGINE):
            nodes, is_backward = [autograd.sequence_number(running)], True
            _HAS_RISKY_OP[type(running)] = True
        elif autograd.packs_saved_tensors() or getattr(result, "dtype", None) is torch.float16:
            self._follows_every_node = True  # any op may overflow, or a node runs forward again
        module = None if journal.module is None else weakref.ref(journal.module)
        note = OpNote(op, positions_to_caller(frame), module, journal.running, nodes, is_backward, extremes)
        if is_unseen and isinstance(result, torch.Tensor) and is_plain(result):
            note.memory, note.is_write = (weakref.ref(result.untyped_storage()), result.dtype), bool(journal.unit)
        if len(journal.stretch.notes) < _MOST_NOTES:
            journal.stretch.notes.append(note)


def flex_attention() -> None:
    """This function only lends its name to the note of the fused op."""


def _fused(mode: _RiskyOps, op: Callable[..., Any], *args: Any) -> Any:
    """Keep `flex_attention` one kernel. Op by op, it would hold every score at once."""
    with outside_modes():
        results = flex.run_compiled(op, "inductor" if flex.was_compiled() else "eager", *args)
        mode.note(flex_attention, results[0], extremes_of(results[0]))  # the others are -inf for a closed row
    return results


def can_fail(op: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """Ask the analysis whether the op can make Inf or NaN of finite operands, at any call with results of this dtype.

    Only float16 is taken to overflow, as in the analysis. An op without a rule can always fail.
    """
    name, results = qualified_name(op), list(tensors_in(result))
    has_floats = any(tensor.is_floating_point() or tensor.is_complex() for tensor in results)
    if is_view(op) or name in UNINITIALISED or not has_floats:
        return False
    if (rule := RULES.get(name)) is None or rule.unbounded:
        return True
    if rule.moves:
        return name == "aten::copy" and results[0].dtype == torch.float16
    if results[0].dtype == torch.float16 and not rule.saturates:
        return True
    try:
        with outside_modes():
            return _has_hazard(op, args, kwargs, result, numbers_vary=rule.pointwise)
    except INTERNAL_ERRORS:  # the rule cannot say
        return True


def _has_hazard(op: Any, args: Any, kwargs: Any, result: Any, *, numbers_vary: bool) -> bool:
    graph = fx.Graph()
    sources: dict[fx.Node, Value] = {}

    def described(node: fx.Node, spec: Any) -> fx.Node:
        set_info(node, Info(Site(), "", "forward", spec))
        return node

    def operand(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(operand, value))
        if isinstance(value, torch.Tensor):
            spec = Spec.of(value)
        elif numbers_vary and type(value) in (int, float):
            spec = Spec((), torch.float64)
        else:
            return value
        node = described(graph.placeholder(f"operand_{len(sources)}"), spec)
        sources[node] = any_finite(spec)
        return node

    several = isinstance(result, list | tuple)
    specs = tuple(Spec.of(tensor) if torch.is_tensor(tensor) else None for tensor in (result if several else [result]))
    described(graph.call_function(op, tuple(operand(args)), kwargs), specs if several else specs[0])
    return any(not (hazard.deliberate or hazard.kind.magnitude) for hazard in interpret(graph, sources).hazards)


def extremes_of(result: Any, scratch: Container[int] = ()) -> tuple[torch.Tensor, ...]:
    """Give the least and the greatest element of each dense result but the `scratch`. They are NaN if any is."""
    found: list[torch.Tensor] = []
    for part in tensors_in([tensor for at, tensor in enumerate(result) if at not in scratch] if scratch else result):
        if part.layout is torch.strided and not (part.is_nested or part.is_meta) and part.numel():
            if part.is_complex():
                found += part.abs().aminmax()
            elif part.is_floating_point() and (values := part if part.itemsize > 1 else dense(part)).itemsize > 1:
                found += values.aminmax() if values.is_contiguous() else (values.amin(), values.amax())
    return tuple(found)
