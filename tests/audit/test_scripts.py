"""`fxnan audit train.py`. The script runs in this process, to spare an import of torch for each."""

import os
import select
import subprocess
import sys
from unittest.mock import patch

import pytest

from fxnan.audit.baseline import Baseline
from fxnan.audit.diffs import merged_diff
from fxnan.audit.runner import Request
from fxnan.audit.targets import parse_target
from fxnan.cli.main import main
from fxnan.report.text import changed_lines
from tests.audit.conftest import answer_here
from tests.lines import alarms, is_culprit
from tests.projects import apply, write

START = """
import sys
from torch.utils.data import DataLoader, TensorDataset
x, y, keep = torch.randn(64, 4), torch.rand(64, 4) + 0.5, torch.rand(64, 4) < 0.7
x = (x - x.mean(0)) / x.std(0)
keep[:, 1] = True
model = nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters())
"""
LOOP = """
for x, y, keep in DataLoader(TensorDataset(x, y, keep), 8):
    out = model(x)
    {}
    loss.backward()
    optimizer.step()
    raise SystemExit("it ran on")
"""


@pytest.fixture
def answered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def answer(script, ranges=None, **options):
        write(tmp_path / "train.py", script)
        main_module = sys.modules["__main__"]
        try:
            with patch.object(sys, "argv", []), patch.object(sys, "path", list(sys.path)):
                target = parse_target("train.py", tmp_path, tmp_path).overridden({}, ranges or {}, **options)
                return answer_here(Request(target, wants_edits="confirm" in options))
        finally:
            sys.modules["__main__"] = main_module

    return answer


@pytest.fixture
def audited(answered):
    return lambda *arguments, **options: answered(*arguments, **options).result


@pytest.mark.parametrize(
    "script",
    [
        LOOP.format("loss = (out / y).square().mean() + y.log().mean()"),
        LOOP.format("loss = ((out * keep).sum(1) / keep.sum(1)).mean()"),
        LOOP.format("loss = out.sum()\n    if keep[:, 0].any(): loss = loss + out[keep[:, 0]].mean()"),
        "for _ in range(9):\n    model(x).square().mean().backward()\n    optimizer.step()",
        "rows = torch.randint(64, (8,))\n(model(x[rows]) / y[rows]).sum().backward()\noptimizer.step()",
        "n = torch.randint(1, 5, (8, 1))\n(model(torch.rand(8, 4)) / n).sum().backward()\noptimizer.step()",
    ],
)
def test_what_the_scripts_data_rules_out_is_no_finding(audited, script):
    report = audited(START + script).report
    assert alarms(report) == [] and "an update by Adam" in report.subject


@pytest.mark.parametrize(
    "script",
    [
        LOOP.format("loss = out.sigmoid().log().mean()  # culprit"),
        "keep[50] = False" + LOOP.format("loss = ((out * keep).sum(1) / keep.sum(1)).mean()  # culprit"),
        LOOP.format("loss = out[keep[:, 0]].mean()  # culprit"),
        "model(x).abs().sqrt().sum().backward()  # culprit\nmodel(x).sum().backward()\noptimizer.step()",
        "for _ in range(3):\n    model(x).log().sum().backward()  # culprit\n    model.weight.data -= 0 * 1",
        "n = torch.randint(900, (8, 1))\n(model(torch.rand(8, 4)) / n).sum().backward()  # culprit\noptimizer.step()",
    ],
)
def test_a_fault_is_foreseen_at_its_line(audited, script):
    assert list(map(is_culprit, alarms(audited(START + script).report))) == [True]


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (START, "ended without calling backward()"),
        ("{}['key']", "failed before its first optimizer step: KeyError('key')\n  "),
        ("raise SystemExit(3)", "exited with 3"),
    ],
)
def test_a_script_that_does_not_train(audited, script, said):
    assert said in audited(script).error


def test_arguments_reach_the_script_and_ranges_go_before_its_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(
        tmp_path / "train.py", START + "assert sys.argv[1:] == ['--to', 'a:b']" + LOOP.format("loss = (out / y).sum()")
    )
    assert main(["audit", "train.py", "--range", "y=0:2", "--", "--to", "a:b"]) == 1
    out = capsys.readouterr().out
    assert "`y` is in [0, 2] (declared)" in out and "seen in the script's data" in out


