"""Copies of the buffers that a graph overwrites, from before it ran."""

import abc
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fxnan._torch.tensors import flat_copy, pieces

CLOCK = itertools.count()
"""Orders the copies and the calls of a step."""


class Copy(abc.ABC):
    """The old values of some buffers."""

    __slots__ = ("key", "time")

    def __init__(self, key: tuple[int, ...]) -> None:
        self.key, self.time = key, next(CLOCK)

    @abc.abstractmethod
    def restore(self) -> None: ...


class Saved(Copy):
    """One copy for each device and dtype, since a model may have hundreds of small buffers."""

    __slots__ = ("_groups",)

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        super().__init__(tuple(map(id, buffers)))
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for buffer in buffers:
            groups.setdefault((buffer.device, buffer.dtype), []).append(buffer)
        self._groups = [(group, flat_copy(group)) for group in groups.values()]

    def pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each buffer with its old value."""
        for group, flat in self._groups:
            yield from zip(group, pieces(flat, group), strict=True)

    def again(self) -> "Saved":
        """The same buffers as they are now."""
        with torch.no_grad():
            return Saved([buffer for group, _ in self._groups for buffer in group])

    def restore(self) -> None:
        for buffer, old in self.pairs():
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(old)


class SavedModules(Saved):
    """Also puts back a buffer that a module has rebound."""

    __slots__ = ("_bound",)

    def __init__(self, entries: list[tuple[dict[str, Any], str]]) -> None:
        """Each entry is a module's table of buffers, and a name in it."""
        self._bound = [(table, name, table[name]) for table, name in entries]
        with torch.no_grad():
            super().__init__([buffer for _, _, buffer in self._bound])

    def present(self) -> list[torch.Tensor]:
        return [table[name] for table, name, _ in self._bound if table.get(name) is not None]

    def again(self) -> "SavedModules":
        return SavedModules([(table, name) for table, name, _ in self._bound if table.get(name) is not None])

    def restore(self) -> None:
        super().restore()
        for table, name, buffer in self._bound:
            table[name] = buffer


def restore(copies: Iterable[Copy]) -> None:
    """Give each buffer the oldest of its values."""
    for saved in sorted(copies, key=lambda saved: -saved.time):
        saved.restore()


def statistics_of(root: nn.Module) -> list[torch.Tensor]:
    """The buffers that the norm layers update in training."""
    norms = (each for each in root.modules() if each.training and vars(each).get("track_running_stats"))
    return [buffer for norm in norms for buffer in norm.buffers(recurse=False) if not nn.parameter.is_lazy(buffer)]
