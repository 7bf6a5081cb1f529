"""Every real result lies inside its range, bad operands included; and healthy ops raise no alarm."""

import math

import pytest
import torch

import fxnan
from tests.ranges.ops import HAZARDOUS, HEALTHY, OTHERS
from tests.soundness import check

OPS = HEALTHY | HAZARDOUS | OTHERS
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def samples(dtype):
    """Pairs of operands: narrow and wide, of one sign and both, constant, and on the edges of domains."""
    generator = torch.Generator().manual_seed(0)
    limits = torch.finfo(dtype)

    def uniform(low, high):
        return low + (high - low) * torch.rand(4, 6, generator=generator, dtype=torch.float64)

    def among(*values):
        return torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), (4, 6), generator=generator)]

    pool = [
        *(uniform(*ends) for ends in ((-1, 1), (0.1, 0.9), (1, 3), (-7, -2), (-120, 120), (1e-4, 1e-3))),
        *(among(value) for value in (0.0, 1.0, 0.3, -17.3)),
        among(0.0, 1.0, -1.0, -0.0),
        among(0.0, 0.5, 1 - limits.eps / 2, limits.smallest_normal),
        among(limits.smallest_normal, limits.smallest_normal**0.55, limits.smallest_normal * limits.eps),
        among(-math.inf, 0.0, 2.0),
        among(math.inf, -1.0, 0.5),
    ]
    pairs = [*zip(pool, pool[4:] + pool[:4], strict=True), *((x, x) for x in pool[::4])]
    for pair in pairs:
        yield tuple(x.to(dtype).clone().requires_grad_() for x in pair)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_real_results_lie_inside_their_ranges(name, dtype, long):
    """In the quick run each dtype takes a different quarter of the samples."""
    chosen = list(samples(dtype))[slice(None) if long else slice(DTYPES.index(dtype), None, len(DTYPES))]
    outcomes = [check(OPS[name], args) for args in chosen]
    found = [line for outcome in outcomes for line in outcome.violations]
    assert not found, "\n".join(found)
    assert not any(outcome.without_rule for outcome in outcomes)
    assert not all(outcome.error for outcome in outcomes), outcomes[0].error


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_ops_are_proved_safe(name):
    args = tuple(torch.randn(4, 6).clamp(-3, 3).requires_grad_() for _ in range(2))
    report = fxnan.analyze(HEALTHY[name], args)
    assert report.ok, report
