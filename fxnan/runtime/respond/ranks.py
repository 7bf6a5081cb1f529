"""Let the ranks of DDP or FSDP2 agree on a fault."""

import contextlib
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fxnan._torch import distributed
from fxnan.findings import Event
from fxnan.graph.devices import as_the_users
from fxnan.runtime.journal.step import ModelCall
from fxnan.runtime.respond.policy import Policy

Shared = TypeVar("Shared")
Replicas = Sequence[tuple[nn.Module, bool]]
"""A `backward()` ran through these DDP or FSDP modules. Each stands with whether its gradients were reduced."""


@dataclass
class Replica:
    """Holds what is known of a DDP or FSDP module."""

    groups: list[Any] | None = None
    held: tuple[Event, ModelCall | None] | None = None
    """This fault came under `no_sync`, and the other ranks have not heard of it."""
    guard: Policy | None = None


_REPLICAS: weakref.WeakKeyDictionary[nn.Module, Replica] = weakref.WeakKeyDictionary()


def replica_of(module: nn.Module) -> Replica:
    return _REPLICAS.setdefault(module, Replica())


def replicated(modules: Sequence[nn.Module]) -> nn.Module | None:
    """Find the outermost of the running modules that trains on several ranks."""
    wrappers = (m for m in reversed(modules) if isinstance(m, DistributedDataParallel) or distributed.is_sharded(m))
    return next(wrappers, None)


def replicas_among(called: MutableMapping[nn.Module, bool], weights: Sequence[torch.Tensor]) -> Replicas:
    """Give those that a `backward()` to the weights ran through. One of FSDP's counts once for each call."""
    found, reached = [], set(map(id, weights))
    for module, reduces in list(called.items()):
        if is_sharded := distributed.is_sharded(module):
            del called[module]
        if is_sharded or any(id(weight) in reached for weight in module.parameters()):
            found.append((module, reduces))
    return found


class Presence:
    """Finds out whether every rank runs under fxnan. A launcher in the script may have started some without it."""

    def __init__(self) -> None:
        self._has_announced = False
        self._is_everywhere: bool | None = None

    def announce(self) -> None:
        """Call it before a `backward()`, whose reduction then makes each rank wait until all have got this far."""
        if not self._has_announced:
            distributed.default_store().set(f"fxnan/{dist.get_rank()}", "")
            self._has_announced = True

    def is_everywhere(self, replicas: Replicas) -> bool:
        """Call it after a `backward()`. One that reduced nothing cannot tell yet, and starts no collective either."""
        if self._is_everywhere is None and any(reduces for _, reduces in replicas):
            keys = [f"fxnan/{rank}" for rank in range(dist.get_world_size())]
            self._is_everywhere = distributed.default_store().check(keys)
        return self._is_everywhere is not False


class Ranks:
    """These ranks run one `backward()` together. Each of them must call the same methods in the same order."""

    def __init__(self, modules: Sequence[nn.Module] = ()) -> None:
        self.modules = modules
        self.are_uneven = any(map(distributed.may_have_joined_ranks, modules))
        """If so, they cannot talk, and every method speaks for this rank alone."""
        for module in modules:
            if (replica := replica_of(module)).groups is None:
                replica.groups = distributed.groups_of(module)
        groups = {group.group_name: group for module in modules for group in replica_of(module).groups or ()}
        self._groups = [] if self.are_uneven else [groups[name] for name in sorted(groups)]

    @property
    def own(self) -> int | None:
        return dist.get_rank() if self.modules else None

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for module in self.modules for weight in module.parameters() if weight.requires_grad]

    def any(self, holds: bool) -> bool:
        """This is the only collective of a healthy step."""
        if not self._groups:
            return holds
        device = distributed.device_for_collectives(self.modules[0])
        count = torch.full((1,), int(holds), dtype=torch.int32, device=device)
        with as_the_users():
            for group in self._groups:
                dist.all_reduce(count, dist.ReduceOp.MAX, group)
            return bool(count.item())

    def gather(self, own: Shared) -> list[Shared]:
        """Give every rank's value, in the same order on all."""
        values = [own]
        for group in self._groups:
            lists: list[Any] = [None] * group.size()
            with as_the_users():
                dist.all_gather_object(lists, values, group)
            values = [value for part in lists for value in part]
        return values

    @contextlib.contextmanager
    def lending(self, wanted: Sequence[nn.Module]) -> Iterator[None]:
        """Gather the sharded weights of the modules that any rank wants for a replay."""
        sharded: list[Any] = [m for root in self.modules for m in root.modules() if distributed.is_sharded(m)]
        own = [position for position, module in enumerate(sharded) if module in wanted]
        lent = [sharded[at] for at in sorted({at for wish in self.gather(own) for at in wish})] if sharded else []
        try:
            for module in lent:
                module.unshard()
            yield
        finally:
            for module in lent:
                module.reshard()
