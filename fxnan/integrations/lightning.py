"""The callback for Lightning, under either of its names."""

import contextlib
import importlib
import importlib.util
import inspect
import logging
from dataclasses import dataclass
from typing import Any

import torch

from fxnan._torch.interception import as_unit
from fxnan.errors import NonFiniteError
from fxnan.findings import Event
from fxnan.integrations.supervisor import Supervisor, replacing, summary
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.eager.session import Session
from fxnan.runtime.eager.untaped import CompiledBatch
from fxnan.runtime.state import STATE

__all__ = ["FxnanCallback"]

# A trainer takes only its own package's callbacks, and both packages are often installed.
_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError(f"{__name__} needs fxnan's extra [lightning]", name="lightning")
_Callback: Any = type("_Callback", tuple(importlib.import_module(name).Callback for name in _PACKAGES), {})
_STEPS = {"forward", "validation_step", "test_step", "predict_step"}
_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


@dataclass(kw_only=True, eq=False)
class FxnanCallback(Supervisor, _Callback):  # type: ignore[misc]
    """Name the line, the global step and the rows of each Inf or NaN in training or evaluation.

    It takes the arguments of `fxnan.watch`. Pass it as `Trainer(callbacks=[FxnanCallback()])`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._trainer: Any = None
        self._batch: Session | CompiledBatch | contextlib.ExitStack | None = None
        self._loss: torch.Tensor | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(under_deepspeed=any(each.__name__ == "DeepSpeedStrategy" for each in type(trainer.strategy).mro()))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._close()
        accumulated = trainer.accumulate_grad_batches
        self._trainer = trainer
        self._position = trainer.global_step, batch_idx % accumulated if accumulated > 1 else None
        dtype = _AUTOCAST.get(trainer.precision)
        takes_index = len(inspect.signature(type(pl_module).training_step).parameters) > 2
        args = (batch, batch_idx) if takes_index else (batch,)
        model_call = ModelCall(
            pl_module.training_step, args, autocast={} if dtype is None else {pl_module.device.type: dtype}
        )

        def loss_of(module: Any, batch: Any) -> Any:
            with replacing(module, "log", _log_nothing), trainer.precision_plugin.train_step_context():
                return module.training_step(batch, *args[1:])

        # With manual optimization, to run `training_step` again would be to step the optimizers again.
        checker = self._checker(trainer.model, model_call, {"batch": batch}, can_rerun=pl_module.automatic_optimization)
        if isinstance(checker, CompiledBatch):
            checker.can_repeat(loss_of, {"batch": batch})
        self._batch = checker.__enter__()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        self._loss = loss if isinstance(self._batch, CompiledBatch) else None

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        loss, self._loss = self._loss, None
        if isinstance(self._batch, CompiledBatch) and loss is not None:
            self._batch.after_backward(loss, getattr(trainer.precision_plugin, "scaler", None))
            self._note_gradients(pl_module, clips=False)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if isinstance(self._batch, CompiledBatch):
            self._before_update(optimizer, pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._after_update()
        self._close()

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._close()
        self._trainer, self._batch = trainer, contextlib.ExitStack()
        self._batch.enter_context(self._evaluation(trainer.global_step))
        for name in _STEPS & vars(pl_module).keys():  # `torch.compile` puts them there
            self._batch.enter_context(replacing(pl_module, name, as_unit(vars(pl_module)[name])))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._close()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        STATE.attach(self)  # before a loader's workers get their first indices

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        STATE.detach(self)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._close()  # a module can end the epoch from its own on_train_batch_start
        self._trainer = trainer
        try:
            STATE.updates.judge()
        finally:
            self._trainer = None

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        STATE.detach(self)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """To raise here would keep Lightning from closing its loggers, so PyTorch's own error gets a note."""
        try:
            self._close(exception)
        except NonFiniteError as error:
            exception.add_note(str(error))
        finally:
            STATE.detach(self)

    def _close(self, error: BaseException | None = None) -> None:
        batch, self._batch, self._end_update, self._loss = self._batch, None, None, None
        try:
            if batch is not None:
                batch.__exit__(None if error is None else type(error), error, None)
        finally:
            self._trainer = None

    def _send(self, event: Event) -> None:
        trainer = self._trainer
        package = next(name for name in _PACKAGES if isinstance(trainer, importlib.import_module(name).Trainer))
        logging.getLogger(package).warning("fxnan: %s", summary(event))
        numbers = {"fxnan/fault": 1, "fxnan/line": event.line, "fxnan/first_row": next(iter(event.samples), None)}
        for logger in trainer.loggers:
            logger.log_metrics({key: float(each) for key, each in numbers.items() if each is not None}, step=event.step)


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for `self.log` while a step runs for the second time."""
