"""Ops that only CUDA has. Here each gets a kernel for the CPU that gives what CUDA's is documented to give."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxnan
from tests.lines import alarms, is_culprit
from tests.runtime.common import EAGER, Recording, assert_same, caught, eager, event_of, snapshot
from tests.soundness import check

aten = torch.ops.aten


def efficient_attention(query, key, value, bias, keeps_sums, *args, **kwargs):
    """The logsumexp is padded to 32 with +inf."""
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    sums = F.pad(scores.logsumexp(-1), (0, -query.shape[2] % 32), value=math.inf)
    out = (scores.softmax(-1) @ value).transpose(1, 2).contiguous().transpose(1, 2)
    return out, sums, torch.tensor(0), torch.tensor(0)


def efficient_attention_backward(gradient, query, key, value, *args, **kwargs):
    shares, scale = (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1), math.sqrt(query.shape[-1])
    scores = aten._softmax_backward_data(gradient @ value.mT, shares, -1, shares.dtype) / scale
    return scores @ key, scores.mT @ query, shares.mT @ gradient, None


def ctc_loss(log_shares, labels, frames, lengths, blank, deterministic, zero_infinity):
    loss, table = aten._ctc_loss(log_shares, labels, frames, lengths, blank, zero_infinity)
    rest = log_shares, labels, frames, lengths, loss, table, blank, zero_infinity
    return loss, aten._ctc_loss_backward(torch.ones_like(loss), *rest)


def gather_statistics(x, means, gains, running_mean, running_var, momentum, eps, counts):
    """It writes the running statistics, although its schema does not say so."""
    running_mean.data.lerp_(means[0], momentum)
    running_var.data.lerp_(gains[0] ** -2, momentum)
    return means[0].clone(), gains[0].clone()


KERNELS = {
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
    "_cudnn_ctc_loss": ctc_loss,
    "cudnn_grid_sampler": lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": lambda x, grid, g: aten.grid_sampler_2d_backward(g, x, grid, 0, 0, True, [True] * 2),
    "batch_norm_stats": lambda x, eps: (x.mean(0), (x.var(0, correction=0) + eps).rsqrt()),
    "batch_norm_gather_stats_with_counts": gather_statistics,
}


@pytest.fixture(autouse=True)
def kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in KERNELS.items():
            library.impl(name, kernel, "CPU")
        yield


def attend(x):
    return aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0]


def transcribe(x, frames=6):
    log_shares = x[0].transpose(0, 1).log_softmax(-1)
    labels = torch.tensor([1, 1, 2, 2])
    return aten._cudnn_ctc_loss(log_shares, labels, [frames] * 2, [2, 2], 0, True, False)[0]  # culprit


def sample(x):
    return aten.cudnn_grid_sampler(x, x[..., :2])


def example():
    return torch.randn(1, 2, 6, 8, requires_grad=True)


@pytest.mark.parametrize("function", [attend, transcribe, sample])
def test_it_has_a_sound_rule_and_a_healthy_call_is_proven(function):
    report, outcome = fxnan.analyze(function, example()), check(function, (example(),))
    assert not alarms(report) and not report.unchecked
    assert not (outcome.violations or outcome.error)


def test_cudnns_ctc_loss_with_too_few_frames():
    assert any(map(is_culprit, alarms(fxnan.analyze(lambda x: transcribe(x, 2).sum(), example()))))


@pytest.mark.parametrize("entry", ["watch", "guard", "analyze"])
def test_the_padding_of_efficient_attention_is_not_blamed(entry):
    def step(x):
        mixed = attend(x)
        return (mixed / (mixed - mixed)).sum()  # culprit

    if entry == "watch":
        with caught() as found:
            step(example()).backward()
        assert is_culprit(found.event)
    elif entry == "guard":
        assert is_culprit(event_of(torch.compile(step, backend=EAGER), example()))
    else:
        assert [is_culprit(each) for each in alarms(fxnan.analyze(step, example()))] == [True]


class Synchronised(nn.BatchNorm1d):
    """Updates its statistics with the ops of `SyncBatchNorm`."""

    def forward(self, x):
        with torch.no_grad():
            own = (each[None] for each in torch.batch_norm_stats(x, self.eps))
            running = self.running_mean, self.running_var
            mean, gain = torch.batch_norm_gather_stats_with_counts(x, *own, *running, 0.1, self.eps, torch.ones(1))
        return ((x - mean) * gain * self.weight).log().sum()


@pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")
@pytest.mark.parametrize("entry", ["watch", "guard", "analyze"])
def test_the_statistics_of_sync_batch_norm_are_put_back(entry):
    model, x, on_fault = Synchronised(3), torch.randn(4, 3), Recording("skip")
    before = snapshot(model)
    if entry == "watch":
        with fxnan.watch(on_fault=on_fault):
            model(x).backward()
    elif entry == "guard":
        torch.compile(model, backend=eager(on_fault))(x).backward()
    else:
        on_fault.events += alarms(fxnan.analyze(model, x))
    assert on_fault.events
    assert_same(snapshot(model), before)


def test_sync_batch_norm_is_analysed_without_the_other_ranks():
    model = nn.Sequential(nn.Linear(3, 3), nn.SyncBatchNorm(3))
    before, report = snapshot(model), fxnan.analyze(model, torch.randn(4, 3), device="cuda")
    assert report.ok and any("this rank's batch" in each for each in report.assumptions)
    assert_same(snapshot(model), before)
    assert "forward" not in vars(model[1])


def test_a_search_goes_through_a_cast_to_float8():
    class Quantised(nn.Linear):
        def forward(self, x):
            narrow = super().forward(x).clamp(-448, 448).to(torch.float8_e4m3fn).float()
            return (x / (narrow - 3)).sum()  # culprit

    report = fxnan.analyze(Quantised(4, 4), torch.rand(2, 4), ranges={"x": (-9, 9)}, confirm=True, budget=60)
    assert [(is_culprit(each), each.witness is not None) for each in alarms(report)] == [(True, True)]
