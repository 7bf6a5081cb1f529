"""What an op says about the order of its result and other elements. It all holds in floating point, with no slack."""

from collections.abc import Iterator
from itertools import permutations

from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.range import INF
from fxnan.ranges.relations.cases import Given
from fxnan.ranges.relations.conditions import alternatives
from fxnan.ranges.relations.elements import Element, arms, element, picked_by, row_of
from fxnan.ranges.relations.forms import form, is_extreme
from fxnan.ranges.relations.sums import as_sum
from fxnan.ranges.relations.symbols import EVERY, At, Picked, is_single, replaced

BELOW, ABOVE = 1, -1
SCATTERS = frozenset({"aten::scatter_reduce", "aten::index_reduce", "aten::scatter_add", "aten::index_add"})
_REACH = 3


def beyond(x: Element, side: int) -> Iterator[Element]:
    """Yield the elements and rows that lie at `x` or on that side of it."""
    which = "max" if side == BELOW else "min"
    op, operands = form(x)
    if op == which or (op == "abs" and side == BELOW):
        yield from operands
    elif x.op in ("aten::where", "aten::masked_fill"):  # as in `where(y == 0, 1, y)`, which only ever raises y
        for (kept, _), (other, facts) in permutations(alternatives(x), 2):
            if (number := other.range.only) is not None and kept.range.only is None:
                lost = Given(facts).range_at(kept)
                if lost.greatest <= number if side == BELOW else lost.least >= number:
                    yield kept
    elif is_extreme(x, which) or (x.op == "aten::logsumexp" and side == BELOW):
        yield x.row()
    elif x.op == "aten::linalg_vector_norm" and x.value.argument(1, "ord", 2) in (1, INF):
        yield from [x.row(2)] if side == BELOW and x.value.dtype == x.value.args[0].dtype else ()
    elif x.op in ("aten::sort", "aten::topk") and (found := ranked_in(x)) and not found[0].range.nan:
        is_top = x.op == "aten::topk"
        descends = x.value.argument(3, "largest", True) if is_top else x.value.argument(2, "descending", False)
        is_sorted = not is_top or x.value.args[1] == 1 or x.value.argument(4, "sorted", True)
        if is_sorted and found[1] == (0 if descends == (side == BELOW) else -1):
            yield found[0]
    elif x.op == f"aten::cum{which}" and not x.value.output:
        yield x.operand(0)
    elif x.op in SCATTERS and x.at:
        yield from _in_group(x, side)
    elif (total := as_sum(x)) is not None and total.scale == total.power == 1 and not x.value.factor_error:
        rows = [x.operand(0)] if x.op == "aten::cumsum" else [row for row in total.rows if row.range.only != 1]
        if len(rows) == 1 and (rows[0].range.least >= 0 if side == BELOW else rows[0].range.greatest <= 0):
            yield rows[0]


def ranked_in(x: Element) -> tuple[Element, int] | None:
    """If `x` is one place of a sorted row, or its k-th value, return the row and the place, of which the last is -1."""
    value, source = x.value, x.value.args[0]
    if not source.shape or value.output or not is_single(x.at):
        return None
    dim = value.argument(1 if x.op == "aten::sort" else 2, "dim", -1) % len(source.shape)
    index = x.at if len(x.at) == len(source.shape) else (*x.at[:dim], None, *x.at[dim:])
    row, place = row_of(source, replaced(index, dim, EVERY if source.shape[dim] > 1 else None)), index[dim]
    position = place.position if isinstance(place, At) else 0
    return (row, -1 if 0 < position == source.shape[dim] - 1 else position) if isinstance(place, At | None) else None


def is_beyond(x: Element, side: int, other: Element, reach: int = _REACH) -> bool:
    """Say whether a short chain of such facts leads from `x` to the other, which settles it for infinities too."""
    return x.same(other) or (
        reach > 0 and is_single(x.at) and any(is_beyond(each, side, other, reach - 1) for each in beyond(x, side))
    )


def _in_group(x: Element, side: int) -> Iterator[Element]:
    """Yield what a scatter put into the group whose extreme or sum is `x`, as over the edges of a node."""
    start, dim, positions, terms = x.value.args[:4]
    dim %= len(x.at)
    if x.op.endswith("add"):
        is_bound = side == BELOW and min(start.range.least, terms.range.least) >= 0 and not x.value.kwargs
    else:
        is_bound = x.value.args[4] == ("amax" if side == BELOW else "amin")
    group = x.at[dim]
    if is_bound and replaced(terms.shape, dim) == replaced(x.value.shape, dim):
        for member in group.at if isinstance(group, Picked) else ():
            index = replaced(x.at, dim, member)
            own = (member,) if x.op.startswith("aten::index") else index
            is_whole = positions.shape == (terms.shape[dim : dim + 1] if len(own) == 1 else terms.shape)
            if is_whole and picked_by(positions, own, x.value.shape[dim]) == group:
                yield element(terms, index)


def row_with_tie_count(count: Element) -> Element | None:
    """If `count` is how many elements of a row equal the row's extreme, and so at least 1 but for NaN: the row."""
    if count.op in CASTS:
        count = count.operand(0)
    return _row_with_ties(count.row()) if count.op == "aten::sum" and is_single(count.at) else None


def _row_with_ties(test: Element) -> Element | None:
    if test.op in ("aten::logical_or", "aten::bitwise_or"):
        return _row_with_ties(test.operand(0)) or _row_with_ties(test.operand(1))
    if test.op in ("aten::where", "aten::masked_fill"):  # the gradient of `max` tests for NaN where the extreme is NaN
        condition, _, otherwise = map(test.beside, arms(test.value))
        return _row_with_ties(otherwise) if condition.op == "aten::isnan" else None
    for row, extreme in permutations((test.operand(0), test.operand(1))) if test.op == "aten::eq" else ():
        if not is_single(extreme.at):
            continue
        if any(is_extreme(extreme, which) for which in ("max", "min", "median")) and extreme.row().key == row.key:
            return row
        is_peak = extreme.op == "aten::linalg_vector_norm" and abs(extreme.value.argument(1, "ord", 2)) == INF
        if is_peak and row.op == "aten::abs" and extreme.row(2).key == row.operand(0).key:
            return row
    return None
