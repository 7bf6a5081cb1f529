"""Safe code in many spellings is proved safe, and a small edit that makes it unsafe is still found."""

import itertools
import math
from decimal import Decimal

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st

import fxnan
from fxnan.ranges.relations.linear import Box, Linear
from tests.lines import alarms
from tests.soundness import violations

pytestmark = pytest.mark.filterwarnings("ignore")
BOXES = fxnan.Boxes(0, 100, min_size=1)
RANGES = {"x": (-100, 100), "y": (-100, 100), "s": (0, 1), "t": (0, 1), "m": fxnan.Mask(), "a": BOXES, "b": BOXES}

# Each entry has the safe code, a part of it, and what to write there to make it unsafe.
CASES = [
    ("r = (0.999 * x / (E('ij,ij->i', x, x)[:, None] + 1e-8).sqrt()).acos()", "0.999 * x", "0.999 * y"),
    ("r = (x * ((x * x) @ ones(5, 1) + 1e-8).rsqrt() * 0.999).acos()", "(x * (", "(y * ("),
    ("r = (x * (x.pow(2).sum(1, True) + 1e-8).pow(-0.5) * 0.999).acos()", "(x * (", "(y * ("),
    ("r = (x * (1 / (x.norm(dim=1, keepdim=True) + 1e-6)) * 0.999).acos()", "(x * (", "(y * ("),
    ("p = s / (s @ ones(5, 1) + 1e-6); r = (1.001 - p).log()", "(s @", "(t @"),
    ("p = s / (s.mean(1, True) * 5 + 1e-6); r = (1.001 - p).log()", "* 5", "* 4"),
    ("r = ((x - x.amax(1, True)).exp() @ ones(5)).log()", "x.amax", "y.amax"),
    ("r = (-(x.amax(1, True) - x)).exp().sum(1).log()", "x.amax", "y.amax"),
    ("r = (x.amin(1, True) - x).exp().sum(1).log()", "x.amin", "y.amin"),
    ("r = (x - x.max(1, True).values.detach()).exp().mean(1).log()", "x.max", "y.max"),
    ("r = (x - x.sort(1).values[:, -1:]).exp().sum(1).log()", "-1:", ":1"),
    ("r = (x - x.topk(1, 1).values).exp().sum(1).log()", "x.topk", "y.topk"),
    ("v = (-x).clamp(min=0); r = x - x * s + v + ((-v).exp() + (-x - v).exp()).log()", "(-x).clamp", "(-y).clamp"),
    ("v = x.relu(); r = v + ((x - v).exp() + (-v).exp()).log()", "x.relu", "y.relu"),
    ("r = (x - 2 * x.relu()).exp().log1p()", "x.relu", "y.relu"),
    ("r = ((x + x.abs()) / 2 + 1e-6).sqrt()", "x.abs", "y.abs"),
    ("r = (x * (x > 0) + 1e-6).log()", "(x > 0)", "(y > 0)"),
    ("r = (x - torch.where(x > 0, x, 0.0)).exp()", "x > 0", "y > 0"),
    ("r = (x * x.sign() + 1e-6).log()", "x.sign", "y.sign"),
    ("r = (torch.maximum(x, -x) + 1e-6).log()", "-x", "-y"),
    ("r = (x.relu() + (-x).relu() - x + 1e-3).log()", "(-x).relu()", "(-y).relu() - 1"),
    ("v = y + (x - y).relu(); r = (x - v).exp() + (y - v).exp()", "(x - y).relu()", "(s - y).relu()"),
    ("r = (x * x.sigmoid() + 1).log()", "x.sigmoid", "y.sigmoid"),
    ("r = (x * x.tanh() + 1e-6).sqrt()", "x.tanh", "y.tanh"),
    ("r = (x / (1 + x.abs()) * 0.999).atanh()", "x.abs", "y.abs"),
    ("r = (x / (1 + x * x).sqrt() * 0.999).acos()", "x * x", "y * y"),
    ("e = (x / 10).exp(); r = (1.001 - e / (1 + e)).log()", "(1 + e)", "(1 + s)"),
    ("p = (x / 10).exp(); q = (-x / 10).exp(); r = ((p - q) / (p + q) * 0.999).acos()", "(p + q)", "(p + s)"),
    ("r = (0.5 * x * (1 + (x / 1.41421).erf()) + 0.5).log()", "(x / 1.4", "(y / 1.4"),
    ("r = (x / (x * x + y * y + 1e-8).sqrt() * 0.999).acos()", "x * x", "s * s"),
    ("d = x.abs(); q = d.clamp(max=1.0); r = (0.5 * q * q + (d - q) + 1e-6).sqrt()", "(d - q)", "(s - q)"),
    ("r = (E('ij,ij->i', s, s) / 5 - (E('ij->i', s) / 5) ** 2 + 1e-4).sqrt()", "s, s", "s, t"),
    ("w = ones(5, 1) / 5; r = ((s * s) @ w - (s @ w) ** 2 + 1e-4).sqrt()", "(s @ w)", "(t @ w)"),
    ("r = (1e-4 - s.mean(1) ** 2 + (s * s).mean(1)).sqrt()", "s.mean", "t.mean"),
    ("r = ((s * s).sum(1) - s.sum(1) ** 2 / 5 + 1e-3).sqrt()", "/ 5", "/ 4"),
    ("r = ((s * s).sum(1)[:, None] + (t * t).sum(1)[None] - 2 * s @ t.T + 1e-3).sqrt()", "2 * s", "3 * s"),
    ("r = (s * s - 2 * s * t + t * t + 1e-4).sqrt()", "2 * s", "3 * s"),
    ("r = ((x * s * x).sum(1) + 1e-6).sqrt()", "s * x", "s * y"),
    ("r = (E('ij,ij,ij->i', x, s, x) + 1e-6).sqrt()", "s, x", "s, y"),
    ("c = (x * y).sum(1) / (x.norm(dim=1) * y.norm(dim=1) + 1e-6); r = (0.999 * c).acos()", "y.norm", "s.norm"),
    (
        "c = (x * y).sum(1) / ((x * x).sum(1) * (y * y).sum(1) + 1e-6).sqrt(); r = (0.999 * c).acos()",
        "(y * y)",
        "(s * s)",
    ),
    ("c = (F.normalize(x) * F.normalize(y)).sum(1); r = (2.001 - 2 * c).sqrt()", "F.normalize(y)", "y.tanh()"),
    ("c = E('id,jd->ij', F.normalize(x), F.normalize(y)); r = (c / 0.07).exp().sum(1).log()", "F.normalize(y)", "y"),
    (
        "e = (x - x.amax(1, True)).exp(); p = e / e.sum(1, True); r = (1.01 - (p * s).sum(1)).log()",
        "e.sum(1, True)",
        "e.amax(1, True)",
    ),
    ("e = (x - x.amax(1, True)).exp(); p = e / e.sum(1, True); r = (p @ (s.T + 0.1)).log()", "s.T + 0.1", "s.T"),
    ("p = x.log_softmax(1).exp(); r = (1.01 - (p * s).sum(1)).log()", "log_softmax(1)", "log_softmax(0)"),
    ("r = (1.01 - E('ij,ij->i', s, x.softmax(1))).log()", "softmax(1)", "softmax(0)"),
    ("r = (1.01 - s @ x.T.softmax(0)).log()", "softmax(0)", "softmax(1)"),
    ("r = (x * m).sum(1) / (m.float() @ ones(5))", "m.float()", "(~m).float()"),
    ("r = (x * m).sum(1) / (5 - (~m).sum(1))", "(~m)", "(m)"),
    ("r = (1.01 - (s * m).sum(1) / m.sum(1)).log()", "(s * m)", "(s)"),
    ("r = (1.01 - (s * t).sum(1) / (t.sum(1) + 1e-6)).log()", "t.sum", "(t * t).sum"),
    ("i = (s * t).sum(1); r = i / (s.sum(1) - i + t.sum(1) + 1e-6)", "t.sum(1) +", "-t.sum(1) +"),
    ("i = E('ij,ij->i', s, t); r = i / (s.sum(1) + t.sum(1) - i + 1e-6)", "s.sum(1) + t.sum(1)", "s.sum(1) / 2"),
    ("r = 1 / ((s + t - s * t).sum(1) + 1e-6)", "- s * t", "- 3 * s * t"),
    ("d = (2 * (s * t).sum() + 1) / (s.sum() + t.sum() + 1); r = (1.001 - d).sqrt()", "(2 *", "(3 *"),
    ("d = 2 * (s * t).sum(1) / ((s * s).sum(1) + (t * t).sum(1) + 1e-3); r = (1.01 - d).sqrt()", "2 * (", "3 * ("),
    (
        "tp = (s * t).sum(1); r = tp / (tp + 0.3 * (s.sum(1) - tp) + 0.7 * (t.sum(1) - tp) + 1e-6)",
        "t.sum(1) - tp",
        "t.sum(1) - 4 * tp",
    ),
    (
        "i = (torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])).relu().prod(1); "
        "r = i / ((a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - i)",
        "- i)",
        "- 2 * i)",
    ),
    ("c = (a[:, :2] + a[:, 2:]) / 2; r = (a[:, 2:] - c).log()", "(a[:, :2] +", "(b[:, :2] +"),
    ("x1, y1, x2, y2 = a.unbind(1); r = ((1 + x2 - x1) / (-y1 + y2)).log()", "-y1", "-x1"),
    ("r = F.binary_cross_entropy((1 - t) * x.sigmoid() + s * t, t.detach().round())", "s * t", "s * s"),
    ("r = (s - s * t + t * 0.5 + 1e-3).log()", "s * t", "s * t * 2"),
    ("r = (1.001 - (s + t - s * t)).log()", "- s * t", "- s * s"),
    ("lo = x.amin(1, True); hi = x.amax(1, True); r = (1.001 - (x - lo) / (1e-3 + hi - lo)).log()", "x.amax", "y.amax"),
    (
        "lo = x.amin(1, True); r = (x - lo) / ((x - lo).amax(1, True) + 1e-6); r = (1.001 - r).sqrt()",
        "(x - lo).amax",
        "(y - lo).amax",
    ),
    ("r = (x.amax(1) - x.mean(1) + 1e-2).sqrt()", "x.mean", "y.mean"),
    ("r = torch.where(x > y, x - y, 1.0).log()", "x > y", "x > s"),
    ("r = (x.clamp(-1, 1) * x + 1e-6).sqrt()", "x.clamp", "y.clamp"),
    ("c = s.cumsum(1); r = (1.001 - c / (s.sum(1, True) + 1e-6)).log()", "s.sum", "t.sum"),
    ("r = (s.sum(1, True) - s + 1e-6).log()", "- s +", "- t +"),
    ("d = x - x.mean(1, True); r = (d / (d.pow(2).mean(1, True) + 1e-5).sqrt()).exp()", "d.pow", "y.pow"),
    ("z = x / 20; r = (z.exp() - z - 1 + 0.5).sqrt()", "z.exp", "(y / 20).exp"),
    ("g = E('ni,nj->ij', s, s) + 0.1 * torch.eye(5); r = torch.linalg.cholesky(g)", "s, s", "s, t"),
    (
        "g = (s[:, :, None] * s[:, None, :]).sum(0) + 0.1 * torch.eye(5); r = torch.linalg.cholesky(g)",
        "s[:, None, :]",
        "t[:, None, :]",
    ),
    (
        "r = ((x @ x.T).diagonal() + 1e-6).sqrt() + ((x @ x.T).trace() + 1e-6).sqrt()",
        "(x @ x.T).diag",
        "(x @ y.T).diag",
    ),
    (
        "n = (x.unsqueeze(1) @ x.unsqueeze(2)).squeeze(2); r = (0.99 * x * (n + 1e-6).rsqrt()).asin()",
        "0.99 * x",
        "0.99 * y",
    ),
    (
        "i = torch.minimum(s, t).sum(1); r = i / (1e-6 + t.sum(1) - i + s.sum(1))",
        "t.sum(1) - i + s.sum(1)",
        "t.sum(1) - 2 * i",
    ),
    (
        "e = (-x.abs()).exp(); r = torch.where(x >= 0, 1 / (1 + e), e / (1 + e)).add(1e-6).log()",
        ".add(1e-6)",
        ".add(-1e-6)",
    ),
    ("r = (torch.maximum(x, y) - torch.minimum(y, x) + 1e-6).log()", "minimum(y, x)", "minimum(s, t)"),
    ("r = (-(x.abs() - x.abs().amax(1, True)) + 1e-6).sqrt()", "x.abs().amax", "y.abs().amax"),
    ("w = s / (1e-6 + s.sum(1, True)); r = (1.01 - w @ t.T).log()", "s.sum(1, True)", "s.amax(1, True)"),
    ("d = x[:, None] - y[None]; r = (E('ijk,ijk->ij', d, d) + 1e-8).sqrt()", "d, d", "d, -d"),
    ("v = -torch.minimum(-x, -y); r = ((x - v).exp() + (y - v).exp()).log()", "minimum(-x, -y)", "minimum(-x, -s)"),
    ("r = (x.clamp(max=0).exp() - 1 + x.clamp(min=0) + 1.001).log()", "1.001", "0.999"),
    (
        "r = (t * s + (1 - s) * (1 - t) + 1e-4).log() + (1.0001 - t * s - (1 - s) * (1 - t)).log()",
        "(1 - t) + 1e-4",
        "(0.5 - t) + 1e-4",
    ),
    ("c = m.float(); r = (x * c).sum(1) / torch.mv(c, ones(5))", "c = m.float()", "c = (x > 0).float()"),
    ("p = (x - x.logsumexp(1, True)).exp(); r = (1.001 - p).log()", "x.logsumexp", "y.logsumexp"),
    ("r = F.linear(s, t).div(s.sum(1, True) + 1e-6).neg().add(1.01).log()", "s.sum", "(s * s).sum"),
    (
        "r = (torch.sub(x.abs(), x, alpha=1) + 1e-6).sqrt() + (torch.add(x.abs(), x, alpha=-1) + 1e-6).sqrt()",
        "add(x.abs(), x",
        "add(x.abs(), y",
    ),
]


