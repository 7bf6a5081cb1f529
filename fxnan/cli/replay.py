"""`fxnan run --replay`, from its parsed flags to its exit code."""

import sys
from argparse import Namespace
from pathlib import Path

from fxnan._util.scripts import check_script
from fxnan.audit.runner import Request, run_all
from fxnan.audit.targets import Target
from fxnan.cli.session import FAULT
from fxnan.errors import InputError
from fxnan.report.run import RunReport, check_output
from fxnan.report.text import plain, render_event


def replay(flags: Namespace) -> int:
    output = None if flags.output is None else check_output(flags.output)
    if not flags.module:
        check_script(flags.script)
    target = Target(flags.script, "", name=flags.script, folder=Path.cwd(), arguments=tuple(flags.arguments))
    request = Request(target, capture=Path(flags.replay).expanduser().absolute(), is_module=flags.module)
    (answer,) = run_all([request], 1, lambda _, printed: print(printed, end="", flush=True))
    if answer.result.error:
        raise InputError(answer.result.error)
    if output is not None:
        RunReport(flags.script, [] if answer.fault is None else [answer.fault], steps=1).write(output)
    if answer.fault is not None:
        print(render_event(answer.fault, "error", "the captured step still fails"), file=sys.stderr)
        return FAULT
    print(plain(f"fxnan: {answer.remark}"), file=sys.stderr)
    return 0
