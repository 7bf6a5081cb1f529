"""What follows for other elements from a fact about one, such as that a comparison is true."""

from collections.abc import Iterator

import torch

from fxnan.ranges.arithmetic import ANYTHING, can_be_true, neg
from fxnan.ranges.evaluate import CASTS, working_dtype
from fxnan.ranges.floats import compute_dtype, nearest, next_above
from fxnan.ranges.range import EMPTY, INF, NOBODY, ON_PURPOSE, ONE, ZERO, Range, between, exactly, join, meet, stored
from fxnan.ranges.relations.elements import Element, arms, element, is_read_exactly, kept_at, unknown
from fxnan.ranges.relations.forms import attained, form, is_extreme, members
from fxnan.ranges.relations.symbols import broadcast, is_single, rank_in, replaced
from fxnan.ranges.relations.views import JOINS, pieces_of
from fxnan.ranges.value import Value

_NAN = EMPTY.plus(nan=ON_PURPOSE)
_NUMBER = ANYTHING._replace(nan=NOBODY)
_NOT_ZERO = ANYTHING._replace(zero=False)
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}
_NEGATED = {"gt": "le", "ge": "lt", "lt": "ge", "le": "gt", "eq": "ne", "ne": "eq"}
_NOT = ("aten::logical_not", "aten::bitwise_not")
_AND = ("aten::logical_and", "aten::bitwise_and", "aten::mul")
_OR = ("aten::logical_or", "aten::bitwise_or")

Fact = tuple[Element, Range]


def alternatives(x: Element) -> list[tuple[Element, list[Fact]]]:
    """If `x` is a copy of one of several elements, list each with what is given where it is the one."""
    value, (op, operands) = x.value, form(x)
    if op in ("max", "min"):
        return [(_as_stored(operand, value), []) for operand in operands]
    found = []
    if value.op in ("aten::where", "aten::masked_fill"):
        test, if_true, if_false = arms(value)
        found = [(if_true, x.at, (x.beside(test), ONE)), (if_false, x.at, (x.beside(test), ZERO))]
    elif value.op in JOINS:
        dim, pieces = pieces_of(value)
        sizes = tuple(piece.shape[dim:][:1] for piece in pieces)
        which = unknown((sizes, value.op, x.at[dim]), between(0, len(pieces)))
        for i, piece in enumerate(pieces):
            inside = [(which.at, i)] if value.op == "aten::cat" else []
            found.append((piece, replaced(x.at, dim, *inside), (which, exactly(i))))
    elif value.op == "aten::index_put" and not value.argument(3, "accumulate"):
        old, (mask, *others), new = value.args[:3]
        if mask is not None and mask.dtype == torch.bool and not others:
            here = x.at[: len(mask.shape)]
            written = (rank_in(mask, here), *x.at[len(here) :])
            if len(new.shape) <= len(written):
                source = element(new, broadcast(written, new.shape))
                places = dict(zip(kept_at(mask, None), here, strict=True))  # a selection of one has no symbol for it
                if new.numel == 1 and is_read_exactly(new, value):
                    new, written = source.value, tuple(places.get(s, s) if s is not None else s for s in source.at)
                found = [(old, x.at, (element(mask, here), ZERO)), (new, written, (element(mask, here), ONE))]
    if not all(is_read_exactly(each, value) for each, _, _ in found):
        return []
    return [(_as_stored(element(each, broadcast(index, each.shape)), value), [fact]) for each, index, fact in found]


def _as_stored(x: Element, result: Value) -> Element:
    number = x.range.only
    is_written = x.value.node is None and number is not None and result.dtype.is_floating_point
    return unknown((number, result.dtype), exactly(nearest(number or 0.0, result.dtype))) if is_written else x


def truth_of(x: Element, holds: bool) -> Fact:
    """Say what an element can be if it counts as true, or as false."""
    return x, (ONE if x.value.dtype == torch.bool else _NOT_ZERO) if holds else ZERO


