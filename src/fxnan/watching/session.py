"""One `with` block: hear of each module's call, `backward()` and optimizer's step, and judge what they leave."""

import contextlib
import functools
import re
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxnan._torch import autograd, frames
from fxnan._torch.distributed import is_distributed, reduces_next_backward
from fxnan._torch.flex import flex_attention_by
from fxnan._torch.ops import outside_modes
from fxnan.errors import FxnanError, GuardWarning
from fxnan.graph.checks import OVERWRITTEN, TOO_LARGE, is_refusal
from fxnan.guard import updates
from fxnan.guard.policy import Policy, announce, choose
from fxnan.guard.ranks import replicated
from fxnan.guard.scaling import loss_scale
from fxnan.report.text import render_event
from fxnan.watching.backwards import Backwards, Running
from fxnan.watching.fused import taped_flex_attention
from fxnan.watching.inplace import event_for_overwrite
from fxnan.watching.mode import Taping
from fxnan.watching.modules import Modules
from fxnan.watching.record import Record
from fxnan.watching.steps import Backward
from fxnan.watching.updates import Update, judge_updates

_ABOUT_NAN = re.compile(r"\b(nans?|infs?)\b|finit", re.IGNORECASE)
_MOST_BACKWARDS = 4  # on one tape, which keeps each one's batch


class _Local(threading.local):
    session: "Session | None" = None


_local = _Local()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For fxnan's own runs of a model, which make NaN on purpose."""
    with contextlib.nullcontext() if _local.session is None else _local.session.paused():
        yield