def function_of(code):
    def function(x, y, s, t, m, a, b):
        names = {"torch": torch, "F": F, "E": torch.einsum, "ones": torch.ones}
        names |= {"x": x, "y": y, "s": s, "t": t, "m": m, "a": a, "b": b}
        exec(code, names)
        return names["r"].sum()

    return function


def drawn(seed):
    """Most values lie at an end of their range."""
    generator = torch.Generator().manual_seed(seed)
    ends = (torch.rand(4, 6, 5, generator=generator) * 3 - 1).clamp(0, 1)
    mask = (torch.rand(6, 5, generator=generator) > 0.5).index_fill(1, torch.tensor(0), True)
    corners, sides = torch.rand(2, 2, 6, 2, generator=generator)
    boxes = torch.cat([50 * corners, 50 * corners + 2 + 40 * sides], 2)
    x, y, s, t, a, b = (each.clone().requires_grad_() for each in (*(200 * ends[:2] - 100), *ends[2:], *boxes))
    return x, y, s, t, mask, a, b


@pytest.mark.parametrize(("safe", "part", "unsafe"), CASES, ids=range(len(CASES)))
def test_the_safe_code_is_proved_and_its_twin_is_not(safe, part, unsafe, long):
    for code in (safe, safe.replace(part, unsafe)):
        report = fxnan.analyze(function_of(code), drawn(0), ranges=RANGES, confirm=False)
        assert bool(alarms(report)) == (code != safe), code
    for seed in range(8 if long else 1):
        assert not violations(function_of(safe), drawn(seed), RANGES)


