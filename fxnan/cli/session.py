"""Follow one process of a job, and hand the options on to the processes that it starts."""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fxnan._util.files import check_directory
from fxnan.cli.tracebacks import show_without_own_frames
from fxnan.errors import GuardWarning, NonFiniteError
from fxnan.findings import Event
from fxnan.report.run import RunReport, check_output

OPTIONS, _JOB = "FXNAN_RUN", "FXNAN_JOB"
FAULT = 1
_NAMES = ("on_fault", "max_skips", "max_rewinds", "max_snapshot_bytes", "snapshot_dir", "capture_dir")
_OF_A_CHILD = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError", "CalledProcessError")
current: "Session | None" = None


class Session:
    def __init__(self, options: Namespace, *, subject: str) -> None:
        """Whatever is wrong with the options is raised here, before the script starts."""
        global current
        self._subject, self._process = subject, os.getpid()
        self._output = None if options.output is None else check_output(options.output)
        self._options = {name: value for name in _NAMES if (value := getattr(options, name)) is not None}
        self._options |= {name: check_directory(self._options[name]) for name in self._options if name.endswith("_dir")}
        self._options |= {} if self._output is None else {"output": self._output}
        self._exits, self._told, self._has_finished = contextlib.ExitStack(), list[str](), False
        self._job, self._owns_job = Path(os.environ[_JOB]) if _JOB in os.environ else None, False
        """Each process of the job leaves a file in this folder when it meets a fault."""
        self.run: Any = None
        current = self

    def hand_on(self) -> None:
        """Have the processes that this one starts followed too. They may have another working directory."""
        os.environ[OPTIONS] = shlex.join(f"--{name.replace('_', '-')}={value}" for name, value in self._options.items())
        if self._job is None:
            os.environ[_JOB] = str(Path(tempfile.gettempdir(), f"fxnan-job-{os.urandom(8).hex()}"))
            self._job, self._owns_job = Path(os.environ[_JOB]), True

    def start(self) -> None:
        """Call it once the process has imported torch, since it may set up the environment first."""
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            from fxnan._torch.patches import wrapping
            from fxnan.runtime.monitor.run import run
            from fxnan.runtime.respond.policy import AUDIENCE

            followed = run(**self._options)
            followed._subject, followed._show, followed._may_be_blank = self._subject, self._tell, self._may_be_blank
            self.run = self._exits.enter_context(followed)
            AUDIENCE.append(self._hear)
            self._exits.enter_context(wrapping({"multiprocessing.process:BaseProcess._bootstrap": self._bootstrap}))
            if self._output is not None and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                self._exits.enter_context(self._writing_on_sigterm())
            threading.excepthook = functools.partial(self._end_thread, threading.excepthook)
        except Exception as error:  # the script runs all the same
            warnings.warn(f"fxnan could not start, and does not follow this run: {error!r}", GuardWarning, stacklevel=1)

    def close(self, error: BaseException | None) -> None:
        """Judge what the script has left behind, which may raise a fault."""
        if self.run is not None and os.getpid() == self._process and (error is None or isinstance(error, SystemExit)):
            self.run._threads.wait()
        self._exits.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def finish(self, error: BaseException | None = None, *, is_shown: bool = False) -> bool:
        """Say what there is to say, and whether a fault has raised in the job. The script may have caught that."""
        if os.getpid() != self._process or self._has_finished:  # the script has forked by itself
            return False
        self._has_finished, marks = True, self._marks()
        if self.run is None and self._output is not None and self._may_be_blank("wrote" not in marks):
            RunReport(self._subject).write(self._output)
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the script may have closed it
            sys.stdout.flush()
        stopped = [] if self.run is None else self.run._stopped
        if self.run is not None and (summary := self.run._summary()) and self._is_ours(None):
            _print(summary)
        for event, message in stopped[:1]:
            if message not in getattr(is_shown and error, "__notes__", ()):
                self._tell_once(event, message)
        if self.run is not None and self.run._has_seen_anything:
            self._mark("wrote" if self._output is not None else "checked")
        elif self._owns_job and error is None and not marks:
            _print("fxnan: no model ran, so nothing was checked")
        if self._owns_job and self._job is not None:
            shutil.rmtree(self._job, ignore_errors=True)
        return bool(stopped) or (self._owns_job and "raise" in marks)

    def is_explained(self, error: BaseException) -> bool:
        """Tell whether the error only says that a process has ended at a fault, which has been told already."""
        is_anothers = type(error).__name__ in _OF_A_CHILD or (
            isinstance(error, RuntimeError) and "by peer" in str(error)
        )
        error = error.__cause__ if isinstance(error.__cause__, NonFiniteError) else error  # a pipeline's stage wraps it
        return (is_anothers and "raise" in self._marks()) or (
            isinstance(error, NonFiniteError) and bool(self.run and self.run._stopped)
        )

    def showing(self, show: Callable[..., None]) -> Callable[..., None]:
        """Give the hook for an error that ends a process which no command stands around."""

        def show_error(kind: Any, error: BaseException, traceback: Any) -> None:
            try:
                self.close(error)
            except NonFiniteError as fault:
                error = fault
            is_explained = self.is_explained(error)
            self.finish(error, is_shown=not is_explained)
            self._has_finished = True
            if not is_explained:
                show_without_own_frames(show, kind, error, traceback)

        return show_error

    def end_process(self) -> None:
        """An exit handler can change the exit code only by ending the process."""
        with contextlib.suppress(NonFiniteError):
            self.close(None)
        if self.finish():
            os._exit(FAULT)

    def _bootstrap(self, bootstrap: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
        """This runs in a child of `multiprocessing`, which calls no exit handler. A loader's worker is left alone."""
        from fxnan._torch.interception import is_paused
        from fxnan.runtime.journal.journal import THIS_THREAD

        if not is_paused() and self.run is not None and self.run._block.journal is THIS_THREAD.journal:
            process.run = functools.partial(self._run_child, process.run)
        return bootstrap(process, *args, **kwargs)

    def _run_child(self, work: Callable[[], None]) -> None:
        if os.getpid() != self._process:
            self._process, self._owns_job, self._told = os.getpid(), False, []
            self.run._go_on_after_fork()
            if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:  # a pool's worker must die at once, even in C code
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            try:
                work()
            finally:
                self.close(sys.exception())
        except NonFiniteError:
            if not self.run._stopped:
                raise
        finally:
            has_stopped = self.finish(sys.exception(), is_shown=True)
        if has_stopped:
            sys.exit(FAULT)

    def _end_thread(self, show: Callable[[Any], object], ending: Any) -> None:
        """A fault has ended a thread, and the others may go on for long."""
        if isinstance(fault := ending.exc_value, NonFiniteError):
            self._tell_once(fault.event, str(fault))
        else:
            show(ending)

    def _hear(self, event: Event, action: str, message: str) -> None:
        """Of several processes, the others may be killed as soon as one has ended, so each tells before it unwinds."""
        self._mark(action)
        if action == "raise" and (event.rank is not None or (self._job is not None and not self._owns_job)):
            self._tell_once(event, message)

    def _tell_once(self, event: Event, message: str) -> None:
        if not self._told and self._is_ours(event):
            self._told.append(message)
            _print(message)

    def _tell(self, warning: Warning) -> None:
        if isinstance(warning, GuardWarning) or self._is_ours(getattr(warning, "event", None)):
            _print(str(warning))

    def _is_ours(self, event: Event | None) -> bool:
        """Of several ranks, the guilty one tells a fault, and the first all else."""
        return self.run is None or (0 if event is None else event.rank) in (None, self.run._rank)

    def _may_be_blank(self, is_untouched: bool) -> bool:
        """A report without a fault replaces only one such of a child's, and a launcher has none to write.

        Under a launcher that is not followed, each rank owns a job, and so sees no marks of the other ranks.
        """
        has_trained, marks = self.run is not None and self.run._has_seen_anything, self._marks()
        replaces_a_childs = has_trained and self._owns_job and "wrote" in marks
        is_due = replaces_a_childs or (is_untouched and (has_trained or self._owns_job))
        may_be_blank = is_due and not marks & {"raise", "rewind", "skip", "warn"}
        if may_be_blank and not self._owns_job:
            self._mark("wrote")
        return may_be_blank

    def _mark(self, word: str) -> None:
        if self._job is not None:
            with contextlib.suppress(OSError):  # it may be another machine's folder
                self._job.mkdir(mode=0o700, exist_ok=True)
                (self._job / word).touch()

    def _marks(self) -> set[str]:
        return set() if self._job is None or not self._job.is_dir() else set(os.listdir(self._job))

    @contextlib.contextmanager
    def _writing_on_sigterm(self) -> Iterator[None]:
        """The script is not to see this handler, since it might call it from its own and be killed by it."""
        from fxnan._torch.patches import wrapping

        def write_and_die(number: int, frame: object) -> None:
            if os.getpid() == self._process:
                self.run._write()
            set_handler(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

        def hiding(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return signal.SIG_DFL if (handler := function(*args, **kwargs)) is write_and_die else handler

        set_handler, get_handler = signal.signal, signal.getsignal
        set_handler(signal.SIGTERM, write_and_die)
        try:
            with wrapping({"signal:signal": hiding, "signal:getsignal": hiding}):
                yield
        finally:
            if get_handler(signal.SIGTERM) is write_and_die:
                set_handler(signal.SIGTERM, signal.SIG_DFL)


def _print(text: str) -> None:
    """No filter or logger of the script's may hide it. One write keeps it whole among other processes' lines."""
    if (stream := sys.__stderr__ if sys.stderr is None or sys.stderr.closed else sys.stderr) is not None:
        stream.write(text + "\n")
        stream.flush()
