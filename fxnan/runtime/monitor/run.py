"""`fxnan.run` is the monitor with a long memory: it warns of growth, and writes the run's report."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fxnan._torch.distributed import own_rank
from fxnan._torch.interception import hearing_distributions_whole, paused
from fxnan._torch.patches import Shared
from fxnan.errors import GuardWarning, InputError
from fxnan.findings import Event, Forecast, Rewind
from fxnan.report.run import RunReport, check_output
from fxnan.report.text import counted, moment_of, plain, where
from fxnan.runtime.diagnosis.suspects import Batch
from fxnan.runtime.diagnosis.trial import trial_of
from fxnan.runtime.history.forecast import forecast_for
from fxnan.runtime.history.history import HISTORIES, History
from fxnan.runtime.history.timeline import curves_of
from fxnan.runtime.journal.journal import THIS_THREAD
from fxnan.runtime.journal.models import names_in_running_code, root_of
from fxnan.runtime.journal.notices import REPORTS, warn
from fxnan.runtime.monitor.blocks import Block
from fxnan.runtime.monitor.follower import Door, Follower
from fxnan.runtime.monitor.threads import Threads
from fxnan.runtime.respond.loggers import log
from fxnan.runtime.respond.policy import AUDIENCE, Action, MonitorPolicy

_MOST_FAULTS, _MOST_HISTORIES = 100, 4
_WRITTEN_EVERY = 60.0  # seconds
_LEAP = 100.0  # times the losses before


@Shared
def _distributions() -> Iterator[None]:
    """They are many, so a block that lasts only one step leaves them alone."""
    with hearing_distributions_whole():
        yield


@dataclass(kw_only=True, eq=False)
class run(MonitorPolicy):
    """Follow all the training, validation and inference in a block, as `fxnan run` does for a script.

    A healthy step pays for a few statistics. A fault is explained by running its step again, and its event has a
    diagnosis. Steady growth gives a `GrowthWarning`. The block gives this object, which a notebook shows as a page.

    Args:
        output: A file that ends in `.json` or `.html`, for the report.
        on_fault: `"raise"`, `"skip"`, `"rewind"`, `"warn"`, or a callable that gets the event and returns one of them.
        max_skips: How many steps in a row may be skipped. The next fault raises.
        capture_dir: Where to keep each fault with its batch, for `load_capture`.
        max_captures: How many captures that directory may hold.
        max_capture_bytes: How large one may be.
        max_rewinds: How often a run may be rewound.
        max_snapshot_bytes: How much host memory the snapshots and the last batches may take.
        snapshot_dir: Where snapshots go that do not fit.
    """

    output: str | os.PathLike[str] | None = None
    faults: list[Event] = field(default_factory=list, init=False, repr=False)
    """It holds the first 100."""
    warnings: list[Forecast] = field(default_factory=list, init=False, repr=False)
    rewinds: list[Rewind] = field(default_factory=list, init=False, repr=False)
    notices: list[str] = field(default_factory=list, init=False, repr=False)
    """Each tells of a part of the run that was not checked, or of a spoiled step that the script has left out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._path = None if self.output is None else check_output(self.output)
        self._exits: contextlib.ExitStack | None = None
        self._block: Block | None = None
        self._threads = Threads(Door(policy=self, on_backward=self._on_backward))
        self._show: Callable[[Warning], None] = warn
        self._may_be_blank: Callable[[bool], bool] = bool
        """It hears whether the file is as this run left it, and says whether a report without a fault may go there."""
        self._actions: Counter[Action] = Counter()
        self._known_rank, self._due = int(os.environ.get("RANK", "0")), time.monotonic() + _WRITTEN_EVERY
        self._histories: dict[History, dict[int, str]] = {}
        """The last few stand here with the names of their weights, which a report needs after the model is gone."""
        self._subject, self._stopped = "", list[tuple[Event, str]]()
        """These faults have raised, with these messages."""
        self._written: int | None = None if self._path is None else _time_of(self._path)

    def __enter__(self) -> "run":
        if self._exits is not None:
            raise InputError("this fxnan.run block is open already")
        with contextlib.ExitStack() as exits:
            exits.callback(self._write)
            AUDIENCE.append(self._hear)
            exits.callback(AUDIENCE.remove, self._hear)
            REPORTS.append(self._take_notice)
            exits.callback(REPORTS.remove, self._take_notice)
            _distributions.attach(self)
            exits.callback(_distributions.detach, self)
            self._block = exits.enter_context(Block(Door(policy=self, on_backward=self._on_backward)))
            exits.enter_context(self._threads.following())
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self._exits is not None
        exits, self._exits = self._exits, None
        exits.__exit__(kind, error, traceback)

    @property
    def _has_seen_anything(self) -> bool:
        return self._threads.has_seen_anything or (self._block is not None and self._block.follower.has_seen_anything)

    @property
    def _rank(self) -> int:
        """It is still known after the script has destroyed its process group."""
        self._known_rank = self._known_rank if (rank := own_rank()) is None else rank
        return self._known_rank

    def _go_on_after_fork(self) -> None:
        """Follow a forked child as a run of its own."""
        self.faults, self.warnings, self.notices, self._stopped, self._actions = [], [], [], [], Counter()
        self._histories, self.rewinds = {}, []
        self._threads.forget()
        assert self._block is not None
        self._block.start_afresh()

    def _summary(self) -> str:
        """Sum up a run that has gone on past faults."""
        skipped, warned = self._actions["skip"], self._actions["warn"]
        parts = [f"skipped {counted(skipped, 'faulty step')}"] if skipped else []
        parts += [f"went on past {counted(warned, 'fault')}"] if warned else []
        lines = [f"fxnan: the run {' and '.join(parts)}; the first was {_brief(self.faults[0])}"] if parts else []
        if self.rewinds:
            fixes = "; ".join(dict.fromkeys(rewind.fix for rewind in self.rewinds[::-1]))
            lines.append(
                plain(f"fxnan: the run needed {counted(len(self.rewinds), 'rewind')}; the lasting fix: {fixes}")
            )
        return "\n".join(lines)

    def _tell(self, warning: Warning) -> None:
        self._show(warning)

    def _take_notice(self, text: str) -> None:
        if len(self.notices) < _MOST_FAULTS:
            self.notices.append(text)
            self._write()
            self._tell(GuardWarning(text))

    def _on_backward(self, roots: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
        journal = THIS_THREAD.journal
        assert isinstance(journal.reader, Follower)
        if (history := HISTORIES.find(weights)) is None:
            return
        vitals, rank = journal.reader.vitals, self._rank
        if self._path is not None and not rank and time.monotonic() > self._due:
            self._write()
        if weights := vitals.new_weights if history in self._histories else weights:
            name_of = names_in_running_code(root_of(journal.stretch.models))
            names = self._histories.setdefault(history, {})
            names |= {id(weight): name_of(weight) for weight in weights}
            self._histories = dict(list(self._histories.items())[-_MOST_HISTORIES:])
        if vitals.has_noted and not journal.stretch.is_spoiled:
            self._look_ahead(history, lambda: Batch(trial_of(journal, roots)))

    def _look_ahead(self, history: History, batch_of: Callable[[], Batch]) -> None:
        """At a leap of the loss the batch is looked at, since it is gone by the time that the run fails."""
        has_leapt = history.backwards == 1 or any(loss.has_leapt(history.step, _LEAP) for loss in history.of("loss"))
        is_new = history.shock is None or history.shock[0] < history.step - 8
        if has_leapt and is_new and (suspects := (batch := batch_of()).absurd()):
            history.shock = history.step, batch.culprits(suspects)
        if history.has_warned:
            return
        if forecast := forecast_for(history, names_in_running_code(None), lambda: batch_of().typical_size()):
            history.has_warned = True
            self._warn_of(forecast)

    @property
    def _keeps_past(self) -> bool:
        return True

    def _warn_of(self, warning: Forecast, outcome: str = "") -> None:
        if len(self.warnings) < _MOST_FAULTS:
            self.warnings.append(warning)
            log("warning", plain(warning.text), warning.step)
            self._write()
            super()._warn_of(warning, outcome)

    def _note_rewind(self, rewind: Rewind) -> None:
        super()._note_rewind(rewind)
        self.rewinds.append(rewind)
        self._write()

    def _amend_rewinds(self, *, lifted_at: int | None = None, passed_over: int = 0) -> None:
        super()._amend_rewinds(lifted_at=lifted_at)
        self.rewinds[:] = [
            replace(old, lifted_at=old.lifted_at or lifted_at) if old.remedy else old for old in self.rewinds
        ]
        self.rewinds[-1:] = [replace(last, passed_over=passed_over or last.passed_over) for last in self.rewinds[-1:]]

    def _placed(self, event: Event) -> Event:
        event = replace(event, rank=own_rank()) if event.rank is None else event
        if event.step is not None or (history := HISTORIES.latest()) is None:
            return event
        return replace(event, step=max(history.step - (event.phase == "update" and not history.since_update), 0))

    def _hear(self, event: Event, action: Action, message: str) -> None:
        """It also hears of the faults that the script's own guard, `watch` block or callback has caught."""
        if action == "raise" and len(self._stopped) < _MOST_FAULTS:
            self._stopped.append((event, message))
        self._actions[action] += 1
        log(action, _brief(event := self._placed(event)), event.step)
        if len(self.faults) < _MOST_FAULTS:
            self.faults.append(event)
            self._write()

    def _report(self) -> RunReport:
        histories = self._histories
        with paused():
            curves = [curve for history, names in list(histories.items())[-1:] for curve in curves_of(history, names)]
        steps = max((history.step for history in histories), default=0)
        return RunReport(self._subject, self.faults, self.warnings, steps, curves, self.notices, self.rewinds)

    def _write(self) -> None:
        """Every rank writes a fault before it raises. One with nothing to tell overwrites no other's report."""
        if self._path is None:
            return
        is_news, self._due = bool(self.faults), time.monotonic() + _WRITTEN_EVERY
        if is_news or (not self._rank and self._may_be_blank(_time_of(self._path) in (None, self._written))):
            try:
                self._report().write(self._path)
            except OSError as error:  # a full disk must neither stop the run nor hide its fault
                self._tell(GuardWarning(f"fxnan could not write {self._path}: {error}"))
            self._written = None if is_news else _time_of(self._path)

    def _repr_html_(self) -> str:
        return self._report().to_html(is_fragment=True)


def _brief(event: Event) -> str:
    return plain(", ".join(filter(None, [f"{event.kind} at {where(event.frame)}", moment_of(event)])))


def _time_of(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.is_file() else None
