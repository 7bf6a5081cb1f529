"""The callback inside a real `Trainer`."""

import os
from unittest.mock import patch

import pytest
import torch
import transformers
from torch import nn

import fxnan
from fxnan.integrations.transformers import FxnanCallback
from tests.lines import is_culprit
from tests.runtime.common import EAGER, Model, Recording, assert_same, batch, is_finite, snapshot
from tests.runtime.diagnosis import ruins

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")
BACKENDS = {"eager": None, "compiled": "aot_eager", "guarded": EAGER}


class Wrapped(Model):
    def forward(self, x, weights):
        return {"loss": super().forward(nn.functional.dropout(x, 0.1), weights)}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def rows(*faults):
    return [{"x": x, "weights": weights} for bad in faults for x, weights in zip(*batch(bad=bad), strict=True)]


def trainer_for(folder, model, data, callback, backend=None, *, kind=InOrder, fp16=False, **options):
    if backend is not None:
        model.compile(backend=backend)
    settings = {"per_device_train_batch_size": 3, "num_train_epochs": 1, "save_strategy": "no", "report_to": "none"}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings | options)
    trainer = kind(model, arguments, train_dataset=data, callbacks=[callback])
    if fp16:  # Accelerate gives only an accelerator a scaler, and the code that uses one is the same on the CPU
        trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2**-20)
    return trainer


@pytest.fixture(autouse=True)
def environment():
    """`TrainingArguments` hands its settings to Accelerate through the environment."""
    with patch.dict(os.environ):
        yield


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_fault_is_placed_logged_and_skipped(backend, precision, tmp_path):
    model, on_fault, states = Wrapped(), Recording("skip"), []
    data, flags = rows(*[False] * 5, True, False, False), {precision: True} if precision != "fp32" else {}
    callback = FxnanCallback(on_fault=on_fault)
    trainer = trainer_for(tmp_path, model, data, callback, BACKENDS[backend], gradient_accumulation_steps=2, **flags)

    class States(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            states.append(snapshot(model))

    trainer.add_callback(States())
    trainer.train()

    (event,) = on_fault.events
    assert is_culprit(event) and (event.step, event.micro_batch, event.samples) == (2, 1, (1,))
    assert event.module == "pools.0" and is_finite(model)
    assert_same(states[2], states[1])
    assert not torch.equal(states[3][0]["linear.weight"], states[2][0]["linear.weight"])
    (logged,) = (each for each in trainer.state.log_history if "fxnan/fault" in each)
    assert logged["step"] == 2 and logged["fxnan/summary"].endswith("global step 2, micro-batch 1, rows [1]")
    assert "training_step" not in vars(trainer)
    assert precision != "fp16" or trainer.accelerator.scaler.get_scale() < 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loss_of_the_trainers_own_raises_with_a_capture(backend, tmp_path):
    class Logarithmic(InOrder):
        def compute_loss(self, model, inputs, **kwargs):
            shift = inputs["x"].abs().sum(1).log()  # culprit
            return model(**inputs)["loss"] + shift.mean()

    model, data = Wrapped(), rows(False, False)
    data[5]["x"] = torch.zeros(4)
    callback = FxnanCallback(capture_dir=tmp_path / "faults")
    with pytest.raises(fxnan.NonFiniteError, match="at global step 1") as raised:
        trainer_for(tmp_path, model, data, callback, BACKENDS[backend], kind=Logarithmic).train()
    assert is_culprit(raised.value.event) and raised.value.event.samples == (2,) and is_finite(model)
    capture = fxnan.load_capture(tmp_path / "faults")
    assert (
        capture.event.step == 1
        and not capture.kwargs["x"][2].any()
        and capture.state.keys() == model.state_dict().keys()
    )
    assert not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_optimizer_that_spoils_a_weight(backend, tmp_path):
    data = [row | {"x": row["x"] * torch.arange(4)} for row in rows(False)]
    trainer = trainer_for(tmp_path, Wrapped(), data, FxnanCallback(), BACKENDS[backend], adam_epsilon=0)
    with pytest.raises(fxnan.NonFiniteError) as raised:
        trainer.train()
    event = raised.value.event
    assert (event.kind, event.step, event.source) == ("non-finite-update", 0, "linear.weight")


def test_gpt2_compiled_by_the_trainer_with_every_label_ignored(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20))
    data = [
        {"input_ids": ids, "labels": ids if at < 3 else ids * 0 - 100}
        for at, ids in enumerate(torch.randint(20, (6, 5)))
    ]
    trainer = trainer_for(tmp_path, model, data, FxnanCallback(), torch_compile=True, torch_compile_backend="eager")
    with pytest.raises(fxnan.NonFiniteError) as raised:
        trainer.train()  # the call
    event = raised.value.event
    assert event.file.endswith("loss_utils.py") and event.step == 1 and "# the call" in str(raised.value)
    assert "every label is ignored" in event.fix and torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_evaluation_is_checked_and_training_names_its_sample(backend, tmp_path):
    data, on_fault = rows(False, False, False), Recording("skip")
    data[4]["x"][1] = torch.inf
    trainer = trainer_for(tmp_path, Wrapped(), data, FxnanCallback(on_fault=on_fault), BACKENDS[backend])
    trainer.evaluate(rows(False, True))
    trainer.train()
    evaluation, training = on_fault.events
    assert is_culprit(evaluation) and evaluation.samples == (4,)
    assert (training.diagnosis.cause, training.diagnosis.dataset_indices, training.diagnosis.field) == (
        "data",
        (4,),
        "x",
    )


def test_after_a_resume_fxnan_run_counts_the_steps_as_the_trainer_does(tmp_path):
    data, idle = rows(*[False] * 5, True), transformers.TrainerCallback()
    trainer_for(tmp_path, Wrapped(), data, idle, save_strategy="steps", save_steps=3, max_steps=3).train()
    with pytest.raises(fxnan.NonFiniteError, match="at global step 5"), fxnan.run():
        trainer_for(tmp_path, Wrapped(), data, idle).train(resume_from_checkpoint=True)


@pytest.mark.filterwarnings("ignore::fxnan.GrowthWarning")
def test_the_callback_rewinds(tmp_path):
    class Classifier(torch.nn.Sequential):
        def forward(self, x, labels):
            return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}

    torch.manual_seed(0)
    (model, optimizer), rows = ruins.net(), [{"x": x, "labels": y} for x, y in zip(*ruins.task(512), strict=True)]
    optimizers = optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [48], 150)
    options = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=32, max_steps=120, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    callbacks = [FxnanCallback(on_fault="rewind")]
    transformers.Trainer(
        Classifier(*model), options, train_dataset=rows, callbacks=callbacks, optimizers=optimizers
    ).train()
    assert ruins.loss_of(model) < 0.4
