"""Copies of the buffers that a graph overwrites, from before it ran."""

import itertools
from collections.abc import Iterable, Iterator

import torch

from fxnan._torch.tensors import flat_copy, pieces

_clock = itertools.count()


class Saved:
    """One copy for each device and dtype, since a model may have hundreds of small buffers."""

    __slots__ = ("_groups", "key", "time")

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        self.key, self.time = tuple(map(id, buffers)), next(_clock)
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for buffer in buffers:
            groups.setdefault((buffer.device, buffer.dtype), []).append(buffer)
        self._groups = [(group, flat_copy(group)) for group in groups.values()]

    def pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each buffer with its old value."""
        for group, flat in self._groups:
            yield from zip(group, pieces(flat, group), strict=True)

    def restore(self) -> None:
        for buffer, old in self.pairs():
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(old)


def restore(copies: Iterable[Saved]) -> None:
    """Give each buffer the oldest of its values."""
    for saved in sorted(copies, key=lambda saved: -saved.time):
        saved.restore()
