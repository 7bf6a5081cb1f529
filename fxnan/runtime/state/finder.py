"""Find the state that a model's own code keeps: the tensors in its buffers, frozen weights and attributes."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fxnan._torch.autograd import version_of
from fxnan._torch.distributed import is_sharded
from fxnan._torch.modules import own_buffers, own_weights, users_path
from fxnan.graph.holdings import LONGEST, attributes_of, holdings
from fxnan.graph.tensors import peaks_of
from fxnan.runtime.state.snapshot import Snapshot, Table, holds_plain_floats, is_state

_LARGEST = 2**16  # elements; a larger tensor is most often a constant table, and is copied only once it has changed
_TRIAL_CALLS = 3


class StateFinder:
    """Knows which modules of a model keep state. It refers to them weakly, and looks for them ever more rarely."""

    def __init__(self) -> None:
        self._calls = 0
        self._layers: list[weakref.ref[nn.Module]] = []
        """PyTorch's own layers keep their state in buffers alone."""
        self._custom: list[weakref.ref[nn.Module]] = []
        self._versions: dict[int, int] = {}
        """Each large tensor had this version when it was first seen."""

    def snapshot(self, root: nn.Module, *, copies: bool = True) -> Snapshot | None:
        """Without `copies` it covers only tensors that are replaced, for a caller that sees each write in place."""
        self._calls += 1
        if self._calls <= _TRIAL_CALLS + 1 or self._calls.bit_count() == 1:
            self._find(root)
        if not (self._custom or (copies and self._layers)):
            return None
        trains = torch.is_grad_enabled()
        custom = [module for module in _alive(self._custom) if module.training or trains]
        layers = [layer for layer in _alive(self._layers if copies else ()) if layer.training]
        registered: list[Table] = [own_buffers(module) for module in (*layers, *custom) if own_buffers(module)]
        registered += (own_weights(module) for module in custom if _has_frozen_weights(module))
        held = [thing for module in custom for _, thing in _holdings(module)]
        tables = [*map(vars, custom), *(table for thing in held if (table := attributes_of(thing)) is not None)]
        if not (registered or tables):
            return None
        sequences = [thing for thing in held if isinstance(thing, list | deque) and len(thing) <= LONGEST]
        copied, uncopied = list[torch.Tensor](), list[torch.Tensor]()
        for tensor in filter(is_state, itertools.chain(*(table.values() for table in registered), held)):
            is_due = copies and (tensor.numel() <= _LARGEST or self._has_changed(tensor))
            (copied if is_due and not _repeats_elements(tensor) else uncopied).append(tensor)
        return Snapshot(copied, uncopied=uncopied, registered=registered, tables=tables, sequences=sequences)

    def _has_changed(self, tensor: torch.Tensor) -> bool:
        if len(self._versions) > _LARGEST:  # a tensor that is replaced at each step leaves its id behind
            self._versions.clear()
        return self._versions.setdefault(id(tensor), version_of(tensor)) != version_of(tensor)

    def _find(self, root: nn.Module) -> None:
        """At first any custom module may turn out to keep state. FSDP moves the attributes of its modules itself."""
        modules = list(root.modules())
        is_managed = any(map(is_sharded, modules))
        custom = {module: None for module in modules if not (is_managed or _is_torchs(module))}
        self._layers = [weakref.ref(module) for module in modules if module not in custom and own_buffers(module)]
        self._custom = [weakref.ref(module) for module in custom if self._calls <= _TRIAL_CALLS or _has_state(module)]


def still_spoiled(roots: Collection[nn.Module], snapshots: Collection[Snapshot]) -> list[str]:
    """Name the state that holds NaN after a step has been undone, because there was no copy of it."""
    copied = {id(tensor) for snapshot in snapshots for tensor in snapshot.tensors()}
    named = [pair for root in roots for pair in (*root.named_buffers(), *root.named_parameters())]
    if lost := {id(tensor) for snapshot in snapshots for tensor in snapshot.lost()}:
        modules = (pair for root in roots for pair in root.named_modules())
        held = ((f"{path}.{name}".lstrip("."), thing) for path, module in modules for name, thing in holdings(module))
        named += (pair for pair in held if id(pair[1]) in lost)
    uncopied = ((name, tensor) for name, tensor in named if not tensor.requires_grad and id(tensor) not in copied)
    state = {users_path(name): tensor for name, tensor in uncopied if holds_plain_floats(tensor)}
    return [name for name, peak in zip(state, peaks_of(list(state.values())), strict=True) if math.isnan(peak)]


def _alive(references: Sequence[weakref.ref[nn.Module]]) -> Iterator[nn.Module]:
    return (module for reference in references if (module := reference()) is not None)


def _is_torchs(module: nn.Module) -> bool:
    """A few of PyTorch's modules count as custom, since other code often updates their frozen weights."""
    is_table = isinstance(module, nn.Embedding | nn.ParameterList | nn.ParameterDict) and _has_frozen_weights(module)
    return type(module).__module__.startswith(("torch.nn.", "torch._", "torch.jit.")) and not is_table


def _has_frozen_weights(module: nn.Module) -> bool:
    return any(weight is not None and not weight.requires_grad for weight in own_weights(module).values())


def _has_state(module: nn.Module) -> bool:
    holds_tensors = any(isinstance(thing, torch.Tensor) for _, thing in _holdings(module))
    return holds_tensors or bool(own_buffers(module)) or _has_frozen_weights(module)


def _holdings(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each step pays for the walk, so it does not go far."""
    return holdings(module, depth=3, longest=64)


def _repeats_elements(tensor: torch.Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True))
