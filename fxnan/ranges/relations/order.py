"""Prove that one element is at most another, from the ops that made them.

Each step holds in floating point with no slack, because rounding keeps order. Claims are about numbers: they
say nothing where either side is NaN.
"""

import math
from collections.abc import Iterator
from itertools import permutations

from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.range import Range
from fxnan.ranges.relations import views
from fxnan.ranges.relations.elements import Element, arms, element, picked_by, row_in
from fxnan.ranges.relations.sequences import in_sequence
from fxnan.ranges.relations.symbols import EVERY, Picked, is_single, replaced
from fxnan.ranges.value import Value

_DEPTH = 5
_INCREASING = {"aten::relu", "aten::sqrt", "aten::floor", "aten::ceil", *CASTS}


def at_most(a: Element, b: Element, depth: int = _DEPTH) -> bool:
    """Whether `a <= b` always."""
    if a.range.greatest <= b.range.least or a.same(b):
        return True
    if depth == 0:
        return False
    return (
        any(at_most(a, smaller, depth - 1) for smaller in _below(b))
        or any(at_most(larger, b, depth - 1) for larger in _above(a))
        or _operands_in_order(a, b, depth - 1)
        or _is_maximum_below(a, b, depth - 1)
        or in_sequence(a, b)
        or _is_in_its_group(a, b)
    )


def floors(x: Element) -> list[Element]:
    """`x`, and what it was before a clamp from below or an added eps."""
    if x.op == "aten::clamp_min" or (x.op == "aten::clamp" and x.value.argument(2, "max") is None):
        return [x, x.operand(0)]
    if x.op == "aten::add" and len(x.value.args) == 2 and not x.value.kwargs and x.operand(1).range.least >= 0:
        return [x, x.operand(0)]
    return [x]


def is_union(whole: Element, shared: Element) -> bool:
    """Whether `whole` is `p + q - shared` with `shared` at most p and q, and so is at least `shared` itself."""
    if not (whole.is_plain("aten::sub") and whole.operand(1).key == shared.key):
        return False
    total = whole.operand(0)
    return total.is_plain("aten::add") and all(at_most(shared, total.operand(i)) for i in (0, 1))


def _is_maximum_below(a: Element, b: Element, depth: int) -> bool:
    """A maximum is at most `b` if both of its operands are."""
    if a.op == "aten::relu":
        return b.range.least >= 0 and at_most(a.operand(0), b, depth)
    is_maximum = any(a.is_plain(op) for op in ("aten::maximum", "aten::clamp_min", "aten::clamp"))
    return is_maximum and is_single(a.at + b.at) and all(at_most(a.operand(i), b, depth) for i in (1, 0))


def _is_in_its_group(a: Element, b: Element) -> bool:
    """Whether `b` is the maximum or the sum of the group into which a scatter puts `a`, as over a node's edges."""
    if b.op not in ("aten::scatter_reduce", "aten::index_reduce", "aten::scatter_add", "aten::index_add") or not b.at:
        return False
    start, dim, positions, terms = b.value.args[:4]
    dim %= len(b.at)
    if b.op.endswith("add"):
        is_bound = min(start.range.least, terms.range.least) >= 0 and not b.value.kwargs
    else:
        is_bound = b.value.args[4] == "amax"
    group = b.at[dim]
    if not (is_bound and isinstance(group, Picked) and is_single(b.at)):
        return False
    if replaced(terms.shape, dim) != replaced(b.value.shape, dim):
        return False
    for member in group.at:
        index = replaced(b.at, dim, member)
        own = (member,) if b.op.startswith("aten::index") else index
        is_whole = positions.shape == (terms.shape[dim : dim + 1] if len(own) == 1 else terms.shape)
        if is_whole and picked_by(positions, own, b.value.shape[dim]) == group and element(terms, index).key == a.key:
            return True
    return False


def is_extreme(x: Element, which: str) -> bool:
    """Whether `x` is the result of a `max`, `min` or `median` (say `which`) over some dimensions."""
    if x.op == "aten::aminmax":
        return which == ("min", "max")[x.value.output]
    return x.op in (f"aten::a{which}", f"aten::{which}") and x.value.output == 0 and len(x.value.operands()) == 1


def _below(x: Element) -> Iterator[Element]:
    """Elements that cannot exceed `x`."""
    if x.is_plain("aten::add"):
        yield from (x.operand(i) for i in (0, 1) if x.operand(1 - i).range.least >= 0)
    elif x.is_plain("aten::maximum") or x.is_plain("aten::clamp_min"):
        yield from (x.operand(0), x.operand(1))
    elif x.op in ("aten::relu", "aten::abs") or (x.op == "aten::clamp" and x.value.argument(2, "max") is None):
        yield x.operand(0)
    elif is_extreme(x, "max") or x.op == "aten::logsumexp" or (x.op == "aten::sum" and _sums_parts(x.value)):
        yield x.reduced()
    elif x.op == "aten::cummax" and not x.value.output:
        yield x.operand(0)
    elif x.op == "aten::stack":
        dim, pieces = views.pieces_of(x.value)
        if x.at[dim] == EVERY:  # only a maximum or a sum leads here
            yield from (element(each, replaced(x.at, dim)) for each in pieces if each.dtype == x.value.dtype)


