"""`fxnan.watch` is the monitor with every check turned on."""

import contextlib
import threading
from dataclasses import dataclass, field

from fxnan.runtime.monitor.blocks import Block
from fxnan.runtime.monitor.follower import Door
from fxnan.runtime.respond.policy import MonitorPolicy


@dataclass(kw_only=True, eq=False)
class watch(MonitorPolicy, contextlib.ContextDecorator):
    """Name the line at which an Inf or NaN is born in uncompiled code, once it reaches a loss, a gradient or a weight.

    Put it around a step or a whole loop, as `with fxnan.watch():` or as a decorator. It acts at the end of each
    `backward()`, around each optimizer's step and, for code without gradients, at the end of the block. It also names
    both lines behind autograd's "modified by an inplace operation". Compiled functions run uncompiled inside it.

    Args:
        on_fault: `"raise"`, `"skip"`, `"rewind"`, `"warn"`, or a callable that gets the event and returns one of them.
        max_skips: How many steps in a row may be skipped. The next fault raises.
        capture_dir: Where to keep each fault with its batch, for `load_capture`.
        max_captures: How many captures that directory may hold.
        max_capture_bytes: How large one may be.
        max_rewinds: How often a run may be rewound.
        max_snapshot_bytes: How much host memory the snapshots and the last batches may take.
        snapshot_dir: Where snapshots go that do not fit.
    """

    _blocks: dict[int, list[Block]] = field(default_factory=dict, init=False, repr=False)

    def __enter__(self) -> None:
        block = Block(Door(policy=self, is_watchful=True, takes_notes=True))
        self._blocks.setdefault(threading.get_ident(), []).append(block.__enter__())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._blocks[threading.get_ident()].pop().__exit__(kind, error, traceback)