def centredness(boxes, margin):
    """Each point takes the smallest box that holds it, as in an anchor-free detector. The others are dropped last."""
    points = torch.arange(0.0, 100, 8)
    matches, owners = [], []
    for own in boxes:
        reach = torch.stack([points[:, None] - own[:, 0], own[:, 2] - points[:, None]], 2)
        score, owner = ((reach.min(2).values > margin) * (1e3 - (own[:, 2] - own[:, 0]))).max(1)
        owner[score < 1e-3] = -1
        matches.append(own[owner.clamp(min=0)])
        owners.append(owner)
    matched, centres = torch.stack(matches), torch.stack([points, points])
    sides = torch.stack([centres - matched[..., 0], matched[..., 2] - centres], -1) / 8
    return (sides.min(-1).values / sides.max(-1).values).sqrt()[torch.stack(owners) >= 0]


@pytest.mark.parametrize(("margin", "is_safe"), [(0, True), (-5, False)])
def test_a_selection_drops_the_nan_of_the_points_that_matched_nothing(margin, is_safe):
    def loss(a, b):
        return centredness((a, b), margin).sum()

    boxes, ranges = tuple(each.detach() for each in drawn(0)[-2:]), {"a": BOXES, "b": BOXES}
    assert bool(alarms(fxnan.analyze(loss, boxes, ranges=ranges, confirm=False))) != is_safe
    assert not violations(loss, boxes, ranges)


