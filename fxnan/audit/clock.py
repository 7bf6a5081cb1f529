"""Say that the audit is waiting for a script, and break in on the script when the time is up."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from fxnan.graph import sites
from fxnan.report.text import plain, where

_TICK, _FIRST_LINE, _BETWEEN_LINES, _STUCK = 0.1, 5, 30, 10  # seconds
_SIGNAL = getattr(signal, "SIGURG", None)  # it wakes a script that sleeps, and scripts have no use for it


class Clock:
    def __init__(self, limit: float, on_time: Callable[[], NoReturn]) -> None:
        """`on_time` runs in the script's thread, unless native code keeps that beyond the `limit`, in seconds."""
        self.limit, self._on_time, self._thread = limit, on_time, threading.get_ident()
        self._stopped = True
        self.start("the first step")

    def start(self, awaited: str) -> None:
        self._awaited, self._began, self._next_line = awaited, time.monotonic(), _FIRST_LINE
        self.alarm = math.inf
        """The time is up early at this reading of `time.monotonic`."""
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True

    @property
    def is_over(self) -> bool:
        return time.monotonic() - self._began >= self.limit

    @property
    def place(self) -> str:
        stack = sites.caller_of(sys._current_frames().get(self._thread))
        return where(stack[0] if stack else None)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        ended = threading.Event()
        with contextlib.ExitStack() as undo:
            if _SIGNAL is not None and threading.current_thread() is threading.main_thread():
                undo.callback(signal.signal, _SIGNAL, signal.signal(_SIGNAL, lambda *_: self._ring()))
            undo.callback(ended.set)
            threading.Thread(target=self._watch, args=[ended], daemon=True).start()
            yield

    def _is_due(self) -> bool:
        return not self._stopped and (self.is_over or time.monotonic() >= self.alarm)

    def _ring(self) -> None:
        if self._is_due():
            self.stop()
            self._on_time()

    def _watch(self, ended: threading.Event) -> None:
        while not ended.wait(_TICK):
            waited = time.monotonic() - self._began
            if waited > self.limit + _STUCK:
                self._ring()
            elif self._is_due() and _SIGNAL is not None:
                signal.pthread_kill(self._thread, _SIGNAL)
            elif waited >= self._next_line and not self._stopped:
                self._next_line += _BETWEEN_LINES
                line = f"fxnan: waiting for {self._awaited}, {waited:.0f} s of at most {self.limit:g}, at {self.place}"
                os.write(2, f"{plain(line)}\n".encode())
