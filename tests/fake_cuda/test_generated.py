"""The guard's cost in the CUDA code that Inductor generates. `benchmarks.generated_code` reads whole models."""

import pytest
import torch

import fxnan
from benchmarks.generated_code import MOST_LAUNCHES, MOST_MEMORY, allocated, graphs_of, launches
from tests.rigs.generated import inductor


@pytest.mark.parametrize("job", ["logits", "llama"])
def test_no_copy_and_few_kernels(job):
    pairs = zip(*(graphs_of(job, torch.bfloat16, False, each) for each in (inductor, fxnan.Guard())), strict=True)
    for plain, guarded in pairs:
        assert allocated(guarded) <= MOST_MEMORY * allocated(plain)
        assert launches(guarded) <= launches(plain) + MOST_LAUNCHES
        assert "torch.uint8" in guarded.source and "cpp_fused" not in guarded.source and ".item()" not in guarded.source
