"""`fxnan inspect` finds the last healthy checkpoint in each format, and runs no code from a file."""

import argparse
import json
import math
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

from fxnan.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def states():
    """The optimizer is spoiled from step 30 on, and the weights from step 100."""
    for step, weight, moment in ((5, 1.0, 1.0), (20, 50.0, 1.0), (30, 60.0, math.inf), (100, math.nan, math.nan)):
        model = {"layer.weight": torch.full((2, 2), weight), "mask": torch.tensor([0, -math.inf])}
        yield step, model, {"state": {0: {"exp_avg_sq": torch.full((2, 2), moment), "step": torch.tensor(step * 1e5)}}}


def plain(folder, step, model, optimizer):
    extras = {"args": argparse.Namespace(rate=1), "best_loss": torch.tensor(math.inf)}
    torch.save({"model": model, "optimizer": optimizer, **extras}, folder / f"step-{step}.PT")


def two_files(folder, step, model, optimizer):
    save_file(model, folder / f"model_{step}.safetensors")
    torch.save(optimizer, folder / f"optim_{step}.pth", _use_new_zipfile_serialization=False)


def lightning(folder, step, model, optimizer):
    contents = {"global_step": step, "state_dict": model, "optimizer_states": [optimizer]}
    torch.save(contents | {"callbacks": {"best": torch.tensor(math.nan)}}, folder / f"loss={99 // step}-{step}.ckpt")


def trainer(folder, step, model, optimizer):
    (own := folder / f"checkpoint-{step}").mkdir()
    save_file(model, own / "model-00001-of-00001.safetensors")
    torch.save(optimizer, own / "optimizer.pt")
    torch.save(argparse.Namespace(), own / "training_args.bin")
    (own / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def distributed(folder, step, model, optimizer):
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / f"iter_{step}")


def inspected(folder, *paths):
    status = main(["inspect", *map(str, paths or [folder]), "--output", str(folder / "out.json")])
    return status, json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize("save", [plain, two_files, lightning, trainer, distributed])
def test_the_last_healthy_checkpoint_and_the_first_tensors_are_named(save, tmp_path, capsys):
    for state in reversed(list(states())):
        save(tmp_path, *state)
    status, report = inspected(tmp_path)
    assert [(one["step"], one["state"]) for one in report["checkpoints"]] == list(
        zip((5, 20, 30, 100), ["healthy", "healthy", "spoiled", "spoiled"], strict=True)
    )
    assert status == 1 and report["last_healthy"] == report["checkpoints"][1]["path"]
    grown, bad = capsys.readouterr().out.split("first to ")[1:]
    assert "layer.weight` has grown from 1 to 50" in grown and "exp_avg_sq` holds Inf" in bad


def test_a_cut_off_file_is_named_and_the_rest_are_read(tmp_path):
    for step in (1, 2):
        torch.save(nn.Linear(2, 2), tmp_path / f"{step}.pt")
    assert inspected(tmp_path)[0] == 0
    (tmp_path / "3.pt").write_bytes((tmp_path / "2.pt").read_bytes()[:300])
    status, report = inspected(tmp_path)
    assert status == 1 and report["last_healthy"].endswith("2.pt") and "cut off" in report["checkpoints"][2]["error"]
    assert inspected(tmp_path, tmp_path / "3.pt")[0] == 2


def test_finite_weights_that_have_exploded_are_spoiled_and_a_file_without_a_step_is_placed_by_its_time(tmp_path):
    for time, (name, size) in enumerate({"1.pt": 1.0, "best.pt": 2.0, "2.pt": 6e12}.items()):
        torch.save({"weight": torch.tensor([size])}, tmp_path / name)
        os.utime(tmp_path / name, (time, time))
    assert inspected(tmp_path)[1]["last_healthy"].endswith("best.pt")


def test_no_code_runs_and_names_stay_text(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"<script>": torch.tensor([math.nan]), "extra": Payload()}, tmp_path / "1.pt")
    assert main(["inspect", str(tmp_path), "--output", str(tmp_path / "out.html")]) == 1
    page = (tmp_path / "out.html").read_text()
    assert not (tmp_path / "made").exists() and "&lt;script&gt;" in page and "<script>" not in page


def test_a_path_without_a_checkpoint_is_refused(tmp_path, capsys):
    assert main(["inspect", str(tmp_path)]) == main(["inspect", str(tmp_path / "gone")]) == 2
    assert "there is no checkpoint in" in capsys.readouterr().err
