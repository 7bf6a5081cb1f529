"""Keep what trains in host memory or in a folder, for many steps, and put it back in place.

A `Snapshot` lives for one step, on the device. A `Checkpoint` lives long, so it refers to everything weakly.
"""

import contextlib
import copy
import math
import os
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch.autograd import version_of
from fxnan._torch.distributed import is_distributed
from fxnan._torch.modules import own_buffers
from fxnan._torch.ops import tree_map_only
from fxnan._torch.tensors import local
from fxnan._torch.weak import Ref
from fxnan.graph.later import Later
from fxnan.runtime.state.snapshot import is_plain, weights_of

_RIDES_ALONG = 2**22  # bytes that go to the host with the next wait, and not by a copy of their own
_LARGEST_CONSTANT = 2**16  # elements of a buffer that is copied although nothing has written to it
_ALIGNMENT = 16  # bytes
_SHARE, _MOST_SIBLINGS = 4, 16
_GROUP_FILES = (("", "memory.max", "memory.current"), ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"))


class HostCopy:
    """Holds the values of a tensor, or of this rank's shard. Making it does not wait for a device."""

    __slots__ = ("_held", "device", "requires_grad")

    def __init__(self, tensor: torch.Tensor, *, is_small: bool, room: torch.Tensor | None = None) -> None:
        """It goes into the bytes of the `room`, if there is one."""
        self.device, self.requires_grad, values = tensor.device, tensor.requires_grad, local(tensor.detach())
        if room is not None:
            self._held = Later(room.view(values.dtype).view(values.shape).copy_(values))
        else:
            self._held = Later(values.clone() if is_small or values.is_cpu else values.to("cpu", non_blocking=True))

    def tensor(self) -> torch.Tensor:
        return self._held.as_it_is().to(self.device, copy=True)

    def fits(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and local(tensor).shape == self._held.as_it_is().shape

    def write_into(self, tensor: torch.Tensor | None) -> None:
        """Autograd is not told, so a graph that is waiting for its `backward()` stays valid."""
        if tensor is not None and self.fits(tensor):
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                local(tensor).data.copy_(self._held.as_it_is())


def is_small(size: int) -> bool:
    return size <= _RIDES_ALONG


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local(tensor).numel() * tensor.itemsize for tensor in tensors)


def state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    tree_map_only(torch.Tensor, found.append, list(optimizer.state.values()))
    return found


def changing_buffers(models: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    for module in {module: None for model in models for module in model.modules()}:
        for name, buffer in own_buffers(module).items():
            if buffer is not None and is_plain(buffer) and (buffer.numel() <= _LARGEST_CONSTANT or version_of(buffer)):
                yield module, name, buffer


class Checkpoint:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._tensors: dict[int, tuple[Ref[torch.Tensor], HostCopy]] = {}
        self._buffers: list[tuple[Ref[nn.Module], str, HostCopy]] = []
        self._states: dict[int, dict[Any, Any]] = {}
        """Each optimizer, by id, had this state. A weight stands there by its id."""
        self.size = 0

    def add(
        self, tensors: Sequence[torch.Tensor] = (), optimizers: Sequence[Optimizer] = (), models: Sequence[Any] = ()
    ) -> "Checkpoint":
        """Copy the tensors, the optimizers' state and the models' buffers."""
        buffers = list(changing_buffers(models))
        moments = (tensor for optimizer in optimizers for tensor in state_tensors(optimizer))
        copies = self._copies([*tensors, *moments, *(buffer for _, _, buffer in buffers)])
        self._tensors |= {id(tensor): (Ref(tensor), copies[id(tensor)]) for tensor in tensors}
        self._buffers += ((Ref(module), name, copies[id(buffer)]) for module, name, buffer in buffers)
        for optimizer in optimizers:
            states = {_key(owner): state for owner, state in optimizer.state.items()}
            self._states[id(optimizer)] = tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], states)
        return self

    def join(self, other: "Checkpoint") -> None:
        """Take in what has begun to train since. It has not changed in between."""
        self._tensors, self._states = self._tensors | other._tensors, self._states | other._states

    def _copies(self, tensors: list[torch.Tensor]) -> dict[int, HostCopy]:
        unique = {id(tensor): tensor for tensor in tensors}
        sizes = [size_of([tensor]) for tensor in unique.values()]
        self.size += (total := sum(sizes))
        if self._folder is None or not total:
            return {key: HostCopy(tensor, is_small=is_small(total)) for key, tensor in unique.items()}
        spans = [math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in sizes]
        rooms = zip(unique.items(), _mapped(self._folder, sum(spans)).split(spans), sizes, strict=True)
        return {key: HostCopy(tensor, is_small=False, room=room[:size]) for (key, tensor), room, size in rooms}

    def restore(self, *, but: Iterable[int] = ()) -> None:
        """Put back the buffers, and the tensors `but` for those with these ids."""
        for key in self._tensors.keys() - set(but):
            reference, old = self._tensors[key]
            old.write_into(reference())
        for owner, name, old in self._buffers:
            if (module := owner()) is not None:
                old.write_into(own_buffers(module).get(name))

    def restore_state(self, optimizer: Optimizer, into: Optimizer) -> None:
        """Give the optimizer's old state to it or to a stand-in. Each tensor keeps its place in memory."""
        if (states := self._states.get(id(optimizer))) is None:
            return
        for owner, state in list(into.state.items()):
            if (old := states.get(_key(owner))) is None:
                del into.state[owner]
            elif isinstance(old, dict) and isinstance(state, dict):
                values = {name: _revived(value, state.get(name)) for name, value in old.items()}
                state.clear()
                state.update(values)
            else:
                into.state[owner] = _revived(old, state)


