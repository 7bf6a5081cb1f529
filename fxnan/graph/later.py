"""Bring small results from an accelerator to the host together, so that many checks cost one wait."""

import contextlib
import itertools
import threading
import weakref
from collections import defaultdict
from typing import Any

import torch

from fxnan._torch.ops import outside_modes
from fxnan.graph.devices import as_the_users, started_accelerator

_Queue = tuple[torch.device, torch.Stream | None]
_lock = threading.RLock()
_unread: "defaultdict[_Queue, weakref.WeakSet[Later]]" = defaultdict(weakref.WeakSet)


class Later:
    """A few numbers that may still be on a device. The first to be read fetches all that its stream has made.

    So code that needs several makes them all before it reads any.
    """

    __slots__ = ("__weakref__", "_queue", "_tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        """Nothing may write to the tensor afterwards."""
        self._tensor = tensor
        if not tensor.is_cpu:
            is_started = tensor.device.type == started_accelerator()
            self._queue = tensor.device, torch.accelerator.current_stream(tensor.device) if is_started else None
            with _lock:
                _unread[self._queue].add(self)

    @property
    def is_ready(self) -> bool:
        """Whether reading does not wait."""
        return self._tensor.is_cpu

    def as_it_is(self) -> torch.Tensor:
        """Wherever it lies now."""
        return self._tensor

    def on_host(self) -> torch.Tensor:
        if not self._tensor.is_cpu:
            with _lock:
                if not self._tensor.is_cpu:
                    self._fetch()
        return self._tensor

    def read(self) -> list[Any]:
        """The elements of a tensor that has at most one dimension."""
        numbers = self.on_host().tolist()
        return numbers if isinstance(numbers, list) else [numbers]

    def _fetch(self) -> None:
        """As bytes, so that all dtypes share one copy. The widest come first, which keeps each aligned."""
        waiting = sorted(_unread[self._queue], key=lambda each: (-each._tensor.itemsize, str(each._tensor.dtype)))
        groups = [list(group) for _, group in itertools.groupby(waiting, lambda each: each._tensor.dtype)]
        with outside_modes(), torch.no_grad(), self._queue[1] or contextlib.nullcontext():
            flats = [_joined([each._tensor.reshape(-1) for each in group]) for group in groups]
            whole = _joined([flat.view(torch.uint8) for flat in flats])
            with as_the_users():
                host = whole.cpu()
            for group, flat, data in zip(groups, flats, host.split([each.nbytes for each in flats]), strict=True):
                pieces = data.view(flat.dtype).split([each._tensor.numel() for each in group])
                for each, piece in zip(group, pieces, strict=True):
                    each._tensor = piece.view(each._tensor.shape)
        del _unread[self._queue]


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 and tensors[0].stride() == (1,) else torch.cat(tensors)
