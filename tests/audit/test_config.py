import codecs

import pytest

CONFIG = """[tool.fxnan]
fail-on = "error"
targets = [
    "models:warns",
    { target = "models.py:bare", name = "ratio", inputs = { x = [2, 3] }, ranges = { x = [0.5, 1] } },
]
"""


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode(),
        codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.replace("tool.fxnan", "Tool.FXNAN").replace('fail-on = "error"', 'Fail_On = "ERROR"').encode(),
    ],
)
def test_config_as_people_save_it_works_from_a_subfolder(audit, project, monkeypatch, saved):
    (project / "pyproject.toml").write_bytes(saved)
    (project / "deep").mkdir()
    (project / "deep/pyproject.toml").write_text("[tool.ruff]")
    monkeypatch.chdir(project / "deep")
    run = audit()
    assert (run.status, run.out.splitlines()[-1]) == (
        0,
        "audit passed: 2 targets, 0 findings at or above error, 1 below that",
    )


def test_flags_go_before_the_config_and_a_named_target_keeps_its_settings(audit, project):
    (project / "pyproject.toml").write_text(CONFIG)
    assert audit("--fail-on", "warning").status == 1
    assert audit("ratio").status == 0
    assert audit("ratio", "--range", "x=0:1").status == 1


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('fail-om = "error"', "no key is called `fail-om`; did you mean `fail-on`?"),
        ('fail-on = "warn"', "fail-on: 'warn' is not known; did you mean `warning`?"),
        ('fail-on = "note"\nFAIL_ON = "error"', "`fail-on` is there twice"),
        ('confirm = "yes"', "confirm: must be true or false"),
        ("jobs = true", "jobs: must be a positive integer"),
        ("budget = nan", "budget: must be a positive number"),
        ('targets = [{ target = "a:b", range = {} }]', "item 1: no key is called `range`; did you mean `ranges`?"),
        ('targets = [{ target = "a:b", ranges = { x = [1] } }]', "ranges: x: [1] is no range"),
        ('targets = [{ name = "a" }]', "`target` is missing"),
        ('targets = ["a:b", "a:b"]', "give each its own `name`"),
        ('ignore = [{ kinds = ["log"] }]', "no kind is called `log`"),
        ("ignore = [{}]", "give a `module`, a `file` or some `kinds`"),
        ('ignore = ["vendor"]', "must be a table with some of module, file, kinds"),
        ("targets = [", "is not valid TOML"),
    ],
)
def test_a_mistake_names_its_key(audit, project, text, said):
    (project / "pyproject.toml").write_text(f"[tool.fxnan]\n{text}\n")
    run = audit("models:sound")
    assert (run.status, run.out) == (2, "")
    assert said in run.err
    assert "pyproject.toml" in run.err


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (CONFIG.encode("utf-16"), "is not text in UTF-8"),
        (CONFIG.encode("utf-16-le"), "is not text in UTF-8"),
        *((f"[{name}]".encode(), "did you mean [tool.fxnan]?") for name in ("fxnan", "tools.fxnan", "tool.fxnna")),
    ],
)
def test_a_file_that_would_be_misread_is_refused(audit, project, saved, said):
    (project / "pyproject.toml").write_bytes(saved)
    assert said in audit("models:sound").err
