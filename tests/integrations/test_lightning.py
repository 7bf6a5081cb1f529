"""The callback inside a real Lightning trainer."""

import csv
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

import fxnan
from fxnan.integrations.lightning import FxnanCallback
from tests.lines import is_culprit
from tests.runtime.common import EAGER, Model, Recording, assert_same, batch, is_finite, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")
BACKENDS = {"eager": None, "compiled": "aot_eager", "guarded": EAGER}
QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Steps:
    def __init__(self):
        super().__init__()
        self.net, self.states, self.losses = Model(), [], []

    def training_step(self, batch, batch_idx):
        loss = self.net(*batch)
        self.log("loss", loss, batch_size=3)
        self.losses.append(loss.detach())
        return loss

    def on_train_batch_end(self, *args):
        self.states.append(snapshot(self.net))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Module(Steps, lightning.LightningModule):
    pass


def fit(module, faults, callback, package=lightning, **options):
    trainer = package.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[callback], **{"logger": False} | QUIET | options
    )
    trainer.fit(module, torch.utils.data.DataLoader([batch(bad=bad) for bad in faults], batch_size=None))
    return trainer


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_fault_is_placed_logged_and_skipped(backend, precision, tmp_path):
    module, on_fault, logger = Module(), Recording("skip"), CSVLogger(tmp_path)
    if BACKENDS[backend] is not None:
        module.net.compile(backend=BACKENDS[backend])
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2**-20)
    options = (
        {"plugins": MixedPrecision(precision, "cpu", scaler)} if precision == "16-mixed" else {"precision": precision}
    )
    faults, callback = [False] * 4 + [True] + [False] * 3, FxnanCallback(on_fault=on_fault)
    fit(module, faults, callback, logger=logger, accumulate_grad_batches=2, gradient_clip_val=1, **options)

    (event,) = on_fault.events
    assert is_culprit(event) and (event.step, event.micro_batch, event.samples) == (2, 0, (1,))
    assert (
        event.module == "net.pools.0" and is_finite(module) and len(module.losses) == 6
    )  # those of the skipped step are gone
    assert_same(module.states[5], module.states[3])
    assert not torch.equal(module.states[7][0]["linear.weight"], module.states[5][0]["linear.weight"])
    (row,) = (
        row
        for row in csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
        if row["fxnan/fault"]
    )
    assert (row["step"], row["fxnan/line"], row["fxnan/first_row"]) == ("2", f"{event.line}.0", "1.0")
    assert precision != "16-mixed" or scaler.get_scale() == 16  # the skipped step has not shrunk it


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_whole_compiled_module_raises_with_a_capture(backend, tmp_path):
    module = Module()
    module.log = lambda *args, **kwargs: None  # Dynamo cannot trace Lightning's own
    step = module if BACKENDS[backend] is None else torch.compile(module, backend=BACKENDS[backend])
    with pytest.raises(fxnan.NonFiniteError, match="at global step 1") as raised:
        fit(step, [False, True], FxnanCallback(capture_dir=tmp_path))
    assert is_culprit(raised.value.event) and is_finite(module) and not torch._C._len_torch_dispatch_stack()

    capture, fresh = fxnan.load_capture(tmp_path), Module()
    fresh.load_state_dict(capture.state)
    with pytest.raises(fxnan.NonFiniteError) as again, fxnan.watch():
        fresh.training_step(*capture.args).backward()
    assert again.value.event.cause == capture.event.cause


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_optimizer_that_spoils_a_weight(backend):
    module = Module()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=float("inf"))
    if BACKENDS[backend] is not None:
        module.net.compile(backend=BACKENDS[backend])
    with pytest.raises(fxnan.NonFiniteError, match=r"non-finite-update.*at global step 0"):
        fit(module, [False], FxnanCallback())


