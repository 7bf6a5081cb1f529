"""What a user wrote against a release, or had it write, still works. tests/released has such projects."""

import inspect
import json
import pkgutil
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fxnan
from fxnan.cli.main import main
from tests.projects import load

RELEASED = Path(__file__).parent / "released"
API = json.loads((RELEASED / "api.json").read_text())


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "project"))
    return Path.cwd()


@pytest.mark.parametrize("name", API)
def test_a_public_name_keeps_its_parameters_and_members(name):
    found = pkgutil.resolve_name(f"fxnan.{name}")
    assert [each for each in API[name]["members"] if not hasattr(found, each)] == []
    if old := API[name]["parameters"]:
        parameters = (each for each in inspect.signature(found).parameters.values() if each.name[0] != "_")
        now = [f"{each.name}:{each.kind.name}" + "=" * (each.default is not each.empty) for each in parameters]
        assert [each for each in now if each in old or not each.endswith("KEYWORD_ONLY=")] == old


def test_its_report_opens_whole(project):
    report = fxnan.load_report("report.json")
    assert str(report) == Path("report.txt").read_text()
    assert json.loads(report.to_json())["targets"] == json.loads(Path("report.json").read_text())["targets"]


def test_its_config_and_baseline_still_silence_the_finding(project, capsys):
    assert main(["audit", "--jobs", "2"]) == 0
    assert capsys.readouterr().out.endswith("audit passed: 2 targets, 0 findings at or above warning, 1 silenced\n")


def test_its_capture_shows_the_fault_again(project):
    capture, model = fxnan.load_capture("captures"), load(project / "shop.py").Pooled()
    model.load_state_dict(capture.state)
    with pytest.raises(fxnan.NonFiniteError) as caught, fxnan.watch(), capture.conditions():
        model(*capture.args).backward()
    old, new = ((each.kind, each.line, each.samples, each.cause) for each in (capture.event, caught.value.event))
    assert old == new and not capture.omitted


def test_the_test_that_it_wrote_fails_until_the_fault_is_mended(project):
    command = [sys.executable, "-B", "-m", "pytest", "-q", "test_written.py"]
    assert "1 failed" in subprocess.run(command, capture_output=True, text=True).stdout
    (shop := project / "shop.py").write_text(shop.read_text().replace("keep.sum(1)", "keep.sum(1).clamp_min(1)"))
    assert "1 passed" in subprocess.run(command, capture_output=True, text=True).stdout


def test_a_capture_with_a_diagnosis_opens_whole(project):
    capture = fxnan.load_capture("followed/captures")
    assert (capture.event.diagnosis.cause, capture.event.diagnosis.dataset_indices) == ("data", (9,))
    assert (
        capture.args[0][1, 1].isnan() and capture.others[0].shape == (4, 1) and {*capture.state} == {"weight", "bias"}
    )


@pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")
def test_the_same_script_writes_all_that_its_run_report_had(project, monkeypatch):
    def is_within(old, new):
        if isinstance(old, dict):
            return all(key in ("file", "line", "span", "capture") or is_within(old[key], new[key]) for key in old)
        if isinstance(old, list):
            return len(old) == len(new) and all(map(is_within, old, new))
        return new == (pytest.approx(old, rel=1e-4) if isinstance(old, float) else old)

    monkeypatch.chdir("followed")
    old = json.loads(Path("run.json").read_text())
    runpy.run_path("train.py")
    assert is_within(old, new := json.loads(Path("run.json").read_text())), new
