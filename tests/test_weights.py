"""`weights="current"` and `optimizer=`."""

import copy

import pytest
import torch
from torch import nn, optim

import fxnan
from tests.lines import alarms, is_culprit


def test_current_weights_prove_what_reachable_ones_do_not():
    model = nn.Sequential(nn.Conv1d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 1))

    def analyze(**options):
        loss = lambda out: out.sigmoid().log().sum()  # noqa: E731
        return fxnan.analyze(model, torch.rand(2, 1, 8), loss_fn=loss, ranges={"input": (0, 1)}, **options)

    assert [finding.kind for finding in analyze().findings] == ["log-domain"]
    report = analyze(weights="current")
    assert report.ok and "weights and buffers have their current values" in report.assumptions
    model[-1].bias.data.fill_(-200)
    assert [finding.kind for finding in analyze(weights="current", confirm=False).findings] == ["log-domain"]


def test_current_weights_include_a_learned_temperature_and_running_statistics():
    temperature, norm = nn.Parameter(torch.tensor(0.07)), nn.BatchNorm1d(3).eval()

    def scores(x):
        return (norm(x) / temperature).exp()

    assert len(fxnan.analyze(scores, torch.rand(2, 3)).findings) == 2
    assert fxnan.analyze(scores, torch.rand(2, 3), weights="current").ok
    norm.running_var.fill_(1e-4)
    assert not fxnan.analyze(scores, torch.rand(2, 3), weights="current", confirm=False).ok


def test_running_statistics_survive_a_step_that_is_all_constants():
    table, norm = nn.Parameter(torch.randn(4, 3)), nn.BatchNorm1d(3)
    before = copy.deepcopy(norm.state_dict())
    assert fxnan.analyze(lambda x: x * norm(table), torch.rand(4, 3), weights="current").ok
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)


def job(dtype):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(dtype)
    return model, torch.rand(2, 3, dtype=dtype), lambda out: out.tanh().mean()


OPTIMIZERS = [optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adamax, optim.NAdam, optim.Adadelta]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS[:4])
def test_the_default_eps_ruins_float16_weights(kind, foreach):
    model, x, loss = job(torch.float16)
    report = fxnan.analyze(model, x, loss_fn=loss, optimizer=kind(model.parameters(), foreach=foreach))  # culprit
    (finding,) = alarms(report)
    assert is_culprit(finding) and (finding.severity, finding.kind, finding.phase) == (
        "error",
        "zero-denominator",
        "update",
    )
    assert "is 0 in float16" in finding.cause and "4 weights" in finding.reaches and "eps=1e-4" in finding.fix
    assert fxnan.analyze(model, x, loss_fn=loss, optimizer=kind(model.parameters(), eps=1e-4, foreach=foreach)).ok


SETTINGS = [
    *((kind, {"foreach": foreach}) for kind in OPTIMIZERS for foreach in (False, True)),
    (optim.AdamW, {"fused": True}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.SGD, {"momentum": 0.9, "fused": True}),
]


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(("kind", "options"), SETTINGS)
def test_a_healthy_update_is_quiet_and_undone(kind, options, steps):
    model, x, loss = job(torch.float32)
    optimizer = kind(model.parameters(), **options)
    for _ in range(steps):
        loss(model(x)).backward()
        optimizer.step()

    def state():
        return copy.deepcopy(
            [model.state_dict(), optimizer.state_dict()["state"], [w.grad for w in model.parameters()]]
        )

    before = state()
    report = fxnan.analyze(model, x, loss_fn=loss, optimizer=optimizer)
    assert not report.findings and not report.unchecked, report
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_an_eps_of_zero(fused):
    model, x, loss = job(torch.float32)
    optimizer = optim.Adam(model.parameters(), eps=0, fused=fused)
    (finding,) = fxnan.analyze(model, x, loss_fn=loss, optimizer=optimizer, confirm=False).findings
    assert (finding.kind, finding.phase) == ("zero-denominator", "update")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda model: {"weights": "frozen"}, '"reachable" or "current"'),
        (lambda model: {"weights": model.to("meta") and "current"}, "meta device"),
        (lambda model: {"optimizer": optim.Adam}, "is the class Adam"),
        (lambda model: {"optimizer": "adam"}, "not str"),
        (lambda model: {"optimizer": optim.LBFGS(model.parameters())}, "closure"),
        (lambda model: {"optimizer": optim.SGD(nn.Linear(1, 1).parameters())}, "none of the optimizer's weights"),
    ],
)
def test_bad_arguments(options, words):
    model = nn.Linear(3, 1)
    with pytest.raises(fxnan.InputError, match=words):
        fxnan.analyze(model, torch.rand(2, 3), **options(model))
