"""Following fxnan's advice must mend the fault and harm nothing else."""

import pytest
import torch
from torch import nn

import fxnan
from tests.lines import alarms
from tests.projects import apply, load, write


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mended(folder, source, example, **ranges):
    path = write(folder / "model.py", source)
    apply(fxnan.analyze(load(path).loss, example, ranges=ranges).diff(), folder)
    loss = load(path).loss
    assert not alarms(fxnan.analyze(loss, example, ranges=ranges))
    return loss


def slope(loss, number):
    x = torch.tensor([number], requires_grad=True)
    return torch.autograd.grad(loss(x), x)[0].item()


def test_a_bound_on_a_log_variance_does_not_turn_its_gradient_round(tmp_path):
    source = "def loss(logvar):\n    return -0.5 * (1 + logvar - logvar.exp()).sum()\n"
    loss = mended(tmp_path, source, torch.randn(4, requires_grad=True), logvar=(-200, 200))
    assert slope(loss, 5.0) > 0 and slope(loss, 100.0) == 0


@pytest.mark.parametrize("source", ["def loss(snr):\n    return {}\n", "loss = lambda snr: {}\n"])
def test_a_ratio_keeps_its_limit_at_zero(tmp_path, source):
    loss = mended(tmp_path, source.format("snr.clamp(max=5) / snr"), 1 + torch.rand(4), snr=(0, 100))
    assert loss(torch.tensor([0.0, 10.0])).tolist() == [1.0, 0.5]


def test_a_norm_under_a_second_derivative_keeps_its_signs(tmp_path):
    source = """def loss(x):
    (force,) = torch.autograd.grad(torch.norm(x, dim=-1).sum(), x, create_graph=True)
    return (force - 1).square().sum()
"""
    example = torch.randn(4, 3).clamp(-4, 4).requires_grad_()
    before = load(write(tmp_path / "before.py", source)).loss
    assert all("clamp" not in each.fix for each in alarms(fxnan.analyze(before, example, ranges={"x": (-4, 4)})))
    loss, zero = mended(tmp_path, source, example, x=(-4, 4)), torch.zeros(4, 3, requires_grad=True)
    assert torch.allclose(loss(example), before(example))
    assert torch.autograd.grad(loss(zero), zero)[0].isfinite().all()


@pytest.mark.parametrize("guess", ["x", "x.sigmoid()"])
def test_swapped_arguments_are_put_in_order(tmp_path, guess):
    source = f"def loss(x):\n    return F.binary_cross_entropy(torch.ones_like(x), {guess})\n"
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    assert torch.allclose(mended(tmp_path, source, x, x=(-4, 4))(x), -x.sigmoid().log().mean())


def test_a_term_with_a_zero_coefficient_is_left_out(tmp_path):
    source = """def loss(x, weight=0.0):
    old, new = (torch.distributions.Categorical(logits=each) for each in (x.detach().flip(0), x))
    return x.mean() + weight * torch.distributions.kl_divergence(old, new)
"""
    loss, x = mended(tmp_path, source, torch.randn(3, requires_grad=True), x=(-99, 99)), torch.tensor([99.0, 0, -99])
    assert loss(x) == 0 and loss(x / 99, weight=1.0) > 0


def test_two_predictions_are_not_swapped(tmp_path):
    path = write(tmp_path / "model.py", "def loss(x, y):\n    return F.binary_cross_entropy(x, y.sigmoid())\n")
    report = fxnan.analyze(load(path).loss, (torch.rand(4), torch.randn(4, requires_grad=True)), ranges={"x": (0, 1)})
    assert alarms(report) and "(y.sigmoid(), x)" not in report.diff()


def test_code_that_failed_its_check_is_not_offered(tmp_path):
    path = write(tmp_path / "model.py", "def loss(x):\n    return (x * 1e-30).log()\n")
    (finding,) = fxnan.analyze(load(path).loss, 0.5 + torch.rand(4), ranges={"x": (0, 2)}, confirm=True).findings
    assert not finding.edit and "clamp" not in finding.fix and "must be above 0" in finding.fix


def test_a_safe_range_is_one_that_data_could_keep():
    report = fxnan.analyze(lambda c: (1e25 * c).exp(), torch.rand(40), ranges={"c": (-1, 1)})
    assert [finding.safe_if for finding in alarms(report)] == [""]


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("signal", torch.linspace(1, 0, 1000))

    def forward(self, x, t=None):
        t = torch.randint(1000, (len(x),)) if t is None else t
        return (x + torch.randn_like(x)) / self.signal[t]


def test_the_search_finds_the_seed_that_draws_the_last_timestep():
    model = Diffusion()
    (finding,) = fxnan.analyze(model, torch.rand(2), confirm=True, budget=40).findings
    assert f"torch.manual_seed({finding.witness.seed})" in finding.witness.description
    torch.manual_seed(finding.witness.seed)
    assert not model(*finding.witness.args).isfinite().all()


def test_the_search_reaches_an_integer_in_the_middle_of_its_range():
    example, ranges = (torch.rand(16), torch.arange(16)), {"t": (0, 999)}
    (finding,) = fxnan.analyze(lambda x, t: x / (t - 637), example, ranges=ranges, confirm=True, budget=40).findings
    assert 637 in finding.witness.args[1]
