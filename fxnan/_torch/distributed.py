"""What DDP and FSDP2 keep to themselves."""

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

_C10D: Any = torch.distributed.distributed_c10d if torch.distributed.is_available() else None


def is_distributed() -> bool:
    """A guarded step asks several times, and PyTorch's own function goes through three properties."""
    return _C10D is not None and _C10D._world.default_pg is not None


def own_rank() -> int | None:
    return torch.distributed.get_rank() if is_distributed() else None


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def has_store() -> bool:
    """The fake backend of a dry run has neither a store nor other ranks."""
    return is_distributed() and torch.distributed.get_backend() != "fake"


def is_split(module: nn.Module) -> bool:
    """Tell whether any of its weights is now spread over several ranks, by FSDP or by tensor parallelism."""
    return any(hasattr(weight, "device_mesh") for weight in module.parameters())


def is_tensor_parallel(module: nn.Module) -> bool:
    """Tell whether any of its weights stays spread over several ranks once FSDP has gathered it."""
    mesh = _mesh_of(module)
    weights = list(_fsdp_weights(module))
    return any(weight.is_dtensor for weight in weights) if weights else mesh is not None


def is_gathered(module: nn.Module) -> bool:
    return all(weight.sharded_state.name == "UNSHARDED" for weight in _fsdp_weights(module))


def unreduced_gradients(module: nn.Module) -> dict[torch.Tensor, torch.Tensor]:
    """While FSDP only accumulates, a weight's gradient lies elsewhere than in its `.grad`."""
    found = {}
    for weight in _fsdp_weights(module):
        own = getattr(getattr(weight, "_unsharded_param", None), "grad", None)
        gradient = own if weight.unsharded_accumulated_grad is None else weight.unsharded_accumulated_grad
        if gradient is not None:
            found[weight.sharded_param] = gradient
    return found


def _fsdp_weights(module: nn.Module) -> Iterator[Any]:
    return (weight for group in _weight_groups(module) for weight in group.fsdp_params)


def gathered_bytes(module: nn.Module) -> int:
    return sum(weight.numel() * weight.itemsize for weight in module.parameters())


@contextlib.contextmanager
def without_ddp(modules: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module in modules:
            if isinstance(module, DistributedDataParallel) and "forward" not in vars(module):
                vars(module)["forward"] = module.module
                undo.callback(vars(module).pop, "forward", None)
        yield


@contextlib.contextmanager
def without_wrappers(modules: Collection[Any]) -> Iterator[None]:
    """Have modules run without DDP and, once their weights are gathered, without FSDP's hooks but with its casts."""
    with without_ddp(modules), contextlib.ExitStack() as undo:
        for module in filter(is_sharded, modules):
            for table in (module._forward_pre_hooks, module._forward_hooks):
                undo.callback(_refill, table, dict(table))
                for key in [key for key, hook in table.items() if "fsdp" in str(getattr(hook, "__module__", ""))]:
                    del table[key]
            policy = module._get_fsdp_state()._mp_policy
            if policy.param_dtype is not None and policy.cast_forward_inputs:
                cast = partial(_cast, policy.param_dtype)
                undo.enter_context(module.register_forward_pre_hook(cast, prepend=True, with_kwargs=True))
            if policy.output_dtype is not None:
                undo.enter_context(
                    module.register_forward_hook(lambda *given, to=policy.output_dtype: _cast(to, *given)[1])
                )
        yield


def _refill(table: dict[Any, Any], items: dict[Any, Any]) -> None:
    table.clear()
    table.update(items)


def _cast(dtype: torch.dtype, module: nn.Module, *values: Any) -> Any:
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values
    )


def groups_of(module: Any) -> list[Any]:
    """Process groups that together reach every rank with which the module trains."""
    own, mesh = [module.process_group] if isinstance(module, DistributedDataParallel) else [], _mesh_of(module)
    return own if mesh is None else [*own, *mesh.get_all_groups()]


def device_for_collectives(module: nn.Module) -> torch.device:
    """With CPU offload, FSDP's weights are on the CPU, where NCCL cannot reach them."""
    mesh = None if isinstance(module, DistributedDataParallel) else _mesh_of(module)
    return next(module.parameters()).device if mesh is None else torch.device(mesh.device_type)


def _mesh_of(module: Any) -> Any:
    weights = (weight.sharded_param for weight in _fsdp_weights(module))
    meshes = [weight.device_mesh for weight in (*weights, *module.parameters()) if hasattr(weight, "device_mesh")]
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


def _weight_groups(module: Any) -> Iterator[Any]:
    for state in (part._get_fsdp_state() for part in module.modules() if is_sharded(part)):
        several = getattr(state, "_fsdp_param_groups", None)
        yield from filter(None, [state._fsdp_param_group] if several is None else several)


def reduces_next_backward(module: nn.Module) -> bool:
    """False under DDP's `no_sync`, in which ranks need not keep in step. Under FSDP they always do."""
    return not isinstance(module, DistributedDataParallel) or bool(module.require_backward_grad_sync)


def waits_for_all(module: nn.Module) -> bool:
    """Tell whether a `backward()` that reduces is sure to have waited for every rank. FSDP's may only accumulate."""
    return all(group.reduce_grads for group in _weight_groups(module))


def keeps_ranks_in_step(module: nn.Module) -> bool:
    """If FSDP neither reduces nor gives its weights back, one rank may run more micro-batches than another."""
    groups = list(_weight_groups(module)) if is_sharded(module) else []
    return not groups or any(group.reduce_grads or group.reshard_after_backward for group in groups)


def may_have_joined_ranks(module: nn.Module) -> bool:
    """Under `Join`, a rank that has run out of data answers DDP's own collectives and no others."""
    return isinstance(module, DistributedDataParallel) and bool(module._join_config.enable)
