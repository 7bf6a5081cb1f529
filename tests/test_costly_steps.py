"""What the analysis leaves out to save time on a large model hides no fault."""

import io
import sys

import pytest
import torch
from torch import nn

import fxnan
from fxnan._util import progress
from fxnan.witness import survey
from tests.lines import alarms

WIDTH = 512  # a matrix of this width counts as large


class Counting(nn.Linear):
    calls = 0

    def __init__(self, after):
        super().__init__(3, 3)
        self.after = after

    def forward(self, x):
        Counting.calls += 1
        return self.after(super().forward(x), x).sum()


@pytest.fixture
def runs(monkeypatch):
    """How often the analysis calls a model, if every step counts as costly."""
    monkeypatch.setattr(survey, "_CHEAP", 0)

    def count(after, **options):
        Counting.calls = 0
        return fxnan.analyze(Counting(after), torch.rand(2, 3) + 0.1, **options), Counting.calls

    return count


def test_a_proved_step_runs_only_the_blank_probe(runs):
    assert runs(lambda h, x: h.tanh())[1] == 2


def test_a_suspect_or_a_search_gets_every_probe(runs):
    report, calls = runs(lambda h, x: h + x.std(0).mean() / x.sum(), confirm=None)
    assert calls > 3 and alarms(report)[0].severity == "error"
    assert runs(lambda h, x: h.tanh(), confirm=True)[1] > 3


def test_the_ends_of_a_declared_range_are_still_probed(runs):
    report, _ = runs(lambda h, x: (h * h) * (h * h), ranges={"x": (0, 1e12)})
    assert [(each.severity, each.kind) for each in alarms(report)] == [("error", "overflow")]


def test_blank_data_is_an_error_where_a_blank_target_would_hide_it(monkeypatch):
    monkeypatch.setattr(survey, "_CHEAP", 0)
    model = nn.Sequential(*(layer for _ in range(24) for layer in (nn.Linear(8, 8, bias=False), nn.LayerNorm(8))))
    x, y = torch.rand(2, 8), torch.rand(2, 8)
    report = fxnan.analyze(model, x, loss_fn=nn.MSELoss(), target=y, ranges={"input": (0, 1)})
    assert [(each.severity, each.kind) for each in alarms(report)] == [("error", "zero-variance")]


def test_a_large_weights_gradient_that_overflows_is_still_computed():
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.zeros_(model.weight)
    for size, kinds in ((1e3, []), (1e20, ["overflow"])):
        report = fxnan.analyze(model, torch.full((2, WIDTH), size), loss_fn=lambda y: (y * 1e20).sum(), confirm=False)
        assert [each.kind for each in alarms(report)] == kinds
    assert model.weight.grad is None


def test_a_hook_sees_a_large_weights_real_gradient():
    model, seen = nn.Sequential(nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)), []
    for layer in model:
        layer.weight.register_hook(lambda gradient: seen.append(bool(gradient.any())))
    fxnan.analyze(model, torch.tensor([1, 2]), loss_fn=torch.sum, confirm=False)
    assert seen == [True, True]


def test_a_fault_reaches_the_gradient_of_a_large_tied_weight():
    model = nn.Sequential(nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False))
    model[1].weight = model[0].weight
    (finding,) = alarms(fxnan.analyze(model, torch.tensor([1, 2]), loss_fn=lambda y: (y * 0).sqrt().sum()))
    assert finding.severity == "error" and "0.weight" in finding.reaches


def test_the_analysis_shows_its_progress_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "_PATIENCE", 0.001)
    monkeypatch.setattr(sys, "stderr", Terminal())
    fxnan.analyze(nn.Linear(3, 3), torch.rand(2, 3))
    assert "fxnan: analysing Linear" in sys.stderr.getvalue()
