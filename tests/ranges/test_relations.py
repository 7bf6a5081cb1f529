"""Each relation tightens a range, and does not apply to what merely looks like it."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st

from fxnan.ranges.floats import nearest, next_above
from tests.soundness import result_range

INF = math.inf
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)


def group_peak(x, groups):
    return torch.zeros_like(x).scatter_reduce(0, groups[:, None].expand(4, 4), x, "amax", include_self=False)


def range_of(function):
    return result_range(function, torch.rand(4, 4), x=(-100, 100))


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (lambda x: x * x, 0, 1e4),
        (lambda x: x.flatten() * x.double().view(16), 0, 1e4),
        (lambda x: x.T[1] * x[:, 1], 0, 1e4),
        (lambda x: x - x.amax(1, keepdim=True), -200, 0),
        (lambda x: x - x.max(1).values[:, None], -200, 0),
        (lambda x: x - x.amin(0), 0, 200),
        (lambda x: x.view(4, 2, 2) - x.amin(1).view(4, 1, 1), 0, 200),
        (lambda x: x.max() - x.min(), 0, 200),
        (lambda x: torch.sub(*x.aminmax(dim=1)), -200, 0),
        (lambda x: (x - x.amax(1, keepdim=True)).exp().sum(1), 1, 4),
        (lambda x: ((x - x.amax(1, keepdim=True)) / 0.1).exp().sum(1), 1, 4),
        (lambda x: x.relu() / (x.relu().sum() + 1e-6), 0, 1),
        (lambda x: x / x.abs().amax().clamp_min(1e-6), -1, 1),
        (lambda x: (x - x.min()) / (x.max() - x.min() + 1e-6), 0, 1),
        (lambda x: torch.where(x > 1, x, 1.0), 1, 100),
        (lambda x: torch.where((x >= 1) & (x <= 4), x.sqrt(), 1.0), 1, 2),
        (lambda x: x.masked_fill(x.abs() > 2, 0), -2, 2),
        (lambda x: torch.cat([x, x.sigmoid()], 1)[:, 4:], 0, 1),
        (lambda x: x.masked_fill(CAUSAL, -INF).softmax(1), 0, 1),
        (lambda x: (x / 2 + torch.zeros(4, 4).masked_fill(CAUSAL, -INF)).softmax(1), 0, 1),
        (lambda x: x.masked_fill((x > 0) & ~torch.eye(4, dtype=torch.bool), -INF).softmax(1), 0, 1),
        (lambda x: 0.5 * x * x, 0, 5e3),
        (lambda x: x[:, 1:3] * x.T[1:3].T, 0, 1e4),
        (lambda x: x[x > 2], 2.000000238418579, 100),
        (lambda x: x.abs() + (x == 0), 1.401298464324817e-45, 100),
        (lambda x: (x.abs() + 1) * (x.T > 0) + (1 - (x.T > 0).float()), 1, 101),
        (lambda x: x - x.cummax(1).values, -200, 0),
        (lambda x: x - torch.stack([x, x.T]).amax(0), -200, 0),
        (lambda x: (c := x.abs().cumsum(1))[:, -1:] - c, 0, 400),
        (lambda x: x.masked_fill(x < x.topk(2).values[:, -1:], -INF).softmax(1), 0, 1),
        (lambda x: torch.full_like(x, -INF).scatter(1, x.topk(2).indices, x.topk(2).values).softmax(1), 0, 1),
        (lambda x: x.masked_fill(x > 0, -INF).softmax(1).masked_fill(x > 0, 0), 0, 1),
        (lambda x: (x == x.amax(1, keepdim=True)).sum(1), 1, 4),
        (lambda x: x - group_peak(x, x.argmax(1))[x.argmax(1)], -200, 0),
    ],
)
def test_the_relation_gives_the_tight_range(function, low, high):
    x = range_of(function)
    assert (x.low, x.high, x.is_finite) == (low, high, True)


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (lambda x: x.softmax(1).sum(1), 1, 1),
        (lambda x: ((x > 0).float() + torch.eye(4)).sum(1), 1, 5),
        (lambda x: x.softmax(1) @ x, -100, 100),
        (lambda x: (x.softmax(0) * (x.abs() + 1)).sum(0), 1, 101),
        (lambda x: ((x / 100) ** 2).mean(1) - (x / 100).mean(1) ** 2, 0, 1),
        (lambda x: x @ torch.tensor([[1.0], [-0.5], [0.0], [0.0]]), -150, 150),
    ],
)
def test_the_relation_is_tight_but_for_rounding(function, low, high):
    x = range_of(function)
    assert x.low <= low and x.high >= high
    assert (x.low, x.high) == pytest.approx((low, high), rel=1e-4, abs=1e-4)


def test_a_cosine_exceeds_one_only_by_rounding():
    assert 1 < range_of(lambda x: F.normalize(x) @ F.normalize(x).T).high < 1.0001


@pytest.mark.parametrize(
    ("function", "reachable"),
    [
        (lambda x: x * x.T, -1),
        (lambda x: x.abs() / (x - x), INF),
        (lambda x: x.T.sigmoid() * x.clamp(max=0) - x.clamp(max=0), 100),
        (lambda x: x[0] * x[1], -1),
        (lambda x: x[:2] * x[2:], -1),
        (lambda x: x.view(2, 8).T.flatten() * x.flatten(), -1),
        (lambda x: torch.randn_like(x) * torch.randn_like(x), -1),
        (lambda x: x - x.amax(1), 1),
        (lambda x: x.amax(1)[0] - x.amin(1)[1], -1),
        (lambda x: x - x.half().amax(), 1e-3),
        (lambda x: (x - x.amax(0, keepdim=True)).exp().sum(1), 0),
        (lambda x: (x - x.max()).exp().sum(1), 0),
        (lambda x: x.abs() / (x.sum().abs() + 1), 2),
        (lambda x: F.normalize(x, dim=0) @ F.normalize(x, dim=0).T, 3),
        (lambda x: torch.where(x.T > 1, x, 1.0), -1),
        (lambda x: torch.where((x > 1) | (x.T > 1), x, 1.0), -1),
        (lambda x: torch.where(x.log() < 0, 0.0, x.log()), math.nan),
        (lambda x: x.masked_fill(CAUSAL | torch.eye(4, dtype=torch.bool), -INF).softmax(1), math.nan),
        (lambda x: x.masked_fill(torch.arange(4) > 1, -INF).softmax(0), math.nan),
        (lambda x: x[:, :2] * x[:, 1:3], -1),
        (lambda x: x[x.T > 2], -1),
        (lambda x: (9 * x.half() * (x.T > 0)).square().masked_fill(x.T <= 0, 0), INF),
        (lambda x: x.reciprocal().std(1), 1e21),
        (lambda x: x.abs() + (x.T == 0), 0),
        (lambda x: (c := x.cumsum(1))[:, -1:] - c, -1),
        (lambda x: (c := x.abs().cumsum(1))[:, 2:3] - c, -1),
        (lambda x: x - group_peak(x, x.argmax(1))[x.argmin(1)], 1),
        (lambda x: x.softmax(1).sum(0), 3),
        (lambda x: x.softmax(1)[:, 1:].sum(1), 0),
        (lambda x: x.softmax(1).topk(2, largest=False).values.sum(1), 0),
        (lambda x: x.softmax(0) @ x, 300),
        (lambda x: (x * x).mean(1) - x.mean(0) ** 2, -1000),
        (lambda x: x.masked_fill(x <= x.topk(2).values[:, -1:], -INF).softmax(1), math.nan),
        (lambda x: x.masked_fill(x < x.topk(2).values[:, -1:], -INF).softmax(0), math.nan),
        (lambda x: x.masked_fill(x < x.amax(1), -INF).softmax(1), math.nan),
        (lambda x: x.masked_fill(x > 0, -INF).softmax(1).masked_fill(x.T > 0, 0), math.nan),
        (lambda x: (x[:, :3] == x.amax(1, keepdim=True)).sum(1), 0),
    ],
)
def test_a_lookalike_keeps_what_it_can_reach(function, reachable):
    assert range_of(function).holds(reachable)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@settings(derandomize=True, deadline=None, database=None)
@given(number=st.floats(width=32, allow_nan=False))
def test_rounding_agrees_with_pytorch(dtype, number):
    rounded = torch.tensor(number).to(dtype)
    assert nearest(number, dtype) == rounded.item()
    if rounded.abs() < torch.finfo(dtype).max:
        assert next_above(rounded.item(), dtype) == rounded.nextafter(torch.tensor(INF, dtype=dtype)).item()
