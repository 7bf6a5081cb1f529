"""Stand around each call of a compiled function, whether or not Dynamo finds a graph in it."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import wrapt
from torch.compiler import is_dynamo_compiling

from fxnan._torch.autograd import passed_through
from fxnan._torch.interception import Arguments, Keywords, listener
from fxnan._torch.patches import Shared, replacing

Around = Callable[[Any, Arguments, Keywords], Any]
"""It is given a compiled function and the arguments, and makes the call."""


@Shared
def _wrapping() -> Iterator[None]:
    context = sys.modules["torch._dynamo.eval_frame"].OptimizeContext
    original = context.__call__

    def compile_function(optimizer: Any, function: Any) -> Any:
        compiled, backend = original(optimizer, function), _backend_of(optimizer)
        has_own = isinstance(compiled, FunctionType) and hasattr(type(backend), "_fxnan_boundary")
        return as_unit(compiled, backend._fxnan_boundary(compiled) if has_own else _heard)

    with replacing(context, "__call__", compile_function):
        yield


_waiting: weakref.WeakSet[object] | None = weakref.WeakSet()
"""These users came before Dynamo, which fxnan does not import."""


def _hear_of_import(dynamo: object) -> None:
    global _waiting
    users, _waiting = list(_waiting or ()), None
    for user in users:
        _wrapping.attach(user)


wrapt.register_post_import_hook(_hear_of_import, "torch._dynamo")


def start_wrapping(user: object) -> None:
    """Have listeners hear of each function that is compiled while the user lives, or until it stops this.

    A backend that has a `_fxnan_boundary` method gives its own `Around` for each of its functions.
    """
    _wrapping.attach(user) if _waiting is None else _waiting.add(user)


def stop_wrapping(user: object) -> None:
    _wrapping.detach(user) if _waiting is None else _waiting.discard(user)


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
