"""CUDA's autocast for tensors that lie elsewhere.

Its kernels are in every build of PyTorch, so no list of ops is kept here. Each call is first made on stand-ins that
claim to be on CUDA, and the real tensors then get the casts that those got. The kernels that do so are registered
under the autocast key of the IPU, which nothing else uses.
"""

import contextlib
import functools
import gc
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fxnan._torch.ops import Op, outside_modes
from fxnan._torch.patches import patched

_SPARE, _KEY = "ipu", "AutocastIPU"
_CUDA = torch.device("cuda", 0)
_RECURRENT = [f"aten::{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
_lock = threading.Lock()
_registered: set[str] = set()


class _Reached(Exception):
    """Carries the call that autocast makes once it has cast the operands."""


class _StandIn(torch.Tensor):
    real_tensor: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> "_StandIn":
        made = cls._make_wrapper_subclass(cls, (1,) * tensor.dim(), dtype=dtype or tensor.dtype, device=_CUDA)
        made.real_tensor = tensor
        return made

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.to.dtype:
            return cls.of(args[0].real_tensor, args[1])
        raise _Reached(op, args, kwargs or {})


def _as_cuda_casts(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Under inference mode a composite op reaches the stand-ins whole."""
    try:
        with outside_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(), _only_cudas():
            claimed, named = tree_map_only(torch.Tensor, _StandIn.of, (args, kwargs))
            op(*claimed, **named)
    except _Reached as reached:
        op, args, kwargs = reached.args
    with torch._C._DisableAutocast():
        args, kwargs = tree_map_only(_StandIn, lambda each: each.real_tensor.to(each.dtype), (args, kwargs))
        return op(*args, **kwargs)


def _only_cudas() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY)))


def _as_cudnn_casts(op: Op, *args: Any) -> Any:
    """cuDNN's recurrent layers run in float16, whichever dtype autocast has."""
    with torch._C._DisableAutocast():
        narrow = (torch.float32, torch.bfloat16)
        return op(*tree_map_only(torch.Tensor, lambda each: each.half() if each.dtype in narrow else each, args))


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "IMPL")
    if namespace == "_":
        library.fallback(torch.library.fallthrough_kernel, _KEY)
    return library


def _register() -> None:
    """A library that is imported later can bring more ops."""
    _library("_")
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"), *_RECURRENT}
    for name in names - _registered:
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        kernel = functools.partial(_as_cudnn_casts if name in _RECURRENT else _as_cuda_casts, op)
        _library(namespace).impl(op, kernel, _KEY)
        _registered.add(name)


def _set_both(original: Any, *args: Any) -> None:
    for device in (_SPARE, "cuda"):
        original(device, args[-1])


def _cast_on_any_device(original: Any, value: Any, device_type: str, dtype: torch.dtype) -> Any:
    return original(value, value.device.type if isinstance(value, torch.Tensor) else device_type, dtype)


@contextlib.contextmanager
def cuda_autocast_allowed() -> Iterator[None]:
    """A `torch.autocast("cuda")` that is made in here does not turn itself off for want of a GPU."""
    with (
        patched(torch.cuda.amp.common, "amp_definitely_not_available", lambda _: False),
        patched(torch.cuda, "is_bf16_supported", lambda *_, **__: True),
    ):
        yield


@contextlib.contextmanager
def cuda_autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """Autocast is CUDA's in here, whichever device the code names. It starts off if `dtype` is None."""
    with _lock:
        _register()
    included = torch._C._dispatch_tls_local_include_set().add(getattr(torch._C.DispatchKey, _KEY))
    with contextlib.ExitStack() as exits:
        exits.enter_context(torch._C._ForceDispatchKeyGuard(included, torch._C._dispatch_tls_local_exclude_set()))
        exits.enter_context(torch._C._DisableAutocast())
        exits.enter_context(cuda_autocast_allowed())
        exits.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        for name in ("is_autocast_enabled", "get_autocast_dtype"):
            exits.enter_context(patched(torch, name, lambda original, *_, **__: original("cuda")))
        for name in ("set_autocast_enabled", "set_autocast_dtype"):
            exits.enter_context(patched(torch, name, _set_both))
        exits.enter_context(patched(torch.amp.autocast_mode, "_cast", _cast_on_any_device))
        torch.set_autocast_dtype("cuda", dtype or torch.get_autocast_dtype("cuda"))
        torch.set_autocast_enabled("cuda", dtype is not None)
        yield


def is_inside_idle_cuda_autocast() -> bool:
    """Whether the caller is in a `torch.autocast("cuda")` that has no GPU. It keeps no record of `enabled`."""
    torch.autocast_increment_nesting()
    if not torch.autocast_decrement_nesting() or torch.cuda.is_available():
        return False
    blocks = (each for each in gc.get_objects() if issubclass(type(each), torch.autocast))
    return any(each.device == "cuda" and hasattr(each, "prev") for each in blocks)
