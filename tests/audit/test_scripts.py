"""`fxnan audit train.py`. The script runs in this process, to spare an import of torch for each."""

import sys
from unittest.mock import patch

import pytest

from fxnan.audit.runner import Request
from fxnan.audit.targets import parse_target
from fxnan.audit.worker import answer
from fxnan.cli.main import main
from tests.lines import alarms, is_culprit
from tests.projects import write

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
def audited(tmp_path):
    def result(script):
        write(tmp_path / "train.py", script)
        main_module = sys.modules["__main__"]
        try:
            with patch.object(sys, "argv", []), patch.object(sys, "path", list(sys.path)):
                return answer(Request(parse_target("train.py", tmp_path, tmp_path))).result
        finally:
            sys.modules["__main__"] = main_module

    return result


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
