"""Follow the threads that a script starts. Those that a model or a loader starts are a part of its call."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from fxnan._torch.interception import listener
from fxnan._torch.patches import wrapping
from fxnan.runtime.monitor import hooks
from fxnan.runtime.monitor.blocks import Block
from fxnan.runtime.monitor.follower import Door


class Threads:
    def __init__(self, door: Door) -> None:
        self._door, self._is_open = door, False
        self._blocks: dict[threading.Thread, Block | None] = {}
        self.has_seen_anything = False

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A thread that outlives this block is left alone from then on."""
        self._is_open = True
        try:
            with wrapping({"threading:Thread.start": self._start}):
                yield
        finally:
            self._is_open = False
            for block in filter(None, list(self._blocks.values())):
                self.has_seen_anything |= block.follower.has_seen_anything
                block.door.policy, block.door.on_backward, block.journal.has_failed = None, None, True
                hooks.detach(block)

    def forget(self) -> None:
        """A forked child has none of its parent's threads."""
        self._blocks, self.has_seen_anything = {}, False

    def wait(self) -> None:
        """Wait for the threads as Python does at its exit, which also ends the idle workers of a pool."""
        if any(thread.is_alive() and not thread.daemon for thread in list(self._blocks)):
            vars(threading)["_shutdown"]()

    def _start(self, start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        run = thread.run

        def run_followed() -> None:
            try:
                if not self._is_open:
                    return run()
                with Block(replace(self._door), is_lazy=True) as self._blocks[thread]:
                    return run()
            finally:
                vars(thread).pop("run", None)
                block = self._blocks.pop(thread)
                self.has_seen_anything |= block is not None and block.follower.has_seen_anything

        if (journal := listener()) is not None and not journal.is_inside and thread.ident is None:
            vars(thread)["run"], self._blocks[thread] = run_followed, None
        start(thread)
