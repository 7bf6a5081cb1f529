import json
import shutil
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import torch

import fxnan
from tests.projects import load, write

SARIF_SCHEMA = Path(__file__).parents[2] / "build/sarif-schema.json"
EVERY_SORT = "models:faulty", "models:warns", "models:sound", "models:broken"
ODD = """
    class Ratio(nn.Module):
        def forward(self, x):
            é = 1; return é / x.sum()

    def build():
        (model := nn.Sequential()).add_module("a\\n::x 5%{0}[b](c)\\x1b", Ratio())
        return model, torch.rand(3)
"""


def test_json_fits_its_schema_and_loads_without_the_source(audit, project):
    run = audit(*EVERY_SORT, "--confirm", "--budget", "1", "--output", "out/report.json")
    schema = json.loads((files("fxnan.report") / "schema.json").read_text())
    jsonschema.validate(json.loads((project / "out/report.json").read_text()), schema)
    (project / "models.py").unlink()
    report = fxnan.load_report("out/report.json", target="models:faulty")
    assert str(report).removeprefix("fxnan: ").replace("report.diff()", "--diff") in run.out
    assert (report.ok, report.findings[0].file, report.findings[0].line) == (False, "models.py", 16)
    with pytest.raises(fxnan.InputError, match="target must be one of"):
        fxnan.load_report("out/report.json")
    with pytest.raises(fxnan.InputError, match="could not be analysed: KeyError"):
        fxnan.load_report("out/report.json", target="models:broken")


def test_a_report_is_the_same_after_json(project):
    model, example = load(project / "models.py").faulty()
    report = fxnan.analyze(lambda x: model(x) if x.sum() < 5.9 else x, example)
    (project / "report.json").write_text(report.to_json())
    loaded = fxnan.load_report("report.json")
    assert report.unchecked
    assert (str(loaded), loaded.to_json(), loaded.to_html()) == (str(report), report.to_json(), report.to_html())


def test_a_report_of_version_1_opens_whole():
    sample = Path(__file__).parent / "report-1.json"
    report = fxnan.load_report(sample)
    (finding,) = report.findings
    assert (finding.kind, finding.file, finding.line, finding.safe_if) == ("log-domain", "model.py", 2, "`x` >= 2e-38")
    assert finding.witness.description.startswith("`x[0]` is 0")
    assert "x.clamp_min(1e-6).log()" in report.diff()
    assert report.unchecked[0].reason == "python value"
    assert json.loads(report.to_json())["targets"] == json.loads(sample.read_text())["targets"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [('"version": 1', '"version": 2', "upgrade"), ('"cause"', '"x"', "lacks 'cause'"), ("{", "", "not valid JSON")],
)
def test_a_damaged_report_is_named(project, old, new, said):
    (project / "report.json").write_text(fxnan.analyze(torch.log, torch.rand(3)).to_json().replace(old, new))
    with pytest.raises(fxnan.InputError, match=said):
        fxnan.load_report("report.json")


@pytest.mark.parametrize("form", ["text", "json", "sarif", "github", "html"])
def test_output_is_the_same_in_another_checkout(audit, project, monkeypatch, form):
    first = audit(*EVERY_SORT, "--format", form)
    (project / "copy/.git").mkdir(parents=True)
    shutil.copy(project / "models.py", project / "copy")
    monkeypatch.chdir(project / "copy")
    assert audit(*EVERY_SORT, "--format", form) == first


@pytest.mark.skipif(not SARIF_SCHEMA.exists(), reason="scripts/fetch-test-tools gets the schema")
def test_sarif_validates(audit, project):
    write(project / "a b/odd.py", ODD)
    sarif = json.loads(audit(*EVERY_SORT, "a b/odd.py:build", "--format", "sarif").out)
    jsonschema.validate(sarif, json.loads(SARIF_SCHEMA.read_text(encoding="utf-8-sig")))
    (run,) = sarif["runs"]
    assert [each["level"] for each in run["results"]] == ["error", "warning", "error"]
    assert not run["invocations"][0]["executionSuccessful"]


def test_paths_start_at_the_repository_and_names_stay_text(audit, project, monkeypatch):
    monkeypatch.chdir(write(project / "a b,c/odd.py", ODD).parent)
    (result,) = json.loads(audit("odd:build", "--format", "sarif").out)["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%20b%2Cc/odd.py"},
        "region": {"startLine": 8, "startColumn": 23, "endColumn": 34},
    }
    assert result["message"]["text"].endswith(r"module a\n::x 5%{{0}}[b] (c)\x1b")
    (line,) = audit("odd:build", "--format", "github").out.splitlines()
    assert line.startswith("::error file=a b%2Cc/odd.py,line=8,col=23,endColumn=34,title=fxnan zero-denominator::")
    assert line.endswith(r"module a\n::x 5%25{0}[b](c)\x1b")
    text = audit("odd:build").out
    assert "\x1b" not in text
    assert "\n::" not in text
