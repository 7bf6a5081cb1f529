"""Decide whether a fault raises, warns or is skipped, tell the user, and keep a capture."""

import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from fxnan._torch.interception import paused
from fxnan._util.files import check_directory
from fxnan.errors import INTERNAL_ERRORS, GrowthWarning, InputError, NonFiniteError, NonFiniteWarning
from fxnan.findings import Event, Forecast, Rewind
from fxnan.graph.devices import as_the_users
from fxnan.report.text import plain, render_event, render_forecast, render_rewind
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.history.history import HISTORIES, past_of
from fxnan.runtime.journal.models import facts_of
from fxnan.runtime.journal.notices import warn
from fxnan.runtime.journal.step import ModelCall
from fxnan.runtime.respond.capture.store import FROZEN, LEAST_BYTES, write_capture
from fxnan.runtime.respond.loggers import log
from fxnan.runtime.state.snapshot import rewound

Action = Literal["warn", "skip", "rewind", "raise"]
ACTIONS: tuple[Action, ...] = ("warn", "skip", "rewind", "raise")
"""They run from the mildest to the strictest."""
OnFault = Action | Callable[[Event], Action]
AUDIENCE: list[Callable[[Event, Action, str], None]] = []
"""Each open `run` block hears of every fault in the process here, with its action and its message."""


@dataclass(kw_only=True, eq=False)  # not frozen: Dynamo sets an attribute on a backend that it finds by name
class Policy:
    """Holds the options that the guard, `watch`, `run` and the callbacks share."""

    on_fault: OnFault = "raise"
    max_skips: int = 20
    capture_dir: str | os.PathLike[str] | None = None
    max_captures: int = 10
    max_capture_bytes: int = 2**28
    _lasting: tuple[Event, Action] | None = field(default=None, init=False, repr=False)
    """This fault has left state spoiled, and got this action."""

    def __post_init__(self) -> None:
        if not callable(self.on_fault) and self.on_fault not in ACTIONS:
            raise InputError(f"on_fault must be 'raise', 'warn', 'skip', 'rewind' or a callable, not {self.on_fault!r}")
        for name, least in (("max_skips", 1), ("max_captures", 1), ("max_capture_bytes", LEAST_BYTES)):
            _check_count(name, getattr(self, name), least)
        if self.on_fault == "rewind" and not isinstance(self, MonitorPolicy):
            raise InputError("a Guard cannot rewind: use fxnan.run or a trainer's callback around the compiled model")
        if self.capture_dir is not None:
            self.capture_dir = check_directory(self.capture_dir)

    def _placed(self, event: Event) -> Event:
        """A trainer's callback adds the step."""
        return event

    def _obstacle(self) -> str:
        """A trainer's callback may know a reason why no step can be skipped."""
        return ""

    def _model_call(self) -> ModelCall | None:
        """A trainer's callback knows the batch."""
        return None

    def _tell(self, warning: Warning) -> None:
        """The command prints its own."""
        warn(warning)

    def _log(self, event: Event) -> None:
        """A trainer's callback has a logger."""

    @property
    def _keeps_past(self) -> bool:
        return False

    def _warn_of(self, warning: Forecast, outcome: str = "") -> None:
        """A run also has it in its report, as it has the next two."""
        self._tell(GrowthWarning(render_forecast(warning, "warning", outcome)))

    def _note_rewind(self, rewind: Rewind) -> None:
        log("rewind", plain(render_rewind(rewind)), rewind.step)

    def _amend_rewinds(self, *, lifted_at: int | None = None, passed_over: int = 0) -> None:
        """Hear that the caps have been lifted, or that the last rewind has passed over so many more batches."""
        if lifted_at is not None:
            log("lift", "a trial has shown that the run no longer needs its cap", lifted_at)


@dataclass(kw_only=True, eq=False)
class MonitorPolicy(Policy):
    """Adds the options of all that can keep snapshots, which the guard cannot."""

    max_rewinds: int = 10
    max_snapshot_bytes: int | None = None
    snapshot_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("max_rewinds", self.max_rewinds, 1)
        if self.max_snapshot_bytes is not None:
            _check_count("max_snapshot_bytes", self.max_snapshot_bytes, 0)
        if self.snapshot_dir is not None:
            self.snapshot_dir = check_directory(self.snapshot_dir)

    @property
    def _keeps_past(self) -> bool:
        return self.on_fault == "rewind"


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")


