"""Narrow elements by what is given, as in an arm of a `where`, and drop the Inf and NaN that cannot occur there."""

from collections.abc import Callable, Hashable, Iterable
from functools import reduce
from itertools import islice

from fxnan import kinds
from fxnan.ranges.arithmetic import ANYTHING, maximum, minimum, neg, sub
from fxnan.ranges.evaluate import exact_result, finish
from fxnan.ranges.floats import format_of
from fxnan.ranges.range import NOBODY, ZERO, Blame, Range, join, meet, stored
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations.conditions import Fact, alternatives, can_be, consequences, relation, satisfying, truth_of
from fxnan.ranges.relations.elements import Element, arms, element, picked_by, position_in
from fxnan.ranges.relations.forms import cone, form, is_extreme, members, pairs
from fxnan.ranges.relations.sequences import under_triangle
from fxnan.ranges.relations.symbols import At, Picked, at, replaced
from fxnan.ranges.value import Value

_DEPTH, _MOST_FACTS, _MOST_PIECES = 10, 128, 64
_ROW_WISE = {f"aten::_{name}softmax{way}" for name in ("", "log_") for way in ("", "_backward_data")}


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


def given(x: Element, condition: Element, holds: bool, known: Range) -> Range:
    """Return the part of `known` that `x` can be where the condition has the value `holds`."""
    return _both(known, Given([truth_of(condition, holds)]).range_at(x))


def kept_by(mask: Value, x: Value) -> Range:
    """Bound `x[mask]`. If it may not be finite and the mask is a stack, each piece has its own reasons."""
    here = position_in(x).at
    places = [here]
    stack = next((each for each in cone(element(mask)) if each.op == "aten::stack"), None)
    if stack is not None and not x.range.is_finite:
        dim = stack.at[stack.value.argument(1, "dim", 0)]
        if isinstance(dim, int) and x.shape[dim] <= _MOST_PIECES:
            places = [replaced(here, dim, at(i, x.shape[dim])) for i in range(x.shape[dim])]
    return join(*(given(element(x, each), element(mask, each[: len(mask.shape)]), True, x.range) for each in places))


def _both(first: Range, second: Range) -> Range:
    """Two accounts of one element: a hazard stands only if both name it."""

    def shared(one: Blame, other: Blame) -> Blame:
        return one & other or (one and other)  # they may also agree on the value and differ on who is to blame

    return meet(first, second)._replace(
        nan=shared(first.nan, second.nan),
        pos_inf=shared(first.pos_inf, second.pos_inf),
        neg_inf=shared(first.neg_inf, second.neg_inf),
    )


class Given:
    """It holds what some facts say of elements, and runs the rules behind an element again under them."""

    def __init__(self, facts: Iterable[Fact], closer: Callable[[Element, "Given"], Range] | None = None) -> None:
        self.facts, self._closer = list(facts), closer
        self._done: dict[Hashable, Range] = {}
        self._differences: dict[Hashable, Range] = {}
        self.ranges: dict[Hashable, Range] = {}
        self.orders: list[tuple[Element, Element, float]] = []
        """The first element exceeds the second by at least so much, if both are finite."""
        self._earliest = 2**62
        known = [each for fact in self.facts for each in islice(consequences(*fact), _MOST_FACTS)]
        for subject, fact in known:
            self.ranges[subject.key] = meet(self.ranges.get(subject.key, ANYTHING), fact)
            self._earliest = min(self._earliest, subject.value.number)
        for subject, _ in known:
            self._note_difference(subject, self.ranges[subject.key])

    def _note_difference(self, x: Element, fact: Range) -> None:
        ends, dtype = next(pairs(x, "sub"), None), x.value.dtype
        if fact.only is not None and (name := relation(x, bool(fact.only))) and x.is_plain(x.op):
            ends, dtype = (x.operand(0), x.operand(1)), x.value.args[0].dtype
            fact = satisfying(name, ZERO, dtype)
        if (
            ends is None
            or None in (ends[0].value.node, ends[1].value.node)
            or not ends[0].value.dtype.is_floating_point
        ):
            return
        for (a, b), difference in ((ends, fact), (ends[::-1], neg(fact))):
            self._differences[dtype, self._name(a), self._name(b)] = difference
            if difference.least >= 0 and not difference.is_empty:
                self.orders.append((a, b, difference.low * (1 - format_of(dtype).ulp)))

    def _name(self, x: Element) -> Hashable:
        """Equal constants have one name, and so have elements whose positions are equal in this case."""
        if x.value.constant is not None and all(isinstance(symbol, int | At | None) for symbol in x.at):
            places = tuple(slice(None) if isinstance(s, int) else s.position if isinstance(s, At) else 0 for s in x.at)
            part = x.value.constant[places]
            return repr(part.tolist()) if part.numel() < 2**15 else x.key, *(s for s in x.at if isinstance(s, int))
        return x.value.number, tuple(map(self._position, x.at, x.value.shape))

    def _position(self, symbol: Hashable, size: int) -> Hashable:
        if not isinstance(symbol, Picked) or symbol.holder is None:
            return symbol
        holder = Element(symbol.holder, symbol.at)
        while len(options := self._possible(holder)) == 1:
            holder = options[0]
        return picked_by(holder.value, holder.at, size)

    def _possible(self, x: Element) -> list[Element]:
        found = [each for each, facts in alternatives(x) if all(can_be(self.range_at(y), fact) for y, fact in facts)]
        if form(x).op == "max" and self.range_at(found[0]).least >= found[1].range.greatest:
            return found[:1]
        return found

    def range_at(self, x: Element, depth: int = _DEPTH) -> Range:
        key, value = (id(x.value), x.at), x.value
        if key not in self._done:
            result = value.range
            if depth and value.number > self._earliest and value.op in RULES:
                result = self._again(x, depth - 1)
            for a, b in pairs(x, "sub") if self._differences else ():
                fact = self._differences.get((value.dtype, self._name(a), self._name(b)), ANYTHING)
                if fact.low > 0:  # the larger is then clear of the least that the smaller can be
                    larger = meet(a.range, satisfying("gt", b.range, a.value.dtype))._replace(dtype=value.dtype)
                    fact = meet(fact, stored(sub(larger, b.range), value.dtype, assume_finite=True))
                result = result.with_finite(meet(result, fact))
            if self._closer is not None:
                result = result.with_finite(meet(result, self._closer(x, self)))
            self._done[key] = meet(result, self.ranges[x.key]) if x.key in self.ranges else result
        return self._done[key]

    def _again(self, x: Element, depth: int) -> Range:
        value, result = x.value, x.value.range
        if RULES[value.op].pointwise:
            operands = {each: self.operand(x, each, depth) for each in value.operands()}
            if any(narrowed != operand.range for operand, narrowed in operands.items()):
                return _both(result, finish(exact_result(value, operands.__getitem__), value))
        elif (is_extreme(x, "max") or is_extreme(x, "min")) and (row := members(x)):
            combine = maximum if is_extreme(x, "max") else minimum
            return _both(result, reduce(combine, (self.range_at(member, depth) for member in row)))
        elif not result.is_finite and value.op in _ROW_WISE:
            return self._in_open_row(x, depth)
        return result

    def operand(self, x: Element, operand: Value, depth: int) -> Range:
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
