"""A fault reaches the loggers that the script has opened, and in a notebook it names its cell."""

import math
import sys

import pytest
import torch
from torch import nn

import fxnan

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")


def train(after=lambda step: None):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with fxnan.run(on_fault="skip"):
        for step, value in enumerate([1.0, 1.0, math.nan, 1.0]):
            optimizer.zero_grad()
            model(torch.full((3, 2), value)).sum().backward()
            optimizer.step()
            after(step)


def test_an_open_tensorboard_writer_gets_the_fault_and_a_closed_one_stays_closed(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    (closed := SummaryWriter(tmp_path / "closed")).close()
    with SummaryWriter(tmp_path / "open"):
        train()
    written = EventAccumulator(str(tmp_path / "open")).Reload()
    assert [(point.step, point.value) for point in written.Scalars("fxnan/skip")] == [(2, 1)]
    assert b"skip: non-finite-constant" in written.Tensors("fxnan/summary/text_summary")[0].tensor_proto.string_val[0]
    assert closed.file_writer is None


def test_an_offline_wandb_run_gets_the_fault_and_keeps_its_steps(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    with wandb.init(mode="offline", settings=wandb.Settings(console="off", silent=True)) as run:
        train(lambda step: run.log({"own": step}))
        assert run.step == 4
    wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert b"fxnan/skip" in file.read_bytes() and b"non-finite-constant" in file.read_bytes()


def test_in_a_notebook_the_message_names_the_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    from IPython import InteractiveShell

    shell = InteractiveShell.instance(user_ns={"fxnan": fxnan, "torch": torch})
    try:
        shell.run_cell("def loss(x):\n    return x.log().sum()", store_history=True)
        ended = shell.run_cell("with fxnan.run():\n    loss(torch.zeros(2, requires_grad=True)).backward()")
    finally:
        InteractiveShell.clear_instance()
    assert "Cell In[1], line 2" in str(ended.error_in_exec)
