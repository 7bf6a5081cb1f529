"""Hear of a thread's calls of modules and compiled functions, and of its `backward()` and updates.

PyTorch's own hooks would be traced into compiled code, and make every inner module slower. So while a listener is
active, a few of PyTorch's functions are wrapped. Each wrapper passes the calls of other threads straight on.
"""

import abc
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.autograd.function import Function, _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from fxnan._torch.autograd import passed_through, untraced
from fxnan._torch.tensors import fake_mode
from fxnan._util.imports import once_imported

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
_LAST_TO_APPLY: Any = _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function
"""The class through which `apply` passes on its way to C++. From torch 2.14, `Function` goes there directly."""

has_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
_count_modes, _mode_at = torch._C._len_torch_function_stack, torch._C._get_function_stack_at
_pop_mode, _push_mode = torch._C._pop_torch_function_stack, torch._C._push_on_torch_function_stack


def is_tracing() -> bool:
    """Whether the tensors have no values to read: under `vmap` or its kin, a tracer, or a CUDA graph's capture."""
    is_traced = torch._C._are_functorch_transforms_active() or torch._C._is_tracing() or fake_mode() is not None
    return is_traced or (torch.cuda._initialized and torch.cuda.is_current_stream_capturing())


class Listener(TorchFunctionMode, abc.ABC):
    """As a mode it also sees each tensor function that is called outside everything else that it hears of."""

    def __init__(self) -> None:
        self.is_inside = False
        """In a module, a loader, a `backward()` or an update, where it hears of less."""
        self.measures = False
        """Whether it wants the results of inner modules."""
        self._update: tuple[FrameType, bool] | None = None

    @abc.abstractmethod
    def call(self, function: Any, run: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        """Call `run(*args, **kwargs)`, which is a call of a module, a compiled function or a `Function.apply`."""

    @abc.abstractmethod
    def measure(self, module: nn.Module, args: Arguments, result: Any) -> None: ...

    @abc.abstractmethod
    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any: ...

    @abc.abstractmethod
    def end_pass(self) -> None:
        """A loader is about to give the next batch."""

    @abc.abstractmethod
    def updated(self, optimizer: Optimizer) -> None: ...

    def suspend(self) -> bool:
        """Go inside. `resume` needs the result. A mode on the stack would slow every op, and change fast paths."""
        self.is_inside = True
        if (count := _count_modes()) and _mode_at(count - 1) is self:
            _pop_mode()
            return True
        return False

    def resume(self, was_on_top: bool) -> None:
        self.is_inside = False
        if was_on_top:
            _push_mode(self)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        was_inside, was_on_top = self.is_inside, self.suspend()
        try:
            yield
        finally:
            self.resume(was_on_top)
            self.is_inside = was_inside

    def _begin_update(self, frame: FrameType) -> None:
        if not self.is_inside:
            self._update = frame, self.suspend()

    def _end_update(self) -> None:
        if self._update is not None:
            (_, was_on_top), self._update = self._update, None
            self.resume(was_on_top)

    def _leave_failed_update(self) -> None:
        """No hook runs after a step that has raised."""
        frame: FrameType | None = sys._getframe()
        while self._update is not None and frame is not self._update[0]:
            if frame is None:
                return self._end_update()
            frame = frame.f_back
        return None


_listeners: dict[int, Listener] = {}
_lock = threading.Lock()
_patches = contextlib.ExitStack()


def _leave_in_child() -> None:
    """A forked process, such as a loader's worker, is no part of the run."""
    for each in _listeners.values():
        each.suspend()
    _listeners.clear()


os.register_at_fork(after_in_child=_leave_in_child)


def listener() -> Any:
    """This thread's, or None."""
    return _listeners.get(get_ident())


@contextlib.contextmanager
def listening(new: Listener) -> Iterator[None]:
    with _lock:
        if not _listeners:
            _patch()
        _listeners[thread := get_ident()] = new
    _push_mode(new)
    try:
        yield
    finally:
        new.is_inside, new._update = True, None
        for mode in reversed([_pop_mode() for _ in range(_count_modes())]):
            if mode is not new:
                _push_mode(mode)
        with _lock:
            if _listeners.pop(thread, None) is not None and not _listeners:
                _patches.close()


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """For fxnan's own runs of the user's code."""
    if (own := _listeners.get(thread := get_ident())) is None:
        yield
        return
    _listeners[-thread] = _listeners.pop(thread)  # under another key, so that the patches stay
    try:
        with own.suspended():
            yield
    finally:
        _listeners[thread] = _listeners.pop(-thread)


@contextlib.contextmanager
def replacing(*attributes: tuple[Any, str, Any]) -> Iterator[None]:
    """Give each owner another value under the name, for every thread."""
    with contextlib.ExitStack() as undo:
        for owner, name, value in attributes:
            old = vars(owner).get(name)
            undo.callback(*((delattr, owner, name) if old is None else (setattr, owner, name, old)))
            setattr(owner, name, value)
        yield


def _patch() -> None:
    _patches.callback(_tell_dynamo)
    wrappers = replacing(
        (nn.Module, "__call__", _call_module),
        (_LAST_TO_APPLY, "apply", classmethod(_apply)),
        (torch.autograd, "_engine_run_backward", _backward_by(vars(torch.autograd)["_engine_run_backward"])),
        (Optimizer, "zero_grad", _unheard(Optimizer.zero_grad)),
        (nn.Module, "zero_grad", _unheard(nn.Module.zero_grad)),
    )
    _patches.enter_context(wrappers)
    _tell_dynamo()
    _patches.enter_context(once_imported("torch._dynamo", _patch_dynamo))
    _patches.enter_context(register_optimizer_step_pre_hook(_before_update))
    _patches.enter_context(register_optimizer_step_post_hook(_after_update))


def _patch_dynamo() -> None:
    context = sys.modules["torch._dynamo.eval_frame"].OptimizeContext
    compile_with = context.__call__
    _patches.enter_context(
        replacing((context, "__call__", lambda self, function: as_unit(compile_with(self, function))))
    )


def _tell_dynamo() -> None:
    """It goes straight to a module's `forward` only if it takes `__call__` for PyTorch's own."""
    if (variables := sys.modules.get("torch._dynamo.variables.nn_module")) is not None:
        vars(variables)["unpatched_nn_module_call"] = nn.Module.__call__


_plain_call = nn.Module.__call__


@passed_through
@functools.wraps(_plain_call)
def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or (own := _listeners.get(get_ident())) is None:
        return _plain_call(module, *args, **kwargs)
    if not own.is_inside:
        return own.call(module, _plain_call.__get__(module), args, kwargs)
    result = _plain_call(module, *args, **kwargs)
    if own.measures:
        own.measure(module, args, result)
    return result


@passed_through
def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = super(_LAST_TO_APPLY, kind).apply
    if (own := _listeners.get(get_ident())) is None or own.is_inside:
        return run(*args, **kwargs)
    return own.call(kind.apply, run, args, kwargs)


_apply.__name__ = "apply"  # by which Dynamo knows it


def _backward_by(original: Callable[..., Any]) -> Callable[..., Any]:
    @passed_through
    def backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if (own := _listeners.get(get_ident())) is None or not kwargs.get("accumulate_grad"):
            return original(roots, *args, **kwargs)
        if own._update is not None:
            own._leave_failed_update()
        return own.backward(functools.partial(original, roots, *args, **kwargs), roots)

    return backward


def _unheard(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that only reads and sets many attributes, each of which would go through the mode."""

    @passed_through
    @functools.wraps(original, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (own := _listeners.get(get_ident())) is None or own.is_inside:
            return original(*args, **kwargs)
        was_on_top = own.suspend()
        try:
            return original(*args, **kwargs)
        finally:
            own.resume(was_on_top)

    return run


def as_unit(compiled: Any) -> Any:
    """Have a listener hear of a compiled function's calls, and stay out of them. Anything else is given back."""
    if not isinstance(compiled, FunctionType) or not hasattr(compiled, "_torchdynamo_orig_callable"):
        return compiled

    @passed_through
    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (own := _listeners.get(get_ident())) is None or own.is_inside:
            return compiled(*args, **kwargs)
        return own.call(compiled, compiled, args, kwargs)

    vars(call)["_torchdynamo_wrapper_id"] = id(call)  # so that compiling it again starts from the user's function
    call.__wrapped__ = getattr(compiled, "__wrapped__", compiled)  # Lightning looks one step in for the signature
    return call


@untraced
def _before_update(optimizer: Optimizer, args: Arguments, kwargs: Keywords) -> Any:
    if (own := _listeners.get(get_ident())) is None or own.is_inside:
        return None
    own._begin_update(sys._getframe(1))
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_call_closure, own, closure)}
    if len(args) == 2 and callable(args[1]):
        return (args[0], functools.partial(_call_closure, own, args[1])), kwargs
    return None


def _call_closure(own: Listener, closure: Callable[[], Any]) -> Any:
    if (update := own._update) is None:
        return closure()
    own._end_update()
    result = closure()
    own._begin_update(update[0])
    return result


@untraced
def _after_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if (own := _listeners.get(get_ident())) is not None:
        try:
            own.updated(optimizer)
        finally:
            if own._update is not None and own._update[0] is sys._getframe(1):  # one optimizer may step another
                own._end_update()


def is_replica_plumbing(function: Any) -> bool:
    """DDP passes its model's outputs through this, unchanged."""
    return getattr(function, "__self__", None) is vars(nn.parallel.distributed)["_DDPSink"]
