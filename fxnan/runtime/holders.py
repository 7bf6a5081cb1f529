"""Find the state that a model's own code keeps, and note it before each call, so that a step can be undone.

State is a tensor in a buffer, a frozen weight, a plain attribute or a container. The guard, `watch` and `fxnan run`
all note it here.
"""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fxnan._torch.autograd import version_of
from fxnan._torch.distributed import is_sharded
from fxnan._torch.modules import own_buffers, own_weights
from fxnan.graph.holdings import LONGEST, attributes_of, holdings, refill
from fxnan.runtime.buffers import Saved, holds_nan, is_plain

_LARGEST = 2**16
"""In elements. A larger tensor is most often a constant table, and is copied only once it is seen to change."""
_TRIAL_CALLS = 3
Table = dict[Any, Any]


class SavedModules(Saved):
    """Which tensor each name held as a call began, and the values of those that are `copied`."""

    __slots__ = ("_after", "_before", "_is_exact", "_memories", "_registered", "_sequences")

    def __init__(
        self,
        registered: list[Table],
        others: list[Table],
        sequences: list[Any],
        copied: list[torch.Tensor],
        uncopied: Iterable[torch.Tensor],
        *,
        is_exact: bool = False,
    ) -> None:
        """The `registered` tables are those of buffers and weights. An exact one also brings back what is gone."""
        self._is_exact = is_exact
        self._before = [(table, dict(table)) for table in (*registered, *others)]
        self._after: list[Table] = [{}] * len(self._before)
        self._registered, self._sequences = len(registered), [(each, list(each)) for each in sequences]
        self._memories = [(each, each.data, version_of(each)) for each in uncopied]
        with torch.no_grad():
            super().__init__(copied)
        self.key = tuple(id(table) for table, _ in self._before)

    def note_end(self) -> None:
        """The call has returned. What is bound anew after this is put back only if it holds NaN."""
        self._after = [dict(table) for table, _ in self._before]

    def present(self) -> list[torch.Tensor]:
        """What the buffers and frozen weights that were copied are now."""
        copied, tables = set(map(id, self.tensors())), self._before[: self._registered]
        found = (table.get(name) for table, old in tables for name, each in old.items() if id(each) in copied)
        return [each for each in found if each is not None]

    def lost(self) -> list[torch.Tensor]:
        return [each for each, _, version in self._memories if version_of(each) != version]

    def again(self) -> "SavedModules":
        tables, sequences = [table for table, _ in self._before], [each for each, _ in self._sequences]
        copied = list({id(each): each for each in (*self.tensors(), *self.present())}.values())
        uncopied = (each for each, _, _ in self._memories)
        registered, others = tables[: self._registered], tables[self._registered :]
        return SavedModules(registered, others, sequences, copied, uncopied, is_exact=True)

    def restore(self) -> None:
        super().restore()
        for tensor, memory, _ in self._memories:
            if (
                _is_state(tensor)
                and _is_state(memory)
                and tensor.shape == memory.shape
                and not tensor.is_set_to(memory)
            ):
                tensor.data = memory
        for (table, before), after in zip(self._before, self._after, strict=True):
            for name, old in before.items():
                # `functional_call` swaps its own tensors back, and a loop may hand its batch over in an attribute.
                is_steps = _has_replaced(now := table.get(name), old) and (after.get(name) is not old or holds_nan(now))
                if is_steps or (self._is_exact and isinstance(old, torch.Tensor)):
                    table[name] = old
        for sequence, items in self._sequences:
            known = set(map(id, items))
            if self._is_exact or any(id(each) not in known and _has_replaced(each, None) for each in sequence):
                refill(sequence, items)


def _has_replaced(now: Any, old: Any) -> bool:
    """A first result with a gradient is no state, and the loop may still want to read it."""
    if not isinstance(now, torch.Tensor) or now is old:
        return False
    return isinstance(old, torch.Tensor | int | float) or (old is None and now.grad_fn is None)


