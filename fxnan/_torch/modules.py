"""Where an `nn.Module` keeps its state."""

import contextlib
from typing import Any

import torch
from torch import nn

from fxnan._torch.frames import DYNAMO_FOLDER
from fxnan._torch.patches import patched

_STEPS = ("forward", "training_step")


def uncompiled(model: Any) -> Any:
    """The module or function inside the result of `torch.compile`."""
    if isinstance(model, nn.Module):
        return getattr(model, "_orig_mod", model)
    return getattr(model, "_torchdynamo_orig_callable", model)


def is_compiled_function(function: Any) -> bool:
    return not isinstance(function, nn.Module) and hasattr(function, "_torchdynamo_orig_callable")


def unwrapped(model: Any) -> Any:
    """The user's own module or function, inside `torch.compile` and DDP."""
    model = uncompiled(model)
    if getattr(model, "__code__", None) is not None and model.__code__.co_filename.startswith(DYNAMO_FOLDER):
        model = getattr(model, "__wrapped__", model)  # Dynamo's frame around one of torch's own modules
    if owner_of(model) is not None and getattr(model, "__name__", "").endswith("_call_impl"):
        model = model.__self__
    return uncompiled(model.module) if isinstance(model, nn.parallel.DistributedDataParallel) else model


def is_compiled(model: nn.Module) -> bool:
    """Whether `torch.compile` has been applied to the module, to one inside it, or to a method that it holds."""
    return any(
        "_orig_mod" in module._modules
        or vars(module).get("_compiled_call_impl") is not None
        or any(hasattr(getattr(module, name, None), "_torchdynamo_orig_callable") for name in _STEPS)
        for module in model.modules()
    )


def users_path(path: str) -> str:
    """A module's or a weight's name without the wrappers of the compiled modules on the way."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def own_weights(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def has_own_weights(module: nn.Module) -> bool:
    return bool(module._parameters)


def state_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that `setattr` on the module writes to."""
    tables = (vars(module), module._parameters, module._buffers, module._modules)
    return [table for table in tables if isinstance(table, dict)]  # a scripted module has wrappers instead


def owner_of(model: Any) -> nn.Module | None:
    """The model if it is a module, or the module whose method it is."""
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def hooks_of(module: nn.Module) -> list[Any]:
    """Give the hooks that run with the module, which are its own and the global ones."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    tables = [vars(module).get(f"_{kind}") for kind in kinds] + [vars(nn.modules.module)[f"_global_{k}"] for k in kinds]
    hooks = (hook for table in tables if isinstance(table, dict) for hook in table.values())
    return [getattr(hook, "hook", hook) for hook in hooks]


def replicas_in_turn() -> contextlib.AbstractContextManager[None]:
    """Have `DataParallel` run its replicas in this thread, where a mode can see their ops."""

    def in_turn(_: Any, wrapper: nn.DataParallel[Any], replicas: Any, inputs: Any, keywords: Any) -> list[Any]:
        outputs = []
        for index, replica, args, kwargs in zip(wrapper.device_ids, replicas, inputs, keywords, strict=False):
            with torch.accelerator.device_index(index):
                outputs.append(replica(*args if isinstance(args, list | tuple) else [args], **kwargs))
        return outputs

    return patched(nn.DataParallel, "parallel_apply", in_turn)
