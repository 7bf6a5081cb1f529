"""Copies of the buffers that a graph overwrites, from before it ran."""

import abc
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fxnan._torch.modules import own_buffers, users_path
from fxnan._torch.tensors import flat_copy, is_freed
from fxnan.graph.tensors import peaks_of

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
        self._groups = [(group, flat_copy(group), [each.shape for each in group]) for group in groups.values()]

    def pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each buffer with its old value."""
        for group, flat, shapes in self._groups:
            pieces = flat.split([shape.numel() for shape in shapes])
            yield from ((each, piece.view(shape)) for each, piece, shape in zip(group, pieces, shapes, strict=True))

    def again(self) -> "Saved":
        """The same buffers as they are now."""
        with torch.no_grad():
            return Saved([buffer for group, _, _ in self._groups for buffer in group])

    def restore(self) -> None:
        for buffer, old in self.pairs():
            with torch.inference_mode(buffer.is_inference()):
                if buffer.shape == old.shape:
                    buffer.data.copy_(old)
                else:  # as an observer of quantisation is resized by its first batch
                    buffer.data = old.clone()


class SavedModules(Saved):
    """Also puts back a buffer that a module has rebound."""

    __slots__ = ("_bound", "_kept")

    def __init__(self, entries: list[tuple[dict[str, Any], str]]) -> None:
        """Each entry is a module's table of buffers or of weights, and a name in it."""
        self._bound = [(table, name, table[name]) for table, name in entries]
        self._kept: list[bool] = []
        with torch.no_grad():
            super().__init__([buffer for _, _, buffer in self._bound])

    def note_end(self) -> None:
        """The module's call has returned."""
        self._kept = [table.get(name) is buffer for table, name, buffer in self._bound]

    def present(self) -> list[torch.Tensor]:
        return [table[name] for table, name, _ in self._bound if table.get(name) is not None]

    def again(self) -> "SavedModules":
        return SavedModules([(table, name) for table, name, _ in self._bound if table.get(name) is not None])

    def restore(self) -> None:
        super().restore()
        for (table, name, buffer), was_kept in itertools.zip_longest(self._bound, self._kept):
            now = table.get(name)
            if now is not buffer and (not was_kept or _holds_nan(now)):  # `functional_call` swaps back its own
                table[name] = buffer


class Bindings(Copy):
    """The buffers that a compiled call read, of which its module may since have rebound some to the call's results."""

    __slots__ = ("_entries",)

    def __init__(self, root: nn.Module, read: dict[str, torch.Tensor], results: list[Any], time: int) -> None:
        super().__init__(())
        self.time, self._entries = time, []
        for path, module in root.named_modules():
            for name, now in own_buffers(module).items():
                old = read.get(users_path(f"{path}.{name}").lstrip("."))
                is_other = old is not None and now is not None and now is not old and now.shape == old.shape
                if is_other and (any(now is each for each in results) or _holds_nan(now)):
                    self._entries.append((own_buffers(module), name, old))

    def restore(self) -> None:
        for table, name, old in self._entries:
            table[name] = old


def _holds_nan(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and _can_be_read(tensor) and bool(tensor.isnan().any())


def _can_be_read(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta
    return is_plain and tensor.is_floating_point() and tensor.itemsize > 1 and not is_freed(tensor)


def still_spoiled(roots: Iterable[nn.Module], copies: Iterable[Copy]) -> list[str]:
    """After a step has been undone: the buffers and frozen weights that hold NaN, and of which there was no copy."""
    copied = {id(buffer) for saved in copies if isinstance(saved, Saved) for buffer, _ in saved.pairs()}
    named = (pair for root in roots for pair in (*root.named_buffers(), *root.named_parameters()))
    state = {
        users_path(name): each
        for name, each in named
        if not each.requires_grad and id(each) not in copied and _can_be_read(each)
    }
    return [name for name, peak in zip(state, peaks_of(list(state.values())), strict=True) if math.isnan(peak)]


def restore(copies: Iterable[Copy]) -> None:
    """Give each buffer the oldest of its values."""
    for saved in sorted(copies, key=lambda saved: -saved.time):
        saved.restore()


def statistics_of(root: nn.Module) -> list[torch.Tensor]:
    """The buffers that the norm layers update in training."""
    norms = (each for each in root.modules() if each.training and vars(each).get("track_running_stats"))
    return [buffer for norm in norms for buffer in norm.buffers(recurse=False) if not nn.parameter.is_lazy(buffer)]
