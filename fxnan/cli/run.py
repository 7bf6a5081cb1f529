"""`fxnan run`, from its parsed flags to its exit code."""

import contextlib
import functools
import os
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Callable
from types import TracebackType
from typing import Any

import wrapt

from fxnan._util.files import check_directory
from fxnan._util.scripts import check_script, run_as_main
from fxnan.errors import GuardWarning, NonFiniteError
from fxnan.findings import Event
from fxnan.report.run import RunReport, check_output

_FAULT = 1
_OWN = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen runpy>")
_HANDED_OVER = "handle_torch_function"


class ScriptRun:
    def __init__(self, flags: Namespace) -> None:
        """Whatever is wrong with the flags is said before the script starts."""
        if not flags.module:
            check_script(flags.script)
        self._flags, self._process = flags, os.getpid()
        self._output = None if flags.output is None else check_output(flags.output)
        self._capture_dir = None if flags.capture_dir is None else check_directory(flags.capture_dir)
        self._session: Any = None
        self._told: list[str] = []

    def __call__(self) -> int:
        """What the script raises is raised here, so that Python ends as it would have."""
        flags = self._flags
        try:
            with contextlib.ExitStack() as exits:
                # The script imports torch itself, since it may set up the environment first.
                wrapt.register_post_import_hook(functools.partial(self._start, exits), "torch")
                run_as_main(flags.script, flags.arguments, is_module=flags.module)
                if self._session is not None and os.getpid() == self._process:
                    self._session._threads.wait()
        except NonFiniteError:
            if not self._finish():
                raise
        except SystemExit as error:
            if not self._finish(error):
                raise
            if isinstance(error.code, str):
                print(error.code, file=sys.stderr)
        except BaseException as error:
            self._finish(error, is_shown=True)
            sys.excepthook = functools.partial(_show_without_own_frames, sys.excepthook)
            raise
        else:
            return _FAULT if self._finish() else 0
        return _FAULT

    def _start(self, exits: contextlib.ExitStack, torch: object) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            from fxnan.runtime.monitor.run import run  # only now that the script has imported torch

            session = run(on_fault=self._flags.on_fault, capture_dir=self._capture_dir, output=self._output)
            session._subject, session._show = self._flags.script, _print
            self._session = exits.enter_context(session)
            threading.excepthook = functools.partial(self._tell_at_once, threading.excepthook)
        except Exception as error:  # the script runs all the same
            warnings.warn(f"fxnan could not start, and does not follow this run: {error!r}", GuardWarning, stacklevel=1)

    def _tell_at_once(self, show: Callable[[Any], object], ending: Any) -> None:
        """A fault has ended a thread, and the others may go on for long."""
        if isinstance(ending.exc_value, NonFiniteError):
            self._told.append(str(ending.exc_value))
            _print(GuardWarning(self._told[-1]))
        else:
            show(ending)

    def _finish(self, error: BaseException | None = None, *, is_shown: bool = False) -> bool:
        """Say what there is to say, and whether a fault has raised. The script may have caught that."""
        if os.getpid() != self._process:  # the script has forked
            return False
        if self._session is None and self._output is not None:
            RunReport(self._flags.script).write(self._output)
        stopped = [] if self._session is None else self._session._stopped
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the script may have closed it
            sys.stdout.flush()
        for event, message in stopped[:1]:
            if _is_ours(event) and message not in (*self._told, *getattr(is_shown and error, "__notes__", ())):
                _print(GuardWarning(message))
        if error is None and not stopped and not (self._session and self._session._has_seen_anything):
            _print(GuardWarning("fxnan: no model ran in the script's process, so nothing was checked"))
        return bool(stopped)


def _is_ours(event: Event | None) -> bool:
    """Of several ranks, the guilty one tells a fault, and the first a warning."""
    rank = 0 if event is None else event.rank
    return rank is None or os.environ.get("RANK", str(rank)) == str(rank)


def _print(warning: Warning) -> None:
    """No filter or logger of the script's may hide it, and its text has its place."""
    if isinstance(warning, GuardWarning) or _is_ours(getattr(warning, "event", None)):
        print(warning, file=sys.__stderr__ if sys.stderr is None or sys.stderr.closed else sys.stderr)


def _show_without_own_frames(show: Callable[..., None], kind: Any, error: BaseException, _: object) -> None:
    seen, pending = set(), [error]
    for each in pending:
        if id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = _users_part(each.__traceback__)
            pending += filter(None, (each.__cause__, each.__context__))
    show(kind, error, error.__traceback__)


def _users_part(traceback: TracebackType | None) -> TracebackType | None:
    """From the script inward. A function of torch's that hands its call to fxnan's mode is there twice."""
    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if code.co_name == _HANDED_OVER:
            del kept[-1:]
        elif not code.co_filename.startswith(_OWN):
            kept.append(traceback)
        kept = [] if code is run_as_main.__code__ else kept
        traceback = traceback.tb_next
    whole = None
    for each in reversed(kept):
        whole = TracebackType(whole, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return whole
