"""`fxnan run` follows every process of a job, which gets one message and one report."""

import json
import linecache
import os
import signal
from pathlib import Path

import pytest

from tests.cli.test_run import LOOP, python
from tests.projects import write

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
TRAIN = """
def train(*_):
    for inputs, targets in DataLoader(TensorDataset(x, y), 1):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
"""


def followed(folder, *arguments, before=("-m", "fxnan", "run", "--output", "out.json"), **variables):
    status, out, said = python(folder, *before, *arguments, env=ENVIRONMENT | variables, timeout=300)
    return status, out, said, json.loads((folder / "out.json").read_text())


def on_ranks(folder, count, *scenarios, action="skip"):
    launcher = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(count)]
    return followed(folder, "--on-fault", action, *launcher, Path(__file__).with_name("split_models.py"), *scenarios)


def places_of(report):
    return [
        (fault["rank"], "# culprit" in linecache.getline(fault["file"], fault["line"])) for fault in report["faults"]
    ]


def test_however_the_model_is_split_the_line_and_the_rank_are_named_and_all_skip(tmp_path):
    scenarios = ["fsdp_that_accumulates", "fsdp_with_unequal_micro_batches", "ddp_with_a_backward_on_one_rank"]
    scenarios += ["by_hand", "experts", "lora_under_a_reentrant_checkpoint", "tensor_parallel", "pipeline"]
    status, out, said, report = on_ranks(tmp_path, 2, *scenarios)
    assert status == 0 and places_of(report) == [(1, True)] * 7 + [(0, True)], said
    assert "nan" not in out and len(set(out.splitlines())) == 7 + 2 and len(out.splitlines()) == 16
    assert said.count("diagnosis[") == 8 and "fxnan: the run skipped 8 faulty steps" in said.splitlines()[-1]


def test_all_ranks_rewind_together(tmp_path):
    status, out, said, report = on_ranks(tmp_path, 2, "ruined_under_ddp", "ruined_under_fsdp", action="rewind")
    assert status == 0 and [rewind["to_step"] <= 40 for rewind in report["rewinds"]] == [True] * 2, said
    ends = out.splitlines()
    assert ends[0] == ends[1] and ends[2] == ends[3] and out.count("True") == 4 and said.count("warning[ruin]") == 2


@pytest.mark.slow
def test_four_ranks_with_fsdp_and_tensor_parallelism(tmp_path):
    status, out, said, report = on_ranks(tmp_path, 4, "fsdp_with_tensor_parallel")
    assert status == 0 and places_of(report) == [(3, True)] and len(set(out.splitlines())) == 1, said
    assert "nan" not in out


@pytest.mark.slow
def test_when_one_of_four_ranks_is_killed_the_others_end(tmp_path):
    status, out, said, report = on_ranks(tmp_path, 4, "a_rank_that_is_killed")
    assert status == 1 and "SIGKILL" in said and "fxnan failed" not in said and not (out or report["faults"])


@pytest.mark.slow
def test_ranks_that_cannot_agree_raise_and_say_why(tmp_path):
    status, _, said, _ = on_ranks(tmp_path, 2, "ranks_that_train_apart")
    assert status == 1 and "cannot skip this step together" in said and "Traceback" not in said


@pytest.mark.parametrize(
    "start",
    [
        "torch.multiprocessing.spawn(train)",
        "(child := torch.multiprocessing.get_context('fork').Process(target=train)).start(); child.join()",
    ],
    ids=["spawn", "fork"],
)
def test_a_fault_in_a_child_is_told_once_and_is_the_jobs_exit_code(tmp_path, start):
    write(tmp_path / "train.py", f"{LOOP}{TRAIN}\nif __name__ == '__main__':\n    model(x[:2])\n    {start}")
    status, _, said, report = followed(tmp_path, "train.py")
    assert status == 1 and said.count("diagnosis[") == 1 and "Traceback" not in said
    assert report["faults"][0]["diagnosis"]["dataset_indices"] == [25]


def test_the_variable_takes_the_options_and_the_report_survives_sigterm(tmp_path):
    ending = """
import logging, os, signal
logging.basicConfig(stream=__import__("sys").stdout, format="%(name)s %(message)s")
x[10:35] = torch.nan
train()
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
os.kill(os.getpid(), signal.SIGTERM)
"""
    write(tmp_path / "train.py", LOOP + TRAIN + ending)
    options = "--on-fault SKIP --max-skips=25 --output 'out.json'"
    status, out, _, report = followed(tmp_path, "train.py", before=(), FXNAN_RUN=options)
    assert status == -signal.SIGTERM and (len(report["faults"]), report["steps"]) == (25, 40)
    assert out.count("fxnan skip: non-finite-input at train.py") == 25


def test_without_the_variable_python_starts_without_fxnan(tmp_path):
    code = "import sys; print(any(name.startswith(('fxnan', 'wrapt')) for name in sys.modules))"
    answers = [python(tmp_path, "-c", code, env=os.environ | {"FXNAN_RUN": value})[1] for value in ("", "0", "1")]
    assert answers == ["False\n", "False\n", "True\n"]


@pytest.mark.slow
def test_a_rank_that_the_value_has_only_reached_lets_the_guilty_one_speak(tmp_path):
    status, _, said, report = on_ranks(tmp_path, 2, "a_slow_rank_in_validation", action="raise")
    assert status == 1 and [(fault["rank"], fault["diagnosis"]["cause"]) for fault in report["faults"]] == [(1, "data")]
    assert said.count("diagnosis[") == 1


def test_under_a_launcher_that_is_not_followed_the_first_rank_keeps_the_report_of_another(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    before = [*launcher, "-m", "fxnan", "run", "--output", "out.json"]
    script = Path(__file__).with_name("split_models.py")
    status, _, said, report = followed(tmp_path, script, "a_slow_rank_in_validation", before=before)
    assert status == 1 and [(fault["rank"], fault["diagnosis"]["cause"]) for fault in report["faults"]] == [(1, "data")]
    assert said.count("diagnosis[") == 1
