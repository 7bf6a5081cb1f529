"""`assert_safe` and `pytest --fxnan`."""

import subprocess
import sys

import pytest
import torch

import fxnan
from tests.projects import load


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_the_failure_is_the_report(project):
    models = load(project / "models.py")
    job = models.faulty()
    with pytest.raises(AssertionError) as failure:
        fxnan.assert_safe(*job)
    assert str(failure.value) == str(fxnan.analyze(*job))
    assert fxnan.assert_safe(*job, ranges={"x": (1e-4, 1)}).ok
    assert not fxnan.assert_safe(**models.warns(), fail_on="error").ok
    with pytest.raises(fxnan.InputError, match=r"fail_on: .* did you mean `warning`"):
        fxnan.assert_safe(*job, fail_on="warn")
    (project / "pyproject.toml").write_text('[tool.fxnan]\nignore = { module = "blocks" }')
    assert fxnan.assert_safe(*job).findings


def test_an_op_without_a_rule_fails_or_warns():
    @torch.library.custom_op("asserted::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with pytest.raises(AssertionError, match="asserted::twice has no rule"):
        fxnan.assert_safe(lambda x: twice(x), torch.rand(3))
    with pytest.warns(UserWarning, match="asserted::twice has no rule"):
        fxnan.assert_safe(lambda x: twice(x), torch.rand(3), fail_on="error")


def test_the_plugin_makes_a_test_of_each_target(project, audit):
    targets = '["models:faulty", "models:warns", "models:broken"]'
    (project / "pyproject.toml").write_text(f'[tool.fxnan]\nbaseline = "known.json"\ntargets = {targets}')
    audit("models:warns", "--update-baseline")
    output = run_pytest("--fxnan", "-k", "not broken")
    assert "1 failed, 1 passed, 1 deselected" in output, output
    assert "FAILED pyproject.toml::fxnan[models:faulty]" in output
    assert "error[zero-denominator]: division by zero" in output


def test_without_its_flag_the_plugin_loads_no_torch(project):
    checks = "assert pytestconfig.getoption('--fxnan') is False and 'torch' not in sys.modules"
    (project / "test_light.py").write_text(f"import sys\ndef test_light(pytestconfig):\n    {checks}")
    assert "1 passed" in run_pytest()
