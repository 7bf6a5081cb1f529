"""Programs whose graph depends on their data: branches, selections, padding, and autograd's own machinery."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

import fxnan
from tests.lines import alarms, is_culprit, source_at
from tests.test_analysis import analyze

INF = math.inf


@pytest.mark.parametrize(
    "loss",
    [
        lambda h, y, m: h[m].mean(),
        lambda h, y, m: h.masked_select(y > 0.2).mean(),
        lambda h, y, m: F.mse_loss(h[m], y[m]),
        lambda h, y, m: h[m.any(1).nonzero()[:, 0]].relu().mean(),
        lambda h, y, m: h[torch.where(y > 0.2)].square().mean(),
        lambda h, y, m: F.cross_entropy(h[m[:, 5]], y.argmax(1)[m[:, 5]]),
        lambda h, y, m: h[m].sum() / len(h[m]),
        lambda h, y, m: h.sum() / m.sum().item(),
        lambda h, y, m: h[0][m[0]].mean(),
        lambda h, y, m: h[m].std() if m.any() else h,
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_the_mean_of_a_selection_that_can_be_empty_is_a_finding(loss):
    report = analyze(loss, confirm=False)
    (finding,) = alarms(report)
    assert (finding.severity, finding.line) == ("warning", loss.__code__.co_firstlineno)
    assert "the selection can hold" in finding.cause
    assert {(place.reason, place.line) for place in report.unchecked} <= {("python value", finding.line)}


@pytest.mark.parametrize(
    "loss",
    [
        lambda h, y, m: h[m].sum(),
        lambda h, y, m: h[m].mean() if m.any() else h,
        lambda h, y, m: h[y > 0.2].mean() if (y > 0.2).sum() > 0 else h,
        lambda h, y, m: h[m].mean() if h[m].numel() else h,
        lambda h, y, m: h[m].std() if len(h[m]) > 1 else h,
        lambda h, y, m: h[m].sum() / max(len(h[m]), 1),
        lambda h, y, m: h[m].mean().nan_to_num(),
        lambda h, y, m: h[m.any(1)].mean(1),
        lambda h, y, m: torch.cat([h[m], h[0]]).mean(),
        lambda h, y, m: h[y == y.max()].mean(),
        lambda h, y, m: h[y >= 0].mean(),
        lambda h, y, m: h[m | (torch.arange(6) == 0)].mean(),
    ],
)
def test_a_selection_that_is_guarded_or_never_empty_passes(loss):
    report = analyze(loss)
    assert report.ok, report


def test_the_finding_shows_the_line_that_selects():
    def loss(h, y, m):
        picked = h[y > 0.2]  # selects
        return picked.mean()  # culprit

    (finding,) = alarms(analyze(loss, confirm=False))
    assert is_culprit(finding) and finding.kind == "empty-mean" and "# selects" in source_at(finding.chain[0])


@pytest.mark.parametrize(
    ("loss", "is_safe"),
    [
        (lambda h, y, m: h / m.sum() if m.sum() > 0 else h, True),
        (lambda h, y, m: h / m.sum() if m.sum() else h, True),
        (lambda h, y, m: h if not m.any() else h / m.float().sum(), True),
        (lambda h, y, m: h / max(1, m.sum()), True),
        (lambda h, y, m: h * y.log() if (y > 0).all() else h, True),
        (lambda h, y, m: h if (y <= 0).any() else h * y.log(), True),
        (lambda h, y, m: h * y.log() if (y > 0).any() else h, False),
        (lambda h, y, m: h * y.log() if (y[0] > 0).all() else h, False),
        (lambda h, y, m: h * y.log() if y[0, 0] > 0 else h, False),
        (lambda h, y, m: h / m.sum(1, True) if m.any() else h, False),
        (lambda h, y, m: h * m.sum().item() / m.sum(), False),
        (lambda h, y, m: out if (out := h * y.log()).isfinite().all() else h, False),
    ],
)
def test_a_branch_narrows_what_it_tests_and_is_listed(loss, is_safe):
    report = analyze(loss, confirm=False)
    assert report.ok == is_safe, report
    assert [(place.reason, place.line) for place in report.unchecked] == [
        ("python value", loss.__code__.co_firstlineno)
    ]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_a_mask_of_all_ones_does_not_hide_what_padding_does(dtype):
    def attend(x, keep):
        if not keep.all():
            x = x.masked_fill(keep == 0, -INF)
        return x.softmax(1)  # culprit

    example = torch.rand(2, 3), torch.ones(2, 3, dtype=dtype)
    (finding,) = fxnan.analyze(attend, example, confirm=False).findings
    assert is_culprit(finding) and finding.kind == "masked-softmax"
    assert fxnan.analyze(attend, example, ranges={"keep": fxnan.Mask()}).ok


def test_an_lstm_into_a_distribution():
    lstm = nn.LSTM(3, 2, batch_first=True)

    def loss(x, scale_of):
        mean, raw = lstm(x)[0].unbind(-1)
        return -Normal(mean, scale_of(raw), validate_args=True).log_prob(x[..., 0]).mean()  # culprit

    x = torch.rand(2, 5, 3)
    assert fxnan.analyze(loss, (x, torch.exp)).ok
    found = alarms(fxnan.analyze(loss, (x, torch.abs), confirm=False))
    assert all(map(is_culprit, found)) and "failed-check" in [finding.kind for finding in found]


def test_the_backward_of_a_custom_function():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(root := x.sqrt())
            return root

        @staticmethod
        def backward(context, gradient):
            return gradient / (2 * context.saved_tensors[0])  # culprit

    (finding,) = alarms(analyze(lambda h, y, m: Root.apply(h.abs()), confirm=False))
    assert is_culprit(finding) and finding.phase == "backward"
    assert analyze(lambda h, y, m: Root.apply(h.abs() + 1e-6)).ok


@pytest.mark.parametrize("eps", [0, 1e-12])
def test_a_gradient_penalty(eps):
    critic = nn.Sequential(nn.Conv1d(1, 2, 2), nn.GroupNorm(1, 2), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(4, 1))

    def penalty(x):
        (slope,) = torch.autograd.grad(critic(x.requires_grad_()).sum(), x, create_graph=True)
        return ((slope.square().sum(2) + eps).sqrt() - 1).square().mean()  # culprit

    report = fxnan.analyze(penalty, torch.rand(2, 1, 3), confirm=False)
    assert [is_culprit(finding) for finding in alarms(report)] == [True] * (eps == 0), report
    assert not report.unchecked


def test_python_reads_on_the_meta_device():
    class Model(nn.Linear):
        def forward(self, x, lengths):
            steps = torch.arange(3, device=x.device)
            assert steps.tolist() == [0, 1, 2] and lengths.max().item() == 2
            h = super().forward(x)
            return h if h.isnan().any() else h[h > 1].log().sum() + h.log().sum()  # culprit

    example = torch.rand(2, 3), torch.tensor([1, 2])
    (finding,) = fxnan.analyze(Model(3, 3, device="meta"), example).findings
    assert is_culprit(finding) and finding.severity == "warning"
