"""Each relation tightens a range, and does not apply to what merely looks like it."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fxnan.ranges.floats import nearest, next_above
from tests.soundness import result_range, tightest, violations

INF = math.inf
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)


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
        (lambda x: ((x > 0).float() + torch.eye(4)).sum(1), 1, 8),
        (lambda x: x.masked_fill(CAUSAL, -INF).softmax(1), 0, 1),
        (lambda x: (x / 2 + torch.zeros(4, 4).masked_fill(CAUSAL, -INF)).softmax(1), 0, 1),
        (lambda x: x.masked_fill((x > 0) & ~torch.eye(4, dtype=torch.bool), -INF).softmax(1), 0, 1),
    ],
)
def test_the_relation_gives_the_tight_range(function, low, high):
    x = range_of(function)
    assert (x.low, x.high, x.is_finite) == (low, high, True)


def test_a_cosine_exceeds_one_only_by_rounding():
    assert 1 < range_of(lambda x: F.normalize(x) @ F.normalize(x).T).high < 1.0001


@pytest.mark.parametrize(
    ("function", "reachable"),
    [
        (lambda x: x * x.T, -1),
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


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: a / (b + 1e-3),
    lambda a, b: torch.maximum(a, b),
    lambda a, b: torch.minimum(a, b),
    lambda a, b: torch.where(a > 0, b, a),
    lambda a, b: torch.where(a <= b, a, 1.0),
    lambda a, b: a.masked_fill(b == 0, 2.0),
    lambda a, b: a.masked_fill(CAUSAL, -INF),
    lambda a, b: a.masked_fill(a.isnan(), 0.0),
    lambda a, b: a.T,
    lambda a, b: a.abs(),
    lambda a, b: a.relu(),
    lambda a, b: a.exp(),
    lambda a, b: a.log(),
    lambda a, b: a.sqrt(),
    lambda a, b: a.clamp(min=0.25),
    lambda a, b: a.softmax(1),
    lambda a, b: a.amax(1, keepdim=True).expand(4, 4),
    lambda a, b: a.amin(1).expand(4, 4),
    lambda a, b: a.sum(0, keepdim=True).expand(4, 4),
    lambda a, b: torch.cat([a, b])[2:6],
]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    program=st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 4), st.integers(1, 4)), min_size=2, max_size=8),
    values=st.lists(st.sampled_from([0.0, 1.0, -1.0, 0.3, 2.5, -7.0]), min_size=1, max_size=4),
)
def test_random_programs_stay_inside_their_ranges(program, values):
    def run(*args):
        made = list(args)
        for step, first, second in program:
            made.append(step(made[-min(first, len(made))], made[-min(second, len(made))]))
        return made[-1]

    picks = torch.randint(len(values), (2, 4, 4), generator=torch.Generator().manual_seed(len(program)))
    args = tuple(each.clone().requires_grad_() for each in torch.tensor(values)[picks])
    assert not violations(run, args, tightest(args))