class Holders:
    """The modules of a model that keep state. It refers to them weakly, and looks for them again ever more rarely."""

    def __init__(self) -> None:
        self._calls = 0
        self._torchs: list[weakref.ref[nn.Module]] = []
        """PyTorch's own layers, which keep it in buffers alone."""
        self._custom: list[weakref.ref[nn.Module]] = []
        self._versions: dict[int, int] = {}
        """Of the large tensors, as they were first seen."""

    @property
    def has_custom(self) -> bool:
        return bool(self._custom)

    def save(self, root: nn.Module, *, copies: bool = True) -> SavedModules | None:
        """Without `copies` it covers only tensors that are replaced, for a caller that sees each write in place."""
        self._calls += 1
        if self._calls <= _TRIAL_CALLS + 1 or self._calls.bit_count() == 1:
            self._find(root)
        trains = torch.is_grad_enabled()
        custom = [each for each in _alive(self._custom) if each.training or trains]
        torchs = [each for each in _alive(self._torchs if copies else ()) if each.training]
        registered: list[Table] = [own_buffers(each) for each in (*torchs, *custom) if own_buffers(each)]
        registered += (own_weights(each) for each in custom if _has_frozen_weights(each))
        held = [thing for module in custom for _, thing in _holdings(module)]
        others = [*map(vars, custom), *(table for each in held if (table := attributes_of(each)) is not None)]
        if not (registered or others):
            return None
        sequences = [each for each in held if isinstance(each, list | deque) and len(each) <= LONGEST]
        copied, uncopied = list[torch.Tensor](), list[torch.Tensor]()
        for each in filter(_is_state, itertools.chain(*(table.values() for table in registered), held)):
            is_due = copies and (each.numel() <= _LARGEST or self._has_changed(each))
            (copied if is_due and not _repeats_elements(each) else uncopied).append(each)
        return SavedModules(registered, others, sequences, copied, uncopied)

    def _has_changed(self, tensor: torch.Tensor) -> bool:
        if len(self._versions) > _LARGEST:  # a tensor that is replaced at each step leaves its id behind
            self._versions.clear()
        return self._versions.setdefault(id(tensor), version_of(tensor)) != version_of(tensor)

    def _find(self, root: nn.Module) -> None:
        """At first any custom module may turn out to keep state. FSDP moves the attributes of its modules itself."""
        modules = list(root.modules())
        is_managed = any(map(is_sharded, modules))
        custom = {each: None for each in modules if not (is_managed or _is_torchs(each))}
        self._torchs = [weakref.ref(each) for each in modules if each not in custom and own_buffers(each)]
        self._custom = [weakref.ref(each) for each in custom if self._calls <= _TRIAL_CALLS or _has_state(each)]


_HOLDERS: weakref.WeakKeyDictionary[nn.Module, Holders] = weakref.WeakKeyDictionary()


def holders_of(root: nn.Module) -> Holders:
    return _HOLDERS.get(root) or _HOLDERS.setdefault(root, Holders())


def _alive(references: Sequence[weakref.ref[nn.Module]]) -> Iterator[nn.Module]:
    return (module for each in references if (module := each()) is not None)


def _is_torchs(module: nn.Module) -> bool:
    """Other code often updates the frozen weights of these few, such as a codebook."""
    is_table = isinstance(module, nn.Embedding | nn.ParameterList | nn.ParameterDict) and _has_frozen_weights(module)
    return type(module).__module__.startswith(("torch.nn.", "torch._", "torch.jit.")) and not is_table


def _has_frozen_weights(module: nn.Module) -> bool:
    return any(each is not None and not each.requires_grad for each in own_weights(module).values())


def _has_state(module: nn.Module) -> bool:
    holds_tensors = any(isinstance(thing, torch.Tensor) for _, thing in _holdings(module))
    return holds_tensors or bool(own_buffers(module)) or _has_frozen_weights(module)


def _holdings(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each step pays for the walk, so it does not go far."""
    return holdings(module, depth=3, longest=64)


def _is_state(thing: Any) -> bool:
    with contextlib.suppress(RuntimeError):  # an old result of a CUDA graph refuses to be looked at
        return isinstance(thing, torch.Tensor) and not thing.requires_grad and is_plain(thing)
    return False


def _repeats_elements(tensor: torch.Tensor) -> bool:
    return 0 in (strides := tensor.stride()) and any(
        n > 1 and not s for n, s in zip(tensor.shape, strides, strict=True)
    )
