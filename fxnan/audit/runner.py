"""Run each target in a process of its own, so that neither its crash nor its imports touch another."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

from fxnan._util.progress import progress
from fxnan.audit.diffs import PlainEdit
from fxnan.audit.ignores import Ignore
from fxnan.audit.targets import Target
from fxnan.report.results import Result
from fxnan.report.text import plain

_SERVE = "import pathlib, sys; from fxnan.audit.worker import serve; serve(pathlib.Path(sys.argv[1]))"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TICK = 0.25  # seconds


@dataclass(frozen=True)
class Request:
    target: Target
    ignores: Sequence[Ignore] = ()
    wants_edits: bool = False


@dataclass(frozen=True)
class Answer:
    result: Result
    edits: Sequence[PlainEdit] = ()
    printed: str = ""
    """What the user's code wrote to its standard streams."""


def run_all(requests: Sequence[Request], jobs: int, on_done: Callable[[int, Answer], None]) -> list[Answer]:
    """In the order of the requests. `on_done` hears each answer as it comes, with the count so far."""
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(run_one, each, shares_cores=jobs > 1): each.target.name for each in requests}
        pending, count = set(futures), 0
        with progress("auditing", len(futures)) as show:
            while pending:
                show(count, plain(", ".join(name for each, name in futures.items() if each.running())))
                done, pending = wait(pending, _TICK)
                for each in filter(done.__contains__, futures):
                    on_done(count := count + 1, each.result())
        return [each.result() for each in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def run_one(request: Request, *, shares_cores: bool = False) -> Answer:
    """Parallel jobs keep the usual number of threads, since a sum depends on it, and only stop them spinning."""
    target = request.target
    environment = {"PYTHONHASHSEED": "0", **({"OMP_WAIT_POLICY": "PASSIVE"} if shares_cores else {}), **os.environ}
    with tempfile.TemporaryDirectory(prefix="fxnan-") as folder, open(Path(folder, "output"), "w+b") as output:
        (mailbox := Path(folder, "mailbox")).write_bytes(pickle.dumps(request))
        command = [sys.executable, "-P", "-c", _SERVE, str(mailbox)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": output.fileno(), "stderr": output.fileno()}
        status = subprocess.call(command, cwd=target.folder, env=environment, **streams)  # type: ignore[arg-type]
        answer = None if status else pickle.loads(mailbox.read_bytes())
        if not isinstance(answer, Answer):
            answer = Answer(Result(target.name, error=_death(status), home=target.home))
        output.seek(0)
        return replace(answer, printed=_COLOUR.sub("", output.read().decode(errors="replace")))


def _death(status: int) -> str:
    if status >= 0:
        return f"its process ended early, with status {status}"
    memory = ", as happens when memory runs out" * (-status == signal.SIGKILL)
    return f"its process was ended by a signal ({signal.strsignal(-status)}){memory}"
