"""Hear of a thread's calls of modules and compiled functions, and of its `backward()` and updates.

PyTorch's own hooks would be traced into compiled code, and make every inner module slower. So a few of PyTorch's
functions are wrapped. Each wrapper passes a call straight on if its thread has no listener.
"""

import abc
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import distributions, nn
from torch._functorch import apis, eager_transforms
from torch.autograd.function import Function, _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer
from torch.overrides import TorchFunctionMode

from fxnan._torch.autograd import passed_through, running_backward
from fxnan._torch.frames import outward
from fxnan._torch.patches import patched, replacing
from fxnan._torch.tensors import fake_mode

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Outside = tuple[bool, bool]
"""Whether a listener was inside a call already, and whether it was the topmost mode."""
_LAST_TO_APPLY: Any = _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function
"""The class through which `apply` passes on its way to C++. From torch 2.14, `Function` goes there directly."""

has_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
_count_modes, _mode_at = torch._C._len_torch_function_stack, torch._C._get_function_stack_at
_has_gradients, _count_op_modes = torch.is_grad_enabled, torch._C._len_torch_dispatch_stack
_is_transformed, _is_jit_traced = torch._C._are_functorch_transforms_active, torch._C._is_tracing
_pop_mode, _push_mode = torch._C._pop_torch_function_stack, torch._C._push_on_torch_function_stack

_ATTENTION = [
    (getattr(torch._C, f"_get_{name}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{name}"))
    for name in ("flash", "mem_efficient", "math", "cudnn")
]
_FAST_PATHS = {
    kind.forward.__code__ for kind in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
}
_listeners: dict[int, "Listener"] = {}
_paused: set[int] = set()


def is_tracing() -> bool:
    """Whether the tensors have no values to read: under `vmap` or its kin, a tracer, or a CUDA graph's capture."""
    is_traced = _is_transformed() or _is_jit_traced() or fake_mode() is not None
    return is_traced or is_capturing()


def is_ordinary() -> bool:
    """Tell whether gradients are on, and nothing else is: no autocast, no dispatch mode and no tracer."""
    return _has_gradients() and not (has_autocast() or _count_op_modes() or _is_transformed() or _is_jit_traced())


def kernel_choice() -> tuple[bool, ...]:
    """Give the settings that `sdpa_kernel` changes for a block."""
    return tuple([getter() for getter, _ in _ATTENTION])