def choose(policy: Policy, event: Event) -> Action:
    event = policy._placed(event)
    with as_the_users():
        action = policy.on_fault(event) if callable(policy.on_fault) else policy.on_fault
    if action not in ACTIONS:
        error = InputError(f"on_fault must return 'raise', 'warn', 'skip' or 'rewind', not {action!r}")
        raise error from NonFiniteError(render_event(event), event)
    return action


def call_to_capture(policy: Policy, trial: Trial) -> ModelCall | None:
    if policy.capture_dir is None or not (trial.noted.calls or trial.roots):
        return None
    call = policy._model_call() or replace(trial.noted.model_call(), **trial.failed_call)
    models = [model for model in dict.fromkeys(trial.noted.models) if facts_of(model).has_weights]
    weights = (value.reference() for noted in trial.noted.calls for value in noted.operands if value.is_derived)
    past = past_of(HISTORIES.find(itertools.chain(trial.noted.root.parameters(), filter(torch.is_tensor, weights))))
    optimizers = [] if past is None else list(past.live_optimizers().values())
    step: dict[str, Any] = {}
    with paused(), contextlib.suppress(*INTERNAL_ERRORS):  # the model's arguments can stand for the batch
        step = trial.noted.for_replay()
    return replace(call, snapshots=trial.snapshots, step=step, models=models, optimizers=optimizers)


def announce(
    event: Event,
    action: Action,
    policy: Policy,
    skipped: int = 0,
    call: ModelCall | None = None,
    *,
    is_own: bool = True,
    obstacle: str = "",
    outcome: str = "",
) -> None:
    """`skipped` counts the steps in a row that have been skipped, with this one. It is 0 outside training.

    A fault that is not this rank's own is captured by the rank that has the batch. An `obstacle` makes a skip raise.
    A rewind has been carried out if there is an `outcome` to tell, and is otherwise taken for a skip.
    """
    action = "skip" if action == "rewind" and not outcome else action
    is_lasting = action != "rewind" and ("weights" in event.spoiled or "optimizer" in event.spoiled)
    if action == "skip" and is_lasting:
        what = "a weight" if "weights" in event.spoiled else "an optimizer's state"
        action, outcome = "raise", f"skipping cannot mend {what}: load a checkpoint"
    elif action == "skip" and obstacle:
        action, outcome = "raise", obstacle
    elif action == "skip" and skipped > policy.max_skips:
        action = "raise"
        outcome = f"the {skipped - 1} steps before this one were skipped too (max_skips={policy.max_skips})"
    elif action == "skip" and skipped:
        outcome = "the step is skipped"
    event, trouble = policy._placed(event), ""
    if policy.capture_dir is not None and is_own:
        event, trouble = _captured(event, call, Path(policy.capture_dir), policy)
    message = render_event(event, "error" if action == "raise" else "warning", trouble, outcome)
    if is_lasting or action == "warn":
        policy._lasting = event, action
    policy._log(event)
    for hear in AUDIENCE:
        hear(event, action, message)
    if action == "raise":
        raise NonFiniteError(message, event)
    policy._tell(NonFiniteWarning(message, event))


def _captured(event: Event, call: ModelCall | None, directory: Path, policy: Policy) -> tuple[Event, str]:
    try:
        with paused(), rewound(() if call is None else call.snapshots):
            path, omitted = write_capture(directory, event, call, policy.max_captures, policy.max_capture_bytes)
    except Exception as error:  # a full disk must not hide the fault
        reason = error.__context__ if isinstance(error.__context__, OSError) else error
        return event, f"no capture could be written to {directory}: {reason}"
    lost = "the frozen weights" if FROZEN in omitted else "the weights" if call and "state" in omitted else ""
    remark = f"the capture leaves out {lost}: they pass max_capture_bytes={policy.max_capture_bytes}"
    return replace(event, capture=str(path)), remark if lost else ""
