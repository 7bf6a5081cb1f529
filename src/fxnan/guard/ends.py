"""Look at the losses and the gradients that a `backward()` has left."""

import math
from collections.abc import Sequence

import torch

from fxnan.graph.step import SinkRole
from fxnan.guard import windows
from fxnan.guard.screen import Screen

_LARGEST_LOSS = 2.0**16  # a loss that overflows under a scale that leaves less room than this may be healthy


class Ends:
    """The losses and the gradients that a `backward()` has left, as they are now."""

    def __init__(self, losses: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor]) -> None:
        self._losses = losses
        self._watched = leaves if windows.is_calm() else [each for each in leaves if not windows.is_tainted(each)]
        gradients = [leaf.grad for leaf in self._watched]
        self.has_every_gradient = all(each is not None for each in gradients)
        self._screen = Screen([*losses, *gradients])

    def spoiled(self, scale: float = 1.0) -> list[tuple[SinkRole, torch.Tensor]]:
        """Each spoiled loss, and each leaf whose gradient is spoiled."""
        found: list[tuple[SinkRole, torch.Tensor]] = []
        for position, peak in sorted(self._screen.read().items()):
            if position >= len(self._losses):
                found.append(("gradient", self._watched[position - len(self._losses)]))
            elif math.isnan(peak) or not _may_overflow(self._losses[position], scale):
                found.append(("loss", self._losses[position]))
        return found


def _may_overflow(loss: torch.Tensor, scale: float) -> bool:
    return scale > 1 and scale * _LARGEST_LOSS >= torch.finfo(loss.dtype).max
