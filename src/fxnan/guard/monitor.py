"""Gather the calls of a step, read their flags once, and raise."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from torch.autograd.graph import Node

from fxnan._torch import autograd
from fxnan.errors import NonFiniteError
from fxnan.findings import Event
from fxnan.guard.calls import Call, read_flags
from fxnan.guard.events import explain_step
from fxnan.report.text import render_event

_KEY = "fxnan"


@dataclass
class _Thread:
    """The calls of one thread that no check has read yet."""

    calls: "weakref.WeakKeyDictionary[Call, int]" = field(default_factory=weakref.WeakKeyDictionary)
    """In the order in which they ran. A call with gradients lives as long as its autograd node."""
    latest: dict[int, Call] = field(default_factory=dict)
    """Keeps the last call of each graph alive, for a value that comes from a detached or frozen part."""
    without_gradients: "weakref.WeakSet[Call]" = field(default_factory=weakref.WeakSet)
    nodes: "weakref.WeakSet[Node]" = field(default_factory=weakref.WeakSet)


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


_local = _Local()
_backwards: "weakref.WeakValueDictionary[int, _Backward]" = weakref.WeakValueDictionary()


def after_forward(call: Call, node: Node | None, *, more_may_follow: bool, grad_enabled: bool) -> None:
    """Check the call now, unless a backward pass is to be expected; its end checks the whole step."""
    thread = _local.thread
    if node is None and not (grad_enabled and (more_may_follow or thread.nodes)):
        waiting = [each for each in thread.calls if each in thread.without_gradients] if grad_enabled else []
        _forget(thread, waiting)
        _check([*waiting, call], [*waiting, call])
        return
    thread.calls[call] = 0
    thread.latest[id(call.plan)] = call
    if node is None:
        thread.without_gradients.add(call)
    else:
        autograd.notes_on(node)[_KEY] = call, thread  # on CUDA, backward runs in another thread
        thread.nodes.add(node)


def call_of_running_backward() -> Call | None:
    """The call whose backward graph is about to run. The end of this `backward()` will check it."""
    node = autograd.running_node()
    if node is None or _KEY not in autograd.notes_on(node):
        return None
    call, thread = autograd.notes_on(node)[_KEY]
    backward = _backwards.get(autograd.running_backward())
    if backward is None:
        backward = _backwards[autograd.running_backward()] = _Backward(thread, autograd.graph_is_retained())
        autograd.after_backward(backward.finish)
    backward.calls.append(call)
    return call  # type: ignore[no-any-return]


@dataclass
class _Backward:
    thread: _Thread
    retained: bool
    calls: list[Call] = field(default_factory=list)

    def finish(self) -> None:
        thread = self.thread
        calls = list(dict.fromkeys([*thread.calls, *reversed(self.calls)]))
        counted = [call for call in calls if call in self.calls or call in thread.without_gradients]
        _forget(thread, calls)
        thread.nodes.clear()
        try:
            _check(calls, counted)
        finally:
            for call in counted if not self.retained else ():
                call.release()


def _forget(thread: _Thread, calls: Sequence[Call]) -> None:
    for call in calls:
        thread.calls.pop(call, None)
        thread.latest.pop(id(call.plan), None)


def _check(calls: Sequence[Call], counted: Sequence[Call]) -> None:
    read_flags(calls)
    if any(call.raised for call in counted) and (event := explain_step(calls, counted)) is not None:
        fail(event, calls)


def fail(event: Event, calls: Sequence[Call]) -> NoReturn:
    """Put the buffers back as they were before the calls, and raise."""
    for call in reversed(calls):
        call.restore_buffers()
    raise NonFiniteError(render_event(event), event)
