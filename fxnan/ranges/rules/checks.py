"""Ops that test or read a tensor rather than compute one."""

from typing import Any

from fxnan import kinds
from fxnan.ranges.range import NOBODY, ONE, ZERO, Blame, Range, fault
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.relations.elements import Element, element
from fxnan.ranges.value import Value


@rule(aten._is_all_true)
def validation(out: Value, valid: Value) -> Range:
    """`torch.distributions` raises unless this is true, so it is true in any step that goes on."""
    return ONE.plus(nan=_broken_bounds(element(valid)))


def _failing_tests(valid: Element) -> list[Element]:
    """The parts of a conjunction that can be false."""
    if not valid.range.zero:
        return []
    if valid.op in ("aten::bitwise_and", "aten::logical_and"):
        return [test for position in (0, 1) for test in _failing_tests(valid.operand(position))]
    return _failing_tests(element(valid.value.args[0])) if valid.op == "aten::all" else [valid]


_BOUND_TESTS = ("aten::gt", "aten::ge", "aten::le")
"""How `torch.distributions` tests a parameter against a bound. Its other tests are beyond a range."""


def _broken_bounds(valid: Element) -> Blame:
    blame = NOBODY
    for test in _failing_tests(valid):
        blame |= _blame_for(test)
    return blame


def _blame_for(test: Element) -> Blame:
    """An operand's NaN if it can have one, else a broken bound; nobody for a test that ranges cannot judge."""
    operands = [operand.range for operand in test.value.operands()]
    nan = NOBODY.union(*(x.nan for x in operands))
    if nan or test.op not in _BOUND_TESTS:
        return nan
    return fault(kinds.FAILED_CHECK, max(operands, key=lambda x: x.high - x.low))


def has_undecided_test(valid: Value) -> bool:
    """Whether the check can fail for a reason that no hazard stands for."""
    return not all(map(_blame_for, _failing_tests(element(valid))))


@rule(aten._local_scalar_dense, aten.equal, aten.allclose, aten._assert_async, aten._assert_scalar)
@rule(aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)
def no_tensor(out: Value, *args: Any, **kwargs: Any) -> Range:
    return ZERO
