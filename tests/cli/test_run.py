"""`fxnan run` as a process: the script runs as under Python, alone or on several ranks."""

import json
import os
import signal
import subprocess
import sys

import pytest

import fxnan
from fxnan.cli.main import main
from tests.projects import write

LOOP = """
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x, y = torch.randn(40, 3), torch.randn(40, 1)
x[25, 1] = torch.nan
model = nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""
SHOWS_ITSELF = """
import atexit, os, sys
atexit.register(lambda: print(sys.modules["__main__"].os is os))
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0], sorted(globals()))
print("torch" in sys.modules, sys.stdout.errors, input())
"""


def python(folder, *arguments, **options):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, **options)
    return done.returncode, done.stdout, done.stderr


def both(folder, *arguments):
    """What Python gives, and what fxnan does."""
    return [python(folder, *first, *arguments, input="typed\n") for first in ([], ["-m", "fxnan", "run"])]


@pytest.mark.parametrize("start", [["pkg/main.py"], ["-m", "pkg.main"], ["pkg"]], ids=" ".join)
def test_the_script_sees_what_it_sees_under_python(tmp_path, start):
    for name in ("main", "__main__"):
        write(tmp_path / f"pkg/{name}.py", SHOWS_ITSELF, "")
    plain, followed = both(tmp_path, *start, "--output", "-m", "--", "--help")
    assert followed[:2] == plain[:2] and plain[0] == 0 and "nothing was checked" in followed[2]


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(7)",
        "raise SystemExit('words')",
        "[][1]",
        "def (",
        "import signal; signal.signal(2, signal.default_int_handler); signal.raise_signal(signal.SIGINT)",
        f"import os; os.kill(os.getpid(), {signal.SIGTERM:d})",
    ],
)
def test_it_ends_as_under_python(tmp_path, ending):
    write(tmp_path / "script.py", ending, "")
    plain, followed = both(tmp_path, "script.py")
    assert followed == plain and plain[0]


def test_a_source_with_a_byte_order_mark_and_other_line_ends(tmp_path):
    (tmp_path / "Script.PY").write_bytes("print('é')\r\n".encode("utf-8-sig"))
    plain, followed = both(tmp_path, "Script.PY")
    assert followed[:2] == plain[:2] == (0, "é\n")


def test_warnings_tracebacks_settings_and_spawned_workers_are_the_scripts_own(tmp_path):
    script = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch

        def collate(samples):
            return torch.stack(samples)

        if __name__ == "__main__":
            model = torch.nn.Linear(3, 1)
            workers = {"collate_fn": collate, "num_workers": 1, "multiprocessing_context": "spawn"}
            for x in torch.utils.data.DataLoader(torch.rand(4, 3), 2, **workers):
                torch.nn.functional.mse_loss(model(x), x[:, 0]).backward()
            print(torch.get_num_threads(), torch.rand(1).numel())
            torch.nn.functional.cross_entropy(model(x), x)
    """
    write(tmp_path / "script.py", script, "")
    plain, followed = both(tmp_path, "script.py")
    assert followed == plain and "broadcasting" in plain[2] and "Traceback" in plain[2]


def test_a_fault_that_the_script_catches_is_reported_and_captured(tmp_path):
    script = """
import os
os.chdir("/")
for x, y in DataLoader(TensorDataset(x, y), 10):
    optimizer.zero_grad()
    try:
        F.mse_loss(model(x), y).backward()
    except RuntimeError:
        pass
    optimizer.step()
print(model.weight.isfinite().all().item())
"""
    write(tmp_path / "train.py", LOOP + script)
    flags = ["--output", "out/run.JSON", "--capture-dir", "kept"]
    status, out, err = python(tmp_path, "-m", "fxnan", "run", *flags, "train.py")
    assert (status, out) == (1, "True\n") and "sample 25 of the data set holds NaN in `x`, column 1" in err
    assert "Traceback" not in err
    (fault,) = json.loads((tmp_path / "out/run.JSON").read_text())["faults"]
    assert (fault["step"], fault["diagnosis"]["dataset_indices"], fault["samples"]) == (2, [25], [5])
    capture = fxnan.load_capture(tmp_path / "kept")
    assert capture.event.diagnosis.dataset_indices == (25,) and capture.args[0][5, 1].isnan()
    assert capture.others[0].shape == (10, 1) and set(capture.state) == {"weight", "bias"}


def test_two_ranks_skip_together_and_one_names_its_sample(tmp_path):
    script = """
import torch.distributed as dist
dist.init_process_group("gloo")
model, data = nn.parallel.DistributedDataParallel(model), TensorDataset(x, y)
for x, y in DataLoader(data, 5, sampler=torch.utils.data.DistributedSampler(data, shuffle=False)):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()
print(model.module.weight.tolist(), flush=True)
dist.barrier()
"""
    write(tmp_path / "train.py", LOOP + script)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = ["-m", "fxnan", "run", "--on-fault", "Skip", "--output", "out.json", "train.py"]
    status, out, err = python(tmp_path, *torchrun, *command, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=300)
    assert status == 0 and err.count("diagnosis[") == 1 and "on rank 1" in err, err
    first, second = out.replace("]][[", "]]\n[[").split("\n", 1)
    assert first == second.strip() and "nan" not in first
    (fault,) = json.loads((tmp_path / "out.json").read_text())["faults"]
    assert (fault["rank"], fault["diagnosis"]["dataset_indices"]) == (1, [25])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["missing.py"], "there is no such file"),
        (["pkg.train"], "write -m pkg.train"),
        (["."], "holds no __main__.py"),
        (["--output", "out.txt", "train.py"], "must end in .json or .html"),
        (["--output", "train.py/out.json", "train.py"], "is no folder"),
        (["--capture-dir", "train.py", "train.py"], "is not a directory"),
    ],
)
def test_bad_flags_are_refused_before_the_script_starts(tmp_path, monkeypatch, capsys, arguments, said):
    monkeypatch.chdir(write(tmp_path / "train.py", "raise SystemExit(5)").parent)
    assert main(["run", *arguments]) == 2 and said in capsys.readouterr().err


HIDES_ALL_IT_CAN = """
import logging, sys, threading, time, warnings
warnings.simplefilter("ignore")
logging.captureWarnings(True)
sys.stdout.close()

def train():
    time.sleep(0.3)
    for inputs, targets in DataLoader(TensorDataset(x, y), 4):
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()

threading.Thread(target=train).start()
"""


@pytest.mark.parametrize(("action", "code"), [("skip", 0), ("raise", 1)])
def test_a_fault_is_told_once_past_filters_and_from_a_thread_that_nobody_joins(tmp_path, action, code):
    write(tmp_path / "train.py", LOOP + HIDES_ALL_IT_CAN)
    report = "r" * 245 + ".json"
    ended, _, said = python(tmp_path, "-m", "fxnan", "run", "--on-fault", action, "--output", report, "train.py")
    assert ended == code and said.count("diagnosis[data]: sample 25") == 1 and "Traceback" not in said
    assert len(json.loads((tmp_path / report).read_text())["faults"]) == 1


def test_the_guard_tells_at_the_exit_of_a_weight_that_no_step_has_read(tmp_path):
    guarded = "import fxnan\ntorch.compile(model, backend=fxnan.Guard(compiler='aot_eager'))(x[:4]).sum().backward()\n"
    write(tmp_path / "train.py", LOOP + guarded + "optimizer.step()\nmodel.bias.data /= 0")
    assert "`bias` holds Inf or NaN as the run ends" in python(tmp_path, "train.py")[2]
