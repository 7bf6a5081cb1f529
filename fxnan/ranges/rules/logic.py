"""Comparisons, logic and selection."""

from collections.abc import Callable

import torch

from fxnan.ranges.arithmetic import can_be_true, truth
from fxnan.ranges.range import EMPTY, Range, between, join, meet
from fxnan.ranges.registry import aten, pointwise, prims


@pointwise(aten.lt, prims.lt, saturates=True)
def lt(a: Range, b: Range) -> Range:
    return truth(a.greatest >= b.least or bool(a.nan or b.nan), a.least < b.greatest)


@pointwise(aten.le, prims.le, saturates=True)
def le(a: Range, b: Range) -> Range:
    return truth(a.greatest > b.least or bool(a.nan or b.nan), a.least <= b.greatest)


@pointwise(aten.gt, prims.gt, saturates=True)
def gt(a: Range, b: Range) -> Range:
    return lt(b, a)


@pointwise(aten.ge, prims.ge, saturates=True)
def ge(a: Range, b: Range) -> Range:
    return le(b, a)


@pointwise(aten.eq, prims.eq, saturates=True)
def eq(a: Range, b: Range) -> Range:
    shared = meet(a, b)
    return truth(a.only is None or a.only != b.only, not shared.is_empty or bool(shared.inf))


@pointwise(aten.ne, prims.ne, saturates=True)
def ne(a: Range, b: Range) -> Range:
    return logical_not(eq(a, b))


@pointwise(aten.isnan, saturates=True)
def isnan(x: Range) -> Range:
    return truth(True, bool(x.nan))


@pointwise(aten.isinf, aten.isposinf, aten.isneginf, saturates=True)
def isinf(x: Range) -> Range:
    return truth(True, bool(x.inf))


@pointwise(aten.signbit, saturates=True)
def signbit(x: Range) -> Range:
    return truth(True, x.least <= 0 or bool(x.nan))


@pointwise(aten.logical_not, saturates=True)
def logical_not(x: Range) -> Range:
    return truth(can_be_true(x), x.zero)


@pointwise(aten.logical_and, saturates=True)
def logical_and(a: Range, b: Range) -> Range:
    return truth(a.zero or b.zero, can_be_true(a) and can_be_true(b))


@pointwise(aten.logical_or, saturates=True)
def logical_or(a: Range, b: Range) -> Range:
    return truth(a.zero and b.zero, can_be_true(a) or can_be_true(b))


@pointwise(aten.logical_xor, saturates=True)
def logical_xor(a: Range, b: Range) -> Range:
    return truth(True, can_be_true(a) or can_be_true(b))


@pointwise(aten.bitwise_not)
def bitwise_not(x: Range) -> Range:
    return logical_not(x) if x.dtype == torch.bool else between(-x.high - 1, -x.low - 1)


def _bitwise(on_flags: Callable[[Range, Range], Range]) -> Callable[[Range, Range], Range]:
    def bitwise(a: Range, b: Range) -> Range:
        both = join(a, b)
        if both.low >= 0 and both.high <= 1:
            return on_flags(a, b)
        bits = 2.0 ** int(both.magnitude).bit_length()
        return between(-bits if both.low < 0 else 0.0, bits - 1)

    return bitwise


pointwise(aten.bitwise_and, prims.bitwise_and)(_bitwise(logical_and))
pointwise(aten.bitwise_or, prims.bitwise_or)(_bitwise(logical_or))
pointwise(aten.bitwise_xor, prims.bitwise_xor)(_bitwise(logical_xor))


@pointwise(aten.where, prims.where)
def where(condition: Range, if_true: Range, if_false: Range) -> Range:
    return join(if_true if can_be_true(condition) else EMPTY, if_false if condition.zero else EMPTY)


@pointwise(aten.masked_fill)
def masked_fill(x: Range, mask: Range, fill: Range) -> Range:
    return where(mask, fill, x)


@pointwise(aten.bitwise_left_shift, prims.shift_left, "aten::__lshift__", "aten::__ilshift__")
def shift_left(x: Range, bits: Range) -> Range:
    factor = 2.0 ** min(max(bits.high, 0.0), 64.0)
    return between(min(x.low, 0.0) * factor, max(x.high, 0.0) * factor)


@pointwise(aten.bitwise_right_shift, prims.shift_right_arithmetic, "aten::__rshift__", "aten::__irshift__")
def shift_right(x: Range, bits: Range) -> Range:
    return between(min(x.low, 0.0), max(x.high, 0.0))
