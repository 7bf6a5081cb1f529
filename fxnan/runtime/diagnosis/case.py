"""Gather what is known of a fault, for each cause to read. No cause changes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from fxnan import kinds
from fxnan.findings import Cause, Event
from fxnan.kinds.kind import KINDS
from fxnan.runtime.diagnosis import experiments
from fxnan.runtime.diagnosis.suspects import Batch, Suspects
from fxnan.runtime.diagnosis.transient import Comparison
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.history.history import HISTORIES
from fxnan.runtime.history.trends import Trends
from fxnan.runtime.journal.models import names_in_running_code
from fxnan.runtime.state.finite import spoiled_among

_FURTHER_RUNS = 2


@dataclass(frozen=True)
class Shown:
    """A cause holds."""

    summary: str
    fix: str = ""
    """If it is empty, the advice for the op stands."""
    evidence: Sequence[str] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """The diagnosis gets these further fields."""
    place: Mapping[str, Any] = field(default_factory=dict)
    """The event gets these fields anew, since the cause knows better where the fault is."""
    rules_out: Mapping[Cause, str] = field(default_factory=dict)
    """It speaks against these causes. An empty text reopens one."""
    is_tried: bool = False
    """The failed step has been run with the fix, and was finite."""


@dataclass(frozen=True)
class NotShown:
    """A cause does not hold. Only with a reason is it ruled out."""

    reason: str = ""
    evidence: Sequence[str] = ()


Verdict = Shown | NotShown


class Case:
    def __init__(self, event: Event, trial: Trial, weights: Sequence[torch.Tensor]) -> None:
        """`weights` are those that the step trains."""
        self.event, self.trial, self.batch, self.kind = event, trial, Batch(trial), KINDS[event.kind]
        self.weights = list(weights or trial.noted.root.parameters())
        self.history = HISTORIES.find(self.weights)
        self.is_update = event.phase == "update"
        self.came_in_state = event.arrived_in in ("weight", "buffer")
        has_finite_weights = not self.is_update and self.kind is not kinds.ARRIVED
        self.trends = None if self.history is None else Trends(self.history, has_finite_weights=has_finite_weights)

    @cached_property
    def name_of(self) -> Callable[[object], str]:
        return names_in_running_code(self.trial.noted.root)

    @property
    def is_in_library(self) -> bool:
        return self.event.frame is not None and self.event.frame.in_library

    @cached_property
    def did_not_recur(self) -> bool:
        """An uncompiled second run is finite."""
        return not (self.is_update or self.came_in_state or self.event.replayed) and self.trial.again.fails is False

    @property
    def lies_in_the_step(self) -> bool:
        """Experiments on the step can tell something, since it made the value and may do so again."""
        return not (self.is_update or self.came_in_state or self.did_not_recur)

    @cached_property
    def spoiled_in_training(self) -> list[torch.Tensor]:
        """These weights brought the value, and were finite when the run first saw them."""
        return spoiled_among(self.history.first_finite()) if self.history and self.event.arrived_in == "weight" else []

    @cached_property
    def fails_compiled(self) -> bool | None:
        return self.trial.noted.is_compiled and experiments.fails_compiled(self.trial)

    @cached_property
    def comparison(self) -> Comparison | None:
        trial = self.trial
        return Comparison(trial) if trial.roots and not (trial.doubts or trial.noted.is_compiled) else None

    @cached_property
    def doubt(self) -> str:
        """For this reason a finite second run proves nothing."""
        if self.trial.doubts:
            return self.trial.doubts[0]
        if self.fails_compiled is not False:
            return "compiled code draws other random numbers" if self.fails_compiled else "it could not run compiled"
        if self.comparison is not None and not self.comparison.is_same:
            return "it took another path"
        if experiments.differs_from_the_first_run(self.trial):
            return "its finite values differ from those of the first"
        program = self.trial.program
        is_steady = program is None or not any(self.trial.run(program).fails for _ in range(_FURTHER_RUNS))
        return "" if is_steady else "a further run fails again, as with a kernel that sums in any order"

    @cached_property
    def has_diverged(self) -> bool:
        if self.trends is None:
            return False
        is_overflow = self.kind.goal == "overflow" or self.kind in (kinds.UPDATE, kinds.ARRIVED, kinds.UNEXPLAINED)
        is_narrow = not self.is_update and bool(self.trial.again.narrow)
        return self.trends.is_divergence(is_overflow=is_overflow, is_narrow=is_narrow)

    @cached_property
    def fails_on_earlier_batch(self) -> bool | None:
        return experiments.fails_on_earlier_batch(self.trial)

    def is_cured_without(self, suspects: Suspects) -> tuple[bool | None, list[str]]:
        """Run the step without the suspects, or on an earlier batch if no row would be left, and give the evidence."""
        fails = experiments.fails_without(self.trial, suspects.rows, self.batch.size) if suspects.rows else None
        if fails is not None:
            rows = "that row" if len(suspects.rows) == 1 else "those rows"
            return not fails, [f"without {rows} of the batch, the step {'still fails' if fails else 'is finite'}"]
        if (fails := self.fails_on_earlier_batch) is None:
            return None, []
        return not fails, [f"with the same weights, an earlier batch {'fails too' if fails else 'is finite'}"]