@contextlib.contextmanager
def choosing_kernels(choice: tuple[bool, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for (getter, setter), is_enabled in zip(_ATTENTION, choice, strict=True):
            undo.callback(setter, getter())
            setter(is_enabled)
        yield


def is_capturing() -> bool:
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


def has_users_modes() -> bool:
    """Tell whether a function mode is active that would, as it ends, pop a newer mode in place of itself.

    That of `with torch.device(...)` would, and that of `set_default_device` would not.
    """
    count = _count_modes()
    return count > 1 or (count == 1 and _mode_at(0) is not getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", 0))


class Listener(TorchFunctionMode, abc.ABC):
    """Hears of one thread. As a mode it also sees each tensor function that is called outside all the rest."""

    def __init__(self) -> None:
        self.is_inside = True
        """Whether a module, a loader, a `backward()` or an update is running, in which it hears of less."""
        self.hears_functions = False
        self.measures = False
        """Whether it wants the results of inner modules."""
        self.module: nn.Module | None = None
        """The innermost module that is running."""
        self.op_mode: Any = None
        """A dispatch mode of its own, which is kept out of updates."""
        self.sketched: Any = None
        """This call gave this result, and is to be noted only if anything but the result's `backward()` follows."""
        self.reader: Any = None
        self.jottings: list[list[Any]] = []
        """A step that repeats the one before is only jotted down here. Each entry has a function, its arguments,
        keywords, positions and random state, and then its autograd numbers and its result."""
        self.aftermath: Any = None
        """A step has been skipped, and this follows the rest of its turn of the loop."""
        self.is_in_backward = self.has_differentiated = False
        """The latter says that the running unit has called `torch.func.grad`."""
        self._hiding: contextlib.ExitStack | None = None
        self._update: tuple[FrameType, Outside, bool] | None = None

    @abc.abstractmethod
    def call(self, function: Any, run: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        """Call `run(*args, **kwargs)`, which is a call of a module, a compiled function or a `Function.apply`."""

    @abc.abstractmethod
    def measure(self, module: nn.Module, args: Arguments, result: Any) -> None: ...

    @abc.abstractmethod
    def backward(self, run: Callable[[], Any], roots: Sequence[Any], *, retains: bool) -> Any: ...

    @abc.abstractmethod
    def routine_backward(self, root: torch.Tensor, backward: Callable[[torch.Tensor], None]) -> bool:
        """Run the `backward()` of a step that has been jotted down, or say that it has to take the long way."""

    @abc.abstractmethod
    def stop_if_done(self) -> None:
        """Hear that a call has ended, while nothing reads what is heard."""

    @abc.abstractmethod
    def call_whole(self, function: Any, run: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        """Call `run`, which is a method of a distribution, and hear of it as one tensor function."""

    @abc.abstractmethod
    def nested_backward(self, roots: Sequence[Any]) -> None:
        """Hear, perhaps on another thread, that a reentrant checkpoint is about to run a `backward()` of its own."""

    @abc.abstractmethod
    def before_batch(self) -> None:
        """Hear that a loader is about to give the next batch."""

    def start(self) -> None:
        self.is_inside = False
        _listeners[get_ident()] = self

    def hear_functions(self) -> None:
        if not (self.hears_functions or self.is_inside):
            self.hears_functions = True
            _push_mode(self)

    def stop(self) -> None:
        if self._update is not None:
            self.end_update()
        if self._hiding is not None:
            self._stop_hiding()
        self.is_inside, self.hears_functions = True, False
        _listeners.pop(get_ident(), None)
        if (count := _count_modes()) and _mode_at(count - 1) is self:
            _pop_mode()
            return
        for mode in [_pop_mode() for _ in range(count)][::-1]:
            if mode is not self:
                _push_mode(mode)

    def suspend(self) -> Outside:
        """Go inside, and give what `resume` needs. A mode on the stack would slow every op, and change fast paths."""
        was_inside, self.is_inside = self.is_inside, True
        if self._hiding is not None:
            self._stop_hiding()
        if was_on_top := (count := _count_modes()) > 0 and _mode_at(count - 1) is self:
            _pop_mode()
        return was_inside, was_on_top

    def hide_from_fast_path(self, frame: FrameType) -> None:
        """PyTorch's attention layers ask for a tensor's `dim()` and then for modes, and leave their fast path for one.

        So the next such question leaves the listener out. The patch must not last, or Dynamo would take it in.
        """
        if frame.f_code in _FAST_PATHS and self._hiding is None:
            self._hiding = contextlib.ExitStack()
            self._hiding.enter_context(patched(torch.overrides, "has_torch_function", self._ask_without))

    def _ask_without(self, has_torch_function: Callable[[Any], bool], values: Any) -> bool:
        outside = self.suspend()
        try:
            return has_torch_function(values)
        finally:
            self.resume(outside)

    def _stop_hiding(self) -> None:
        hiding, self._hiding = self._hiding, None
        if hiding is not None:
            hiding.close()

    def resume(self, outside: Outside) -> None:
        self.is_inside, was_on_top = outside
        if was_on_top and self.hears_functions:
            _push_mode(self)
        if self.reader is None and not (self.is_inside or self.aftermath) and (was_on_top or not self.hears_functions):
            self.stop_if_done()

    def begin_update(self, frame: FrameType) -> None:
        """Go inside for the optimizer's step that runs in this frame."""
        if not self.is_inside:
            count = torch._C._len_torch_dispatch_stack()
            if has_op_mode := count > 0 and torch._C._get_dispatch_stack_at(count - 1) is self.op_mode:
                torch._C._pop_torch_dispatch_stack(None)
            self._update = frame, self.suspend(), has_op_mode

    def end_update(self, frame: FrameType | None = None) -> None:
        """Come out again. One optimizer may step another, so the frame must be that of the outermost."""
        if self._update is not None and frame in (None, self._update[0]):
            (_, outside, has_op_mode), self._update = self._update, None
            if has_op_mode:
                torch._C._push_on_torch_dispatch_stack(self.op_mode)
            self.resume(outside)

    def leave_failed_update(self) -> None:
        """Come out of a step that has raised, after which PyTorch runs no hook."""
        if self._update is not None and self._update[0] not in outward(sys._getframe(1)):
            self.end_update()


def _leave_in_child() -> None:
    """A forked process, such as a loader's worker, is no part of the run."""
    for own in _listeners.values():
        own.suspend()
    _listeners.clear()


os.register_at_fork(after_in_child=_leave_in_child)


def listener() -> Any:
    """Give this thread's listener, or None."""
    return _listeners.get(get_ident())


def listener_in_charge() -> Any:
    """On autograd's thread for a device, and on those of `DataParallel`, give the listener whose thread is waiting."""
    if (own := _listeners.get(get_ident())) is not None or is_paused():
        return own
    if running_backward() >= 0:
        return next((other for other in list(_listeners.values()) if other.is_in_backward), None)
    return next((other for other in list(_listeners.values()) if isinstance(other.module, nn.DataParallel)), None)


def is_paused() -> bool:
    return bool(_paused) and get_ident() in _paused


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Note and judge nothing in this thread. It is for fxnan's own runs of a model, which make NaN on purpose."""
    with contextlib.ExitStack() as undo:
        if (thread := get_ident()) not in _paused:
            _paused.add(thread)
            undo.callback(_paused.discard, thread)
        if (own := _listeners.pop(thread, None)) is not None:
            undo.callback(own.resume, own.suspend())
            undo.callback(_listeners.__setitem__, thread, own)
        yield


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Have the wrappers in place."""
    wrappers = [
        (nn.Module, "__call__", _call_module),
        (_LAST_TO_APPLY, "apply", classmethod(_apply)),
        (torch.autograd, "_engine_run_backward", _backward_by(vars(torch.autograd)["_engine_run_backward"])),
        (torch.Tensor, "backward", _inside(torch.Tensor.backward, is_backward=True)),
        (Optimizer, "zero_grad", _inside(Optimizer.zero_grad)),
        (nn.Module, "zero_grad", _inside(nn.Module.zero_grad)),
        (apis, "vmap_impl", _transform(vars(apis)["vmap_impl"])),
        (
            eager_transforms,
            "grad_and_value_impl",
            _transform(eager_transforms.grad_and_value_impl, differentiates=True),
        ),
    ]
    with contextlib.ExitStack() as undo:
        undo.callback(_tell_dynamo)
        for wrapper in wrappers:
            undo.enter_context(replacing(*wrapper))
        _tell_dynamo()
        yield


def _tell_dynamo() -> None:
    """Dynamo goes straight to a module's `forward` only if it takes `__call__` for PyTorch's own."""
    if (variables := sys.modules.get("torch._dynamo.variables.nn_module")) is not None:
        vars(variables)["unpatched_nn_module_call"] = nn.Module.__call__


_plain_call = nn.Module.__call__


@passed_through
@functools.wraps(_plain_call)
def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or (own := _listeners.get(get_ident())) is None:
        return _plain_call(module, *args, **kwargs)
    if own.jottings and own.is_inside:
        return _plain_call(module, *args, **kwargs)
    outer, own.module = own.module, module
    try:
        if not own.is_inside:
            return own.call(module, _plain_call.__get__(module), args, kwargs)
        result = _plain_call(module, *args, **kwargs)
    finally:
        own.module = outer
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
        if not kwargs.get("accumulate_grad"):
            return original(roots, *args, **kwargs)
        if (own := _listeners.get(get_ident())) is not None and (not own.is_in_backward or running_backward() >= 0):
            return own.backward(functools.partial(original, roots, *args, **kwargs), roots, retains=args[1])
        if running_backward() >= 0 and (own := listener_in_charge()) is not None:
            own.nested_backward(roots)
        return original(roots, *args, **kwargs)

    return backward


def _transform(original: Callable[..., Any], *, differentiates: bool = False) -> Callable[..., Any]:
    """The tensors inside `torch.func` have no values to note, so the whole of it is one unit."""

    @passed_through
    @functools.wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (own := _listeners.get(get_ident())) is None:
            return original(*args, **kwargs)
        own.has_differentiated |= differentiates
        return original(*args, **kwargs) if own.is_inside else own.call(original, original, args, kwargs)

    return run


def is_transform(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch._functorch.")


@contextlib.contextmanager
def hearing_distributions_whole() -> Iterator[None]:
    """A method of a distribution makes some ten small calls, which would take longer to note than to run."""
    nested = distributions.TransformedDistribution, distributions.Independent, distributions.MixtureSameFamily
    kinds = {kind for kind in vars(distributions).values() if isinstance(kind, type) and "log_prob" in vars(kind)}
    with contextlib.ExitStack() as undo:
        for kind in (kind for kind in kinds if not issubclass(kind, nested)):
            for name in vars(kind).keys() & {"__init__", "sample", "rsample", "log_prob", "entropy"}:
                undo.enter_context(replacing(kind, name, _whole(kind, vars(kind)[name])))
        yield


def _whole(kind: type, original: Callable[..., Any]) -> Callable[..., Any]:
    function = kind if original.__name__ == "__init__" else original

    @passed_through
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (own := _listeners.get(get_ident())) is None:
            return original(*args, **kwargs)
        if own.is_inside or type(args[0]) is not kind:
            return original(*args, **kwargs)
        return own.call_whole(function, original, args, kwargs)

    return method


def _inside(original: Callable[..., Any], *, is_backward: bool = False) -> Callable[..., Any]:
    """Wrap a function whose own calls are of no interest, and would each go through the mode."""

    @passed_through
    @functools.wraps(original, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (own := _listeners.get(get_ident())) is None:
            return original(*args, **kwargs)
        if is_backward and own.sketched is not None and own.sketched[1] is args[0]:
            Listener.stop(own)
            original(*args, **kwargs)
            if own.aftermath is not None:
                own.start()
                own.hear_functions()
            return None
        if is_backward and own.jottings and len(args) == 1 and not kwargs and own.routine_backward(args[0], original):
            return None
        if own._update is not None:
            own.leave_failed_update()
        outside = own.suspend()
        try:
            return original(*args, **kwargs)
        finally:
            own.resume(outside)

    return run


def is_replica_plumbing(function: Any) -> bool:
    """DDP passes its model's outputs through this function, unchanged."""
    return getattr(function, "__self__", None) is vars(nn.parallel.distributed)["_DDPSink"]
