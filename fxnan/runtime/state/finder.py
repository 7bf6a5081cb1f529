"""Find the state that a model's own code keeps: its buffers, frozen weights and attributes."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from fxnan._torch.autograd import version_of
from fxnan._torch.distributed import is_sharded
from fxnan._torch.modules import own_buffers, own_weights, users_path
from fxnan._torch.weak import still_alive
from fxnan.graph.holdings import LONGEST, attributes_of, holdings, is_generator
from fxnan.graph.later import Later
from fxnan.graph.tensors import peaks_of
from fxnan.runtime.state.snapshot import Snapshot, Table, holds_plain_floats, is_state

_LARGEST = 2**16  # elements; a larger tensor is most often a constant table, and is copied only once it has changed
_TRIAL_CALLS, _SAMPLED = 3, 64


class StateFinder:
    """Knows which modules of a model keep state. It refers to them weakly, and looks for them ever more rarely."""

    def __init__(self) -> None:
        self._calls = 0
        self._layers: list[weakref.ref[nn.Module]] = []
        """PyTorch's own layers keep their state in buffers alone."""
        self._custom: list[weakref.ref[nn.Module]] = []
        self._versions: dict[int, int] = {}
        """Each large tensor had this version when it was first seen."""
        self._numbers: dict[int, int] = {}
        """The Python numbers of each custom module had this hash when it was first seen."""
        self._moving: set[str] = set()
        """The model's own code writes to the frozen weights under these children, as to a momentum encoder's."""
        self._frozen: list[tuple[str, weakref.ref[nn.Module]]] = []
        """These of PyTorch's layers have frozen weights. Each stands with the child of the model that it lies in."""
        self._probes: list[tuple[str, Later]] = []
        self._taken: weakref.WeakSet[Snapshot] = weakref.WeakSet()

    def clear(self) -> None:
        """Hear that the model is gone, so that no snapshot keeps its weights alive."""
        for snapshot in list(self._taken):
            snapshot.clear()

    @property
    def is_idle(self) -> bool:
        """Tell whether the model has not been seen to keep any state."""
        return not (self._custom or self._layers or self._frozen)

    def snapshot(self, root: nn.Module, *, copies: bool = True) -> Snapshot | None:
        """Without `copies` it covers only tensors that are replaced, for a caller that sees each write in place."""
        self._calls += 1
        if is_searching := self._calls <= _TRIAL_CALLS + 1 or self._calls.bit_count() == 1:
            self._find(root)
        while self._probes and self._probes[-1][1].is_ready:
            child, has_moved = self._probes.pop()
            self._moving.update([child] if has_moved.read()[0] else ())
        if not (self._custom or (copies and (self._layers or self._moving or (is_searching and self._frozen)))):
            return None
        trains = torch.is_grad_enabled()
        custom = [module for module in still_alive(self._custom) if module.training or trains]
        layers = [layer for layer in still_alive(self._layers if copies else ()) if layer.training]
        registered: list[Table] = [own_buffers(module) for module in (*layers, *custom) if own_buffers(module)]
        registered += (own_weights(module) for module in custom if _has_frozen_weights(module))
        moving = [layer for child, layer in self._frozen if child in self._moving] if copies and self._moving else []
        registered += map(own_weights, still_alive(moving))
        held = [thing for module in custom for _, thing in _holdings(module)]
        tables = [*map(vars, custom), *(table for thing in held if (table := attributes_of(thing)) is not None)]
        probed = self._unmoved() if is_searching and copies and root.training else {}
        if not (registered or tables or probed):
            return None
        sequences = [thing for thing in held if isinstance(thing, list | deque) and len(thing) <= LONGEST]
        copied, uncopied = list[torch.Tensor](), list[torch.Tensor]()
        sure = {id(weight) for layer in still_alive(moving) for weight in own_weights(layer).values()}
        for tensor in filter(
            is_state, itertools.chain(*(table.values() for table in registered), held, *probed.values())
        ):
            is_due = copies and (tensor.numel() <= _LARGEST or id(tensor) in sure or self._has_changed(tensor))
            (copied if is_due and not _repeats_elements(tensor) else uncopied).append(tensor)
        generators = filter(is_generator, held)
        snapshot = Snapshot(
            copied, uncopied=uncopied, registered=registered, tables=tables, sequences=sequences, generators=generators
        )
        if probed:
            before = {child: _sample_of(weights) for child, weights in probed.items()}
            snapshot.on_end = partial(_probe, self._probes, probed, before)
        self._taken.add(snapshot)
        return snapshot

    def _unmoved(self) -> dict[str, list[torch.Tensor]]:
        found: dict[str, list[torch.Tensor]] = {}
        for child, reference in self._frozen:
            for layer in still_alive([] if child in self._moving else [reference]):
                weights = (weight for weight in own_weights(layer).values() if is_state(weight) and weight.numel())
                found.setdefault(child, []).extend(w for w in weights if holds_plain_floats(w) and w.is_contiguous())
        return {child: weights for child, weights in found.items() if weights}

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
        layers = (pair for pair in root.named_modules() if not is_managed and pair[1] not in custom)
        frozen = ((users_path(path), layer) for path, layer in layers if _has_frozen_weights(layer))
        self._frozen = [(path.removeprefix("module.").partition(".")[0], weakref.ref(layer)) for path, layer in frozen]
        kept = (
            module for module in custom if self._counts(module) or self._calls <= _TRIAL_CALLS or _has_state(module)
        )
        self._custom = list(map(weakref.ref, kept))

    def _counts(self, module: nn.Module) -> bool:
        """Tell whether one of the module's Python numbers has changed."""
        tables = (vars(module), *filter(None, (attributes_of(thing) for _, thing in _holdings(module))))
        now = hash(tuple(value for table in tables for value in table.values() if type(value) in (int, float)))
        return self._numbers.setdefault(id(module), now) != now


def _sample_of(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    """A write through `.data` leaves no mark, so a few values have to show it."""
    return torch.cat([weight.flatten()[:_SAMPLED].to(weights[0].device, torch.float32) for weight in weights])


def _probe(
    probes: list[tuple[str, Later]], weights: dict[str, list[torch.Tensor]], before: dict[str, torch.Tensor]
) -> None:
    for child, old in before.items():
        is_alike = all(map(is_state, weights[child])) and (new := _sample_of(weights[child])).shape == old.shape
        if is_alike and new.device == old.device:
            probes.append((child, Later((new.nan_to_num() != old.nan_to_num()).any())))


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


def _is_torchs(module: nn.Module) -> bool:
    """A few of PyTorch's modules count as custom, since other code often updates their frozen weights."""
    is_table = isinstance(module, nn.Embedding | nn.ParameterList | nn.ParameterDict) and _has_frozen_weights(module)
    return type(module).__module__.startswith(("torch.nn.", "torch._", "torch.jit.")) and not is_table


def _has_frozen_weights(module: nn.Module) -> bool:
    return any(weight is not None and not weight.requires_grad for weight in own_weights(module).values())


def _has_state(module: nn.Module) -> bool:
    holds_tensors = any(isinstance(thing, torch.Tensor) or is_generator(thing) for _, thing in _holdings(module))
    return holds_tensors or bool(own_buffers(module)) or _has_frozen_weights(module)


def _holdings(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each step pays for the walk, so it does not go far."""
    return holdings(module, depth=3, longest=64)


def _repeats_elements(tensor: torch.Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True))