class Session:
    def __init__(self, policy: Policy, anchor: FrameType | None, model: nn.Module | None = None) -> None:
        """`anchor` is the frame that holds the block. A trainer has none, and gives its `model`."""
        self._policy, self._thread = policy, threading.get_ident()
        self._mode = Taping(self, anchor, passes_bce=policy.on_fault != "raise")
        self.record = Record(self._mode.tape, Modules(model), anchor, captures=policy.capture_dir is not None)
        self._exits = contextlib.ExitStack()
        self._modules: list[nn.Module] = []
        self._backwards = Backwards(self._thread, self.record, self._after_backward)
        self._update: Update | None = None
        self._has_trained = model is not None
        self._steps: Counter[int] = Counter()
        """Of each optimizer, by id."""

    def __enter__(self) -> "Session":
        updates.follow_steps()
        updates.guard_steps()  # before the hook below, which must find a faulty step's gradients dropped
        with contextlib.ExitStack() as exits:
            exits.enter_context(unwatched())
            exits.enter_context(autograd.eager_only)
            exits.enter_context(autograd.on_this_thread())
            exits.enter_context(flex_attention_by(functools.partial(taped_flex_attention, self._mode)))
            exits.enter_context(register_module_forward_pre_hook(self._before_module))
            exits.enter_context(register_module_forward_hook(self._after_module, always_call=True))
            exits.enter_context(register_optimizer_step_pre_hook(self._before_step))
            exits.enter_context(register_optimizer_step_post_hook(self._after_step))
            exits.enter_context(self._mode)
            exits.callback(setattr, _local, "session", _local.session)
            _local.session, self._exits = self, exits.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._exits.close()
        try:
            with unwatched():
                if error is None:
                    if any(count > 1 for count in self._steps.values()):  # a whole loop ends here
                        judge_updates()
                    self._judge_results(with_survivors=not self._has_trained)
                elif isinstance(error, Exception) and not isinstance(error, FxnanError):
                    self._explain_error(error)
        finally:  # the mode and the session refer to each other, and the batch must not wait for the collector
            self.record.close()
            self._mode.anchor = self._backwards.running = self._update = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._mode.is_paused = self._mode.is_paused, True
        try:
            yield
        finally:
            self._mode.is_paused = was_paused

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """For the session's own work on tensors."""
        with self.paused(), outside_modes():
            yield

    def start_tape(self) -> None:
        self._mode.tape = self.record.turn_over()

    def _is_ours(self) -> bool:
        """The hooks are global, so they also hear other threads. Backward can have one of its own."""
        is_in_backward = self._backwards.running is not None and autograd.running_backward() >= 0
        is_own = is_in_backward or threading.get_ident() == self._thread
        return is_own and not self._mode.is_paused

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_ours():
            return
        if not self._modules and autograd.running_backward() < 0:
            self._before_root(module, args, frames.module_keywords())
        self._modules.append(module)
        self._mode.module = module
        self.record.modules.note_buffers(module)
        if is_distributed() and torch.is_grad_enabled() and replicated(self._modules) is module:
            self._backwards.replicas[module] = reduces_next_backward(module)

    def _before_root(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """In inference, the second call of a module is the next batch."""
        record = self.record
        if not torch.is_grad_enabled() and record.modules.has_called(module) and not record.has_gradients():
            with self._aside():
                self._judge_results(with_survivors=False)
            self.start_tape()
        record.note_call(module, args, kwargs, self._mode.positions(sys._getframe()))

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if not (self._is_ours() and self._modules and self._modules[-1] is module):
            return
        self._modules.pop()
        self._mode.module = self._modules[-1] if self._modules else None
        if not self._modules and not torch.is_grad_enabled():
            with self._aside():
                self.record.note_output(module, output)

    def backward_changed(self, number: int) -> None:
        self._backwards.changed(number)

    def _after_backward(self, running: Running) -> None:
        record, start = self.record, running.start
        self._has_trained = True
        record.note_backward(start.frame)
        try:
            with self._aside():
                replicas, saved = self._backwards.replicas_in(running), record.old_buffers()
                weights, buffers = list(running.weights.values()), saved.present if saved else []
                scale = functools.partial(loss_scale, start.roots)
                backward = Backward(start, weights, running.is_fresh, buffers, saved, replicas, scale)
                backward.conclude(self._policy, record)
        finally:
            record.frame = None
            if record.backwards >= _MOST_BACKWARDS or not (running.is_retained or record.awaits_backward()):
                self.start_tape()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_ours():
            return None
        self._mode.optimizer_may_run = True
        positions = self._mode.positions(sys._getframe())
        return updates.before_update(args, kwargs, functools.partial(self._before_update, optimizer, positions))

    def _before_update(self, optimizer: Optimizer, positions: list[frames.Position]) -> None:
        with self._aside():
            self._update = Update(optimizer, self._policy, self.record)
            if self.record.tape.entries or not self._has_trained:  # or else they are as backward() left them
                self._update.check_gradients(are_unseen=not self._has_trained)
            self.record.note_update(optimizer, positions)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_ours() and (update := self._update) is not None:
            self._update = None
            self._steps[id(optimizer)] += 1
            with self._aside():
                update.check_weights()
            if self.record.tape.entries and not self.record.has_gradients():  # clipping has put the gradients on it
                self._mode.tape = self.record.turn_over(is_sequel=True)

    def _judge_results(self, *, with_survivors: bool) -> None:
        record = self.record
        if (event := record.event_in_results(with_survivors=with_survivors)) is not None:
            judge_updates()
            action = choose(self._policy, event)
            if action != "warn":
                record.restore_buffers()
            announce(event, action, self._policy, scene=record.scene())

    def _explain_error(self, error: Exception) -> None:
        """Raises in its place, if it is one of PyTorch's about a bad value or an overwritten tensor.

        The user's own check for NaN keeps its error, and gets a note.
        """
        event = None
        try:
            if isinstance(error, RuntimeError) and OVERWRITTEN in str(error):
                event = event_for_overwrite(error, self.record.trail().places)
            elif is_refusal(error) or TOO_LARGE in str(error):
                event = self.record.trail().event_behind_error()
            elif _may_be_about_nan(error) and (cause := self.record.event_in_results(with_survivors=True)):
                error.add_note(render_event(cause))
        except Exception as failure:  # the user's own error goes on
            warnings.warn(f"fxnan could not explain the error: {failure!r}", GuardWarning, stacklevel=1)
        if event is not None:
            self.record.restore_buffers()
            announce(event, "raise", self._policy, scene=self.record.scene())


def _may_be_about_nan(error: Exception) -> bool:
    return isinstance(error, AssertionError) or _ABOUT_NAN.search(str(error)) is not None
