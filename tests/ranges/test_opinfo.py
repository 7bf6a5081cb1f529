"""On PyTorch's samples and on edge values, every real result lies inside its range, and every op has a rule."""

import zlib

import pytest
import torch

from fxnan._torch.ops import decomposition, find_op, is_composite, qualified_name
from fxnan.ranges.registry import COMPLEX, RULES, has_rule
from tests.ranges.opinfo import OPS, calls, edge_sets, on_edges
from tests.soundness import check

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.complex64]
IN_SOME_RELEASES = ["cholesky", "hash_tensor", "linalg_matrix_sqrth", "linalg_polar"]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", OPS)
def test_real_results_lie_inside_their_ranges(name, long):
    """The quick run takes float32 and one more dtype, and the long one takes all, with more samples."""
    op, seed = OPS[name], zlib.crc32(name.encode())
    generator = torch.Generator().manual_seed(seed)
    first, *others = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")] or pytest.skip("not on the CPU")
    found, unruled, errors = [], set(), []
    for dtype in [first, *(others if long or not others else [others[seed % len(others)]])]:
        for number, (function, args) in enumerate(calls(op, dtype, 6 if long else 1 + (dtype == first))):
            edges = edge_sets(op, dtype) if dtype.is_floating_point else []
            edges = edges[(seed + number) % 2 :: 2] if long else edges[(seed + number) % 4 :: 4]
            for values in [None, *edges]:
                outcome = check(function, args if values is None else on_edges(args, values, generator))
                errors.append(outcome.error)
                found += [f"{dtype}, {values or 'as sampled'}: {line}" for line in outcome.violations]
                unruled |= {qualified_name(n.target) for n in outcome.without_rule if not dtype.is_complex}
    assert not found, "\n".join(found[:3])
    assert not unruled
    assert None in errors, f"no sample ran to its end: {errors[:1]}"


def test_every_core_op_has_a_rule_or_a_decomposition():
    names = [name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    ops = [getattr(getattr(torch.ops.aten, name, None), overload or "default", None) for name, _, overload in names]
    core = [op for op in ops if op is not None and torch.Tag.core in op.tags]
    assert len(core) > 150
    assert [op for op in core if not (has_rule(op) or is_composite(op) or decomposition(op))] == []


def test_every_rule_names_an_op():
    """A misspelt name would leave its op without the rule."""
    import torch._inductor.inductor_prims  # noqa: F401

    names = {name.removesuffix(COMPLEX) for name in RULES if name.startswith(("aten::", "prims::"))}
    assert {name for name in names if find_op(name) is None} <= {f"aten::{name}" for name in IN_SOME_RELEASES}
