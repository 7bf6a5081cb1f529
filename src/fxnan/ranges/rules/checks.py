"""Ops that test or read a tensor rather than compute one."""

from typing import Any

import torch

from fxnan import kinds
from fxnan.ranges.elements import Element, element
from fxnan.ranges.range import NOBODY, ONE, ZERO, Blame, Range, fault
from fxnan.ranges.registry import rule
from fxnan.ranges.value import Value

aten = torch.ops.aten


@rule(aten._is_all_true)
def validation(out: Value, valid: Value) -> Range:
    """`torch.distributions` raises unless this is true, so it is true in any step that goes on."""
    return ONE.plus(nan=_broken_bounds(element(valid)))


def failing_tests(valid: Element) -> list[Element]:
    """The parts of a conjunction that can be false."""
    if not valid.range.zero:
        return []
    if valid.op in ("aten::bitwise_and", "aten::logical_and"):
        return [test for position in (0, 1) for test in failing_tests(valid.operand(position))]
    return failing_tests(element(valid.value.args[0])) if valid.op == "aten::all" else [valid]


BOUND_TESTS = ("aten::gt", "aten::ge", "aten::le")
"""How `torch.distributions` tests a parameter against a bound. Its other tests are beyond a range."""


def _broken_bounds(valid: Element) -> Blame:
    blame = NOBODY
    for test in failing_tests(valid):
        operands = [operand.range for operand in test.value.operands()]
        blame = blame.union(*(x.nan for x in operands))
        if test.op in BOUND_TESTS and not any(x.nan for x in operands):
            blame |= fault(kinds.FAILED_CHECK, max(operands, key=lambda x: x.high - x.low))
    return blame


@rule(aten._local_scalar_dense, aten.equal, aten.allclose, aten._assert_async, aten._assert_scalar)
@rule(aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)
def no_tensor(out: Value, *args: Any, **kwargs: Any) -> Range:
    return ZERO