def _sums_parts(total: Value) -> bool:
    parts: Value = total.args[0]
    return parts.range.least >= 0 and parts.dtype == total.dtype


def _above(x: Element) -> Iterator[Element]:
    """Elements that `x` cannot exceed."""
    if x.is_plain("aten::sub") and x.operand(1).range.least >= 0:
        yield x.operand(0)
    elif x.is_plain("aten::minimum") or x.is_plain("aten::clamp_max"):
        yield from (x.operand(0), x.operand(1))
    elif x.is_plain("aten::mul"):
        ranges = [x.operand(i).range for i in (0, 1)]
        if all(each.least >= 0 for each in ranges):
            yield from (x.operand(i) for i in (0, 1) if ranges[1 - i].greatest <= 1)
    elif is_extreme(x, "min"):
        yield x.reduced()


def _operands_in_order(a: Element, b: Element, depth: int) -> bool:
    """Both sides apply one op, in which the order of the operands decides that of the results."""
    if a.op != b.op or a.value.dtype != b.value.dtype:
        return False

    def ordered(i: int, j: int) -> bool:
        return at_most(a.operand(i), b.operand(j), depth)

    if a.op in _INCREASING:
        return a.value.dtype.is_floating_point and ordered(0, 0)
    if a.op == "aten::sum" and is_single(a.at + b.at):
        return _sums_in_order(a, b, depth)
    # Two operands would each be free to pick their own position for an `EVERY`.
    if not (a.is_plain(a.op) and b.is_plain(b.op) and is_single(a.at + b.at)):
        return False
    if a.op == "aten::sub":
        return ordered(0, 0) and at_most(b.operand(1), a.operand(1), depth)
    if a.op == "aten::add" or (a.op == "aten::mul" and all(a.operand(i).range.least >= 0 for i in (0, 1))):
        return (ordered(0, 0) and ordered(1, 1)) or (ordered(0, 1) and ordered(1, 0))
    return False


def _sums_in_order(a: Element, b: Element, depth: int) -> bool:
    """Sums of terms in order are in order, if they are added in the same order."""
    first, second = a.value.args[0], b.value.args[0]
    alike = first.shape == second.shape and a.at == b.at and a.value.args[1:] == b.value.args[1:]
    return alike and a.value.kwargs == b.value.kwargs and at_most(element(first), element(second), depth)


def row_peak(value: Value, dims: set[int]) -> float:
    """A number that some element of each row along `dims` reaches, where the row holds no NaN."""
    return _peak(row_in(value, dims))


def _peak(row: Element) -> float:
    if row.op == "aten::exp" and _peak(row.operand(0)) >= 0:
        return max(1.0, row.range.least)
    if row.is_plain("aten::sub") and _is_own_extreme(row.operand(0), row.operand(1), "max"):
        return 0.0
    if (row.is_plain("aten::mul") or row.is_plain("aten::div")) and _is_positive(row.operand(1).range):
        return 0.0 if _peak(row.operand(0)) >= 0 else row.range.least
    return row.range.least


def _is_positive(x: Range) -> bool:
    return x.least > 0


def _is_own_extreme(row: Element, extreme: Element, which: str) -> bool:
    """Whether `extreme` is the max or min of exactly the elements in `row`."""
    return is_extreme(extreme, which) and is_single(extreme.at) and extreme.reduced().key == row.key


def row_with_tie_count(count: Element) -> Element | None:
    """If `count` is how many elements of a row equal the row's extreme, and so at least 1 but for NaN: the row."""
    if count.op in CASTS:
        count = count.operand(0)
    return _row_with_ties(count.reduced()) if count.op == "aten::sum" and is_single(count.at) else None


def _row_with_ties(test: Element) -> Element | None:
    if test.op in ("aten::logical_or", "aten::bitwise_or"):
        return _row_with_ties(test.operand(0)) or _row_with_ties(test.operand(1))
    if test.op in ("aten::where", "aten::masked_fill"):  # the gradient of `max` tests for NaN where the extreme is NaN
        return (
            _row_with_ties(test.beside(arms(test.value)[2]))
            if test.beside(arms(test.value)[0]).op == "aten::isnan"
            else None
        )
    if test.op == "aten::eq":
        for row, extreme in permutations((test.operand(0), test.operand(1))):
            if any(_is_own_extreme(row, extreme, which) for which in ("max", "min", "median")):
                return row
            if row.op == "aten::abs" and _is_infinity_norm(extreme) and extreme.reduced(2).key == row.operand(0).key:
                return row
    return None


def _is_infinity_norm(x: Element) -> bool:
    return x.op == "aten::linalg_vector_norm" and math.isinf(x.value.argument(1, "ord", 2)) and is_single(x.at)
