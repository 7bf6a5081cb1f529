"""Prove that one element is at most another, from the ops that made them.

Each step holds in floating point with no slack, because rounding keeps order. Claims are about numbers: they
say nothing where either side is NaN.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, permutations

from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.floats import format_of, nearest
from fxnan.ranges.relations import views
from fxnan.ranges.relations.conditions import given
from fxnan.ranges.relations.elements import Element, arms, element, picked_by, row_in, where_only_kept
from fxnan.ranges.relations.forms import alternatives, form, inside, pairs
from fxnan.ranges.relations.sequences import in_sequence
from fxnan.ranges.relations.symbols import EVERY, Picked, is_single, replaced
from fxnan.ranges.value import Value

_DEPTH = 5
_INCREASING = {"aten::sqrt", "aten::floor", "aten::ceil", *CASTS}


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
        or _is_always_below(a, b, depth - 1)
        or in_sequence(a, b)
        or _is_in_its_group(a, b)
    )


def floors(x: Element, depth: int = 4) -> Iterator[Element]:
    """`x`, and what it is at least: itself before a clamp or an added eps, and the terms of a sum or a maximum."""
    yield x
    for smaller in _below(x) if depth else ():
        if smaller.value.node is not None:
            yield from floors(smaller, depth - 1)


def ratio_bound(part: Element, whole: Element, depth: int) -> float:
    """A bound on `abs(part) / whole`, or infinity. It looks into `depth` sums and scalings of the part."""
    if (part.range.least >= 0 and at_most(part, whole)) or any(_holds_magnitude(w, part) for w in floors(whole)):
        return 1.0
    if not depth or part.value.dtype != whole.value.dtype or part.range.inf:  # a sum of parts may overflow
        return math.inf
    if options := alternatives(part):
        return _total_ratio(max, options, whole, depth)
    op, operands = form(part)
    if op == "neg":
        return ratio_bound(operands[0], whole, depth - 1)
    if op in ("add", "sub"):
        return _total_ratio(operator.add, operands, whole, depth) * (1 + format_of(part.value.dtype).ulp)
    for number, other in pairs(part, "mul"):
        if number.range.only and number.range.magnitude >= 1:  # in the subnormals, rounding can double a product
            return 2 * number.range.magnitude * ratio_bound(other, whole, depth - 1)
    return math.inf


def _total_ratio(join: Callable[[float, float], float], parts: Iterable[Element], whole: Element, depth: int) -> float:
    total = 0.0
    for part in parts:
        if (total := join(total, ratio_bound(part, whole, depth - 1))) == math.inf:
            break
    return total


def _holds_magnitude(whole: Element, part: Element) -> bool:
    if (size := inside(whole, "abs")) is not None:
        return size.same(part)
    if whole.op == "aten::linalg_vector_norm" and whole.value.argument(1, "ord", 2) in (1, math.inf):
        return whole.value.dtype == part.value.dtype and whole.reduced(position=2).same(part)
    for top, bottom in pairs(whole, "sub") if is_single(whole.at) else ():
        if bottom.key == part.key and part.range.least >= 0:  # the union of two areas that each hold the part
            return any(at_most(part, p) and at_most(part, q) for p, q in islice(pairs(top, "add"), 1))
        if (difference := form(part)).op == "sub" and whole.value.dtype == part.value.dtype:  # within the spread
            return all(at_most(bottom, each) and at_most(each, top) for each in difference.operands)
    return False


def _is_always_below(a: Element, b: Element, depth: int) -> bool:
    """A maximum is at most `b` if both of its operands are, and so is a choice between elements that all are."""
    op, operands = form(a)
    options = operands[::-1] if op == "max" else alternatives(a)
    if not (options and is_single(a.at + b.at)):
        return False
    bounds = [b] * len(options)
    if a.op == "aten::index_put":
        _, (mask,), new = a.value.args[:3]
        if new.shape[:1] in ((), (1,)):
            bounds[1] = where_only_kept(b, mask, a.at)
    return all(_is_at_most_as_stored(each, a, bound, depth) for each, bound in zip(options, bounds, strict=True))


def _is_at_most_as_stored(option: Element, a: Element, b: Element, depth: int) -> bool:
    """A written number may be rounded up."""
    if option.value.node is None and (number := option.range.only) is not None and a.value.dtype.is_floating_point:
        return max(number, nearest(number, a.value.dtype)) <= b.range.least or (
            b.value.dtype == a.value.dtype and at_most(option, b, depth)
        )
    return at_most(option, b, depth)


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
    op, operands = form(x)
    if op == "add":
        yield from (operands[i] for i in (0, 1) if operands[1 - i].range.least >= 0)
    elif op in ("max", "abs"):
        yield from operands
    elif is_extreme(x, "max") or x.op == "aten::logsumexp" or (x.op == "aten::sum" and _sums_parts(x.value)):
        yield x.reduced()
    elif (x.op == "aten::cummax" and not x.value.output) or (x.op == "aten::cumsum" and _sums_parts(x.value)):
        yield x.operand(0)
    elif x.op in ("aten::where", "aten::masked_fill"):
        yield from _raised(x)
    elif x.op == "aten::stack":
        dim, pieces = views.pieces_of(x.value)
        if x.at[dim] == EVERY:  # only a maximum or a sum leads here
            yield from (element(each, replaced(x.at, dim)) for each in pieces if each.dtype == x.value.dtype)


def _raised(x: Element) -> Iterator[Element]:
    """The y of `where(y < eps, eps, y)` or `where(y == 0, 1, y)`: it is only ever replaced by something larger."""
    if options := alternatives(x):
        condition = x.beside(arms(x.value)[0])
        for kept, other, holds in ((options[1], options[0], True), (options[0], options[1], False)):
            if kept.range.only is None and other.range.only is not None and x.value.dtype.is_floating_point:
                replaced_values = given(kept, condition, holds, kept.range)
                if not replaced_values.nan and replaced_values.greatest <= nearest(other.range.only, x.value.dtype):
                    yield kept


def _sums_parts(total: Value) -> bool:
    parts: Value = total.args[0]
    return parts.range.least >= 0 and parts.dtype == total.dtype


def _above(x: Element) -> Iterator[Element]:
    """Elements that `x` cannot exceed."""
    op, operands = form(x)
    if op == "sub" and operands[1].range.least >= 0:
        yield operands[0]
    elif op == "min":
        yield from operands
    elif op == "mul" and all(each.range.least >= 0 for each in operands):
        yield from (operands[i] for i in (0, 1) if operands[1 - i].range.greatest <= 1)
    elif is_extreme(x, "min"):
        yield x.reduced()


def _operands_in_order(a: Element, b: Element, depth: int) -> bool:
    """Both sides apply one op, in which the order of the operands decides that of the results."""
    if a.value.dtype != b.value.dtype:
        return False
    if a.op == b.op and a.op in _INCREASING:
        return a.value.dtype.is_floating_point and at_most(a.operand(0), b.operand(0), depth)
    if not is_single(a.at + b.at):  # two operands would each be free to pick their own position for an `EVERY`
        return False
    if a.op == b.op == "aten::sum":
        return _sums_in_order(a, b, depth)
    op, operands = form(a)
    if op == "sub":
        return any(at_most(operands[0], p, depth) and at_most(q, operands[1], depth) for p, q in pairs(b, op))
    if op in ("add", "max", "min") or (op == "mul" and all(each.range.least >= 0 for each in operands)):
        return any(at_most(operands[0], p, depth) and at_most(operands[1], q, depth) for p, q in pairs(b, op))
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
    if any(_is_own_extreme(scores, top, "max") for scores, top in pairs(row, "sub")):
        return 0.0
    for scores, scale in (*pairs(row, "mul"), *pairs(row, "div")):
        if scale.range.least > 0 and scores.range.least < 0:
            return 0.0 if _peak(scores) >= 0 else row.range.least
    return row.range.least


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
