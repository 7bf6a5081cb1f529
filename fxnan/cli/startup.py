"""Follow any Python process in which `FXNAN_RUN` is set. `fxnan.pth` calls this as Python starts."""

import atexit
import os
import shlex
import sys
from typing import Any

import wrapt

_WORKER = os.path.join("_inductor", "compile_worker")
is_wanted = True
"""The command turns this off, since it follows its script by itself."""


def start() -> None:
    """Nothing more is loaded unless the process imports torch."""
    if not any(_WORKER in argument for argument in sys.orig_argv):
        wrapt.register_post_import_hook(_follow, "torch")


def _follow(torch: Any) -> None:
    from fxnan.cli import session
    from fxnan.cli.main import run_options

    if not is_wanted or session.current is not None:
        return
    text = os.environ.get(session.OPTIONS, "1").strip()
    options = run_options([] if text.lower() in ("1", "true", "yes", "on") else shlex.split(text))
    followed = session.Session(options, subject=sys.argv[0])
    followed.start()
    sys.excepthook = followed.showing(sys.excepthook)
    atexit.register(followed.end_process)
