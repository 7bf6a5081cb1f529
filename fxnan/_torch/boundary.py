"""Let a backend hear of each call of a compiled function, whether or not Dynamo finds a graph in it."""

import sys
import weakref
from typing import Any

import torch

from fxnan._torch.tensors import fake_mode


class _Forwarder:
    """Dynamo enters a backend's `backend_ctx_ctor` around each call, but `torch.compile`'s wrapper drops it.

    Without it, a model for which Dynamo makes no graph, such as any that holds an `nn.LSTM`, would never reach the
    backend. This stands in for the wrapper's `compiler_fn` attribute, because with `backend="fxnan"` nothing else of
    the wrapper's reaches the backend. It does nothing for other backends.
    """

    users = 0

    def __set__(self, wrapper: Any, backend: Any) -> None:
        vars(wrapper)["compiler_fn"] = backend
        if (boundary := getattr(type(backend), "_fxnan_boundary", None)) is not None:
            vars(wrapper)["backend_ctx_ctor"] = boundary(backend)


def forward_boundaries(backend: object) -> None:
    """For as long as this backend lives."""
    wrapper: Any = torch._TorchCompileWrapper
    if (forwarder := vars(wrapper).get("compiler_fn")) is None:
        forwarder = wrapper.compiler_fn = _Forwarder()
    forwarder.users += 1

    def end() -> None:
        forwarder.users -= 1
        if not forwarder.users:
            del wrapper.compiler_fn

    weakref.finalize(backend, end)


def is_compilation_off() -> bool:
    """Whether compiled functions are run as plain Python on purpose, or on tensors that have no values to read."""
    is_eager = sys.modules["torch._dynamo.eval_frame"]._stance.stance == "force_eager"
    return (
        is_eager
        or fake_mode() is not None
        or torch._C._are_functorch_transforms_active()
        or torch.compiler.is_compiling()
    )
