"""Run each target in a process of its own, so that neither its crash nor its imports touch another."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fxnan._util.progress import progress
from fxnan.audit.diffs import PlainEdit
from fxnan.audit.ignores import Ignore
from fxnan.audit.targets import Target
from fxnan.findings import Event
from fxnan.report.results import Result
from fxnan.report.text import plain

_SERVE = "import pathlib, sys; from fxnan.audit.worker import serve; serve(pathlib.Path(sys.argv[1]))"
_REMOVE = "import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True)"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TICK = 0.25  # seconds
Printer = Callable[[Target, str], object]
"""It hears the lines that a target's code writes to its standard streams, as they come."""


@dataclass(frozen=True)
class Request:
    target: Target
    ignores: Sequence[Ignore] = ()
    wants_edits: bool = False
    capture: Path | None = None
    """The script is not analysed, and runs the step of this capture."""
    is_module: bool = False


@dataclass(frozen=True)
class Answer:
    result: Result
    edits: Sequence[PlainEdit] = ()
    fault: Event | None = None
    remark: str = ""
    """A captured step has had that fault again, or has ended as this says."""


def run_all(
    requests: Sequence[Request], jobs: int, on_print: Printer, on_done: Callable[[int, Answer], None] | None = None
) -> list[Answer]:
    """In the order of the requests. `on_done` hears each answer as it comes, with the count so far."""
    pool, (lifeline, held) = ThreadPoolExecutor(jobs), os.pipe()
    try:
        run = partial(run_one, on_print=on_print, lifeline=lifeline, shares_cores=jobs > 1)
        futures = {pool.submit(run, each): each.target.name for each in requests}
        pending, count = set(futures), 0
        with progress("auditing" if requests[0].capture is None else "replaying", len(futures)) as show:
            while pending:
                show(count, plain(", ".join(name for each, name in futures.items() if each.running())))
                done, pending = wait(pending, _TICK)
                for each in filter(done.__contains__, futures):
                    count += 1
                    if on_done is not None:
                        on_done(count, each.result())
        return [each.result() for each in futures]
    finally:
        os.close(held)
        pool.shutdown(cancel_futures=True)
        os.close(lifeline)


def run_one(request: Request, *, on_print: Printer, lifeline: int, shares_cores: bool = False) -> Answer:
    """The process ends once the other end of the `lifeline` is closed, as it is when this process is killed.

    Parallel jobs keep the usual number of threads, since a sum depends on it, and only stop them spinning.
    """
    target = request.target
    environment = {"PYTHONHASHSEED": "0", **({"OMP_WAIT_POLICY": "PASSIVE"} if shares_cores else {}), **os.environ}
    environment.pop("FXNAN_RUN", None)
    with tempfile.TemporaryDirectory(prefix="fxnan-") as folder, open(log := Path(folder, "output"), "ab") as output:
        (mailbox := Path(folder, "mailbox")).write_bytes(pickle.dumps(request))
        command = [sys.executable, "-uP", "-c", _SERVE, str(mailbox)]
        options: dict[str, Any] = {"stdin": lifeline, "stdout": output, "stderr": output, "start_new_session": True}
        with subprocess.Popen(command, cwd=target.folder, env=environment, **options) as process:
            status = _relay(process, log, partial(on_print, target))
            _kill_group(process.pid)
        answer = None if status else pickle.loads(mailbox.read_bytes())
        if isinstance(answer, Answer):
            return answer
        return Answer(Result(target.name, error=_death(status), home=target.home))


def _relay(process: subprocess.Popen[bytes], log: Path, on_print: Callable[[str], object]) -> int:
    """Pass on each whole line until the process has ended, and give its status. A progress bar ends lines with CR."""
    status, rest = None, b""
    with log.open("rb") as reader:
        while status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(_TICK)
            text = rest + reader.read()
            end = len(text) if status is not None else max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
            if end:
                on_print(_COLOUR.sub("", text[:end].decode(errors="replace")))
            rest = text[end:]
    return status


def end_with_the_audit(folder: Path) -> None:
    """Call this in a target's process. Its standard input is the lifeline, and the user's code gets an empty one."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        subprocess.run(
            [sys.executable, "-IS", "-c", _REMOVE, folder], check=False
        )  # past the scratch folder's wrappers
        _kill_group(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _kill_group(leader: int) -> None:
    """End the processes that the user's code has started, such as a loader's workers."""
    with contextlib.suppress(AttributeError, ProcessLookupError, PermissionError):  # Windows has no groups
        os.killpg(leader, signal.SIGKILL)


def _death(status: int) -> str:
    if status >= 0:
        return f"its process ended early, with status {status}"
    memory = ", as happens when memory runs out" * (-status == signal.SIGKILL)
    return f"its process was ended by a signal ({signal.strsignal(-status)}){memory}"
