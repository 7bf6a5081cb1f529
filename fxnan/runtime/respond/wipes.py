"""Warn of a clipping norm that overflows. It multiplies every gradient by 0, so the run stays finite and stops."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from fxnan.findings import Diagnosis, Forecast, Site
from fxnan.graph.run import NARROW
from fxnan.graph.sites import caller_among
from fxnan.ranges.floats import dtype_name
from fxnan.runtime.history.history import HISTORIES, Norms
from fxnan.runtime.journal.entries import name_of
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.state.finite import FiniteCheck
from fxnan.runtime.state.snapshot import is_plain, weights_of

_MOST_LOOKS = 64  # steps after a gradient of 0


class Wipes:
    """One gradient of 0 has the journal keep its single numbers for a while, and the first to overflow is named."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._looks_left = journal, _MOST_LOOKS

    def look_at(self, optimizer: Optimizer, policy: Policy) -> None:
        """Call it before an update, if other calls have followed `backward()`."""
        journal, history = self._journal, HISTORIES.latest()
        gradient = next((weight.grad for weight in weights_of(optimizer)[::-1] if weight.grad is not None), None)
        if not self._looks_left or history is None or gradient is None or not is_plain(gradient):
            return
        if not journal.keeps_numbers:
            history.when_read(Norms([gradient]), self._note_size)
            return
        self._looks_left -= 1
        numbers = [(value, number) for value in journal.stretch.data if _is_number(number := value.reference())]
        spoiled = sorted(FiniteCheck([number for _, number in numbers]).read()) if not gradient.any() else []
        for value, number in (numbers[at] for at in spoiled[:1]):
            assert value.call is not None and number is not None
            site = Site(stack=caller_among(value.call.positions))
            policy._warn_of(_warning(history.step, site, name_of(value.call.function).strip("_"), number.dtype))
            self._looks_left = 0
        journal.keeps_numbers = bool(self._looks_left)

    def _note_size(self, sizes: Sequence[float]) -> None:
        self._journal.keeps_numbers |= not sizes[0] and bool(self._looks_left)


def _is_number(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not tensor.dim()


def _warning(step: int, site: Site, op: str, dtype: torch.dtype) -> Forecast:
    text = "the norm for clipping has overflowed and wiped the gradients, so this update learns nothing"
    summary = f"{op} overflows in {dtype_name(dtype)}"
    if dtype in NARROW:
        diagnosis, fix = Diagnosis(cause="precision", summary=summary), "compute the norm in float32, from g.float()"
    else:
        diagnosis, fix = Diagnosis(cause="divergence", summary=summary), "look for what makes the gradients so large"
    return Forecast(
        step=step, subject="clipping", text=text, diagnosis=diagnosis, fix=fix, file=site.file, line=site.line
    )
