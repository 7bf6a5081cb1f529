"""How far one element is above another: the width of a box, after it was scaled, filtered, matched and sampled."""

import itertools
from collections.abc import Iterator

from fxnan.ranges.floats import format_of
from fxnan.ranges.range import INF
from fxnan.ranges.relations import views
from fxnan.ranges.relations.conditions import facts_from
from fxnan.ranges.relations.elements import Element, element
from fxnan.ranges.relations.forms import form, pairs
from fxnan.ranges.relations.symbols import At, at, is_single, replaced

_DEPTH = 8
_COLUMNS = 4


def least_difference(difference: Element) -> float:
    """A lower bound on the exact result of a subtraction. A few columns, as in `b[:, 2:] - b[:, :2]`, go one by one."""
    shape = difference.value.shape
    columns = [difference]
    if shape and 1 < shape[-1] <= _COLUMNS:
        columns = [Element(difference.value, (*difference.at[:-1], at(i, shape[-1]))) for i in range(shape[-1])]
    return min(gap(a, b) for column in columns for a, b in pairs(column, "sub"))


def gap(a: Element, b: Element, depth: int = _DEPTH) -> float:
    """A lower bound on `a - b`, where both are finite."""
    if a.range.is_empty or b.range.is_empty or None in (a.value.node, b.value.node) or not is_single(a.at + b.at):
        return -INF
    if a.key == b.key:
        return 0.0
    plain = a.range.low - b.range.high
    if not depth:
        return plain
    return max(plain, *_by_selection(a, b), *_in_one_tensor(a, b, depth - 1), *_by_arithmetic(a, b, depth - 1), -INF)


def _by_selection(a: Element, b: Element) -> Iterator[float]:
    """A mask kept this row because of the very difference."""
    limits = format_of(a.value.dtype)
    for condition in a.conditions():
        for subject, fact in facts_from(condition, True):
            if fact.least > 0 and any((p.key, q.key) == (a.key, b.key) for p, q in pairs(subject, "sub")):
                yield fact.least * (1 - limits.ulp)
            elif (fact.only == 1 and subject.is_plain("aten::gt") and _are(subject, a, b)) or (
                fact.only == 1 and subject.is_plain("aten::lt") and _are(subject, b, a)
            ):
                yield limits.least


def _are(result: Element, first: Element, second: Element) -> bool:
    return result.operand(0).key == first.key and result.operand(1).key == second.key


def _in_one_tensor(a: Element, b: Element, depth: int) -> Iterator[float]:
    """Two columns of one row."""
    value = a.value
    if value.number != b.value.number:
        return
    differing = [(dim, i, j) for dim, (i, j) in enumerate(zip(a.at, b.at, strict=True)) if i != j]
    dim, i, j = differing[0]
    if len(differing) == 1 and isinstance(i, At) and isinstance(j, At):
        if value.constant is not None and value.range.is_finite:
            exact = value.constant.double()
            yield float((exact.select(dim, i.position) - exact.select(dim, j.position)).min())
        if value.gaps and dim == len(value.shape) - 1:
            yield value.gaps.get((i.position, j.position), -INF)
    if value.op in views.JOINS:
        along, pieces = views.pieces_of(value)
        if a.at[along] == b.at[along] and all(piece.dtype == value.dtype for piece in pieces):
            inside = [
                [("piece", a.at[along]) if p.shape[along] > 1 else None] if value.op == "aten::cat" else []
                for p in pieces
            ]
            yield min(
                gap(element(piece, replaced(a.at, along, *own)), element(piece, replaced(b.at, along, *own)), depth)
                for piece, own in zip(pieces, inside, strict=True)
            )


def _by_arithmetic(a: Element, b: Element, depth: int) -> Iterator[float]:
    limits = max(format_of(a.value.dtype), format_of(b.value.dtype), key=lambda each: each.ulp)
    rounding = limits.ulp * (a.range.magnitude + b.range.magnitude) + 2 * limits.least * bool(limits.ulp)
    op, operands = form(a)
    if op == "max":
        yield from (gap(each, b, depth // 2) for each in operands)
    elif form(b).op == "min":
        yield from (gap(a, each, depth // 2) for each in form(b).operands)
    elif op in ("mul", "div") and form(b).op == op:
        for (first, factor), (second, other) in itertools.product(pairs(a, op), pairs(b, op)):
            if factor.key == other.key and factor.range.least > 0 and (before := gap(first, second, depth)) > 0:
                scale = factor.range.low if op == "mul" else 1 / factor.range.greatest
                yield max(before * scale * (1 - 2 * limits.ulp) - rounding, 0.0)
    else:  # a corner plus a size, or a centre plus and minus half of one
        for base, up in _offsets(a):
            yield from (up[0] - down[1] - rounding for other, down in _offsets(b) if other.key == base.key)


def _offsets(x: Element) -> Iterator[tuple[Element, tuple[float, float]]]:
    """Ways to write `x` as another element plus something between two bounds."""
    yield x, (0.0, 0.0)
    yield from ((base, (step.range.least, step.range.greatest)) for base, step in pairs(x, "add"))
    yield from ((base, (-step.range.greatest, -step.range.least)) for base, step in pairs(x, "sub"))
