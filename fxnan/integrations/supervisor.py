"""What the callbacks share: a policy that knows the trainer's step, and the choice of how to check a batch."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fxnan._torch.autograd import version_of
from fxnan._torch.modules import is_compiled, unwrapped
from fxnan.errors import GuardWarning, InputError
from fxnan.findings import Event
from fxnan.report.text import plain, where
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.eager.evidence import begin_update
from fxnan.runtime.eager.session import Session
from fxnan.runtime.eager.untaped import CompiledBatch, Untaped
from fxnan.runtime.policy import Policy
from fxnan.runtime.scaling import CANNOT_SKIP
from fxnan.runtime.script.evaluation import evaluation
from fxnan.runtime.state import STATE


@dataclass(kw_only=True, eq=False)
class Supervisor(Policy):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._position: tuple[int, int | None] = 0, None
        """The global step, and the micro-batch within it."""
        self._end_update: Callable[[], None] | None = None
        self._versions: dict[int, int] = {}
        self._under_deepspeed = False

    def _begin(self, *, under_deepspeed: bool) -> None:
        self._under_deepspeed = under_deepspeed
        if under_deepspeed and self.on_fault == "skip":
            raise InputError(f"{CANNOT_SKIP}; use on_fault='raise' or 'warn'")
        STATE.attach(self)

    def _obstacle(self) -> str:
        return CANNOT_SKIP if self._under_deepspeed else ""

    def _note_gradients(self, model: nn.Module, *, clips: bool) -> None:
        """They have just been checked. A trainer that `clips` will write to each once more."""
        gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
        self._versions = {id(each): version_of(each) + clips for each in gradients}

    def _checker(
        self, model: nn.Module, model_call: ModelCall, batch: dict[str, Any], *, can_rerun: bool = True
    ) -> Session | CompiledBatch:
        """A context for one batch. `model` is as the trainer calls it, and `batch` has the names for a message."""
        if can_rerun and is_compiled(model) and not self._under_deepspeed:  # which would step before the check
            return CompiledBatch(self, model, model_call)
        session = Session(self, None, unwrapped(model))
        session.record.note_batch(model_call, batch)
        return session

    def _evaluation(self, step: int) -> contextlib.AbstractContextManager[None]:
        """A context for one batch without gradients."""
        self._position = step, None
        return evaluation(self)

    def _before_update(self, optimizer: Optimizer, model: nn.Module) -> None:
        self._end_update = begin_update(optimizer, self, Untaped(model, self._versions), look=None)

    def _after_update(self) -> None:
        end, self._end_update = self._end_update, None
        if end is not None:
            end()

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
