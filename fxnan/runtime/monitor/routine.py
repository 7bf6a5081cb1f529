"""Recognise a step that repeats the one before, so that a small model pays for little more than one check.

The journal only jots such a step down, and its autograd graph is not walked. Every 16th step is noted in full again.
"""

import math
import weakref
from collections.abc import Hashable, Sequence

import torch

from fxnan._torch.autograd import version_of
from fxnan._torch.distributed import is_distributed
from fxnan._torch.frames import Position
from fxnan._torch.tensors import each_norm
from fxnan._torch.weak import Ref, still_alive
from fxnan.runtime.history.history import History
from fxnan.runtime.journal.entries import Stretch
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.models import facts_of

_MOST_ELEMENTS = 2**19  # of the weights; beside the work of a larger model, a full note costs little


class Routine:
    def __init__(self, positions: list[Position], key: Hashable, history: History, weights: list[torch.Tensor]) -> None:
        """The loss is made at these `positions`. A weight that joins the step later is one of an optimizer's."""
        self.positions, self.key, self.history, self.loss = positions, key, weakref.ref(history), math.nan
        self._weights = list(map(Ref, dict.fromkeys((*weights, *history.stepped()))))
        self.value = math.nan
        """This is the last loss, and `loss` is its size."""
        self.first, self.is_quiet = id(weights[0]), False
        """The latter says that the last `backward()` had nothing to note."""

    def weights(self) -> list[torch.Tensor]:
        return [weight for weight in still_alive(self._weights) if weight.grad is not None]

    def is_fresh(self) -> bool:
        return (first := self._weights[0]()) is not None and first.grad is None

    def gradient_size(self) -> float:
        """Give the norm of all the gradients together, or NaN if they are not plain."""
        gradients = [gradient for ref in self._weights if (gradient := getattr(ref(), "grad", None)) is not None]
        try:
            return math.hypot(*map(torch.Tensor.item, each_norm(gradients)))
        except (RuntimeError, TypeError):
            return math.nan


def can_become_routine(journal: Journal, stretch: Stretch, weights: Sequence[torch.Tensor]) -> bool:
    """Tell whether a healthy step that has been noted in full had nothing in it that jottings would lose."""
    if journal.unit or journal.scaler or stretch.is_judged or is_distributed():
        return False
    if sum(map(torch.numel, weights)) > _MOST_ELEMENTS:
        return False
    if not all(weight.is_cpu and weight.dtype is torch.float32 and weight.is_leaf for weight in weights):
        return False
    kept = (value for call in stretch.calls for value in call.operands if value.kept is not None)
    alive = (value.reference() for value in stretch.results)
    is_overwritten = any(value.kept is not None and version_of(value.kept) != value.version for value in kept)
    goes_on = any(tensor is not None and tensor.grad_fn and tensor.grad_fn not in journal.walked for tensor in alive)
    return all(facts_of(model).is_plain for model in stretch.models) and not (is_overwritten or goes_on)
