import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import fxnan
from fxnan.cli import main as cli
from scripts import kinds_page, ops_page
from tests.projects import load

ROOT = Path(__file__).parent.parent
PAGES = sorted((ROOT / "docs").glob("*.md"))
AUDIT = ROOT / "docs/audit.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(("name", "script"), [("kinds.md", kinds_page), ("ops.md", ops_page)])
def test_a_generated_page_is_current(name, script):
    assert (ROOT / "docs" / name).read_text() == script.page()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.inductor] * (page.name == "training.md"))
        for page in PAGES
        if blocks(page, "python") and page.name != "contributing.md"
    ],
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "models.py").write_text("\n".join(blocks(page, "python")))
    for name, test in vars(load(script)).items():
        if name.startswith("test_"):
            test()


def test_the_rule_in_the_docs_is_the_real_one():
    rules = "".join(each.read_text() for each in (ROOT / "fxnan/ranges/rules").glob("*.py"))
    (rule,) = blocks(ROOT / "docs/contributing.md", "python")
    assert rule in rules


def test_the_config_in_the_docs_passes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(blocks(AUDIT, "python")[0])
    (tmp_path / "pyproject.toml").write_text(blocks(AUDIT, "toml")[0])
    assert cli.main(["audit", "--jobs", "2"]) == 0
    assert "audit passed: 2 targets" in capsys.readouterr().out


@pytest.mark.parametrize(("number", "schema"), [(0, "github-workflows"), (1, "gitlab-ci")])
def test_a_recipe_fits_its_hosts_schema(tmp_path, number, schema):
    (recipe := tmp_path / "recipe.yml").write_text(blocks(AUDIT, "yaml")[number])
    own = [ROOT / ".github/workflows/ci.yml"] if schema == "github-workflows" else []
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", f"vendor.{schema}", recipe, *own]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version


def test_every_public_name_and_flag_is_in_the_docs(capsys):
    assert [name for name in fxnan.__all__ if f"`{name}" not in (ROOT / "docs/api.md").read_text()] == []
    with pytest.raises(SystemExit):
        cli.main(["audit", "--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    assert {flag for flag in flags if flag not in AUDIT.read_text()} == {"--help"}
    with pytest.raises(SystemExit):
        cli.main(["run", "--help"])
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("run.md", "rescue.md"))
    assert {flag for flag in re.findall(r"--[a-z-]+", capsys.readouterr().out) if flag not in pages} == {"--help"}


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], (file, anchor)