BARE = """
x, y = torch.linspace(-9, 9, 32).view(8, 4), (torch.arange(8.0) % 2).view(8, 1)
w = torch.full((4, 1), 0.01, requires_grad=True)
model = nn.Sequential(nn.Linear(4, 1), nn.Dropout(0.2), nn.Sigmoid())
class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(4, 2))
    def energy(self, x):
        return (x @ self.w).exp().add(1).log().sum()
for _ in range(2):
    {}
    if torch.isnan(loss) or torch.isinf(loss):
        break
    loss.backward()
    w = (w - 0.01).detach().requires_grad_()
"""
# The lines of the loop, and those that the edit puts in.
LOOP_EDITS = [
    (
        "p = torch.sigmoid(x @ w); loss = torch.mean(-y * torch.log(p) - (1 - y) * torch.log(1 - p))",
        "p_logits = x @ w; p = torch.sigmoid(p_logits); loss = F.binary_cross_entropy_with_logits(p_logits, y)",
    ),
    (
        "p = model(x); loss = -(y * p.log() + (1 - y) * (1 - p).log()).sum()",
        "p_logits = model[:-1](x); p = model[-1](p_logits); "
        'loss = F.binary_cross_entropy_with_logits(p_logits, y, reduction="sum")',
    ),
    ("loss = Energy().energy(x)", "return F.softplus(x @ self.w).sum()"),
    ("v = x @ w; loss = (v.exp() - v).mean()", "v = v.clamp_max(39)"),
    (
        "loss = (w.sin() / w).sum()",
        "loss = (torch.where(w.abs() < 1e-6, 1e-6, w).sin() / torch.where(w.abs() < 1e-6, 1e-6, w)).sum()",
    ),
    ("z = x @ w; z /= w.detach().abs().sum(); loss = z.sum()", "z /= w.detach().abs().sum().clamp_min(1e-6)"),
    (
        "d = torch.distributions.Normal(0, w.abs(), validate_args=True); loss = d.rsample().sum()",
        "d = torch.distributions.Normal(0, w.abs().clamp_min(1e-6), validate_args=True)",
    ),
]


@pytest.mark.parametrize(("lines", "expected"), LOOP_EDITS, ids=[lines for lines, _ in LOOP_EDITS])
def test_a_step_outside_any_forward_gets_a_witness_and_a_checked_edit(answered, tmp_path, lines, expected):
    answer = answered(BARE.format(lines.replace("; ", "\n    ")), confirm=True, budget=600)
    (finding,) = alarms(answer.result.report)
    diff = merged_diff(answer.edits)[0]
    assert finding.severity == "error" and finding.edit == diff
    assert [line[1:].strip() for line in changed_lines(diff) if line[0] == "+"] == expected.split("; ")
    apply(diff, tmp_path)
    assert alarms(answered((tmp_path / "train.py").read_text()).result.report) == []


NAMED = """
def loss_of(rows, labels):
    return (model(torch.from_numpy(rows)) * (1 - labels) / (y[:, :1] + 1).sum(1, True)).sum()
y = torch.from_numpy(y.numpy())
loss_of(x.numpy(), torch.from_numpy(keep.float().numpy())).backward()
optimizer.step()
"""


def test_inputs_have_the_scripts_names_and_numbered_ones_still_take_a_range(audited):
    def names(*ranges):
        lines = audited(START + NAMED, *ranges).report.assumptions
        return {line.split("`")[1]: line.endswith("(declared)") for line in lines if line.startswith("`")}

    assert names({"labels": (0, 2)}) == {"rows": False, "labels": True, "y": False}
    assert names({"input.1": (0, 2)})["input.1"]
    assert "did you mean 'labels'?" in audited(START + NAMED, {"lables": (0, 2)}).error


@pytest.mark.parametrize("blank", ["torch.zeros(8, 4)", "torch.zeros(32).double().float().view(8, 4)"])
def test_a_blank_that_the_step_fills_in_place_is_no_input(audited, blank):
    line = f"loss = (out * {blank}.scatter_(1, y.argmax(1, True), 1.0)).sum()"
    report = audited(START + LOOP.format(line)).report
    assert {line.split("`")[1] for line in report.assumptions if line.startswith("`")} == {"x", "y"}
    assert report.ok


SERVER = """
import time
model = nn.Linear(4, 4).eval()
for _ in range({}):
    with torch.no_grad():
        model(torch.randn(2, 4)).softmax(1).log().sum().item()  # culprit
    time.sleep({})
"""


@pytest.mark.parametrize(("turns", "sleep"), [(1, 0), (10**9, 0), (1, 600)], ids=["ends", "loops", "sleeps"])
def test_a_script_that_only_infers_is_audited_on_its_first_call(audited, turns, sleep):
    report = audited(SERVER.format(turns, sleep), wait=6).report
    assert list(map(is_culprit, alarms(report))) == [True] and "did not train" in report.assumptions[0]


def test_a_script_that_means_to_train_is_waited_for_until_the_limit(audited):
    script = SERVER.format(1, "{}") + "model(torch.rand(2, 4)).sum().backward()"
    assert alarms(audited(script.format(0.4), wait=6).report) == []
    error = audited(script.format(600), wait=0.5).error
    assert "after 0.5 s the script has not called backward(), and is at train.py:" in error and "--wait" in error


