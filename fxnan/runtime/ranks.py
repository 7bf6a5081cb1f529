"""Let the ranks of DDP or FSDP2 agree on a fault."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fxnan._torch import distributed
from fxnan.runtime.state import STATE

Shared = TypeVar("Shared")


def replicated(modules: Sequence[nn.Module]) -> nn.Module | None:
    """The outermost of the running modules that trains on several ranks."""
    wrappers = (m for m in reversed(modules) if isinstance(m, DistributedDataParallel) or distributed.is_sharded(m))
    return next(wrappers, None)


def replicas_among(called: dict[nn.Module, bool], weights: list[torch.Tensor]) -> list[tuple[nn.Module, bool]]:
    """Those that a `backward()` to the weights ran through. FSDP's own weights are added to the list."""
    found, reached = [], set(map(id, weights))
    for module, reduces in list(called.items()):
        if distributed.is_sharded(module):
            del called[module]
            weights += (each for each in module.parameters() if each.requires_grad and id(each) not in reached)
            reached.update(map(id, weights))
        if any(id(each) in reached for each in module.parameters()):
            found.append((module, reduces))
    return found


class Ranks:
    """The ranks that run one `backward()` together. Each of them must call the same methods in the same order."""

    def __init__(self, modules: Sequence[nn.Module] = ()) -> None:
        self.modules = modules
        self.are_uneven = any(map(distributed.may_have_joined_ranks, modules))
        """If so, they cannot talk, and every method speaks for this rank alone."""
        for module in modules:
            if (replica := STATE.replica(module)).groups is None:
                replica.groups = distributed.groups_of(module)
        groups = {group.group_name: group for module in modules for group in STATE.replica(module).groups or ()}
        self._groups = [] if self.are_uneven else [groups[name] for name in sorted(groups)]

    @property
    def own(self) -> int | None:
        return dist.get_rank() if self.modules else None

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for module in self.modules for weight in module.parameters() if weight.requires_grad]

    def any(self, holds: bool) -> bool:
        """The one collective of a healthy step."""
        if not self._groups:
            return holds
        device = distributed.device_for_collectives(self.modules[0])
        count = torch.full((1,), int(holds), dtype=torch.int32, device=device)
        for group in self._groups:
            dist.all_reduce(count, dist.ReduceOp.MAX, group)
        return bool(count.item())

    def gather(self, own: Shared) -> list[Shared]:
        """Every rank's value, in the same order on all."""
        values = [own]
        for group in self._groups:
            lists: list[Any] = [None] * group.size()
            dist.all_gather_object(lists, values, group)
            values = [value for each in lists for value in each]
        return values

    @contextlib.contextmanager
    def lending(self, wanted: Sequence[nn.Module]) -> Iterator[None]:
        """Gather the sharded weights of the modules that any rank wants for a replay."""
        sharded: list[Any] = [m for root in self.modules for m in root.modules() if distributed.is_sharded(m)]
        own = [position for position, module in enumerate(sharded) if module in wanted]
        lent = [sharded[at] for at in sorted({at for each in self.gather(own) for at in each})] if sharded else []
        try:
            for module in lent:
                module.unshard()
            yield
        finally:
            for module in lent:
                module.reshard()