def stand_in(real: Optimizer) -> Optimizer:
    """Make an optimizer with the real one's weights and moments, and with its own tables and settings.

    It lacks the hooks, a scheduler's wrapper around `step`, and what a scaler lends to a fused optimizer.
    """
    twin, attributes = object.__new__(type(real)), dict(vars(real))
    for name in ("state", "step", "found_inf", "grad_scale"):
        attributes.pop(name, None)
    attributes |= {name: {} for name in attributes if name.endswith("_hooks")}
    shared = [*weights_of(real), *(thing for thing in attributes.values() if isinstance(thing, nn.Module))]
    vars(twin).update(copy.deepcopy(attributes, {id(real): twin} | {id(thing): thing for thing in shared}))
    twin.state = defaultdict(dict, {owner: copy.copy(state) for owner, state in real.state.items()})
    return twin


def _key(owner: Any) -> Any:
    return id(owner) if isinstance(owner, torch.Tensor) else owner


def _revived(old: Any, now: Any) -> Any:
    if isinstance(old, HostCopy) and old.fits(now):
        old.write_into(now)
        return now
    return copy.copy(tree_map_only(HostCopy, HostCopy.tensor, old))


def _mapped(folder: Path, size: int) -> torch.Tensor:
    """Give bytes that lie in a file. It loses its name at once, so that no crash leaves it behind."""
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < 2 * size:  # writing to a mapped file on a full disk would kill the process
        raise OSError(f"{folder} has too little free space for a snapshot")
    path = folder / f".fxnan-{secrets.token_hex(8)}.snapshot"
    try:
        return torch.from_file(str(path), shared=True, size=size, dtype=torch.uint8, device="cpu")
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def safe_share_of_memory() -> int:
    """Give a quarter of the host memory that is still to be had, divided among the ranks of this machine."""
    given = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"))
    ranks = min(torch.distributed.get_world_size(), _MOST_SIBLINGS) if is_distributed() else 1
    siblings = next((int(count) for count in given if count.isdecimal() and int(count)), ranks)
    return max(min([psutil.virtual_memory().available, *room_in_containers(Path("/"))]), 0) // _SHARE // siblings


def room_in_containers(root: Path) -> Iterator[int]:
    """Give the bytes that each of Linux's control groups around this process has left."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[-1].lstrip("/"))
            for group in (own, *own.parents):
                for tree, *names in _GROUP_FILES:
                    with contextlib.suppress(OSError, ValueError):  # it has no limit
                        limit, used = (
                            int((root / "sys/fs/cgroup" / tree / group / name).read_text()) for name in names
                        )
                        yield max(limit - used, limit // 8)  # what is used includes files, which can be dropped
