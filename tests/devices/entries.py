"""Each way to train under fxnan, on any device. A model returns its loss, and a batch is a tuple of its arguments."""

import contextlib
import os
import tempfile
from unittest.mock import patch

import lightning
import torch
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

import fxnan
from fxnan.integrations import lightning as for_lightning, transformers as for_transformers
from fxnan.integrations.supervisor import summary

RATE = 1e-6
CHECKS = True
"""Without it, the trainers run with no callback."""


def moved(batch, device):
    return tuple(each.to(device) for each in batch)


def _loop(step, model, batches, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for batch in batches:
        optimizer.zero_grad()
        torch.manual_seed(3)
        step(*moved(batch, device)).backward()
        optimizer.step()


def watch(model, batches, device, **options):
    with fxnan.watch(**options):
        _loop(model, model, batches, device)


def run(model, batches, device, **options):
    with fxnan.run(**options):
        _loop(model, model, batches, device)


def guard(model, batches, device, **options):
    torch.compiler.reset()
    _loop(torch.compile(model, backend=fxnan.Guard(compiler="aot_eager", **options)), model, batches, device)


class _AnyAccelerator(CPUAccelerator):
    def setup_device(self, device):
        """The CPU's own refuses other devices."""


class _Lit(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        torch.manual_seed(3)
        return self.net(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)


def under_lightning(model, batches, device, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = SingleDeviceStrategy(device, _AnyAccelerator())
    callbacks = [for_lightning.FxnanCallback(**options)] * CHECKS
    trainer = lightning.Trainer(strategy=strategy, max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(_Lit(model), torch.utils.data.DataLoader(batches, batch_size=None))


class _Named(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, **batch):
        torch.manual_seed(3)
        return {"loss": self.net(*batch.values())}


class _InOrder(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, batch_size=None)


def under_transformers(model, batches, device, **options):
    class Arguments(transformers.TrainingArguments):
        @property
        def device(self):
            return super().device and device

    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    data = [{f"x{position}": each for position, each in enumerate(batch)} for batch in batches]
    settings = {"num_train_epochs": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = Arguments(folder, optim="sgd", learning_rate=RATE, **settings)
        callbacks = [for_transformers.FxnanCallback(**options)] * CHECKS
        _InOrder(_Named(model), arguments, train_dataset=data, callbacks=callbacks).train()


def _compiled(entry):
    def compiled(model, batches, device, **options):
        torch.compiler.reset()
        model.compile(backend="aot_eager")
        entry(model, batches, device, **options)

    return compiled


ENTRIES = {
    "run": run,
    "watch": watch,
    "guard": guard,
    "lightning": under_lightning,
    "transformers": under_transformers,
    "lightning, compiled": _compiled(under_lightning),
    "transformers, compiled": _compiled(under_transformers),
}


def event_under(entry, model, batches, device, **options):
    """The event that stops training, or None."""
    with contextlib.redirect_stdout(None), patch.object(for_lightning, "summary", wraps=summary) as logged:
        try:
            ENTRIES[entry](model.to(device), batches, torch.device(device), **options)
        except fxnan.NonFiniteError as error:
            return error.event
        except (RuntimeError, ValueError) as error:  # Lightning keeps PyTorch's own error, and the event is a note
            if entry.startswith("lightning") and hasattr(error, "__notes__"):
                return logged.call_args.args[0]
            raise
    return None
