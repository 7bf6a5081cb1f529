"""The one owner of what the run-time checks remember between steps, and of their hooks in PyTorch."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxnan._torch import autograd
from fxnan._torch.interception import listener
from fxnan._torch.loaders import noting_batches
from fxnan.findings import Event
from fxnan.runtime.batches import Batches
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.history.history import NOTED_EVERY, Histories
from fxnan.runtime.policy import Policy
from fxnan.runtime.scaling import noting_scalers
from fxnan.runtime.skips import Skips, Weights, weights_of
from fxnan.runtime.updates import Updates, before_update


@dataclass
class Replica:
    """What is known of a DDP or FSDP module."""

    groups: list[Any] | None = None
    held: tuple[Event, ModelCall | None] | None = None
    """A fault under `no_sync`, of which the other ranks have not heard."""
    guard: Policy | None = None


def _diagnosed(event: Event, weights: Weights) -> Event:
    from fxnan.runtime.diagnosis.diagnose import diagnosed  # which needs the state

    return diagnosed(event, weights=weights)


class State:
    """Its tables refer weakly to the user's weights, optimizers and modules, so each entry ends with its subject.

    The hooks are global, because nothing leads from a weight to its optimizer or from a loss to its scaler. They stay
    while a `watch` block, a guarded function or a callback uses them, or a faulty step has yet to be skipped.
    """

    def __init__(self) -> None:
        self.skips = Skips()
        self.updates = Updates(self.skips, _diagnosed)
        self.batches = Batches()
        self.histories = Histories()
        self.judgements = 0
        """How many steps the core has judged."""
        self.experimenters: set[int] = set()
        """The threads in which fxnan is running a step again."""
        self.replicas: weakref.WeakKeyDictionary[nn.Module, Replica] = weakref.WeakKeyDictionary()
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._hooks: contextlib.ExitStack | None = None
        self._lock = threading.RLock()

    def replica(self, module: nn.Module) -> Replica:
        return self.replicas.setdefault(module, Replica())

    @contextlib.contextmanager
    def experimenting(self) -> Iterator[None]:
        """Meanwhile no step of this thread is judged."""
        is_outermost = (thread := threading.get_ident()) not in self.experimenters
        self.experimenters.add(thread)
        try:
            yield
        finally:
            self.experimenters -= {thread} if is_outermost else set()

    def attach(self, user: object) -> None:
        """Have the hooks in place until the user detaches or is collected."""
        with self._lock:
            self._users.add(user)
            if self._hooks is None:
                self._hooks = contextlib.ExitStack()
                self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
                self._post_hook = self._hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
                self._hooks.enter_context(noting_scalers())
                self._hooks.enter_context(noting_batches(self.batches.note_batch))

    def detach(self, user: object = None) -> None:
        with self._lock:
            self._users.discard(user or self)
            if self._hooks is not None and not self._users and not self.skips.needs_optimizers():
                self._hooks.close()
                self._hooks = None

    @autograd.untraced
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if autograd.running_backward() >= 0 and not self.experimenters:
            self.updates.inside_backward(optimizer)
        if self.skips.has_pending_fault():
            return before_update(args, kwargs, partial(self.updates.intercept, optimizer))
        return None

    @autograd.untraced
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if listener() is None and not self.experimenters:
            self._sample(optimizer)
        self.updates.after_step(optimizer, sys._getframe(2))
        if not self._users and autograd.can_remove_itself(self._post_hook):
            self.detach()

    def _sample(self, optimizer: Optimizer) -> None:
        """For an update that no journal hears of. The guard can afford to measure the weights only now and then."""
        history = self.histories.find(optimizer.param_groups[0]["params"][:1])
        if history is None and any(id(each) in self.updates.guarded for each in weights_of(optimizer)):
            history = self.histories.take_in(weights_of(optimizer))[0]
        count = 0 if history is None else history.count_update(optimizer)
        if history is not None and (count <= NOTED_EVERY or not count % NOTED_EVERY or history.backwards):
            history.note_weights(
                [each for each in weights_of(optimizer) if each.requires_grad] or weights_of(optimizer), optimizer
            )


STATE = State()
