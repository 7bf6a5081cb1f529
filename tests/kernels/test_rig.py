"""The rig shows the faults of a kernel that a GPU would let pass, and computes what a GPU's instructions do."""

import math

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime.errors import InterpreterError

from tests.rigs.interpreter import launch


@triton.jit
def copy(source, target, loaded, stored, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(target + places, tl.load(source + places, places < loaded).to(tl.float32), places < stored)


@triton.jit
def largest(source, target, BLOCK: tl.constexpr):
    tl.store(target, triton_helpers.max2(tl.load(source + tl.arange(0, BLOCK)), 0))


@pytest.mark.parametrize(("loaded", "stored"), [(4, 3), (3, 4)])
def test_a_kernel_may_not_reach_past_a_tensor(loaded, stored):
    with pytest.raises(InterpreterError, match="outside its tensors"):
        launch(copy, (1,), [torch.ones(8)[:3], torch.ones(8)[:3], loaded, stored], {"BLOCK": 4})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_what_a_mask_leaves_out_is_nan(dtype):
    target = torch.zeros(4)
    assert launch(copy, (1,), [torch.ones(3, dtype=dtype), target, 3, 4], {"BLOCK": 4})
    assert target.isnan().tolist() == [False, False, False, True]


def test_bfloat16_rounds_to_even_and_overflows():
    source, target = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -1.999]), torch.zeros(4, dtype=torch.bfloat16)
    assert not launch(copy, (1,), [source, target, 4, 4], {"BLOCK": 4})
    assert target.tolist() == [1, 1 + 2**-6, math.inf, -2]


@pytest.mark.parametrize("value", [2, math.nan])
def test_a_reduction_takes_in_every_element(value):
    for position in range(8):
        source, target = torch.ones(8), torch.zeros(())
        source[position] = value
        launch(largest, (1,), [source, target], {"BLOCK": 8})
        torch.testing.assert_close(target, source[position], equal_nan=True)
