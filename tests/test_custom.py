"""`register_rule`"""

import itertools

import pytest
import torch

import fxnan
from tests.lines import is_culprit

NUMBERS = itertools.count()
X = torch.tensor([0.5, 1.0])


@pytest.fixture
def op():
    @torch.library.custom_op(f"fxnan_tests::scaled_log_{next(NUMBERS)}", mutates_args=())
    def scaled_log(x: torch.Tensor, scale: float) -> torch.Tensor:
        return torch.from_numpy(x.detach().log().numpy() * scale)

    return scaled_log


def test_a_function_stands_for_the_op(op):
    def model(x):
        return op(x, 2.0)  # culprit

    assert [place.reason for place in fxnan.analyze(model, X, confirm=False).unchecked] == ["no rule"]
    fxnan.register_rule(op, like=lambda x, scale: scale * x.log())
    (finding,) = fxnan.analyze(model, X, confirm=False).findings
    assert is_culprit(finding) and finding.kind == "log-domain" and "scaled_log" in finding.op
    assert fxnan.analyze(model, X, ranges={"x": (0.1, 1)}).ok


def test_bounds_are_used_printed_and_replaced(op):
    def analyze():
        return fxnan.analyze(lambda x: (-op(x, 1.0)).sqrt(), X, ranges={"x": (0.5, 1)})

    fxnan.register_rule(op, bounds=(-1, 1))
    assert [finding.kind for finding in analyze().findings] == ["negative-root"]
    fxnan.register_rule(op._qualname, bounds=(-1, 0))
    report = analyze()
    assert report.ok and "gives finite results in [-1, 0] from finite operands, as registered" in str(report)
    fxnan.register_rule(op, like=lambda x, scale: scale * x.log())
    assert "as registered" not in str(analyze())


@pytest.mark.parametrize(
    ("like", "words"),
    [
        (lambda x, scale: x, "does not compute what the op does"),
        (lambda x, scale: x.sum(), "gives shapes"),
        (lambda x: x, "raised TypeError"),
    ],
)
def test_a_wrong_function_is_refused(op, like, words):
    fxnan.register_rule(op, like=like)
    with pytest.raises(fxnan.InputError, match=words):
        fxnan.analyze(lambda x: op(x, 2.0), X)


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("nowhere::nothing", {"bounds": (0, 1)}, "must be a registered PyTorch op"),
        (len, {"bounds": (0, 1)}, "must be a registered PyTorch op"),
        (torch.ops.aten.log, {"bounds": (0, 1)}, "already has a rule"),
        (None, {}, "either like= or bounds="),
        (None, {"like": 3}, "must be callable"),
        (None, {"bounds": (1, 0)}, "low > high"),
    ],
)
def test_bad_arguments(op, target, options, words):
    with pytest.raises(fxnan.InputError, match=words):
        fxnan.register_rule(target or op, **options)
