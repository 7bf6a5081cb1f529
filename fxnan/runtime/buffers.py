"""Copies of the buffers that a step overwrites, from before it ran."""

import abc
import itertools
import math
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import nn

from fxnan._torch.modules import users_path
from fxnan._torch.tensors import flat_copy, is_freed
from fxnan.graph.holdings import holdings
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

    def lost(self) -> list[torch.Tensor]:
        """The tensors that were written to, and whose old values it does not have."""
        return []


class Saved(Copy):
    """One copy for each device and dtype, since a model may have hundreds of small buffers."""

    __slots__ = ("_groups",)

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        super().__init__(tuple(map(id, buffers)))
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for buffer in buffers:
            groups.setdefault((buffer.device, buffer.dtype), []).append(buffer)
        self._groups = [(group, flat_copy(group), [each.shape for each in group]) for group in groups.values()]

    def tensors(self) -> list[torch.Tensor]:
        return [buffer for group, _, _ in self._groups for buffer in group]

    def pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each buffer with its old value."""
        for group, flat, shapes in self._groups:
            pieces = flat.split([shape.numel() for shape in shapes])
            yield from ((each, piece.view(shape)) for each, piece, shape in zip(group, pieces, shapes, strict=True))

    def again(self) -> "Saved":
        """The same buffers as they are now."""
        with torch.no_grad():
            return Saved(self.tensors())

    def restore(self) -> None:
        for buffer, old in self.pairs():
            with torch.inference_mode(buffer.is_inference()):
                if buffer.shape == old.shape:
                    buffer.data.copy_(old)
                else:  # as an observer of quantisation is resized by its first batch
                    buffer.data = old.clone()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has ordinary memory, which can be read and copied."""
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or is_freed(tensor))


def holds_nan(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and _holds_floats(tensor) and bool(tensor.isnan().any())


def _holds_floats(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1


def still_spoiled(roots: Collection[nn.Module], copies: Collection[Copy]) -> list[str]:
    """After a step has been undone: the state that holds NaN, and of which there was no copy."""
    copied = {id(buffer) for saved in copies if isinstance(saved, Saved) for buffer in saved.tensors()}
    named = [pair for root in roots for pair in (*root.named_buffers(), *root.named_parameters())]
    if lost := {id(each) for saved in copies for each in saved.lost()}:
        modules = (pair for root in roots for pair in root.named_modules())
        held = ((f"{path}.{name}".lstrip("."), each) for path, module in modules for name, each in holdings(module))
        named += (pair for pair in held if id(pair[1]) in lost)
    state = {
        users_path(name): each
        for name, each in named
        if not each.requires_grad and id(each) not in copied and _holds_floats(each)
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
