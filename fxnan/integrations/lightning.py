"""`FxnanCallback` serves Lightning under either of its names."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import logging
from dataclasses import dataclass
from typing import Any

import torch

from fxnan._torch.boundary import as_unit
from fxnan._torch.patches import replacing
from fxnan.errors import NonFiniteError
from fxnan.findings import Event
from fxnan.integrations.supervisor import Supervisor, summary
from fxnan.runtime.journal.step import ModelCall
from fxnan.runtime.monitor import hooks
from fxnan.runtime.monitor.blocks import Block
from fxnan.runtime.respond.updates import UPDATES

__all__ = ["FxnanCallback"]

# A trainer takes only its own package's callbacks, and both packages are often installed.
_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError(f"{__name__} needs fxnan's extra [lightning]", name="lightning")
_Callback: Any = type("_Callback", tuple(importlib.import_module(name).Callback for name in _PACKAGES), {})
_STEPS = {"forward", "training_step", "validation_step", "test_step", "predict_step"}
_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


@dataclass(kw_only=True, eq=False)
class FxnanCallback(Supervisor, _Callback):  # type: ignore[misc]
    """Name the line, the global step and the rows of each Inf or NaN in training or evaluation.

    It takes the arguments of `fxnan.watch`. Pass it as `Trainer(callbacks=[FxnanCallback()])`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._trainer: Any = None
        self._batch = contextlib.ExitStack()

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
        autocast = {} if dtype is None else {pl_module.device.type: dtype}
        self._call = ModelCall(pl_module.training_step, args, autocast=autocast)
        # With manual optimization, to run a compiled `training_step` again would be to step the optimizers again.
        block = self._open(self._training(trainer.model, may_compile=pl_module.automatic_optimization), pl_module)
        block.journal.do(block.journal.keep_state, pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._close()

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._close()
        self._trainer = trainer
        self._open(self._evaluation(trainer.global_step), pl_module)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._close()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        hooks.attach(self)  # before a loader's workers get their first indices

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        hooks.detach(self)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._close()  # a module can end the epoch from its own on_train_batch_start
        self._trainer = trainer
        try:
            UPDATES.judge()
        finally:
            self._trainer = None

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        hooks.detach(self)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """To raise here would keep Lightning from closing its loggers, so PyTorch's own error gets a note."""
        try:
            self._close(exception)
        except NonFiniteError as error:
            exception.add_note(str(error))
        finally:
            hooks.detach(self)

    def _open(self, block: Block, pl_module: Any) -> Block:
        without_logs = functools.partial(replacing, pl_module, "log", _log_nothing)
        self._batch.enter_context(replacing(block.journal, "around_second_run", without_logs))
        for name in _STEPS & vars(pl_module).keys():  # `torch.compile` puts them there
            self._batch.enter_context(replacing(pl_module, name, as_unit(vars(pl_module)[name])))
        return self._batch.enter_context(block)

    def _close(self, error: BaseException | None = None) -> None:
        try:
            self._batch.__exit__(None if error is None else type(error), error, None)
        finally:
            self._trainer = self._call = None

    def _send(self, event: Event) -> None:
        trainer = self._trainer
        package = next(name for name in _PACKAGES if isinstance(trainer, importlib.import_module(name).Trainer))
        logging.getLogger(package).warning("fxnan: %s", summary(event))
        numbers = {"fxnan/fault": 1, "fxnan/line": event.line, "fxnan/first_row": next(iter(event.samples), None)}
        for logger in trainer.loggers:
            logger.log_metrics({key: float(each) for key, each in numbers.items() if each is not None}, step=event.step)


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    """Stand in for `self.log` while a step runs for the second time."""
