"""The guard's kernels compile for an H100. `benchmarks.registers` compiles those of whole models."""

import pytest
import torch

import fxnan
from tests.kernels.programs import PROGRAMS
from tests.rigs.generated import generated
from tests.rigs.sm90 import kernels_of, usages_of


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(PROGRAMS, ["float32", "float16", "bfloat16", "float16", "bfloat16"], strict=True))
)
def test_each_kind_of_flag_compiles_and_has_a_block_size_without_a_spill(name, dtype):
    def build():
        x, scale = (torch.empty(4096, 70, dtype=getattr(torch, dtype), requires_grad=True) for _ in range(2))
        return PROGRAMS[name].function, (x, scale)

    sources = [source for source in kernels_of(generated(fxnan.Guard(), build)).values() if "'*u8'" in source]
    assert sources
    for source in sources:
        assert any(usage.registers and not usage.spilled for usage in usages_of(source)), usages_of(source)
