"""A finding that comes from an input's range says which range is safe."""

import pytest
import torch

import fxnan
from tests.lines import alarms


@pytest.mark.parametrize(
    ("loss", "declared", "expected", "safe", "unsafe"),
    [
        (lambda x: (x * x).log().sum(), (0, 1), "`x` >= 3e-23", (3e-23, 1), (2e-23, 1)),
        (lambda x: x.exp(), (-200, 200), "`x` <= 88", (-200, 88), (-200, 89)),
        (lambda x: x.atanh(), (-1, 1), "-0.9999999 <= `x` <= 0.9999999", (-0.9999999, 0.9999999), (-1, 0.9)),
        (lambda x: (x + 2.5).sqrt(), (-9, 9), "`x` >= -2.5", (-2.5, 9), (-2.6, 9)),
    ],
)
def test_the_range_is_proved_and_the_next_wider_one_is_not(loss, declared, expected, safe, unsafe):
    x = torch.tensor([0.25, 0.5])
    assert [each.safe_if for each in alarms(fxnan.analyze(loss, x, ranges={"x": declared}))] == [expected]
    assert fxnan.analyze(loss, x, ranges={"x": safe}).ok
    assert not fxnan.analyze(loss, x, ranges={"x": unsafe}).ok


def test_an_integer_gets_a_whole_bound_and_the_report_prints_it():
    report = fxnan.analyze(lambda total, count: total / count, (torch.rand(2), torch.tensor([3, 4])))
    assert "  safe if `count` >= 1\n" in str(report)


def test_no_range_is_given_where_none_helps():
    for loss in (lambda x: x / x.std(), lambda x: 1 / (x[0] - x[1])):
        assert [each.safe_if for each in alarms(fxnan.analyze(loss, torch.rand(4)))] == [""]


def test_a_bound_at_which_a_real_step_fails_is_moved_inward():
    layer = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(layer.weight, 9)

    def loss(x, scale):
        return (layer(x) / scale).sum()

    (finding,) = alarms(fxnan.analyze(loss, (torch.ones(1, 1), torch.ones(1)), ranges={"scale": (0, 1)}))
    bound = float(finding.safe_if.removeprefix("`scale` >= "))
    assert 2e-38 < bound < 1e-30
    assert loss(torch.ones(1, 1), torch.tensor([bound])).isfinite()
