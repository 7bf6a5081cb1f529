"""Keep a second run from leaving a trace outside the model: in its arguments, its hooks' lists or a global."""

import contextlib
import io
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
import wrapt
from torch import nn

from fxnan._torch.modules import hooks_of
from fxnan.graph.holdings import LONGEST, is_in_a_library, is_users, restorer
from fxnan.graph.variables import Slot, variables_of

Added = list[tuple[list[Any], list[Any]]]
_DEPTH = 4
_LEFT_ALONE = (int, float, str, bytes, type(None), type, ModuleType, torch.Tensor, nn.Module)


@contextlib.contextmanager
def leaving_alone(modules: Iterable[nn.Module], functions: Iterable[Any], arguments: Iterable[Any]) -> Iterator[Added]:
    """Put back afterwards what the modules' code and hooks, the functions and the arguments can reach.

    The block's value then has each list to which it has added again what stood at its end, with those first items.
    """
    modules, lists, added = list(modules), list[list[Any]](), Added()
    methods = (method for kind in set(map(type, modules)) if is_users(kind) for method in vars(kind).values())
    hooks = [hook for module in modules for hook in hooks_of(module)]
    owners = (getattr(hook, "__self__", hook) for hook in hooks)
    with contextlib.ExitStack() as undo:
        for action in _restorers((*methods, *functions, *hooks), (*arguments, *owners), lists):
            undo.callback(action)
        lengths = list(map(len, lists))
        yield added
        for items, length in zip(lists, lengths, strict=True):
            first, again = items[max(2 * length - len(items), 0) : length], items[length:]
            if again and len(first) == len(again) and all(map(_is_repeated, first, again)):
                added.append((items, first))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """After `catch_warnings`, Python would show again each warning that it has shown once."""
    filters: Any = warnings.filters
    filters.insert(0, ignoring := ("ignore", None, Warning, None, 0))
    try:
        with contextlib.redirect_stdout(_DeafToThisThread(sys.stdout)):
            yield
    finally:
        filters[:] = [entry for entry in filters if entry is not ignoring]


class _DeafToThisThread(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A rehearsal takes a while, and what other threads print meanwhile must not be lost."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream or io.StringIO())
        self._self_thread = threading.get_ident()

    def write(self, text: str) -> Any:
        return len(text) if threading.get_ident() == self._self_thread else self.__wrapped__.write(text)


def _is_repeated(first: Any, again: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(again, torch.Tensor)):
        return type(first) is type(again) and (not isinstance(first, int | float | str) or repr(first) == repr(again))
    return first.shape == again.shape and bool(first.isclose(again.to(first), equal_nan=True).all())


def _restorers(code: Iterable[Any], given: Iterable[Any], lists: list[list[Any]]) -> Iterator[Callable[[], object]]:
    """A library's objects are looked into only if they were `given`, as a cache of keys and values is."""
    pending = [*((thing, _DEPTH, True) for thing in given), *((thing, _DEPTH, False) for thing in code)]
    seen: set[int] = set()
    for thing, depth, is_given in pending:
        if id(thing) in seen or isinstance(thing, _LEFT_ALONE):
            continue
        seen.add(id(thing))
        parts: list[Any] = []
        if isinstance(thing, FunctionType):
            slots = [] if is_in_a_library(thing.__code__.co_filename) else list(variables_of(thing))
            yield from (partial(_put_back, slot) for slot in slots)
            parts, is_given = [*(slot.value for slot in slots), *(thing.__defaults__ or ())], False
        elif isinstance(thing, MethodType | partial):
            parts = [thing.__func__, thing.__self__] if isinstance(thing, MethodType) else [thing.func, *thing.args]
            parts += getattr(thing, "keywords", {}).values()
        elif isinstance(thing, dict | list | tuple | deque | set):
            if len(thing) <= LONGEST:
                parts = list(thing.values() if isinstance(thing, dict) else thing)
                yield from filter(None, [restorer(thing)])
                lists += [thing] if isinstance(thing, list) else []
        elif hasattr(thing, "__dict__") and (is_given or is_users(type(thing))):
            pending.append((vars(thing), depth, is_given))
        else:
            yield from filter(None, [restorer(thing)])
        pending += ((part, depth - 1, is_given) for part in parts if depth)


def _put_back(slot: Slot) -> None:
    if slot.get() is not slot.value:
        slot.put(slot.value)