def consequences(x: Element, fact: Range) -> Iterator[Fact]:
    """Yield the fact itself, and what it says about the elements that `x` is made from."""
    yield x, fact
    is_decided = not (fact.zero and can_be_true(fact))
    if x.op == "aten::abs" and not x.operand(0).value.dtype.is_complex:
        size = fact.within(low=0.0)._replace(neg_inf=NOBODY)
        yield from consequences(x.operand(0), join(size, neg(size)))
    elif x.value.dtype == torch.bool and is_decided:
        for operand, known in _of_flag(x, not fact.zero):
            yield from consequences(operand, known)
    elif x.op == "aten::mul" and not (fact.zero or meet(x.range, fact).nan):
        for operand in (x.operand(0), x.operand(1)):
            yield from consequences(*truth_of(operand, True)) if operand.value.dtype == torch.bool else ()
    elif (is_extreme(x, "max") or is_extreme(x, "min")) and not x.range.nan and is_single(x.at):
        yield from consequences(attained(x), fact)
        bound = between(-INF, fact.greatest) if is_extreme(x, "max") else between(fact.least, INF)
        for member in members(x) if x.range.is_finite and x.value.args[0].range.is_finite else ():
            yield from consequences(member, bound)
    elif x.op == "aten::index_put" and is_single(x.at):
        possible = [each for each in alternatives(x) if can_be(each[0].range, fact)]
        for option, facts in possible if len(possible) == 1 else ():
            yield from (each for known in (*facts, (option, fact)) for each in consequences(*known))


def can_be(x: Range, fact: Range) -> bool:
    return not (both := meet(x, fact)).is_empty or not both.is_finite


def _of_flag(x: Element, holds: bool) -> Iterator[Fact]:
    if x.op in CASTS or x.op in _NOT:
        yield truth_of(x.operand(0), holds == (x.op in CASTS))
    elif x.op in (*_AND, *_OR):
        for position in (0, 1):  # both operands are known, or one decides because the other cannot
            other = x.operand(1 - position).range
            if (x.op in _AND) == holds or not (can_be_true(other) if holds else other.zero):
                yield truth_of(x.operand(position), holds)
    elif x.op == "aten::isnan":
        yield x.operand(0), _NAN if holds else _NUMBER
    elif x.op == "aten::isinf":
        yield x.operand(0), EMPTY.plus(NOBODY, ON_PURPOSE, ON_PURPOSE) if holds else between(-INF, INF).plus(ON_PURPOSE)
    elif name := relation(x, holds):
        yield from _compared(x, name, admits_nan=holds == (x.op == "aten::ne"))  # only `!=` is true of NaN


def relation(test: Element, holds: bool) -> str | None:
    """Name the relation in which the operands of a comparison stand, if they are numbers."""
    name = test.op.removeprefix("aten::")
    return (name if holds else _NEGATED[name]) if name in _NEGATED else None


def _compared(test: Element, name: str, *, admits_nan: bool) -> Iterator[Fact]:
    left, right = test.operand(0), test.operand(1)
    if left.same(right):
        yield left, (_NAN if name == "ne" else ANYTHING if admits_nan else _NUMBER)
        return
    dtype = working_dtype(test.value)
    for x, other, how in ((left, right, name), (right, left, _MIRRORED[name])):
        is_rounded = dtype.is_floating_point and x.value.dtype != dtype and x.value.dtype != torch.bool
        if x.value.node is None or is_rounded or (admits_nan and other.range.nan):
            continue
        bound = other.range
        if dtype.is_floating_point and bound.dtype != dtype:
            bound = join(*(stored(bound, each, assume_finite=True) for each in (dtype, compute_dtype(dtype))))
        fact = satisfying(how, bound, x.value.dtype)
        yield x, fact._replace(nan=ON_PURPOSE if admits_nan else NOBODY)


def satisfying(how: str, bound: Range, dtype: torch.dtype) -> Range:
    """The numbers that stand in the relation `how` to some value of `bound`."""
    if how in ("lt", "le"):
        return neg(satisfying(_MIRRORED[how], neg(bound), dtype))
    if how == "eq":
        return bound
    if how == "ne":
        if bound.is_empty and bool(bound.pos_inf) != bool(bound.neg_inf):
            return _NUMBER._replace(pos_inf=NOBODY) if bound.pos_inf else _NUMBER._replace(neg_inf=NOBODY)
        if (point := bound.only) is None:
            return _NUMBER
        return join(*(satisfying(side, bound, dtype) for side in ("lt", "gt")))._replace(zero=point != 0)
    if bound.neg_inf:
        return _NUMBER._replace(neg_inf=NOBODY) if how == "gt" else _NUMBER
    if bound.is_empty:
        return EMPTY.plus(pos_inf=ON_PURPOSE)
    return between(next_above(bound.low, dtype) if how == "gt" else bound.low, INF).plus(pos_inf=ON_PURPOSE)
