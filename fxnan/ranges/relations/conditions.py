"""Narrow what a condition selects, as in the arms of a `where`, and drop the Inf and NaN that it never selects."""

from collections.abc import Iterator
from functools import partial

import torch

from fxnan import kinds
from fxnan.ranges.arithmetic import ANYTHING, can_be_true, neg
from fxnan.ranges.evaluate import CASTS, exact_result, finish, working_dtype
from fxnan.ranges.floats import compute_dtype, next_above
from fxnan.ranges.range import EMPTY, INF, NOBODY, ON_PURPOSE, ONE, ZERO, Blame, Range, between, join, meet, stored
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations.elements import Element, arms, position_in
from fxnan.ranges.relations.sequences import under_triangle
from fxnan.ranges.relations.symbols import Index
from fxnan.ranges.value import Value

_DEPTH = 8
GATE_REACH = 4
_ARITHMETIC = {"aten::add", "aten::sub", "aten::rsub", "aten::mul", "aten::where", *CASTS}
_ROW_WISE = {f"aten::_{name}softmax{way}" for name in ("", "log_") for way in ("", "_backward_data")}
_NAN = EMPTY.plus(nan=ON_PURPOSE)
_NUMBER = ANYTHING._replace(nan=NOBODY)
_NOT_ZERO = ANYTHING._replace(zero=False)
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}
_NEGATED = {"gt": "le", "ge": "lt", "lt": "ge", "le": "gt", "eq": "ne", "ne": "eq"}
_NOT = ("aten::logical_not", "aten::bitwise_not")
_AND = ("aten::logical_and", "aten::bitwise_and", "aten::mul")
_OR = ("aten::logical_or", "aten::bitwise_or")

Fact = tuple[Element, Range]


def selected(value: Value) -> Range:
    """The result of a `where` or `masked_fill`."""
    here = position_in(value)
    condition, if_true, if_false = arms(value)
    narrowed = {}
    for arm, holds in ((if_true, True), (if_false, False)):
        if arm.node is not None and arm.range.only is None and if_true is not if_false:
            known = under_triangle(here.beside(arm), condition, holds, arm.range, value.shape)
            narrowed[arm] = given(here.beside(arm), here.beside(condition), holds, known)
    return exact_result(value, lambda operand: narrowed.get(operand, operand.range))


def by_cases(x: Element, known: Range) -> Range:
    """Arithmetic with a mask, such as `x + (x == 0)` or `x * keep + (1 - keep)`, for each of the mask's two values."""
    gate = _gate(x, GATE_REACH + 1)
    if gate is None:
        return known
    cases = []
    for holds in (False, True):
        narrowing = _Narrowing(gate, holds)
        cases.append(exact_result(x.value, partial(narrowing.operand, x)))
    return _both(known, join(*cases))


def gate_reach(value: Value) -> int:
    """How many more pointwise ops a mask in or just behind the value is looked for through."""
    if _is_gate(value):
        return GATE_REACH
    if value.op not in _ARITHMETIC and not (value.op in RULES and RULES[value.op].moves):
        return 0
    return max(max((each.gated for each in value.operands()), default=0) - (value.op in _ARITHMETIC), 0)


def _is_gate(value: Value) -> bool:
    x = value.range
    return (x.low, x.high, x.tiny) == (0, 1, 1) and x.is_finite and value.constant is None


def _gate(x: Element, depth: int) -> Element | None:
    """The earliest mask that `x` is computed from."""
    if depth and x.op in _ARITHMETIC and x.value.dtype != torch.bool:
        for operand in x.value.operands():
            if operand.gated and (gate := _gate(x.beside(operand), depth - 1)) is not None:
                return gate
    return x if _is_gate(x.value) else None


def given(x: Element, condition: Element, holds: bool, known: Range) -> Range:
    """The part of `known` that `x` can be where the condition has the value `holds`."""
    return _both(known, _Narrowing(condition, holds).range_at(x, _DEPTH))


def _both(first: Range, second: Range) -> Range:
    """Two accounts of one element: a hazard stands only if both name it."""

    def shared(one: Blame, other: Blame) -> Blame:
        return one & other or (one and other)  # they may also agree on the value and differ on who is to blame

    return meet(first, second)._replace(
        nan=shared(first.nan, second.nan),
        pos_inf=shared(first.pos_inf, second.pos_inf),
        neg_inf=shared(first.neg_inf, second.neg_inf),
    )


