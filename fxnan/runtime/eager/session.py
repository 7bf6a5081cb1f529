"""`watch`: hear of each module's call, `backward()` and optimizer's step in a block, and have each judged."""

import contextlib
import functools
import re
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxnan._torch import autograd, frames
from fxnan._torch.distributed import is_distributed, reduces_next_backward
from fxnan._torch.flex import flex_attention_by
from fxnan._torch.ops import outside_modes, untaped
from fxnan.errors import INTERNAL_ERRORS, FxnanError, GuardWarning
from fxnan.graph.checks import OVERWRITTEN, TOO_LARGE, is_refusal
from fxnan.report.text import render_event
from fxnan.runtime.buffers import restore
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import trial_unfinished
from fxnan.runtime.eager.backwards import Backwards, RunningBackward
from fxnan.runtime.eager.evidence import EagerEvidence, begin_update
from fxnan.runtime.eager.inplace import event_for_overwrite
from fxnan.runtime.eager.mode import Taping, taped_flex_attention
from fxnan.runtime.eager.modules import CalledModules
from fxnan.runtime.eager.record import Record
from fxnan.runtime.journal.journal import journal_for
from fxnan.runtime.journal.vitals import Vitals
from fxnan.runtime.policy import Policy, announce, choose
from fxnan.runtime.ranks import replicas_among, replicated
from fxnan.runtime.state import STATE
from fxnan.runtime.updates import before_update
from fxnan.runtime.verdict import conclude, stop

_ABOUT_NAN = re.compile(r"\b(nans?|infs?)\b|finit", re.IGNORECASE)
_MOST_BACKWARDS = 4  # on one tape, which keeps each one's batch


class Session:
    def __init__(self, policy: Policy, anchor: FrameType | None, model: nn.Module | None = None) -> None:
        """`anchor` is the frame that holds the block. A trainer has none, and gives its `model`."""
        self._policy, self._thread = policy, threading.get_ident()
        self._mode = Taping(
            lambda number: self._backwards.changed(number),
            self.start_tape,
            anchor,
            passes_bce=policy.on_fault != "raise",
        )
        self.record = Record(self._mode.tape, CalledModules(model), anchor, captures=policy.capture_dir is not None)
        self._exits, self._lasting = contextlib.ExitStack(), contextlib.ExitStack()
        self._modules: list[nn.Module] = []
        self._backwards = Backwards(self._thread, self.record, self._after_backward)
        self._end_update: Callable[[], None] | None = None
        self._has_trained = model is not None
        self._steps: Counter[int] = Counter()
        """Of each optimizer, by id."""

    def __enter__(self) -> "Session":
        self._journal = self._lasting.enter_context(journal_for(Vitals))
        with contextlib.ExitStack() as exits:
            STATE.attach(self)  # before the hooks below, which must find a faulty step's gradients dropped
            exits.enter_context(untaped())
            exits.enter_context(autograd.eager_only)
            exits.enter_context(autograd.on_this_thread())
            exits.enter_context(flex_attention_by(functools.partial(taped_flex_attention, self._mode)))
            exits.enter_context(register_module_forward_pre_hook(self._before_module))
            exits.enter_context(register_module_forward_hook(self._after_module, always_call=True))
            exits.enter_context(register_optimizer_step_pre_hook(self._before_step))
            exits.enter_context(register_optimizer_step_post_hook(self._after_step))
            exits.enter_context(self._mode)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._exits.close()
        try:
            with self._aside():
                if error is None:
                    if any(count > 1 for count in self._steps.values()):  # a whole loop ends here
                        STATE.updates.judge()
                    self._judge_results(with_survivors=not self._has_trained)
                elif isinstance(error, Exception) and not isinstance(error, FxnanError):
                    self._explain_error(error)
        finally:  # the mode and the session refer to each other, and the batch must not wait for the collector
            self._lasting.close()
            self.record.close()
            STATE.detach(self)
            self._mode.anchor = self._backwards.running = self._end_update = None

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """For the session's own work on tensors."""
        with untaped(), outside_modes(), self._journal.suspended():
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

    def _after_backward(self, running: RunningBackward) -> None:
        record, start = self.record, running.start
        self._has_trained = True
        record.note_backward(start.frame)
        try:
            with self._aside():
                weights, saved = list(running.weights.values()), record.old_buffers()
                replicas, buffers = replicas_among(self._backwards.replicas, weights), saved.present if saved else []
                modules, copies = [call.module for call in record.modules.roots], [saved] if saved else []
                conclude(
                    EagerEvidence(
                        record, self._policy, start, weights, copies, buffers, running.is_fresh, modules, replicas
                    )
                )
        finally:
            record.frame = None
            if record.backwards >= _MOST_BACKWARDS or not (running.is_retained or record.awaits_backward()):
                self.start_tape()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_ours():
            return None
        self._mode.optimizer_may_run = True
        positions = self._mode.positions(sys._getframe())
        return before_update(args, kwargs, functools.partial(self._before_update, optimizer, positions))

    def _before_update(self, optimizer: Optimizer, positions: list[frames.Position]) -> None:
        with self._aside():
            # With nothing on the tape, the gradients are as backward() left them.
            look = None if self._has_trained and self.record.tape.entries else not self._has_trained
            self._end_update = begin_update(optimizer, self._policy, self.record, look=look)
            self.record.note_update(optimizer, positions)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_ours() and (end := self._end_update) is not None:
            self._end_update = None
            self._steps[id(optimizer)] += 1
            with self._aside():
                end()
            if self.record.tape.entries and not self.record.has_gradients():  # clipping has put the gradients on it
                self._mode.tape = self.record.turn_over(is_sequel=True)

    def _judge_results(self, *, with_survivors: bool) -> None:
        record = self.record
        if (event := record.event_in_results(with_survivors=with_survivors)) is not None:
            STATE.updates.judge()
            event = diagnosed(event, functools.partial(trial_unfinished, forward_only=True))
            action = choose(self._policy, event)
            restore(filter(None, [] if action == "warn" else [record.old_buffers()]))
            announce(event, action, self._policy, model_call=record.model_call())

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
                error.add_note(render_event(diagnosed(cause, trial_unfinished)))
        except INTERNAL_ERRORS as failure:  # the user's own error goes on
            warnings.warn(f"fxnan could not explain the error: {failure!r}", GuardWarning, stacklevel=1)
        if event is not None:
            stop(event, self._policy, [self.record.old_buffers()], self.record.model_call())


def _may_be_about_nan(error: Exception) -> bool:
    return isinstance(error, AssertionError) or _ABOUT_NAN.search(str(error)) is not None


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