GAN = """
critic = nn.Linear(4, 1)
for_critic, unused = torch.optim.SGD(critic.parameters(), 0.1), torch.optim.RMSprop(nn.Linear(1, 1).parameters())
for step, batch in enumerate(DataLoader(x, 8)):
    critic(model(batch).detach()).square().mean().backward()
    for_critic.step()
    if step % 5 == 4:
        critic(model(batch)).sigmoid().log().mean().backward()  # culprit
        optimizer.step()
"""


def test_the_step_of_each_optimizer_is_analysed(audited):
    report = audited(START + GAN).report
    assert list(map(is_culprit, alarms(report))) == [True]
    assert "by SGD" in report.subject and "by Adam" in report.subject
    assert any("RMSprop is not analysed" in line for line in report.assumptions)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (LOOP.format("loss = (out - y).square().mean()"), "sample 50 of the data set holds NaN in `y`"),
        (
            "rows = torch.arange(8)\n(model(x[rows]) * y[rows]).sum().backward()\noptimizer.step()",
            "row 50 of `y` holds NaN",
        ),
        (LOOP.format("loss = (out - y.nan_to_num()).square().mean()"), None),
        (LOOP.format("if y.isnan().any(): continue\n    loss = (out - y).square().mean()"), None),
    ],
)
def test_a_nan_in_the_data_is_an_error_if_the_step_fails_on_it(audited, script, said):
    found = alarms(audited(START + "y[50, 2] = torch.nan\n" + script).report)
    assert [said in finding.cause and finding.severity for finding in found] == (["error"] if said else [])


def test_a_baseline_knows_a_spoiled_sample_under_any_name_of_its_input(audited, tmp_path):
    result = audited(START + "y[50, 2] = torch.nan" + LOOP.format("loss = (out - y).sum()"))
    Baseline(path := tmp_path / "known.json", tmp_path, may_be_new=True).update([result], "warning", is_whole=True)
    path.write_text(path.read_text().replace('"op": ""', '"op": "batch.1"'))
    assert result.findings and "batch.1" in path.read_text() and not Baseline(path, tmp_path).applied(result).findings


def test_a_replay_batch_is_an_input_although_the_model_has_acted_first(audited):
    script = """
memory, reach = y.numpy(), torch.tensor([2.0])
memory[0, 0] = 0
(model(torch.tensor(memory[9:10])) * reach).detach().numpy()
states = torch.tensor(memory[:32])
(model(states) * reach / states.sum(1, keepdim=True)).mean().backward()  # culprit
optimizer.step()
"""
    assert list(map(is_culprit, alarms(audited(START + script).report))) == [True]


WRITER = """
import atexit, json, logging, os, pathlib, shutil, sqlite3, tempfile
import numpy
atexit.register(os.system, "echo > at_exit")
logging.basicConfig(filename="log", filemode="w", level="INFO")
logging.info("new")
assert "new" in open("log").read()
shutil.rmtree("runs")
assert not os.path.exists("runs/last.pt") and "runs" not in os.listdir()
os.makedirs("runs/new")
torch.save(x, "runs/new/draft")
os.replace("runs/new/draft", "runs/last.pt")
assert torch.load("runs/last.pt").equal(x) and sorted(os.listdir("runs")) == ["last.pt", "new"]
with pathlib.Path("notes").open("a") as notes:
    notes.write(" and more")
assert pathlib.Path("notes").read_text() == "old and more"
numpy.save("array", numpy.ones(2))
shutil.copy("array.npy", "notes")
assert numpy.load("notes").sum() == 2 and {path.name for path in pathlib.Path().glob("*.npy")} == {"array.npy"}
sqlite3.connect("study.db").execute("create table trials (loss)")
try:
    model(x).square().mean().backward()
    optimizer.step()
except:
    os.system("echo > excepted")
finally:
    os.system("echo > finally")
"""


def test_an_audit_changes_no_file_and_the_script_reads_back_what_it_wrote(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.py", START + WRITER)
    (tmp_path / "runs").mkdir()
    for name in ("log", "notes", "runs/last.pt"):
        (tmp_path / name).write_text("old")

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = files()
    assert main(["audit", "train.py"]) == 0, capsys.readouterr()
    assert files() == before


def test_the_output_shows_at_once_and_the_script_and_its_children_end_when_the_audit_is_killed(tmp_path):
    """They hold a named pipe open, which reads as ended once they have all gone."""
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "train.py").write_text(
        "import subprocess\nprint('loading')\nsubprocess.run(['sleep', '600'], stdout=open('pipe', 'w'))"
    )
    command = [sys.executable, "-m", "fxnan", "audit", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as audit, pipe.open() as reader:
        lines = [audit.stderr.readline() for _ in range(2)]
        audit.kill()
        assert lines[0] == "train.py| loading\n"
        assert lines[1].endswith("waiting for the first step, 5 s of at most 300, at train.py:3\n")
        assert select.select([reader], [], [], 30)[0] and not reader.read()
