"""The ops of a step, with their operands by name only. It keeps only the tensors that the step did not make."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from fxnan._torch.frames import Position
from fxnan._torch.tensors import negative_view
from fxnan.graph.aliases import found_in
from fxnan.graph.checks import Refusal
from fxnan.graph.generators import RandomState

Memory = weakref.ref[torch.UntypedStorage]
"""Names a tensor's data without keeping it. It equals no other, also when both are gone."""

LONGEST_TAPE = 2**18  # ops
_MOST_KEPT = 2**30  # bytes of inputs; a replay finds any others only if the user still has them
_MOST_COPIED = 2**27  # bytes of large tensors from before the step that it overwrites
_SMALL = 2**18  # a buffer of up to so many bytes is always copied
_new_view = tuple.__new__


class View(NamedTuple):
    """Stands for a dense tensor. Any other kind, such as a sparse one, is on the tape as itself."""

    memory: Memory
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def on(self, storage: torch.UntypedStorage | None) -> torch.Tensor | None:
        """The tensor, if there is memory for it. FSDP takes a weight's away."""
        last = self.offset + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        if storage is None or (0 not in self.shape and storage.nbytes() <= last * self.dtype.itemsize):
            return None
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor = empty.set_(storage, self.offset, self.shape, self.stride)
        tensor = tensor.conj() if self.is_conj else tensor
        return negative_view(tensor) if self.is_neg else tensor


def view_of(tensor: torch.Tensor) -> View | None:
    try:
        layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
        return _new_view(View, (weakref.ref(tensor.untyped_storage()), *layout))
    except RuntimeError:  # it has no strides or no storage
        return None


@dataclass(slots=True, eq=False)
class TapedOp:
    """One op."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    positions: list[Position]
    """The frames that called it, innermost first, as far as the block or the autograd engine."""
    module: nn.Module | None
    running: int | None = None
    """In backward, the sequence number of the autograd node."""
    numbers: range = range(0)
    """Those of the autograd nodes that were made since the op before."""
    has_gradients: bool = False
    """The grad mode."""
    results: list[Any] | None = None
    """None if it raised."""
    is_differentiated: bool = False
    """Noted only after an op that wrote in place."""
    writes: tuple[tuple[View, int], ...] = ()
    """What it overwrote, with the version that autograd knew it by until then."""
    random: RandomState | None = None
    """For a random op: the state from which it drew."""
    extremes: tuple[torch.Tensor, ...] = ()
    """The least and the greatest element of each result, if the op is one that can fail. Still on the device."""
    is_seed: bool = False
    """It made the 1 that `backward()` starts from."""

    @property
    def operands(self) -> list[View]:
        return list(found_in(View, (self.args, self.kwargs)))

    @property
    def outputs(self) -> list[View]:
        return list(dict.fromkeys([*found_in(View, self.results), *(view for view, _ in self.writes)]))


class Tape:
    def __init__(self) -> None:
        self.entries: list[TapedOp] = []
        self.known: set[Memory] = set()
        self.sources: dict[Memory, torch.UntypedStorage | None] = {}
        """The memory that was there before. None if there was no room to keep it."""
        self.weights: set[Memory] = set()
        """The sources that are trained."""
        self.overwritten: dict[Memory, torch.UntypedStorage | None] = {}
        """The old contents of each source that was written to. None if they were not worth a copy."""
        self.blank: dict[Memory, TapedOp] = {}
        """Memory that was allocated and that no op has written to, with the op that allocated it."""
        self.refusals: list[tuple[TapedOp, Refusal]] = []
        """The domain checks that were stepped over, or on an accelerator may have been, and not yet judged."""
        self._kept = self._copied = 0

    def operand(self, value: Any) -> Any:
        """An argument as it goes on the tape."""
        if isinstance(value, torch.Tensor):
            if (view := view_of(value)) is None:
                return value
            if view.memory not in self.known:
                self._add_source(view.memory, value)
            return view
        return list(map(self.operand, value)) if isinstance(value, list | tuple) else value

    def result(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if (view := view_of(value)) is None:
                return value
            self.known.add(view.memory)
            return view
        return list(map(self.result, value)) if isinstance(value, list | tuple) else None

    def before_write(self, memory: Memory, *, may_copy: bool) -> None:
        self.blank.pop(memory, None)
        if memory in self.sources and memory not in self.overwritten:
            self.overwritten[memory] = None
            if may_copy and (storage := memory()) is not None:
                size = storage.nbytes() if storage.nbytes() > _SMALL else 0
                if self._copied + size <= _MOST_COPIED:
                    self._copied += size
                    self.overwritten[memory] = storage.clone()

    def forget_tensors(self) -> None:
        """From here on the tape can only say where its ops were, and which of them failed."""
        self.sources, self.overwritten = dict.fromkeys(self.sources), {}

    def _add_source(self, memory: Memory, tensor: torch.Tensor) -> None:
        self.known.add(memory)
        storage: torch.UntypedStorage | None = tensor.untyped_storage()
        if isinstance(tensor, nn.Parameter):
            self.weights.add(memory)
        elif self._kept + (size := tensor.untyped_storage().nbytes()) <= _MOST_KEPT:
            self._kept += size
        else:
            storage = None
        self.sources[memory] = storage
