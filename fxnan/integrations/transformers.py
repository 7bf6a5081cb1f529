"""The callback for Hugging Face's `Trainer`."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxnan.errors import InputError
from fxnan.findings import Event
from fxnan.graph.sites import frames
from fxnan.integrations.supervisor import Supervisor, replacing, summary
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.eager.untaped import CompiledBatch
from fxnan.runtime.state import STATE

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
            STATE.updates.judge()
        finally:
            STATE.detach(self)
            del self._trainer

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._micro_batch = 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]
        self._before_update(getattr(optimizer, "optimizer", optimizer), kwargs["model"])

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._after_update()

    def _run_batch(self, step: Callable[[], torch.Tensor], model: nn.Module, inputs: Any) -> torch.Tensor:
        trainer = self._trainer
        accumulates = trainer.args.gradient_accumulation_steps > 1
        self._position = trainer.state.global_step, self._micro_batch if accumulates else None
        self._micro_batch += 1
        dtype = _AUTOCAST.get(trainer.accelerator.mixed_precision)
        batch = dict(inputs) if isinstance(inputs, Mapping) else {"inputs": inputs}
        model_call = ModelCall(model, (), batch, autocast={} if dtype is None else {trainer.args.device.type: dtype})
        with self._checker(model, model_call, batch) as checker:
            if isinstance(checker, CompiledBatch):
                with replacing(trainer, "compute_loss", functools.partial(_noting, checker, trainer.compute_loss)):
                    loss = step()
                checker.after_backward(loss, trainer.accelerator.scaler)
            else:
                loss = step()
        self._note_gradients(model, clips=True)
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


def _noting(
    checker: CompiledBatch, compute_loss: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    def loss_of(model: nn.Module, /, **inputs: Any) -> Any:
        return compute_loss(model, inputs, *args, **kwargs)

    if isinstance(inputs, Mapping):
        checker.can_repeat(loss_of, dict(inputs))
    return compute_loss(model, inputs, *args, **kwargs)
