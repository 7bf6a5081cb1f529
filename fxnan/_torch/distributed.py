"""What DDP and FSDP2 keep to themselves."""

import sys
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_C10D: Any = torch.distributed.distributed_c10d if torch.distributed.is_available() else None


def is_distributed() -> bool:
    """A guarded step asks several times, and PyTorch's own function goes through three properties."""
    return _C10D is not None and _C10D._world.default_pg is not None


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def groups_of(module: Any) -> list[Any]:
    """Process groups that together reach every rank with which the module trains."""
    if isinstance(module, DistributedDataParallel):
        return [module.process_group]
    mesh = _mesh_of(module)
    return [] if mesh is None else list(mesh.get_all_groups())


def device_for_collectives(module: nn.Module) -> torch.device:
    """With CPU offload, FSDP's weights are on the CPU, where NCCL cannot reach them."""
    mesh = None if isinstance(module, DistributedDataParallel) else _mesh_of(module)
    return next(module.parameters()).device if mesh is None else torch.device(mesh.device_type)


def _mesh_of(module: Any) -> Any:
    states = (each._get_fsdp_state() for each in module.modules() if is_sharded(each))
    weights = (each.sharded_param for state in states for group in _weight_groups(state) for each in group.fsdp_params)
    return next((weight.device_mesh for weight in weights), None)


def _weight_groups(state: Any) -> list[Any]:
    several = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if several is None else several))


def reduces_next_backward(module: nn.Module) -> bool:
    """False under DDP's `no_sync`, in which ranks need not keep in step. Under FSDP they always do."""
    return not isinstance(module, DistributedDataParallel) or bool(module.require_backward_grad_sync)


def may_have_joined_ranks(module: nn.Module) -> bool:
    """Under `Join`, a rank that has run out of data answers DDP's own collectives and no others."""
    return isinstance(module, DistributedDataParallel) and bool(module._join_config.enable)
