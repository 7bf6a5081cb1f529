"""Stand around each call of a compiled function, whether or not Dynamo finds a graph in it."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import wrapt
from torch.compiler import is_dynamo_compiling

from fxnan._torch.autograd import passed_through
from fxnan._torch.interception import Arguments, Keywords, listener
from fxnan._torch.patches import replacing

Around = Callable[[Any, Arguments, Keywords], Any]
"""It is given a compiled function and the arguments, and makes the call."""


class _Wrapping:
    """The patch of Dynamo that wraps each function as it is compiled. It does not import Dynamo, but waits for it."""

    def __init__(self) -> None:
        self.users = {"backends": 0, "listeners": 0}
        self._lock, self._is_imported = threading.RLock(), False
        self._patch: contextlib.ExitStack | None = None

    def count(self, kind: str, change: int) -> None:
        with self._lock:
            self.users[kind] += change
            if self._patch is not None and not any(self.users.values()):
                self._patch.close()
                self._patch = None
            elif self._patch is None and any(self.users.values()) and self._is_imported:
                context = sys.modules["torch._dynamo.eval_frame"].OptimizeContext
                self._patch = contextlib.ExitStack()
                self._patch.enter_context(replacing(context, "__call__", self._compiling_with(context.__call__)))

    def hear_of_import(self, dynamo: object) -> None:
        self._is_imported = True
        self.count("backends", 0)

    def _compiling_with(self, original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def compile_function(context: Any, function: Any) -> Any:
            compiled, backend = original(context, function), _backend_of(context)
            if isinstance(compiled, FunctionType) and hasattr(type(backend), "_fxnan_boundary"):
                return as_unit(compiled, backend._fxnan_boundary(compiled))
            return as_unit(compiled) if self.users["listeners"] else compiled

        return compile_function


_WRAPPING = _Wrapping()
wrapt.register_post_import_hook(_WRAPPING.hear_of_import, "torch._dynamo")


def _backend_of(context: Any) -> Any:
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_fn", backend)


def count_backends(change: int) -> None:
    """While there is a backend with a `_fxnan_boundary`, that method gives an `Around` for each of its functions."""
    _WRAPPING.count("backends", change)


@contextlib.contextmanager
def compiling_units() -> Iterator[None]:
    """Have listeners hear of each function that is compiled meanwhile."""
    _WRAPPING.count("listeners", 1)
    try:
        yield
    finally:
        _WRAPPING.count("listeners", -1)


@passed_through
def _heard(compiled: Any, args: Arguments, kwargs: Keywords) -> Any:
    if (own := listener()) is None or own.is_inside:
        return compiled(*args, **kwargs)
    return own.call(compiled, compiled, args, kwargs)


def as_unit(compiled: Any, around: Around = _heard) -> Any:
    """Have a listener hear of a compiled function's calls, and stay out of them. Anything else is given back."""
    if not isinstance(compiled, FunctionType) or not hasattr(compiled, "_torchdynamo_orig_callable"):
        return compiled
    if around is _heard and compiled.__code__.co_filename == __file__:  # it has been wrapped already
        return compiled

    @passed_through
    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return compiled(*args, **kwargs)
        return around(compiled, args, kwargs)

    vars(call)["_torchdynamo_wrapper_id"] = id(call)  # so that compiling it again starts from the user's function
    call.__wrapped__ = getattr(compiled, "__wrapped__", compiled)  # Lightning looks one step in for the signature
    return call