def test_a_buffer_of_the_module_itself_is_put_back():
    class Averaging(Module):
        def training_step(self, batch):
            self.total += (loss := self.net(*batch)).detach()
            return loss

    module = Averaging()
    module.register_buffer("total", torch.zeros(()))
    fit(module, [False, True], FxnanCallback(on_fault="skip"))
    assert module.total > 0


def test_manual_optimization():
    class Manual(Module):
        def training_step(self, batch):
            for args in (batch[0], batch[1] + 1), batch:
                self.optimizers().zero_grad()
                self.manual_backward(self.net(*args))
                self.optimizers().step()

    module, on_fault = Manual(), Recording("skip")
    module.automatic_optimization = False
    fit(module, [False, True, False], FxnanCallback(on_fault=on_fault))
    assert [(is_culprit(event), event.step) for event in on_fault.events] == [(True, 2)] and is_finite(module)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_error_of_pytorchs_own_gets_a_note(backend):
    class Unbounded(Module):
        def training_step(self, batch):
            return F.binary_cross_entropy(self.net(*batch) + 2, torch.tensor(1.0))

    module = Unbounded()
    if BACKENDS[backend] is not None:
        module.net.compile(backend=BACKENDS[backend])
    with pytest.raises(RuntimeError, match=r"error\[bce-domain\].*at global step 0"):
        fit(module, [False], FxnanCallback())


def test_under_its_other_name_and_with_a_logger_that_fails(tmp_path):
    class Other(Steps, pytorch_lightning.LightningModule):
        pass

    class Full(pytorch_lightning.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise OSError("No space left on device")

    with pytest.raises(fxnan.NonFiniteError), pytest.warns(fxnan.GuardWarning, match="No space left"):
        fit(Other(), [True], FxnanCallback(), pytorch_lightning, logger=Full(tmp_path))


@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_without_its_framework_the_import_names_the_extra(name):
    hidden = "sys.modules.update(lightning=None, pytorch_lightning=None, transformers=None)"
    code = f"import sys; {hidden}; import fxnan.integrations.{name}"
    assert f"extra [{name}]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_skip_is_refused_at_once_under_deepspeed():
    class DeepSpeedStrategy(lightning.pytorch.strategies.SingleDeviceStrategy):
        pass

    module = Module()
    with pytest.raises(fxnan.InputError, match="cannot skip a step there"):
        fit(module, [False], FxnanCallback(on_fault="skip"), strategy=DeepSpeedStrategy())
    assert not module.losses


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_validation_batch_is_checked(backend):
    class Validated(Module):
        def validation_step(self, batch):
            return self.net(*batch)

    module, on_fault = Validated(), Recording("warn")
    if BACKENDS[backend] is not None:
        module.validation_step = torch.compile(module.validation_step, backend=BACKENDS["compiled"])
        module.net.compile(backend=BACKENDS[backend]) if backend == "guarded" else None
    rows = [row for bad in (False, True, False) for row in zip(*batch(bad=bad), strict=True)]
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[FxnanCallback(on_fault=on_fault)], logger=False, **QUIET)
    trainer.validate(module, torch.utils.data.DataLoader(rows, 3), verbose=False)
    (event,) = on_fault.events
    assert is_culprit(event) and event.diagnosis.dataset_indices == (4,)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_diagnosis_names_the_sample(backend):
    module, rows = Module(), [row for _ in range(4) for row in zip(*batch(), strict=True)]
    rows[7][0][2] = torch.nan
    if BACKENDS[backend] is not None:
        module.net.compile(backend=BACKENDS[backend])
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[FxnanCallback()], logger=False, max_epochs=1, **QUIET)
    with pytest.raises(fxnan.NonFiniteError) as caught:
        trainer.fit(module, torch.utils.data.DataLoader(rows, 3, shuffle=True))
    diagnosis = caught.value.event.diagnosis
    assert (diagnosis.cause, diagnosis.dataset_indices, diagnosis.columns) == ("data", (7,), (2,))
