"""`report.write_test` gives a test that fails until the fault is mended, and needs nothing of fxnan."""

import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxnan
from tests.projects import apply, load, write

MODELS = """
    SCALE = 3
    criterion = nn.MSELoss()

    class Head(nn.Module):
        def __init__(self, width=4, eps=0.0):
            super().__init__()
            self.linear, self.eps = nn.Linear(width, 3), eps

        def forward(self, x, *, keep):
            return {"score": (F.dropout(self.linear(x) * SCALE, 0.1).sigmoid() + self.eps).log() * keep}

    def loss(output, target):
        return criterion(output["score"], target)

    def wide():
        return Head(9000)

    def normalise(x):
        return x / x.sum()

    def analyze(model, width):
        import fxnan
        example = {"x": torch.rand(2, width), "keep": torch.ones(2, 3)}
        return fxnan.analyze(model, example, loss_fn=loss, target=torch.zeros(2, 3), confirm=True, budget=600)
"""
WRITE = """
    analyze(Head(), 4).write_test("tests/test_built.py")
    analyze(Head(5), 5).write_test("tests/test_pickled.py")
    analyze(Head(9000), 9000).write_test("tests/test_large.py", build=wide)
    import fxnan
    with torch.autocast("cpu", torch.bfloat16):
        report = fxnan.analyze(normalise, torch.rand(3, requires_grad=True))
    report.write_test("tests/test_function.py")
    half = nn.Linear(2, 1).half()
    adam = torch.optim.Adam(half.parameters())
    fxnan.analyze(half, torch.zeros(1, 2).half(), optimizer=adam).write_test("update/test_update.py")
    open("ran.txt", "a").write("ran")
    open("fix.diff", "w").write(analyze(Head(), 4).diff())
"""


def run_tests(folder, *paths):
    """Where fxnan cannot be imported."""
    code = "import sys, pytest; sys.modules['fxnan'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-B", "-c", code, "-q", "-p", "no:cacheprovider", "--disable-plugin-autoload", *paths]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.parametrize("home", [pytest.param("train.py", marks=pytest.mark.slow), "src/package/models.py"])
def test_the_tests_fail_until_the_fix_in_any_checkout(tmp_path, home):
    first, moved = tmp_path / "first", tmp_path / "moved"
    if home == "train.py":
        write(first / home, MODELS + WRITE)
    else:
        write(first / home, MODELS)
        write(first / "train.py", "    import sys; sys.path.append('src')\n    from package.models import *" + WRITE)
    subprocess.run([sys.executable, "-B", "train.py"], cwd=first, check=True)
    shutil.move(first, moved)
    assert sorted(each.name for each in (moved / "tests").glob("*.pt")) == ["test_large.pt"]
    output = run_tests(moved, "tests", "update")
    assert "\n5 failed" in output, output
    assert output.count("AssertionError: assert [") >= 5, output

    apply((moved / "fix.diff").read_text(), moved)
    (moved / home).write_text((moved / home).read_text().replace("x / x.sum()", "x / x.sum().clamp_min(1e-3)"))
    output = run_tests(moved, "tests")
    assert "\n4 passed" in output, output
    assert (moved / "ran.txt").read_text() == "ran"


@pytest.fixture
def models(tmp_path):
    return load(write(tmp_path / "models.py", MODELS))


def test_what_a_test_could_not_import_is_named(tmp_path, models):
    path = tmp_path / "test_nan.py"
    with pytest.raises(fxnan.InputError, match=r"cannot import the model .* top level of a file"):
        fxnan.analyze(lambda x: x.log(), torch.rand(2)).write_test(path)
    with pytest.raises(fxnan.InputError, match="cannot import loss_fn"):
        fxnan.analyze(nn.Identity(), torch.rand(2), loss_fn=lambda x: x.log().sum()).write_test(path)
    report = models.analyze(models.Head(), 4)
    with pytest.raises(fxnan.InputError, match=r"`linear\.weight` differs in shape"):
        report.write_test(path, build=models.wide)
    with pytest.raises(fxnan.InputError, match="build must be a class or function"):
        report.write_test(path, build=lambda: models.Head())
    with pytest.raises(fxnan.InputError, match="normalise needs some"):
        report.write_test(path, build=models.normalise)
    assert not path.exists()


def test_a_test_that_could_not_fail_is_not_written(tmp_path, models):
    model = models.Head()
    with pytest.raises(fxnan.InputError, match="no witness to write"):
        fxnan.analyze(models.normalise, torch.rand(3), confirm=False).write_test(tmp_path / "test_nan.py")
    report = models.analyze(model, 4)
    model.eps = 0.1
    with pytest.raises(fxnan.InputError, match="no longer fails"):
        report.write_test(tmp_path / "test_nan.py")


def test_only_its_own_file_is_overwritten(tmp_path, models):
    report = fxnan.analyze(models.normalise, torch.rand(3))
    with pytest.raises(fxnan.InputError, match="is no test that fxnan wrote"):
        report.write_test(tmp_path / "models.py")
    with pytest.raises(fxnan.InputError, match=r"must name a \.py file"):
        report.write_test(tmp_path)
    text = report.write_test(tmp_path / "test_nan.py").read_text()
    assert report.write_test(tmp_path / "test_nan.py", finding=report.findings[0]).read_text()[:200] == text[:200]


def test_a_name_stays_text(tmp_path, models):
    def holder(**named):
        return models.normalise(*named.values())

    holder.__module__, holder.__qualname__, models.holder = models.__name__, "holder", holder
    path = fxnan.analyze(holder, {'x\nraise SystemExit """': torch.rand(3)}).write_test(tmp_path / "test_nan.py")
    assert "\nraise SystemExit" not in path.read_text()
    compile(path.read_text(), path, "exec")
