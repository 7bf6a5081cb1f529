"""Map tensors to the nodes that hold their values, although ops write through views."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from fxnan._torch.autograd import Storage, storage_of

Item = TypeVar("Item")
_NESTS = (list, tuple)
_PLAIN = frozenset({int, float, bool, type(None)})  # most arguments are, and the test for a tensor is slow


def found_in(kind: type[Item], value: Any) -> list[Item]:
    """The items of that type among an op's arguments or results, however they nest."""
    if isinstance(value, kind):
        return [value]
    found: list[Item] = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _NESTS) else ():
        if type(item) not in _PLAIN:
            found += found_in(kind, item)
    return found


tensors_in = partial(found_in, torch.Tensor)


class Layout(NamedTuple):
    """Which elements of its storage a tensor shows."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        if tensor.layout != torch.strided:
            return cls(tuple(tensor.shape), (), 0, tensor.dtype)
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=False))

    def covers(self, other: "Layout") -> bool:
        has_no_gaps = self.end - self.offset == math.prod(self.shape)
        return has_no_gaps and self.dtype == other.dtype and self.offset <= other.offset and other.end <= self.end


def after_write(old: torch.Tensor, written: torch.Tensor, seen: Layout, target: Layout) -> torch.Tensor:
    """What a tensor holds once `written` is stored through another view of its memory. A node's target."""
    places = torch.arange(max(seen.end, target.end), device=old.device)
    here, there = (places.as_strided(view.shape, view.stride, view.offset) for view in (seen, target))
    memory = old.new_zeros(len(places))
    memory[here] = old
    memory[there] = written
    return memory[here]


@dataclass
class _Writes:
    views: dict[Layout, tuple[fx.Node, int]] = field(default_factory=dict)
    """Each view's node, and how many of the writes that node has seen."""
    writes: list[tuple[fx.Node, Layout]] = field(default_factory=list)


class Aliases:
    """Makes the graph functional: reading a view that a write has outdated adds an `after_write` node."""

    def __init__(
        self,
        new_source: Callable[[torch.Tensor], fx.Node],
        new_update: Callable[[tuple[fx.Node, fx.Node, Layout, Layout], torch.Tensor], fx.Node],
    ) -> None:
        self._new_source = new_source
        self._new_update = new_update
        self._memories: dict[Storage, _Writes] = {}

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        memory, layout = self._memory(tensor), Layout.of(tensor)
        node, seen = memory.views.get(layout) or (self._new_source(tensor), 0)
        for written, target in memory.writes[seen:]:
            node = self._new_update((node, written, layout, target), tensor)
        memory.views[layout] = node, len(memory.writes)
        return node

    def bind(self, tensor: torch.Tensor, node: fx.Node, *, written: bool = False) -> None:
        memory, layout = self._memory(tensor), Layout.of(tensor)
        if written:
            memory.writes.append((node, layout))
        memory.views[layout] = node, len(memory.writes)

    def last_write(self, tensor: torch.Tensor, ago: int = 1) -> fx.Node | None:
        writes = self._memory(tensor).writes[-ago:]
        return writes[0][0] if writes else None

    def _memory(self, tensor: torch.Tensor) -> _Writes:
        storage = storage_of(tensor)
        return self._memories.get(storage) or self._memories.setdefault(storage, _Writes())
