"""Second spellings of each kind of fault, each beside a fix that has to pass. Only the ranges are asked."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, linalg

from tests.lines import alarms
from tests.test_analysis import analyze

INF = math.inf
EYE = torch.eye(6)


def gram(h, ridge):
    return h.tanh().T @ h.tanh() / 4 + ridge * EYE


def spectrum(h):
    return torch.fft.rfft(h)


def overwritten(x, where, value):
    x = x.clone()
    x[where(x)] = value
    return x


def blurred_variance(y):
    def blur(image):
        return F.conv1d(image[:, None], torch.tensor([[[0.25, 0.5, 0.25]]]))

    return blur(y * y) - blur(y) ** 2


def ctc(h, length, **options):
    return F.ctc_loss(h[:, None].log_softmax(2), torch.ones(1, length, dtype=torch.long), [4], [length], **options)


def group_softmax(h, shift):
    groups = h.detach().argmax(1) % 3
    peak = h.new_zeros(3, 6).index_reduce(0, groups, h.detach(), "amax", include_self=False)
    weight = (h - peak[groups] if shift else h).exp()
    return weight / (weight.new_zeros(3, 6).index_add(0, groups, weight)[groups] + 1e-9)


def top_two(gates):
    return gates.topk(2).values / gates.topk(2).values.sum(1, keepdim=True)


def decays(h, mask_first):
    total = (-F.softplus(h)).cumsum(1)
    gaps, future = total[:, :, None] - total[:, None], torch.ones(6, 6).triu(1) > 0
    return gaps.masked_fill(future, -INF).exp() if mask_first else gaps.exp().masked_fill(future, 0)


def contrastive(h, partners):
    return F.cross_entropy((h @ h.T).masked_fill(torch.eye(4) > 0, -INF), torch.tensor(partners))


def two_terms(a, b, top):
    return ((a - top).exp() + (b - top).exp()).log()


SPELLINGS = [
    (
        "infinite-gradient",
        lambda h, y, m: (h.half().sigmoid() + 1e-6).log(),
        lambda h, y, m: (h.half().sigmoid() + 1e-4).log(),
    ),
    ("log-domain", lambda h, y, m: two_terms(h, y, h.abs() + y), lambda h, y, m: two_terms(h, y, torch.maximum(h, y))),
    (
        "log-domain",
        lambda h, y, m: (y * h.sigmoid() + (1 - y) / 2).log(),
        lambda h, y, m: (y * (h.sigmoid() + 0.1) + (1 - y) * 0.5).log(),
    ),
    (
        "negative-root",
        lambda h, y, m: h * (y.diff() + 1e-6).sqrt().sum(),
        lambda h, y, m: h * (y.sort().values.diff() + 1e-6).sqrt().sum(),
    ),
    (
        "negative-root",
        lambda h, y, m: (h[0] @ h[1] + 1e-6).sqrt(),
        lambda h, y, m: (h[0] @ h[0] + torch.einsum("ij,ij->i", h, h) + 1e-6).sqrt(),
    ),
    ("exp-overflow", lambda h, y, m: decays(h, False), lambda h, y, m: decays(h, True)),
    ("exp-overflow", lambda h, y, m: F.soft_margin_loss(h, y), lambda h, y, m: F.softplus(-h * y)),
    ("exp-overflow", lambda h, y, m: h.exp().cumsum(1).log1p(), lambda h, y, m: h.logcumsumexp(1)),
    ("non-finite-constant", lambda h, y, m: contrastive(h, [1, 0, 2, 3]), lambda h, y, m: contrastive(h, [1, 0, 3, 2])),
    (
        "bce-domain",
        lambda h, y, m: F.binary_cross_entropy(y[0] * h.sigmoid() + y[1] * y, y),
        lambda h, y, m: F.binary_cross_entropy(y[0] * h.sigmoid() + (1 - y[0]) * y, y),
    ),
    ("log-domain", lambda h, y, m: h.relu().log2(), lambda h, y, m: (h.relu() + 1).log2()),
    ("log-domain", lambda h, y, m: torch.xlogy(y, h.softmax(1)), lambda h, y, m: y * h.log_softmax(1)),
    (
        "log-domain",
        lambda h, y, m: (h.softmax(1) * y).sum(1).log(),
        lambda h, y, m: (h.softmax(1) * (y + 1e-3)).sum(1).log(),
    ),
    ("log-domain", lambda h, y, m: h * y[y >= 0].log().sum(), lambda h, y, m: h * y[y > 0].log().sum()),
    ("log-domain", lambda h, y, m: spectrum(h).abs().log(), lambda h, y, m: (spectrum(h).abs() + 1e-6).log()),
    ("log-domain", lambda h, y, m: (h.sigmoid() * m).log(), lambda h, y, m: ((h.sigmoid() + 0.1) * m + ~m).log()),
    (
        "zero-denominator",
        lambda h, y, m: h / m.sum(1, True),
        lambda h, y, m: h / (m.sum(1, True) + (m.sum(1, True) == 0)),
    ),
    (
        "zero-denominator",
        lambda h, y, m: h / overwritten(m.sum(0), lambda n: n > 3, 1),
        lambda h, y, m: h / overwritten(m.sum(0), lambda n: n == 0, 1),
    ),
    (
        "zero-denominator",
        lambda h, y, m: h * m.sum(0).pow(-0.5),
        lambda h, y, m: h * overwritten(m.sum(0).pow(-0.5), torch.isinf, 0),
    ),
    ("zero-denominator", lambda h, y, m: top_two(h.sigmoid()), lambda h, y, m: top_two(h.softmax(1))),
    (
        "zero-denominator",
        lambda h, y, m: (spectrum(h) / spectrum(y)).real,
        lambda h, y, m: (spectrum(h) / (spectrum(y).abs() + 1e-3)).real,
    ),
    ("zero-denominator", lambda h, y, m: h * (1 / (y.half() + 1e-6)), lambda h, y, m: h * (1 / (y.half() + 1e-4))),
    (
        "zero-denominator",
        lambda h, y, m: h[:, :4] / (blurred_variance(y)[:, 0] + 1e-8),
        lambda h, y, m: h[:, :4] / (blurred_variance(y)[:, 0] + 1e-4),
    ),
    ("negative-root", lambda h, y, m: h * (y - y.mean()).sqrt(), lambda h, y, m: h * (y - y.min()).sqrt()),
    (
        "negative-root",
        lambda h, y, m: linalg.eigvalsh(gram(h, 0)).sqrt(),
        lambda h, y, m: linalg.eigvalsh(gram(h, 1e-2)).sqrt(),
    ),
    ("infinite-gradient", lambda h, y, m: torch.hypot(h, y), lambda h, y, m: torch.hypot(h, y + 1e-3)),
    (
        "infinite-gradient",
        lambda h, y, m: linalg.eigh(gram(h, 1)).eigenvectors * EYE,
        lambda h, y, m: linalg.eigvalsh(gram(h, 1)),
    ),
    ("infinite-gradient", lambda h, y, m: (h[:, None] - y).square().sum(2).sqrt(), lambda h, y, m: torch.cdist(h, y)),
    ("infinite-gradient", lambda h, y, m: spectrum(h).angle(), lambda h, y, m: spectrum(h).abs()),
    (
        "inverse-domain",
        lambda h, y, m: h * torch.special.ndtri(y),
        lambda h, y, m: h * torch.special.ndtri(y.clamp(1e-4, 0.999)),
    ),
    ("inverse-domain", lambda h, y, m: h * (2 * y - 1).erfinv(), lambda h, y, m: h * (1.9 * y - 0.95).erfinv()),
    ("special-domain", lambda h, y, m: F.softplus(h).lgamma(), lambda h, y, m: (F.softplus(h) + 1e-3).lgamma()),
    ("special-domain", lambda h, y, m: h * y.digamma(), lambda h, y, m: h * (y + 0.5).digamma()),
    ("exp-overflow", lambda h, y, m: group_softmax(h, False), lambda h, y, m: group_softmax(h, True)),
    ("exp-overflow", lambda h, y, m: torch.exp((1 + 1j) * h).real, lambda h, y, m: torch.exp(1j * h - h.abs()).real),
    ("exp-overflow", lambda h, y, m: h.i0().log(), lambda h, y, m: torch.special.i0e(h).log() + h.abs()),
    ("exp-overflow", lambda h, y, m: h[:, :4].matrix_exp(), lambda h, y, m: (h[:, :4] - h[:, :4].T).matrix_exp()),
    (
        "overflow",
        lambda h, y, m: h * (300 * y.half()).square().sum(),
        lambda h, y, m: h * (300 * y.half()).float().square().sum(),
    ),
    (
        "constant-overflow",
        lambda h, y, m: (h.half() + m.half() * -1e9).softmax(1),
        lambda h, y, m: (h.half() + m.half() * -1e4).softmax(1),
    ),
    (
        "constant-overflow",
        lambda h, y, m: h.half().masked_fill(m, -1e9).sigmoid(),
        lambda h, y, m: h.half().masked_fill(m, -1e4).sigmoid(),
    ),
    (
        "masked-softmax",
        lambda h, y, m: torch.where(m, h, -INF).softmax(1),
        lambda h, y, m: torch.where(m, h, -INF).softmax(1).nan_to_num(),
    ),
    (
        "masked-softmax",
        lambda h, y, m: h.masked_fill(h < h.mean(), -INF).softmax(1),
        lambda h, y, m: h.masked_fill(h < h.kthvalue(3, 1, True).values, -INF).softmax(1),
    ),
    ("empty-mean", lambda h, y, m: h[m].mean(), lambda h, y, m: h[m].sum() / m.sum().clamp(min=1)),
    (
        "singular-matrix",
        lambda h, y, m: linalg.cholesky(gram(h, 1e-7)),
        lambda h, y, m: linalg.cholesky(gram(h, 1e-2)).diagonal().log(),
    ),
    ("singular-matrix", lambda h, y, m: gram(h, 0).inverse(), lambda h, y, m: gram(h, 1e-2).inverse()),
    ("singular-matrix", lambda h, y, m: linalg.solve(h[:, :4], y), lambda h, y, m: linalg.solve(gram(h, 0.1), y.T)),
    ("singular-matrix", lambda h, y, m: gram(h, 1e-8).slogdet()[1], lambda h, y, m: gram(h, 1e-2).logdet()),
    (
        "singular-matrix",
        lambda h, y, m: linalg.solve_triangular(h[:, :4].tril(), y, upper=False),
        lambda h, y, m: linalg.solve_triangular(
            h[:, :4].tril(-1) + torch.diag_embed(h[:, 4].abs() + 0.1), y, upper=False
        ),
    ),
    ("no-alignment", lambda h, y, m: ctc(h, 3), lambda h, y, m: ctc(h, 3, zero_infinity=True) + ctc(h, 2)),
    (
        "failed-check",
        lambda h, y, m: h * h.relu().add(y).multinomial(1),
        lambda h, y, m: h * distributions.Categorical(probs=h.softmax(1)).sample()[:, None],
    ),
    ("failed-check", lambda h, y, m: h * (7 % m.sum()), lambda h, y, m: h * (7 % (m.sum() + 1))),
    (
        "failed-check",
        lambda h, y, m: distributions.Beta(h.sigmoid(), 1.0, validate_args=True).rsample(),
        lambda h, y, m: distributions.Beta(F.softplus(h) + 1, 1.0).entropy(),
    ),
]
IDS = [f"{kind} {number}" for number, (kind, _, _) in enumerate(SPELLINGS)]

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


@pytest.mark.parametrize(("kind", "broken", "mended"), SPELLINGS, ids=IDS)
def test_the_fault_is_found_and_nothing_else(kind, broken, mended):
    report = analyze(broken, confirm=False)
    assert [(finding.kind, finding.file) for finding in alarms(report)] == [(kind, __file__)], report


@pytest.mark.parametrize(("kind", "broken", "mended"), SPELLINGS, ids=IDS)
def test_the_fix_passes(kind, broken, mended):
    report = analyze(mended)
    assert report.ok, report


@pytest.mark.parametrize("op", [torch.cumprod, torch.logcumsumexp])
def test_the_gradients_that_pytorch_is_trusted_with_are_finite(op):
    x = torch.tensor(
        [[0.5, 0.0, 0.25, 0.0], [1e-30, -1.0, 1e-30, 1.0], [-900.0, 900.0, 0.0, -900.0]], requires_grad=True
    )
    op(x, 1).sum().backward()
    assert x.grad.isfinite().all()
    assert analyze(lambda h, y, m: op(h.sigmoid() if op is torch.cumprod else h, 1)).ok
