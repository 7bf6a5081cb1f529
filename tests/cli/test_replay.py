"""`fxnan run --replay` tells whether a fix has worked, from the script and a capture alone."""

import json
from pathlib import Path

import pytest

import fxnan
from fxnan.cli.main import main

SCRIPT = """
import sys, torch
from torch import nn
from torch.utils.data import DataLoader

def train(floor=0.0, width=4, by_hand=False):
    torch.manual_seed(0)
    first, second, table = nn.Linear(3, width), nn.Linear(width, 1), torch.randn(400, 3)
    optimizer, table[300] = torch.optim.Adam([*first.parameters(), *second.parameters()]), 0
    for step, x in enumerate(table.split(4) if by_hand else DataLoader(table, 4)):
        print("step", step)
        optimizer.zero_grad()
        second(first(x / x.norm(dim=1, keepdim=True).clamp_min(floor))).mean().backward()
        optimizer.step()

if __name__ == "__main__":
    open("last.pt", "w").write("overwritten")
    train(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "True")
"""


def replayed(folder, *arguments):
    return main(["run", "--replay", str(folder), "--output", "out.json", "train.py", *map(str, arguments)])


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    Path("last.pt").write_text("good")


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_step_fails_until_its_line_is_mended_and_no_file_changes(by_hand, capsys):
    exec(compile(SCRIPT, "train.py", "exec"), names := {"__name__": "train"})
    with pytest.raises(fxnan.NonFiniteError), fxnan.run(capture_dir="kept"):
        names["train"](by_hand=by_hand)
    (optimizer,) = fxnan.load_capture("kept")._step["optimizers"]
    assert optimizer["state"][0]["step"] == 75 and "step 75" in capsys.readouterr().out
    assert replayed("kept", 0, 4, by_hand) == 1
    assert json.loads(Path("out.json").read_text())["faults"][0]["line"] == 13
    assert replayed("kept", 1e-6, 4, by_hand) == 0
    out, said = capsys.readouterr()
    assert "step 1" not in out and "is finite now" in said and Path("last.pt").read_text() == "good"
    if not by_hand:
        assert replayed("kept", 0, 5, by_hand) == 2
        assert "the weights no longer fit: `weight` was 4x3 in float32, and is 5x3" in capsys.readouterr().err


def test_a_capture_of_the_last_release_is_replayed_also_under_the_scripts_own_block():
    released = Path(__file__).parent.parent / "released/followed"
    Path("train.py").write_text((released / "train.py").read_text())
    assert replayed(released / "captures") == 1 and not Path("captures").exists()
