"""A flag must not make Inductor store a 16-bit value that the plain graph keeps in float32."""

import pytest
import torch

import fxnan
from tests.kernels.programs import results
from tests.runtime.common import assert_same


def with_many_operands(p, q, r, s, t):
    return ((p * q * r + s) / t).softmax(0).sum(1)


def with_columns(p, q, r, s, t):
    powers = (p.pow(q.sigmoid()) * r * s.mean(0)).pow(t.sigmoid()).rsqrt()
    ratios = powers / t
    return (ratios * q + powers / ratios).square().mean()


@pytest.mark.parametrize("function", [with_many_operands, with_columns])
def test_flags_change_no_rounding(function):
    """A flag could make Inductor store the value that it reads, or keep apart two kernels that it would have fused."""
    inputs = [(torch.rand(16, 70) + 0.5).bfloat16() for _ in range(5)]
    plain, own = (
        results(torch.compile(function, backend=backend), [x.to("sim").requires_grad_() for x in inputs])
        for backend in ("inductor", fxnan.Guard())
    )
    assert_same(own, plain)
