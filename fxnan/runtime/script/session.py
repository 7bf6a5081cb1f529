"""`fxnan.run`: the block that follows a run, and what it has to tell afterwards."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fxnan._torch.interception import listener
from fxnan._torch.ops import unwatched
from fxnan.errors import FxnanError, GrowthWarning, GuardWarning, InputError, NonFiniteError
from fxnan.findings import Event, Forecast, Frame
from fxnan.graph.checks import TOO_LARGE, is_refusal
from fxnan.graph.sites import caller, frames, is_plumbing
from fxnan.report.run import RunReport, check_output
from fxnan.report.text import render_forecast
from fxnan.runtime.journal.journal import Journal, journal_for
from fxnan.runtime.policy import Action, Policy
from fxnan.runtime.script.asserts import confining
from fxnan.runtime.script.monitor import Monitor
from fxnan.runtime.script.timeline import curves_of
from fxnan.runtime.state import STATE

_ABOUT_NAN = re.compile(r"\b(nans?|infs?)\b|finit|diverge", re.IGNORECASE)
_MOST_FAULTS = 100


@dataclass(kw_only=True, eq=False)
class run(Policy):
    """Follow all the training, validation and inference in a block, as `fxnan run` does for a script.

    A healthy step pays for a few statistics. A fault is explained by running its step again, and its event has a
    diagnosis. Steady growth gives a `GrowthWarning`. The block gives this object, which a notebook shows as a page.

    Args:
        output: A file that ends in `.json` or `.html`, for the report.
        on_fault: `"raise"`, `"skip"`, `"warn"`, or a callable that gets the event and returns one of them.
        max_skips: How many steps in a row may be skipped. The next fault raises.
        capture_dir: Where to keep each fault with its batch, for `load_capture`.
        max_captures: How many captures that directory may hold.
        max_capture_bytes: How large one may be.
    """

    output: str | os.PathLike[str] | None = None
    faults: list[Event] = field(default_factory=list, init=False, repr=False)
    """The first 100."""
    warnings: list[Forecast] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._path = None if self.output is None else check_output(self.output)
        self._exits: contextlib.ExitStack | None = None
        self._monitor: Monitor | None = None
        self._subject, self._stopped = "", list[tuple[Event, str]]()
        """What is being run; and each fault that raised, with its message."""
        self._written: int | None = None if self._path is None else _time_of(self._path)
        if callable(self.on_fault):
            self.on_fault = _as_users_code(self.on_fault)

    def __enter__(self) -> "run":
        if self._exits is not None:
            raise InputError("this fxnan.run block is open already")
        with contextlib.ExitStack() as exits:
            exits.callback(STATE.detach, self)
            STATE.attach(self)  # first, so that its hooks run while the journal is suspended
            exits.enter_context(journal_for(self._new_monitor, takes_over=True))
            assert self._monitor is not None
            exits.enter_context(confining(self._monitor.passes.refusals))
            exits.callback(setattr, warnings, "showwarning", warnings.showwarning)
            warnings.showwarning = _at_users_line(warnings.showwarning)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._exits is not None and self._monitor is not None
        exits, self._exits, journal = self._exits, None, self._monitor.journal
        with exits, journal.suspended(), contextlib.ExitStack() as last:
            last.callback(self._write)
            if error is None or (isinstance(error, SystemExit) and not error.code):
                journal.end_pass()
                journal.do(self._monitor.finish)
            elif isinstance(error, Exception | SystemExit) and not isinstance(error, FxnanError):
                self._explain(error, journal)

    @property
    def _has_seen_anything(self) -> bool:
        monitor = self._monitor
        return monitor is not None and bool(monitor.histories or monitor.passes.count or monitor.journal.has_failed)

    def _new_monitor(self, journal: Journal) -> Monitor:
        self._monitor = Monitor(journal, self, self._hear, self._warn)
        return self._monitor

    def _explain(self, error: BaseException, journal: Journal) -> None:
        """One of PyTorch's errors about a bad value gives way to the fault. The user's own gets it as a note."""
        is_torchs = is_refusal(error) or TOO_LARGE in str(error)
        if is_torchs or isinstance(error, AssertionError | SystemExit) or _ABOUT_NAN.search(str(error)):
            assert self._monitor is not None
            try:
                journal.do(self._monitor.passes.judge_unfinished)
            except NonFiniteError as fault:
                if is_torchs:
                    raise fault from error
                error.add_note(str(fault))

    def _placed(self, event: Event) -> Event:
        if event.step is not None or (history := STATE.histories.latest) is None:
            return event
        return replace(event, step=max(history.step - (event.phase == "update"), 0))

    def _hear(self, event: Event, action: Action, message: str) -> None:
        """Also of the faults that the script's own guard, `watch` block or callback has caught."""
        self._stopped += [(event, message)] * (action == "raise" and len(self._stopped) < _MOST_FAULTS)
        if len(self.faults) < _MOST_FAULTS:
            self.faults.append(self._placed(event))
            self._write()

    def _warn(self, forecast: Forecast) -> None:
        self.warnings.append(forecast)
        self._write()
        file, line = next(((frame.file, frame.line) for frame in caller()), ("fxnan", 0))
        warnings.warn_explicit(GrowthWarning(render_forecast(forecast)), None, file, line)

    def _report(self) -> RunReport:
        histories = {} if self._monitor is None else self._monitor.histories
        with unwatched():
            curves = [curve for history, names in list(histories.items())[-1:] for curve in curves_of(history, names)]
        steps = max((history.step for history in histories), default=0)
        return RunReport(self._subject, self.faults, self.warnings, steps, curves)

    def _write(self) -> None:
        """Every rank writes a fault before it raises. One with nothing to tell overwrites no other's report."""
        if self._path is None:
            return
        is_news = bool(self.faults)
        if is_news or (os.environ.get("RANK", "0") == "0" and self._written == _time_of(self._path)):
            try:
                self._report().write(self._path)
            except OSError as error:  # a full disk must neither stop the run nor hide its fault
                warnings.warn(f"fxnan could not write {self._path}: {error}", GuardWarning, stacklevel=1)
            self._written = None if is_news else _time_of(self._path)

    def _repr_html_(self) -> str:
        return self._report().to_html(is_fragment=True)


def _time_of(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.is_file() else None


def _as_users_code(on_fault: Callable[[Event], Action]) -> Callable[[Event], Action]:
    """Its errors are not fxnan's own, which the journal would keep from the run."""

    def call(event: Event) -> Action:
        try:
            return on_fault(event)
        except Exception:
            if (journal := listener()) is not None:
                journal.is_in_users_code = True
            raise

    return call


def _at_users_line(show: Callable[..., None]) -> Callable[..., None]:
    """A warning names the frame that called PyTorch, which is now one of fxnan's wrappers."""

    def show_moved(message: Any, category: Any, file: str, line: int, *rest: Any, **named: Any) -> None:
        if is_plumbing(file) and not issubclass(category, GuardWarning) and not Frame(file, line, "").in_torch:
            running = (Frame(each.f_code.co_filename, each.f_lineno, "") for each in frames())
            own = (
                each
                for each in running
                if not (is_plumbing(each.file) or each.in_torch or each.file == warnings.__file__)
            )
            file, line = next(((each.file, each.line) for each in own), (file, line))
        show(message, category, file, line, *rest, **named)

    return show_moved
