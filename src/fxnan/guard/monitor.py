"""Gather the calls of a step, and have them reviewed once: as `backward()` ends, or the call if none will come."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from fxnan._torch import autograd, frames
from fxnan._torch.distributed import reduces_next_backward
from fxnan.graph.nested import named_tensors
from fxnan.guard import updates, windows
from fxnan.guard.calls import Call
from fxnan.guard.entry import Entry
from fxnan.guard.outside import Outside, is_all_guarded, note_result
from fxnan.guard.policy import Policy
from fxnan.guard.ranks import ALONE, Ranks, replicated
from fxnan.guard.response import Held
from fxnan.guard.review import Review

_KEY = "fxnan_note"  # the nodes of compiled graphs and checkpoints are Python objects
_NO_BACKWARD = frames.BackwardStart([], False, None)


class _Thread:
    """The calls of one thread that no review has read yet."""

    def __init__(self) -> None:
        self.number = threading.get_ident()
        self.kept: dict[object, list[Call]] = {}
        """The last call of each graph and module, for a value that comes from a detached or frozen part; and the
        first, if it wrote to buffers. Any other call lives as long as its autograd node."""
        self.calls: list[weakref.ref[Call]] = []
        self.backward: Callable[[], _Backward | None] = lambda: None
        """The one that is running through its calls."""
        self.held: Held | None = None

    def add(self, call: Call) -> None:
        first = self.kept.get(call.key)
        self.kept[call.key] = [first[0], call] if first and first[0].saved else [call]
        if len(self.calls) % 256 == 255:
            self.calls = [each for each in self.calls if each() is not None]
        self.calls.append(weakref.ref(call))

    def waiting(self) -> list[Call]:
        return list(filter(None, map(operator.call, self.calls)))

    def take(self) -> list[Call]:
        calls = self.waiting()
        self.calls, self.kept = [], {}
        return calls


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


@dataclass(slots=True)
class _Note:
    """What an autograd node carries. On an accelerator, backward runs in another thread than forward."""

    call: Call | None
    thread: _Thread
    outer: "_Backward | None" = None
    """The `backward()` in which a checkpoint ran the call again."""


_local = _Local()
_followed: "weakref.WeakKeyDictionary[nn.Module, Policy]" = weakref.WeakKeyDictionary()


def after_forward(call: Call, node: Node | None) -> None:
    """Review the call now, unless more of its step is still to come."""
    thread = _local.thread
    if autograd.running_backward() >= 0 and (running := autograd.running_node()) is not None:
        return _inside_backward(call, node, getattr(running, _KEY, _Note(None, thread)).thread)
    if call.stack.is_distributed and (module := replicated(call.stack.modules)) is not None:
        call.replicas = module, reduces_next_backward(module)
        _follow(module, call.subject.policy)
    if node is not None:
        call.node, call.awaits_gradient = weakref.ref(node), True
        setattr(node, _KEY, _Note(call, thread))
    elif call.stack.checkpoint is not None:
        setattr(call.stack.checkpoint, _KEY, _Note(None, thread))
    if call.entry is not None:
        call.entry.calls.append(call)
    if node is not None or call.entry is not None or _backward_follows([call], thread):
        return thread.add(call)
    return _review_now([call])


def after_entry(entry: Entry, result: dict[str, torch.Tensor] | None) -> None:
    """A compiled function that is not one graph has returned."""
    thread, (own, *parts) = _local.thread, entry.calls
    after_forward(own, None)
    if result is not None:
        note_result(entry, result)
    waiting = set(thread.waiting())
    if own not in waiting:  # it ran inside a backward()
        return
    own.awaits_gradient = _hear_backward((result or {}).values(), thread, own.subject.policy, call=own)
    calls = [call for call in (own, *parts) if call in waiting]
    if not own.awaits_gradient and not _backward_follows(calls, thread):
        thread.calls = [each for each in thread.calls if (call := each()) is not None and call.entry is not entry]
        for call in calls:
            thread.kept.pop(call.key, None)
        _review_now(calls)


def _backward_follows(calls: Sequence[Call], thread: _Thread) -> bool:
    for call in calls:
        # A frozen part of a replicated model must not raise on its own rank alone.
        if call.has_node or call.stack.checkpoint is not None or (call.replicas and call.replicas[0].training):
            return True
    return torch.is_grad_enabled() and any(call.has_node for call in thread.waiting())


def _review_now(calls: Sequence[Call]) -> None:
    outside = Outside(calls, _NO_BACKWARD, _call_of)
    if sum(call.read() for call in calls) or outside.spoiled():
        Review(calls, calls, outside, calls[0].subject.policy).conclude()


def _inside_backward(call: Call, node: Node | None, thread: _Thread) -> None:
    """A checkpoint runs the call again, or a hook runs it. It belongs to the `backward()` that is running."""
    backward = _running_backward(thread, call.subject.policy)
    if node is None:
        backward.calls.append(call)
    else:
        setattr(node, _KEY, _Note(call, thread, backward))


def _follow(module: nn.Module, policy: Policy) -> None:
    """A rank on which Dynamo has given up, as at its recompile limit, must still answer the others."""
    if module not in _followed:
        module.register_forward_hook(_after_replicated_forward)
    _followed[module] = policy


@autograd.untraced
def _after_replicated_forward(module: nn.Module, args: Any, output: Any) -> None:
    if module in _followed and autograd.running_backward() < 0:
        replicas = module, reduces_next_backward(module)
        _hear_backward(named_tensors(output).values(), _local.thread, _followed[module], replicas=replicas)


def _hear_backward(
    tensors: Iterable[torch.Tensor],
    thread: _Thread,
    policy: Policy,
    *,
    call: Call | None = None,
    replicas: tuple[nn.Module, bool] | None = None,
) -> bool:
    """Have a `backward()` through any of the tensors reviewed, and say whether there can be one."""
    module, reduces = (weakref.ref(replicas[0]), replicas[1]) if replicas else (None, False)

    def on_gradient(gradients: Any) -> None:
        backward = _running_backward(thread, policy)
        if call is not None and call not in backward.calls:
            backward.add(call)
        if module is not None and (alive := module()) is not None:
            backward.replicas.append((alive, reduces))

    nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    for node in nodes:
        node.register_prehook(autograd.untraced(on_gradient))
    return bool(nodes)


def _call_of(node: Node) -> Call | None:
    note: _Note | None = getattr(node, _KEY, None)
    return None if note is None else note.call


def call_of_running_backward() -> Call | None:
    """The call whose backward graph is about to run. The end of this `backward()` will review it."""
    note: _Note | None = getattr(autograd.running_node(), _KEY, None)
    if note is None or (call := note.call) is None:
        return None
    is_nested = note.outer is not None and not note.outer.has_ended
    backward = note.outer if note.outer and is_nested else _running_backward(note.thread, call.subject.policy)
    backward.add(call)
    return call


def _running_backward(thread: _Thread, policy: Policy) -> "_Backward":
    backward, number = thread.backward(), autograd.running_backward()
    if backward is None or backward.number != number:
        backward = _Backward(thread, policy, number)
        thread.backward = weakref.ref(backward)
        if _followed.data:  # type: ignore[attr-defined]
            autograd.after_backward(functools.partial(autograd.after_backward, backward.finish))
        else:
            autograd.after_backward(backward.finish)
    return backward


class _Backward:
    def __init__(self, thread: _Thread, policy: Policy, number: int) -> None:
        self.thread, self.policy, self.number = thread, policy, number
        self.is_retained = autograd.graph_is_retained()
        self.calls: list[Call] = []
        self.replicas: list[tuple[nn.Module, bool]] = []
        """The replicated modules that it runs through, each with whether its gradients are reduced."""
        self.fresh: set[int] = set()
        """The ids of weights that had no gradient yet, so that no step is being accumulated."""
        self.has_ended = False

    def add(self, call: Call) -> None:
        """Gradients are about to flow into the call."""
        self.calls.append(call)
        if call.saved is not None and any(each.is_leaf and each.grad is None for each in call.weights[:1]):
            self.fresh.add(id(call.weights[0]))

    @autograd.untraced
    def finish(self) -> None:
        self.has_ended = True
        calls = counted = self.thread.take()
        if calls != self.calls:
            reached = set(self.calls)
            calls = sorted(reached.union(calls), key=lambda call: call.time)
            counted = [call for call in calls if call in reached or not call.awaits_gradient]
        try:
            start = frames.backward_start(self.thread.number)
            outside = None if is_all_guarded(counted, start) else Outside(counted, start, _call_of)
            needs_review = outside is not None or not windows.is_calm()
            for call in counted:
                if call.saved is not None or call.replicas is not None:
                    self._take_in(call)
                needs_review |= call.read()
            if needs_review or self.replicas:
                review = Review(calls, counted, outside or Outside(counted, start, _call_of), self.policy)
                self._conclude(review, self.replicas if start.accumulates else [])
            else:
                updates.note_healthy(counted, (), ALONE)
        finally:
            for call in counted if not self.is_retained else ():
                call.release()
            self.calls = []

    def _take_in(self, call: Call) -> None:
        if call.saved is not None and call.weights:
            weight = call.weights[0]
            windows.note_start(weight, call.saved, is_fresh=id(weight) in self.fresh)
            self.fresh.discard(id(weight))
        if call.replicas is not None and (call.awaits_gradient or call.stack.checkpoint is not None):
            self.replicas.append(call.replicas)

    def _conclude(self, review: Review, replicas: list[tuple[nn.Module, bool]]) -> None:
        thread = self.thread
        if not replicas:
            review.conclude()
        elif reducing := list(dict.fromkeys(module for module, reduces in replicas if reduces)):
            held, thread.held = thread.held, None
            review.ranks = Ranks(reducing)
            review.conclude(held)
        else:
            thread.held = thread.held or review.hold()