NUMBERS = st.integers(-4, 4).map(Decimal)
MONOMIALS = st.lists(st.integers(0, 2), max_size=3).map(lambda atoms: tuple(sorted(atoms)))


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(MONOMIALS, NUMBERS), max_size=6), st.lists(st.tuples(NUMBERS, NUMBERS), min_size=3, max_size=3)
)
def test_no_point_of_a_box_is_below_the_bound_of_a_form(terms, ends):
    form, box = Linear.of(terms), Box({(atom,): tuple(sorted(pair)) for atom, pair in enumerate(ends)})
    bound = box.least(form)
    for point in itertools.product(*(range(int(min(pair)), int(max(pair)) + 1) for pair in ends)):
        assert bound <= sum(factor * math.prod(point[atom] for atom in monomial) for monomial, factor in form.items())


def test_a_polynomial_of_huge_degree_is_given_up_on_and_still_bounded():
    def iterated(x):
        y = x
        for _ in range(3):
            y = 1.5 * y - 0.5 * y * y * y * y * y + 0.1 * (y * x - x * x * y)
        return (y - x).sqrt()

    x = torch.tensor([0.25, 0.5])
    assert alarms(fxnan.analyze(iterated, x, ranges={"x": (0, 1)}, confirm=False))
    assert not violations(iterated, (x,), {"x": (0, 1)})


@pytest.mark.parametrize(("whole", "is_safe"), [(1, True), (1.01, False)])
def test_a_bound_is_carried_through_a_long_chain_of_blends(whole, is_safe):
    def composed(layers, alphas):
        image = layers[0]
        for layer, alpha in zip(layers, alphas, strict=True):
            image = alpha * layer + (whole - alpha) * image
        return F.binary_cross_entropy(image, torch.ones(3))

    example, ranges = (torch.rand(12, 3) / 2, torch.rand(12, 3)), {"layers": (0, 1), "alphas": (0, 1)}
    assert bool(alarms(fxnan.analyze(composed, example, ranges=ranges, confirm=False))) != is_safe
