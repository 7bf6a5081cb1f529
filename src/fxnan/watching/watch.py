"""`watch`, as users meet it."""

import contextlib
import sys
import threading
from dataclasses import dataclass, field

from fxnan.guard.policy import Policy
from fxnan.watching.session import Session


@dataclass(kw_only=True, eq=False)
class watch(Policy, contextlib.ContextDecorator):
    """Name the line at which an Inf or NaN is born in uncompiled code, once it reaches a loss, a gradient or a weight.

    Put it around a step or a whole loop, as `with fxnan.watch():` or as a decorator. It acts at the end of each
    `backward()`, around each optimizer's step and, for code without gradients, at the end of the block. It also names
    both lines behind autograd's "modified by an inplace operation". Compiled functions run uncompiled inside it.

    Args:
        on_fault: `"raise"`, `"skip"`, `"warn"`, or a callable that gets the event and returns one of them.
        max_skips: How many steps in a row may be skipped. The next fault raises.
        capture_dir: Where to keep each fault with its batch, for `load_capture`.
        max_captures: How many captures that directory may hold.
        max_capture_bytes: How large one may be.
    """

    _sessions: dict[int, list[Session]] = field(default_factory=dict, init=False, repr=False)

    def __enter__(self) -> None:
        session = Session(self, sys._getframe(1)).__enter__()
        self._sessions.setdefault(threading.get_ident(), []).append(session)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._sessions[threading.get_ident()].pop().__exit__(kind, error, traceback)
