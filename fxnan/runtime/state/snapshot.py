"""Keep state as it was before a step, and put it back. A second run, a skip and a capture all use this one snapshot."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch.autograd import is_transformed, storage_of, version_of
from fxnan._torch.tensors import flat_copy, is_freed
from fxnan.graph.holdings import refill, restorer

Table = dict[Any, Any]
CLOCK = itertools.count()
"""It orders the snapshots and the calls of a step."""


class Snapshot:
    """The values of some tensors, and what each name in some tables was bound to."""

    def __init__(
        self,
        copied: Sequence[torch.Tensor] = (),
        *,
        uncopied: Iterable[torch.Tensor] = (),
        registered: Sequence[Table] = (),
        tables: Sequence[Table] = (),
        sequences: Iterable[Any] = (),
        generators: Iterable[Any] = (),
        is_exact: bool = False,
    ) -> None:
        """The `registered` tables hold buffers and weights. Of an `uncopied` tensor only the memory is noted.

        An exact snapshot puts back all that its tables held. Any other puts back
        only the tensors and numbers that a step has replaced.
        """
        self._is_exact, self._registered = is_exact, len(registered)
        self._before = [(table, dict(table)) for table in (*registered, *tables)]
        self._after: list[Table] = [{}] * len(self._before)
        self._sequences = [(sequence, list(sequence)) for sequence in sequences]
        self._generators = [(generator, restorer(generator)) for generator in generators]
        self._uncopied = [(tensor, tensor.data, version_of(tensor)) for tensor in uncopied]
        self._copies: list[tuple[list[torch.Tensor], torch.Tensor, list[torch.Size]]] = []
        self._copy(copied)
        self.on_end: Callable[[], None] | None = None
        self.time, self.key = next(CLOCK), tuple(map(id, (*registered, *tables) or copied))

    def _copy(self, tensors: Sequence[torch.Tensor]) -> None:
        """A model may have hundreds of small buffers, so those of one device and dtype share a copy."""
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for tensor in tensors:
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        for group in groups.values():
            with torch.no_grad():
                self._copies.append((group, flat_copy(group), [tensor.shape for tensor in group]))

    def before_write(self, target: torch.Tensor) -> None:
        """Copy a large tensor after all, since an op is about to overwrite its memory."""
        if self._uncopied and is_plain(target):
            storage = storage_of(target)
            due = [entry for entry in self._uncopied if storage_of(entry[1]) == storage and entry[1].is_contiguous()]
            self._copy([tensor for tensor, memory, _ in due if tensor.is_set_to(memory)])
            self._uncopied = [entry for entry in self._uncopied if id(entry[0]) not in set(map(id, self.tensors()))]

    def note_end(self) -> None:
        """Note that the call has returned. What is bound anew after this is put back only if it holds NaN."""
        self._after = [dict(table) for table, _ in self._before]
        if (action := self.on_end) is not None:
            self.on_end = None
            action()

    def clear(self) -> None:
        """Let go of everything, since the model is gone."""
        self._before, self._after, self._sequences = [], [], []
        self._generators, self._uncopied, self._copies = [], [], []

    def covers(self, table: Table) -> bool:
        return any(own is table for own, _ in self._before)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for group, _, _ in self._copies for tensor in group]

    def pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Give each copied tensor with its old value."""
        for group, flat, shapes in self._copies:
            pieces = flat.split([shape.numel() for shape in shapes])
            for tensor, piece, shape in zip(group, pieces, shapes, strict=True):
                yield tensor, piece.view(shape)

    def buffers(self) -> list[torch.Tensor]:
        """Give the tensors that now stand under the names of the copied buffers and frozen weights."""
        copied, tables = set(map(id, self.tensors())), self._before[: self._registered]
        found = (table.get(name) for table, old in tables for name, tensor in old.items() if id(tensor) in copied)
        return [tensor for tensor in found if tensor is not None]

    def lost(self) -> list[torch.Tensor]:
        """Give the tensors that have been written to, and of which there is no copy."""
        return [tensor for tensor, _, version in self._uncopied if version_of(tensor) != version]

    def again(self) -> "Snapshot":
        """Take an exact snapshot of the same state, as it is now."""
        copied = list({id(tensor): tensor for tensor in (*self.tensors(), *self.buffers())}.values())
        every = [*copied, *(tensor for tensor, _, _ in self._uncopied)]  # a copy must go back into its own memory
        tables, sequences = [table for table, _ in self._before], [sequence for sequence, _ in self._sequences]
        generators = [generator for generator, _ in self._generators]
        return Snapshot(
            copied, uncopied=every, tables=tables, sequences=sequences, generators=generators, is_exact=True
        )

    def restore(self, *, with_counters: bool = True) -> None:
        """The counters are the Python numbers and the generators, with which a fault may come back at every step."""
        for _, reset in self._generators:
            if with_counters and reset is not None:
                reset()
        for tensor, memory, _ in self._uncopied:
            if is_state(tensor) and is_state(memory) and tensor.shape == memory.shape and not tensor.is_set_to(memory):
                tensor.data = memory
        for tensor, old in self.pairs():
            with torch.inference_mode(tensor.is_inference()):
                if tensor.shape == old.shape:
                    tensor.data.copy_(old)
                else:  # an observer of quantisation is resized by its first batch
                    tensor.data = old.clone()
        for (table, before), after in zip(self._before, self._after, strict=True):
            if self._is_exact:
                refill(table, list(before.items()))
            for name, old in before.items():
                # `functional_call` swaps its own tensors back, and a loop may hand its batch over in an attribute.
                is_tensor = _has_replaced(now := table.get(name), old) and (
                    after.get(name) is not old or _holds_nan(now)
                )
                is_counter = {type(old), type(now)} <= {int, float} and after.get(name, old) != old
                if is_tensor or (is_counter and with_counters):
                    table[name] = old
        for sequence, items in self._sequences:
            known = set(map(id, items))
            if self._is_exact or any(id(item) not in known and _has_replaced(item, None) for item in sequence):
                refill(sequence, items)


def restore(snapshots: Iterable[Snapshot], *, with_counters: bool = True) -> None:
    """Give each piece of state the oldest of its values."""
    for snapshot in sorted(snapshots, key=lambda snapshot: -snapshot.time):
        snapshot.restore(with_counters=with_counters)


@contextlib.contextmanager
def rewound(snapshots: Sequence[Snapshot], *, with_counters: bool = True) -> Iterator[None]:
    """Have the state as it was before a step for a while, and then as it is now."""
    present = [snapshot.again() for snapshot in snapshots]
    try:
        restore(snapshots, with_counters=with_counters)
        yield
    finally:
        restore(present)


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether it has ordinary memory, which can be read and copied."""
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    is_dense = is_dense and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or is_transformed(tensor))
    return is_dense and not is_freed(tensor)


def is_state(thing: Any) -> bool:
    with contextlib.suppress(RuntimeError):  # an old result of a CUDA graph refuses to be looked at
        return isinstance(thing, torch.Tensor) and not thing.requires_grad and is_plain(thing)
    return False


def holds_plain_floats(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1


def _holds_nan(tensor: Any) -> bool:
    return holds_plain_floats(tensor) and bool(tensor.isnan().any())


def _has_replaced(now: Any, old: Any) -> bool:
    """A first result with a gradient is no state, and the loop may still want to read it."""
    if not isinstance(now, torch.Tensor) or now is old:
        return False
    return isinstance(old, torch.Tensor | int | float) or (old is None and now.grad_fn is None)
