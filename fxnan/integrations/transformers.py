"""`FxnanCallback` serves Hugging Face's `Trainer`."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxnan._torch.autograd import version_of
from fxnan._torch.interception import paused
from fxnan._torch.patches import replacing
from fxnan.errors import InputError
from fxnan.findings import Event
from fxnan.graph.sites import frames
from fxnan.integrations.supervisor import Supervisor, summary
from fxnan.runtime.journal.journal import THIS_THREAD
from fxnan.runtime.journal.step import ModelCall
from fxnan.runtime.monitor import hooks
from fxnan.runtime.monitor.follower import open_gate
from fxnan.runtime.respond.skips import Weights
from fxnan.runtime.respond.updates import UPDATES

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{__name__} needs fxnan's extra [transformers]: {error}", name=error.name) from error

__all__ = ["FxnanCallback"]

_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(kw_only=True, eq=False)
class FxnanCallback(Supervisor, TrainerCallback):  # type: ignore[misc]
    """Name the line, the global step and the rows of each Inf or NaN in training or evaluation.

    It takes the arguments of `fxnan.watch`. Pass it as `Trainer(..., callbacks=[FxnanCallback()])`.
    """

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Evaluation has no event before its first batch, and may come without training."""
        if (trainer := _running_trainer()) is not None:
            self._follow_evaluation(trainer)

    def _follow_evaluation(self, trainer: Trainer) -> None:
        if not isinstance(vars(trainer).get("prediction_step"), _Evaluating):
            vars(trainer)["prediction_step"] = _Evaluating(self, trainer, trainer.prediction_step)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A callback is shown no batch and hears of no error, so this wraps the trainer's `training_step`."""
        if (trainer := _running_trainer()) is None:
            raise InputError("FxnanCallback must be run by a Trainer: pass it as Trainer(..., callbacks=[callback])")
        self._follow_evaluation(trainer)
        _unwrap(trainer)  # after an error there is no on_train_end
        self._begin(under_deepspeed=trainer.is_deepspeed_enabled or trainer.accelerator.distributed_type == "DEEPSPEED")
        self._trainer, self._micro_batch = trainer, 0
        vars(trainer)["training_step"] = _Wrapped(self, trainer, trainer.training_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _unwrap(self._trainer)
        try:
            UPDATES.judge()
        finally:
            hooks.detach(self)
            del self._trainer

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._micro_batch = 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer, journal = getattr(kwargs["optimizer"], "optimizer", kwargs["optimizer"]), THIS_THREAD.journal
        with paused():
            open_gate(optimizer, self, journal, self._may_have_changed)

    def _may_have_changed(self, weights: Weights) -> bool:
        """On an accelerator a look costs a wait, so the one write with which the trainer clips is trusted there."""
        gradients = (weight.grad for weight in weights if weight.grad is not None)
        return any(each.is_cpu or version_of(each) > self._versions.get(id(each), -2) + 1 for each in gradients)

    def _run_batch(self, step: Callable[[], torch.Tensor], model: nn.Module, inputs: Any) -> torch.Tensor:
        trainer = self._trainer
        accumulates = trainer.args.gradient_accumulation_steps > 1
        self._position = trainer.state.global_step, self._micro_batch if accumulates else None
        self._micro_batch += 1
        dtype = _AUTOCAST.get(trainer.accelerator.mixed_precision)
        batch = dict(inputs) if isinstance(inputs, Mapping) else {"inputs": inputs}
        call = ModelCall(model, (), batch, autocast={} if dtype is None else {trainer.args.device.type: dtype})
        with replacing(self, "_call", call), self._training(model):
            loss = step()
        gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
        self._versions = {id(gradient): version_of(gradient) for gradient in gradients}
        return loss

    def _send(self, event: Event) -> None:
        logging.getLogger(Trainer.__module__).warning("fxnan: %s", summary(event))
        logs: dict[str, Any] = {"fxnan/fault": 1, "fxnan/summary": summary(event)}
        self._trainer.log(logs)


class _Wrapped:
    def __init__(self, callback: FxnanCallback, trainer: Trainer, inner: Callable[..., torch.Tensor]) -> None:
        self._callback, self._trainer, self.inner = callback, trainer, inner

    def __call__(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        step = functools.partial(self.inner, model, inputs, *args, **kwargs)
        if self._callback not in self._trainer.callback_handler.callbacks:  # it was removed after an error
            return step()
        return self._callback._run_batch(step, model, inputs)


class _Evaluating(_Wrapped):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        callback, trainer = self._callback, self._trainer
        if callback not in trainer.callback_handler.callbacks:
            return self.inner(*args, **kwargs)
        with replacing(callback, "_trainer", trainer), callback._evaluation(trainer.state.global_step):
            return self.inner(*args, **kwargs)


def _running_trainer() -> Trainer | None:
    owners = (frame.f_locals.get("self") for frame in frames())
    return next((each for each in owners if isinstance(each, Trainer)), None)


def _unwrap(trainer: Trainer) -> None:
    if isinstance(wrapped := vars(trainer).get("training_step"), _Wrapped):
        del trainer.training_step
        if trainer.training_step != wrapped.inner:
            vars(trainer)["training_step"] = wrapped.inner
