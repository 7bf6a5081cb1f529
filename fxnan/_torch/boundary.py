"""Stand around each call of a compiled function, whether or not Dynamo finds a graph in it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from fxnan._torch.autograd import passed_through
from fxnan._torch.interception import Arguments, Keywords, listener, paused
from fxnan._torch.patches import Shared, once_imported, replacing, wrapping

Around = Callable[[Any, Arguments, Keywords], Any]
"""It is given a compiled function and the arguments, and makes the call."""


@contextlib.contextmanager
def _wrapping_compiled() -> Iterator[None]:
    context = sys.modules["torch._dynamo.eval_frame"].OptimizeContext
    original = context.__call__

    def compile_function(optimizer: Any, function: Any) -> Any:
        compiled, backend = original(optimizer, function), _backend_of(optimizer)
        has_own = isinstance(compiled, FunctionType) and hasattr(type(backend), "_fxnan_boundary")
        return as_unit(compiled, backend._fxnan_boundary(compiled) if has_own else _heard)

    with replacing(context, "__call__", compile_function):
        yield


@Shared
def compiled_functions() -> Iterator[None]:
    """Listeners hear of each function that is compiled while this has a user.

    A backend that has a `_fxnan_boundary` method gives its own `Around` for each of its functions.
    """
    ahead_of_time = {
        "torch._dynamo.aot_compile:aot_compile_fullgraph": _unheard,
        "torch._dynamo.aot_compile:AOTCompiledFunction.__call__": lambda call, *args, **kwargs: _heard(
            call, args, kwargs
        ),
    }
    with once_imported("torch._dynamo", _wrapping_compiled), wrapping(ahead_of_time):
        yield


def _unheard(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would write the listener into the guards that it saves."""
    with paused():
        return function(*args, **kwargs)


def _backend_of(context: Any) -> Any:
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_fn", backend)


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
