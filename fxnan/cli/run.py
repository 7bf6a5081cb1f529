"""`fxnan run`, from its parsed flags to its exit code."""

import functools
import os
import shutil
import sys
from argparse import Namespace

import wrapt

from fxnan._util.scripts import check_script, run_as_main
from fxnan.cli.session import FAULT, Session
from fxnan.cli.tracebacks import show_without_own_frames


class ScriptRun:
    def __init__(self, flags: Namespace) -> None:
        """Whatever is wrong with the flags is said before the script starts."""
        self._flags, self._script = flags, flags.script if flags.module else _located(flags.script)
        if not flags.module:
            check_script(self._script)
        self._session = Session(flags, subject=flags.script)

    def __call__(self) -> int:
        """What the script raises is raised here, so that Python ends as it would have."""
        session = self._session
        session.hand_on()
        try:
            try:
                wrapt.register_post_import_hook(lambda _: session.start(), "torch")
                run_as_main(self._script, self._flags.arguments, is_module=self._flags.module)
            finally:
                session.close(sys.exception())
        except SystemExit as error:
            if not session.finish(error):
                raise
            if isinstance(error.code, str):
                print(error.code, file=sys.stderr)
        except BaseException as error:
            is_explained = session.is_explained(error)
            session.finish(error, is_shown=not is_explained)
            if not is_explained:
                sys.excepthook = functools.partial(show_without_own_frames, sys.excepthook)
                raise
        else:
            return FAULT if session.finish() else 0
        return FAULT


def _located(script: str) -> str:
    """A launcher such as `torchrun` is a Python script too. That of this Python's own environment comes first."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if os.path.exists(script) or (found := shutil.which(script, path=path)) is None:
        return script
    with open(found, "rb") as file:
        return found if (start := file.read(512)).startswith(b"#!") and b"python" in start else script
