"""What the callbacks share: a policy that knows the trainer's step, and the choice of how to check a batch."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fxnan._torch.modules import is_compiled, unwrapped
from fxnan.capture.scene import Scene
from fxnan.errors import GuardWarning
from fxnan.findings import Event
from fxnan.guard import updates
from fxnan.guard.policy import Policy
from fxnan.integrations.compiled import CompiledBatch, Untaped
from fxnan.report.text import plain, where
from fxnan.watching.session import Session
from fxnan.watching.steps import Update


@dataclass(kw_only=True, eq=False)
class Supervisor(Policy):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._position: tuple[int, int | None] = 0, None
        """The global step, and the micro-batch within it."""
        self._update: Update | None = None

    def _checker(
        self, model: nn.Module, scene: Scene, batch: dict[str, Any], *, can_rerun: bool = True
    ) -> Session | CompiledBatch:
        """A context for one batch. `model` is as the trainer calls it, and `batch` has the names for a message."""
        updates.follow_steps()
        if can_rerun and is_compiled(model):
            return CompiledBatch(self, model, scene)
        session = Session(self, None, unwrapped(model))
        session.record.note_batch(scene, batch)
        return session

    def _before_update(self, optimizer: Optimizer, model: nn.Module) -> None:
        self._update = Update(optimizer, self, Untaped(model))
        self._update.check_gradients()

    def _after_update(self) -> None:
        update, self._update = self._update, None
        if update is not None:
            update.check_weights()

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
    """One line for a log."""
    parts = [f"{event.kind} at {where(event.frame)}", f"global step {event.step}"]
    parts += [f"micro-batch {event.micro_batch}"] * (event.micro_batch is not None)
    parts += [f"rank {event.rank}"] * (event.rank is not None)
    parts += [f"rows {list(event.samples)}"] if event.samples else ["the batch as a whole"] * (event.index == ())
    return plain(", ".join(parts))


@contextlib.contextmanager
def replacing(owner: object, name: str, value: Any) -> Iterator[None]:
    """Shadow a method of one object for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
