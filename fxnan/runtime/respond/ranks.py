"""Let the ranks of a job agree on a fault."""

import contextlib
import itertools
import math
import pickle
import time
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fxnan._torch import distributed
from fxnan.findings import Event
from fxnan.graph.devices import as_the_users
from fxnan.report.text import listed
from fxnan.runtime.journal.step import ModelCall
from fxnan.runtime.respond.policy import Policy

_LONGEST_SILENCE, _LONGEST_DIAGNOSIS = 10, 600  # seconds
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
    """Give those that a `backward()` to the weights ran through. Each counts once for each call.

    So one rank alone may later run a `backward()` through the module inside DDP.
    """
    found, reached = [], set(map(id, weights))
    for module, reduces in list(called.items()):
        if distributed.is_sharded(module) or any(id(weight) in reached for weight in module.parameters()):
            del called[module]
            found.append((module, reduces and distributed.keeps_ranks_in_step(module)))
    return found


class Presence:
    """Finds out whether every rank runs under fxnan. A launcher in the script may have started some without it."""

    def __init__(self) -> None:
        self._has_announced = False
        self._is_everywhere: bool | None = None

    def announce(self) -> None:
        """Call it before a model runs, whose collectives then make each rank wait until all have got this far."""
        if not self._has_announced and distributed.has_store():
            distributed.default_store().set(f"fxnan/{dist.get_rank()}", "")
            self._has_announced = True

    def among(self, replicas: Replicas) -> Replicas:
        """Call it after a `backward()`. One that waited for nobody cannot tell yet, and must start no collective."""
        if not self._has_announced and not distributed.has_store():
            return ()
        if self._is_everywhere is None and not any(r and distributed.waits_for_all(module) for module, r in replicas):
            return [(module, False) for module, _ in replicas]
        if self._is_everywhere is None:
            keys = [f"fxnan/{rank}" for rank in range(dist.get_world_size())]
            store = distributed.default_store()  # the first rank to look decides for all
            self._is_everywhere = store.compare_set("fxnan/everywhere", "", str(store.check(keys))) == b"True"
        return replicas if self._is_everywhere else ()


class Ranks:
    """These ranks run one `backward()` together. Each of them must call the same methods in the same order."""

    def __init__(self, modules: Sequence[nn.Module] = ()) -> None:
        self.modules = modules
        self.obstacle = ""
        """For this reason the ranks cannot skip a step together."""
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

    @property
    def size(self) -> int:
        return math.prod(group.size() for group in self._groups)

    def highest(self, own: int) -> int:
        """This is the only collective of a healthy step."""
        if not self._groups:
            return own
        device = distributed.device_for_collectives(self.modules[0])
        count = torch.full((1,), own, dtype=torch.int32, device=device)
        with as_the_users():
            for group in self._groups:
                dist.all_reduce(count, dist.ReduceOp.MAX, group)
            return int(count.item())

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        with as_the_users():
            for group, tensor in itertools.product(self._groups, tensors):
                dist.all_reduce(tensor.div_(group.size()), group=group)

    def gather(self, own: Shared) -> list[Shared]:
        """Give every rank's value, in the same order on all."""
        values = [own]
        for group in self._groups:
            with as_the_users():
                lists = _gathered(pickle.dumps(values), group, distributed.device_for_collectives(self.modules[0]))
            values = [value for part in lists for value in pickle.loads(part)]
        return values

    def whole_weights(self, most_bytes: int) -> dict[int, torch.Tensor]:
        """Gather the sharded weights on the host, if every rank has room for them. Each stands under its id."""
        split = [module for module in self.modules if distributed.is_split(module)]
        if not split or not all(self.gather(sum(map(distributed.gathered_bytes, split)) <= most_bytes)):
            return {}
        weights: Any = (weight for module in split for weight in module.parameters() if hasattr(weight, "full_tensor"))
        with as_the_users(), torch.no_grad():
            return {id(weight): weight.full_tensor().cpu() for weight in weights}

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


class Council(Ranks):
    """All ranks meet in PyTorch's store, if Inf or NaN has reached each of them. A healthy step sends nothing.

    That is how ranks agree whose gradients the script reduces by hand, and the stages of a pipeline.
    """

    def __init__(self) -> None:
        super().__init__()
        self.held: Callable[[], None] | None = None
        """This responds to a fault that is waiting for the optimizer's step."""
        self._exchanges = 0

    @property
    def own(self) -> int | None:
        return distributed.own_rank()

    def meet(self) -> None:
        held, self.held = self.held, None
        if held is not None:
            held()

    def raise_alarm(self) -> None:
        """Tell the others to wait for this rank, whose diagnosis may take long."""
        distributed.default_store().set(f"fxnan/alarm/{self._exchanges}/{self.own}", "")

    def gather(self, own: Shared) -> list[Shared]:
        if self.obstacle or not distributed.is_distributed():
            return [own]
        self.raise_alarm()
        store, ranks, number = distributed.default_store(), range(dist.get_world_size()), self._exchanges
        self._exchanges += 1
        store.set(f"fxnan/word/{number}/{self.own}", pickle.dumps(own))
        for kind, seconds in (("alarm", _LONGEST_SILENCE), ("word", _LONGEST_DIAGNOSIS)):
            keys, end = [f"fxnan/{kind}/{number}/{rank}" for rank in ranks], time.monotonic() + seconds
            while not store.check(keys) and time.monotonic() < end:
                time.sleep(0.02)
            if not store.check(keys):
                silent = listed([rank for rank in ranks if not store.check([keys[rank]])])
                self.obstacle = f"the ranks cannot skip this step together: for {seconds} s, rank {silent} met no fault"
                break
        keys = [f"fxnan/word/{number}/{rank}" for rank in ranks]
        return [pickle.loads(store.get(key)) for key in keys if not self.obstacle or store.check([key])]


def _gathered(own: bytes, group: Any, device: torch.device) -> list[bytes]:
    """`all_gather_object` would use the current device, which a script that names its devices has never set."""
    sizes = [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(group.size())]
    dist.all_gather(sizes, torch.tensor([len(own)], device=device), group)
    padded = torch.frombuffer(bytearray(own.ljust(int(torch.cat(sizes).max()))), dtype=torch.uint8).to(device)
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group)
    return [bytes(part) for part in torch.stack(parts).tolist()]  # pickle ignores the padding