class _Narrowing:
    """Runs the pointwise rules behind an element again, on operands that the facts have narrowed."""

    def __init__(self, condition: Element, holds: bool) -> None:
        self._facts: dict[tuple[int, Index], Range] = {}
        for subject, fact in facts_from(condition, holds):
            self._facts[subject.key] = meet(self._facts.get(subject.key, ANYTHING), fact)
        self._earliest = min(number for number, _ in self._facts)
        self._done: dict[tuple[int, Index], Range] = {}

    def range_at(self, x: Element, depth: int) -> Range:
        key, value = (id(x.value), x.at), x.value
        if key not in self._done:
            result = value.range
            if depth and value.number > self._earliest and value.op in RULES:
                if RULES[value.op].pointwise:
                    operands = {each: self.operand(x, each, depth - 1) for each in value.operands()}
                    if any(narrowed != operand.range for operand, narrowed in operands.items()):
                        result = _both(result, finish(exact_result(value, operands.__getitem__), value))
                elif not result.is_finite and value.op in _ROW_WISE:
                    result = self._in_open_row(x, depth - 1)
            self._done[key] = meet(result, self._facts[x.key]) if x.key in self._facts else result
        return self._done[key]

    def operand(self, x: Element, operand: Value, depth: int = GATE_REACH) -> Range:
        return operand.range if operand.node is None else _both(operand.range, self.range_at(x.beside(operand), depth))

    def _in_open_row(self, x: Element, depth: int) -> Range:
        """A softmax fails on a row that is all -inf, and so not in the row of a score that is not masked."""
        value, result = x.value, x.value.range
        if value.op.endswith("backward_data"):
            gradient, shares = value.args[:2]
            gone = shares.range.nan - self.operand(x, shares, depth).nan - gradient.range.blame
        elif self.operand(x, value.args[0], depth).neg_inf:
            gone = NOBODY
        else:
            result = result._replace(neg_inf=result.neg_inf - value.args[0].range.neg_inf)
            gone = frozenset(h for h in result.nan if h.node is value.node and h.kind is kinds.MASKED_SOFTMAX)
        return result._replace(nan=result.nan - gone, pos_inf=result.pos_inf - gone, neg_inf=result.neg_inf - gone)


def facts_from(condition: Element, holds: bool) -> Iterator[Fact]:
    """What follows for other elements from the condition being true, or false."""
    yield from _consequences(condition, truth_range(condition, holds))


def truth_range(x: Element, holds: bool) -> Range:
    """What an element can be if it counts as true, or as false."""
    return (ONE if x.value.dtype == torch.bool else _NOT_ZERO) if holds else ZERO


def _consequences(x: Element, fact: Range) -> Iterator[Fact]:
    """The fact itself, and what it says about the operands of `x`."""
    yield x, fact
    if x.op == "aten::abs" and not x.operand(0).value.dtype.is_complex:
        size = fact.within(low=0.0)._replace(neg_inf=NOBODY)
        yield from _consequences(x.operand(0), join(size, neg(size)))
    if x.op in CASTS and x.value.dtype == torch.bool and not (fact.zero and can_be_true(fact)):
        yield from facts_from(x.operand(0), not fact.zero)
    if x.value.dtype != torch.bool or (fact.zero and can_be_true(fact)):
        return
    holds, name = not fact.zero, x.op.partition("::")[2]
    if x.op in _NOT:
        yield from facts_from(x.operand(0), not holds)
    elif x.op in (_AND if holds else _OR):
        for position in (0, 1):
            yield from facts_from(x.operand(position), holds)
    elif x.op in (*_AND, *_OR):  # one operand decides, and it is known which if the other cannot
        for position in (0, 1):
            other = x.operand(1 - position).range
            if not (can_be_true(other) if holds else other.zero):
                yield from facts_from(x.operand(position), holds)
    elif x.op == "aten::isnan":
        yield x.operand(0), _NAN if holds else _NUMBER
    elif x.op == "aten::isinf":
        yield x.operand(0), EMPTY.plus(NOBODY, ON_PURPOSE, ON_PURPOSE) if holds else between(-INF, INF).plus(ON_PURPOSE)
    elif name in _MIRRORED:
        yield from _compared(x, name, holds)


def _compared(test: Element, name: str, holds: bool) -> Iterator[Fact]:
    left, right = test.operand(0), test.operand(1)
    admits_nan = holds == (name == "ne")  # every comparison with NaN is false, except `!=`
    relation = name if holds else _NEGATED[name]
    if left.same(right):
        yield left, (_NAN if relation == "ne" else ANYTHING if admits_nan else _NUMBER)
        return
    dtype = working_dtype(test.value)
    for x, other, how in ((left, right, relation), (right, left, _MIRRORED[relation])):
        is_rounded = dtype.is_floating_point and x.value.dtype != dtype and x.value.dtype != torch.bool
        if x.value.node is None or is_rounded or (admits_nan and other.range.nan):
            continue
        bound = other.range
        if dtype.is_floating_point and bound.dtype != dtype:
            bound = join(*(stored(bound, each, assume_finite=True) for each in (dtype, compute_dtype(dtype))))
        fact = _satisfying(how, bound, x.value.dtype)
        yield from _consequences(x, fact._replace(nan=ON_PURPOSE if admits_nan else NOBODY))


def _satisfying(relation: str, bound: Range, dtype: torch.dtype) -> Range:
    """The numbers that stand in `relation` to some value of `bound`."""
    if relation in ("lt", "le"):
        return neg(_satisfying(_MIRRORED[relation], neg(bound), dtype))
    if relation == "eq":
        return bound
    if relation == "ne":
        if bound.is_empty and bool(bound.pos_inf) != bool(bound.neg_inf):
            return _NUMBER._replace(pos_inf=NOBODY) if bound.pos_inf else _NUMBER._replace(neg_inf=NOBODY)
        if (point := bound.only) is None:
            return _NUMBER
        return join(*(_satisfying(side, bound, dtype) for side in ("lt", "gt")))._replace(zero=point != 0)
    if bound.neg_inf:
        return _NUMBER._replace(neg_inf=NOBODY) if relation == "gt" else _NUMBER
    if bound.is_empty:
        return EMPTY.plus(pos_inf=ON_PURPOSE)
    return between(next_above(bound.low, dtype) if relation == "gt" else bound.low, INF).plus(pos_inf=ON_PURPOSE)
