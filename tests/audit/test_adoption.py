"""Baselines, comments and ignores."""

import json
import os

import pytest

from tests.projects import write

KEPT = "--baseline", "known.json"
UPDATE = *KEPT, "--update-baseline"


def change(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def entries(project):
    return json.loads((project / "known.json").read_text())["entries"]


def test_an_entry_survives_moved_and_reformatted_lines_and_goes_stale_with_the_fix(audit, project):
    models = project / "models.py"
    assert "--update-baseline writes it" in audit("models.py:faulty", *KEPT).err
    assert audit("models.py:faulty", *UPDATE).status == 0
    entry = {"target": "models.py:faulty", "file": "models.py", "scope": "Ratio.forward", "kind": "zero-denominator"}
    assert entries(project) == [entry | {"op": "div", "code": "return x / x.sum()", "note": False}]

    change(models, "return x / x.sum()", "pass\n\n        return (\n            x/x.sum()  # moved\n        )")
    run = audit("./models.py:faulty", *KEPT)
    assert run.status == 0
    assert "no new error or warning, 1 in the baseline" in run.out

    change(models, "x/x.sum()", "x")
    run = audit("models.py:faulty", *KEPT)
    assert run.status == 0
    assert "stale in the baseline" in run.out
    assert "models.py in Ratio.forward: zero-denominator: return x / x.sum()" in run.out
    assert "stale" not in audit("models.py:faulty", *UPDATE).out
    assert entries(project) == []


def test_a_copy_of_a_known_line_is_new(audit, project):
    change(project / "models.py", "return x / x.sum()", "x = x / x.sum()\n        return x")
    audit("models:faulty", *UPDATE)
    change(project / "models.py", "x = x / x.sum()", "x = x / x.sum()\n        x = x / x.sum()")
    assert audit("models:faulty", *KEPT).status == 1


def test_an_update_keeps_what_it_knows_nothing_of(audit, project):
    audit("models:faulty", "models:warns", *UPDATE)
    change(project / "models.py", "def faulty():", "def renamed():")
    assert audit("models:faulty", "models:sound", *UPDATE).status == 2
    assert [each["target"] for each in entries(project)] == ["models:faulty", "models:warns"]
    (project / "pyproject.toml").write_text('[tool.fxnan]\ntargets = ["models:warns"]\nbaseline = "known.json"')
    assert "- models:faulty: " in audit().out


def test_a_failed_update_leaves_the_old_file(audit, project, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    audit("models:faulty", *UPDATE)
    monkeypatch.setattr(os, "fsync", full)
    run = audit("models:warns", *UPDATE)
    assert (run.status, len(entries(project)), list(project.glob("*.part"))) == (2, 1, [])
    assert "No space left" in run.err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"name": "mine"}', "is no fxnan baseline"),
        ("<<<<<<< HEAD", "is not valid JSON"),
        ('{"format": "fxnan-baseline", "version": 2}', "this fxnan reads up to 1"),
        ('{"format": "fxnan-baseline", "version": 1, "entries": [{}]}', "is damaged: it lacks 'target'"),
    ],
)
def test_a_file_that_is_no_baseline_is_not_overwritten(audit, project, text, said):
    (project / "known.json").write_text(text)
    assert said in audit("models:sound", *UPDATE).err
    assert (project / "known.json").read_text() == text


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("return x / x.sum()  # fxnan: ignore[zero-denominator]", 0),
        ("return x / x.sum()  # noqa #FXNAN:ignore[log-domain, Zero_Denominator] never empty", 0),
        ("return x / x.sum()  # fxnan: ignore", 0),
        ("return (\n            x / x.sum()\n        )  # fxnan: ignore[zero-denominator]", 0),
        ("return x / x.sum()  # fxnan: ignore[log-domain]", 1),
        ("return x / x.sum()  # fxnan: ignore[zero-denominator", 1),
        ("return x / x.sum(), '# fxnan: ignore[zero-denominator]'", 1),
        ("x = x + 0  # fxnan: ignore\n        return x / x.sum()", 1),
    ],
)
def test_a_comment_silences_its_own_kind_on_its_own_line(audit, project, line, status):
    change(project / "models.py", "return x / x.sum()", line)
    assert audit("models:bare", "--input", "x=3").status == status


def test_a_mistyped_comment_is_named(audit, project):
    change(project / "models.py", "x.sum()", "x.sum()  # fxnan: ignore[zero-division]")
    assert "has zero-denominator, and its comment ignores only [zero-division]" in audit("models:faulty").err


@pytest.mark.parametrize(
    ("ignore", "status"),
    [
        ('{ module = "blocks" }', 0),
        ('{ module = "blocks.0" }', 1),
        ('{ module = "blocks.0" }, { module = "*.1" }', 0),
        ('{ module = "block" }', 1),
        ('{ file = "./mod*.py", kinds = ["zero-denominator"] }', 0),
        ('{ file = "models.py", kinds = "log-domain" }', 1),
        ('{ file = "other.py", module = "blocks" }', 1),
    ],
)
def test_an_ignore_must_cover_every_module_that_runs_the_line(audit, project, ignore, status):
    (project / "pyproject.toml").write_text(f"[tool.fxnan]\nignore = [{ignore}]")
    assert audit("models:faulty").status == status


def test_a_librarys_line_is_shown_and_ignored_at_the_users_call(audit, project):
    write(project / "env/site-packages/vendor/ops.py", "def ratio(x):\n    return x / x.sum()")
    imports = "import sys; sys.path.append('env/site-packages')\nfrom vendor.ops import ratio"
    write(project / "user.py", f"{imports}\ndef step(x):\n    return ratio(x)\nbuild = lambda: (step, torch.rand(3))")
    said = audit("user:build", "--format", "github").out
    assert said.startswith("::error file=user.py,line=8,")
    assert "at vendor/ops.py:6" in said
    assert audit("user:build", "--ignore-file", "vendor").status == 0
    change(project / "user.py", "return ratio(x)", "return ratio(x)  # fxnan: ignore[zero-denominator]")
    assert audit("user:build").status == 0
