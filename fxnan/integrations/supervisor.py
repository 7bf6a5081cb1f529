"""Both callbacks are a policy that knows the trainer's step, and that opens a door into the monitor for each batch."""

import warnings
from dataclasses import dataclass, replace

from torch import nn

from fxnan._torch.modules import is_compiled
from fxnan.errors import GuardWarning, InputError
from fxnan.findings import Event
from fxnan.report.text import plain, where
from fxnan.runtime.journal.step import ModelCall
from fxnan.runtime.monitor import hooks
from fxnan.runtime.monitor.blocks import Block
from fxnan.runtime.monitor.follower import Door
from fxnan.runtime.respond.policy import MonitorPolicy
from fxnan.runtime.respond.scaling import CANNOT_SKIP


@dataclass(kw_only=True, eq=False)
class Supervisor(MonitorPolicy):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._position: tuple[int, int | None] = 0, None
        """This is the global step, with the micro-batch within it."""
        self._call: ModelCall | None = None
        self._under_deepspeed = False

    def _begin(self, *, under_deepspeed: bool) -> None:
        self._under_deepspeed = under_deepspeed
        if under_deepspeed and self.on_fault in ("skip", "rewind"):
            raise InputError(f"{CANNOT_SKIP}; use on_fault='raise' or 'warn'")
        hooks.attach(self, confines=True)

    def _obstacle(self) -> str:
        return CANNOT_SKIP if self._under_deepspeed else ""

    def _model_call(self) -> ModelCall | None:
        return self._call

    def _training(self, model: nn.Module, *, may_compile: bool = True) -> Block:
        """Give the context for one batch. A compiled model stays compiled, and any other runs as under `watch`."""
        stays_compiled = may_compile and not self._under_deepspeed and is_compiled(model)
        return Block(Door(policy=self, is_watchful=True, takes_notes=not stays_compiled, supervises=True))

    def _evaluation(self, step: int) -> Block:
        """Give the context for one batch without gradients."""
        self._position = step, None
        return Block(Door(policy=self, supervises=True))

    def _placed(self, event: Event) -> Event:
        if event.step is not None:  # it was held back until the ranks could talk
            return event
        step, micro_batch = self._position
        return replace(event, step=step, micro_batch=None if event.phase == "update" else micro_batch)

    def _log(self, event: Event) -> None:
        try:
            self._send(event)
        except Exception as error:  # a logger on a full disk must not hide the fault
            warnings.warn(f"fxnan could not log a fault: {error!r}", GuardWarning, stacklevel=1)

    def _send(self, event: Event) -> None:
        """Hand the fault to the trainer's loggers."""
        raise NotImplementedError


def summary(event: Event) -> str:
    """Put the event into one line for a log."""
    parts = [f"{event.kind} at {where(event.frame)}", f"global step {event.step}"]
    if event.micro_batch is not None:
        parts.append(f"micro-batch {event.micro_batch}")
    if event.rank is not None:
        parts.append(f"rank {event.rank}")
    if event.samples or event.index == ():
        parts.append(f"rows {list(event.samples)}" if event.samples else "the batch as a whole")
    return plain(", ".join(parts))
