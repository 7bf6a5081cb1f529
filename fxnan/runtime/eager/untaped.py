"""One batch of a compiled model. Its loss and gradients are checked, and after a fault it runs again uncompiled."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from fxnan._torch.autograd import version_of
from fxnan._torch.distributed import is_sharded, reduces_next_backward
from fxnan._torch.frames import BackwardStart
from fxnan._torch.modules import uncompiled, unwrapped, users_path
from fxnan.errors import NonFiniteError
from fxnan.findings import Event, Phase
from fxnan.graph.checks import is_refusal
from fxnan.graph.generators import drawing_from
from fxnan.graph.program import Program
from fxnan.graph.sites import caller
from fxnan.runtime import events
from fxnan.runtime.buffers import Saved, statistics_of
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.compiled.monitor import this_thread
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.eager.evidence import EagerEvidence, SpoiledTensors
from fxnan.runtime.events import rerun
from fxnan.runtime.journal.journal import journal_for
from fxnan.runtime.journal.vitals import Vitals
from fxnan.runtime.policy import Policy
from fxnan.runtime.ranks import replicated
from fxnan.runtime.state import STATE
from fxnan.runtime.verdict import conclude, stop


class Untaped:
    """Explains what it can without having seen the step."""

    def __init__(self, model: nn.Module, expected: Mapping[int, int] | None = None) -> None:
        """`expected` has the version that each gradient, by id, has if only the trainer has written to it."""
        self._model: nn.Module = unwrapped(model)
        self._expected = expected or {}
        self._names: dict[int, str] = {}

    def explain(self, spoiled: SpoiledTensors, scale: float) -> Event | None:
        cause = "the gradients were finite when backward() ended, and are not when the optimizer steps"
        return events.unexplained(caller(), "update", cause, "look at the code that clips or changes them in between")

    def has_doubts(self) -> bool:
        return False

    def may_have_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        gradients = (weight.grad for weight in weights if weight.grad is not None)
        return any(version_of(each) > self._expected.get(id(each), -1) for each in gradients)

    def name_of(self, tensor: torch.Tensor) -> str:
        if not self._names:
            named = (*self._model.named_parameters(), *self._model.named_buffers())
            self._names = {id(each): users_path(name) for name, each in named}
        return self._names.get(id(tensor), "")

    def model_call(self) -> ModelCall | None:
        return None

    def trial(self) -> Trial | None:
        return Trial()


class CompiledBatch(Untaped):
    def __init__(self, policy: Policy, model: nn.Module, model_call: ModelCall) -> None:
        super().__init__(model)
        self._policy, self._model_call = policy, model_call
        self._replicas = replicated([model, uncompiled(model)])
        self._weights: list[torch.Tensor] = [each for each in self._model.parameters() if each.requires_grad]
        self._is_fresh = all(each.grad is None for each in self._weights)
        self._statistics = statistics_of(self._model)
        with torch.no_grad():
            self._saved = [Saved(self._statistics)] if self._statistics else []
        self._heard: list[Event] = []
        """From a guard, if that is the backend."""
        self._program: Program | None = None

    def __enter__(self) -> "CompiledBatch":
        STATE.skips.forget_cleared(self._weights)
        self._exits = contextlib.ExitStack()  # the journal only keeps the history, and stays out of compiled code
        self._exits.enter_context(self._exits.enter_context(journal_for(Vitals)).suspended())
        self._outer, this_thread.state.supervisor = this_thread.state.supervisor, self._heard.append
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        this_thread.state.supervisor = self._outer
        with self._exits:
            self._explain_error(error)

    def _explain_error(self, error: BaseException | None) -> None:
        event = None
        if isinstance(error, NonFiniteError):
            event = error.event if any(each is error.event for each in self._heard) else None
        elif error is not None and is_refusal(error):
            event = self._run_again()
        if event is not None:
            stop(diagnosed(event, self.trial), self._policy, self._saved, self._model_call)

    def can_repeat(self, loss_of: Callable[..., Any], inputs: dict[str, Any]) -> None:
        """`loss_of(model, **inputs)` is the forward pass."""
        self._program = Program(MethodType(loss_of, self._model), (), inputs)

    def after_backward(self, loss: torch.Tensor, scaler: torch.amp.GradScaler | None) -> None:
        replicas = [] if self._replicas is None else [(self._replicas, reduces_next_backward(self._replicas))]
        start = BackwardStart([loss], True, sys._getframe())
        step = start, self._weights, self._saved, self._statistics, self._is_fresh
        conclude(EagerEvidence(self, self._policy, *step, replicas=replicas, scaler=scaler))

    def has_doubts(self) -> bool:
        return bool(self._heard)

    def explain(self, spoiled: SpoiledTensors, scale: float) -> Event | None:
        if (event := self._run_again() or next(iter(self._heard), None)) is not None or scale > 1:
            return event
        phase: Phase = "backward" if spoiled and spoiled[0][0] == "gradient" else "forward"
        cause = "the compiled step made Inf or NaN, and an uncompiled run of the same batch did not show where"
        return events.unexplained(caller(), phase, cause, 'compile with backend="fxnan", or train without compiling')

    def model_call(self) -> ModelCall | None:
        return self._model_call

    def trial(self) -> Trial:
        if (program := self._program) is None or (self._replicas is not None and is_sharded(self._replicas)):
            return Trial(saved=self._saved)
        program = replace(program, caller=caller(), around=partial(drawing_from, self._model_call.random))
        return Trial(program, program.inputs, saved=self._saved, is_compiled=True)

    def _run_again(self) -> Event | None:
        """Without the loss scale, under which most overflows are healthy."""
        if self._program is None:
            return None
        with drawing_from(self._model_call.random), self.trial().conditions():
            return rerun(replace(self._program, caller=caller()), is_likely_clean=True)
