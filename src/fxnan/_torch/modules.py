"""Where an `nn.Module` keeps its state, and how it shows in a stack."""

from types import FrameType
from typing import Any

from torch import nn

_CALL = nn.Module._call_impl.__code__


def uncompiled(model: Any) -> Any:
    """The module or function inside the result of `torch.compile`."""
    if isinstance(model, nn.Module):
        return getattr(model, "_orig_mod", model)
    return getattr(model, "_torchdynamo_orig_callable", model)


def state_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that `setattr` on the module writes to."""
    tables = (vars(module), module._parameters, module._buffers, module._modules)
    return [table for table in tables if isinstance(table, dict)]  # a scripted module has wrappers instead


def called_module(frame: FrameType) -> nn.Module | None:
    """The module being called, if the frame is that of `module(...)`."""
    module: nn.Module | None = frame.f_locals["self"] if frame.f_code is _CALL else None
    return module
