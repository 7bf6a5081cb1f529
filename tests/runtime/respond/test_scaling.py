"""Autocast with a `GradScaler`: an overflow of the scale is quiet, and a true fault is not."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxnan
from fxnan.runtime.compiled import trail
from tests.lines import is_culprit
from tests.runtime.common import BOTH, EAGER, assert_same, is_finite, snapshot


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, size):
        return (self.net(x).float().square() * size).sqrt().mean()  # culprit


def train(forward, model, batches, *, scale=2.0**24, dtype=torch.float16, fused=False):
    """Gives the scale after each step."""
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=scale), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for args in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = forward(*args)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def healthy(count):
    return [(torch.randn(4, 4), torch.ones(4, 1)) for _ in range(count)]


@BOTH
def test_an_overflow_of_the_scale_is_quiet_and_training_is_that_of_the_plain_compiler(backend):
    models, batches = [Regressor()], healthy(14)
    models.append(copy.deepcopy(models[0]))
    plain = train(torch.compile(models[0], backend=backend.compiler), models[0], batches)
    assert train(torch.compile(models[1], backend=backend), models[1], batches) == plain
    assert plain[0] > plain[-2] == plain[-1]
    assert_same(snapshot(models[1]), snapshot(models[0]))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 2.0**24), (torch.bfloat16, 2.0**127)])
def test_an_overflow_with_the_loss_outside_is_quiet_and_needs_no_replay(dtype, scale, fused, monkeypatch):
    monkeypatch.setattr(trail, "replay", lambda *args: pytest.fail("an overflow was replayed"))
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[1].compile(backend=EAGER)
    scales = train(lambda x, y: F.mse_loss(model(x), 9 * y), model, healthy(18), scale=scale, dtype=dtype, fused=fused)
    assert scales[0] > scales[-2] == scales[-1] and is_finite(model)


@pytest.mark.parametrize("scale", [2.0, 2.0**30], ids=["alone", "beside an overflow"])
@pytest.mark.parametrize(("size", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_true_fault_is_reported(size, phase, scale):
    model, ((x, sizes),) = Regressor(), healthy(1)
    sizes[2] = size
    with pytest.raises(fxnan.NonFiniteError) as caught:
        train(torch.compile(model, backend=EAGER), model, [(x, sizes)], scale=scale)
    event = caught.value.event
    assert is_culprit(event) and (event.phase, event.op, event.samples) == (phase, "sqrt", (2,))


def test_a_nan_target_that_only_the_gradient_sees_is_reported():
    model = nn.Linear(4, 1)
    step = torch.compile(lambda x, y: torch.where(y.isnan(), 0, model(x) * y).sum(), backend=EAGER)
    with pytest.raises(fxnan.NonFiniteError, match="`y` holds NaN"):
        train(step, model, [(torch.ones(4, 4), torch.full((4, 1), math.nan))], scale=2.0)


def test_a_fault_in_an_uncompiled_loss_is_reported_at_any_scale():
    model, seen, idle = nn.Linear(4, 1), [], torch.amp.GradScaler("cpu")
    step = torch.compile(model, backend=EAGER)
    with pytest.raises(fxnan.NonFiniteError, match="infinite gradient"):
        train(lambda x, y: seen.append(1) or (0 * step(x)).sqrt().sum(), model, healthy(9), scale=2.0**16)
    assert len(seen) == 1 and idle.get_scale() > 1


def test_without_a_scaler_an_overflow_is_a_fault():
    step = torch.compile(nn.Linear(4, 1).half(), backend=EAGER)
    with pytest.raises(fxnan.NonFiniteError, match="overflow"):
        step(torch.full((70, 4), 1000.0).half()).float().sum().backward()


def test_an_optimizer_that_is_stepped_past_the_scaler_does_not_get_the_overflow():
    model, scaler = Regressor(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    with torch.autocast("cpu", torch.float16):
        loss = torch.compile(model, backend=EAGER)(*healthy(1)[0])
    scaler.scale(loss).backward()
    with pytest.raises(fxnan.NonFiniteError, match=r"call scaler.step\(optimizer\)") as caught:
        torch.optim.SGD(model.parameters(), lr=0.1).step()  # culprit
    assert is_culprit(caught.value.event) and is_finite(model)
