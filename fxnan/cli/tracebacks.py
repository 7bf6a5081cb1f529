"""Show an error of the script's as Python would have, without fxnan's frames."""

import os
from collections.abc import Callable
from types import TracebackType
from typing import Any

from fxnan._util.scripts import run_as_main

_OWN = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen runpy>")
_HANDED_OVER = "handle_torch_function"


def show_without_own_frames(show: Callable[..., None], kind: Any, error: BaseException, _: object) -> None:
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
