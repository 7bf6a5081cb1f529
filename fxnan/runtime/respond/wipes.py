"""Warn of a clipping norm that overflows. It multiplies every gradient by 0, so the run stays finite and stops."""

import math
from collections.abc import Sequence
from typing import Any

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
from fxnan.runtime.state.snapshot import is_plain, weights_of

_MOST_LOOKS = 64  # steps after a gradient of 0


class Wipes:
    """One gradient of 0 has the journal keep its single numbers for a while, and the first to overflow is named."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._looks_left, journal.keeps_numbers = journal, _MOST_LOOKS, False

    def look_at(self, optimizer: Optimizer, policy: Policy) -> None:
        """Call it before an update, if other calls have followed `backward()`."""
        journal, history = self._journal, HISTORIES.latest()
        gradient = next((weight.grad for weight in weights_of(optimizer)[::-1] if weight.grad is not None), None)
        if not self._looks_left or history is None or gradient is None or not is_plain(gradient):
            return
        values = [value for value in journal.stretch.data if journal.keeps_numbers and _is_number(value.reference())]
        numbers: list[Any] = [value.reference() for value in values]
        makers = [(value.call.positions, name_of(value.call.function)) for value in values if value.call is not None]
        dtypes, step = [number.dtype for number in numbers], history.step

        def note(sizes: Sequence[float]) -> None:
            """On a device this runs once the host has waited anyway."""
            spoiled = (at for at, size in enumerate(sizes[1:]) if not (sizes[0] or math.isfinite(size)))
            if self._looks_left and (at := next(spoiled, None)) is not None:
                site, self._looks_left = Site(stack=caller_among(makers[at][0])), 0
                policy._warn_of(_warning(step, site, makers[at][1].strip("_"), dtypes[at]))
            journal.keeps_numbers = bool(self._looks_left) and (journal.keeps_numbers or not sizes[0])

        self._looks_left -= journal.keeps_numbers
        history.when_read(Norms([gradient, *numbers]), note)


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
