"""What a Python `if` on a tensor says about the rest of the path: under `if n > 0:`, `n` is positive."""

from collections.abc import Iterator
from dataclasses import replace

from fxnan.ranges.arithmetic import ANYTHING, can_be_true
from fxnan.ranges.range import Range, meet
from fxnan.ranges.relations.conditions import consequences, truth_of
from fxnan.ranges.relations.elements import Element, element
from fxnan.ranges.relations.symbols import EVERY
from fxnan.ranges.value import Some, Value


class Branches:
    """Only finite values are narrowed: a NaN that a branch tests for has still been made."""

    def __init__(self) -> None:
        self._every: dict[int, Range] = {}
        self._some: dict[int, Range] = {}
        self._narrowed: dict[Value, Value] = {}

    def take(self, test: Value, holds: bool) -> None:
        if not (can_be_true(test.range) if holds else test.range.zero):  # a guess on the meta device can be wrong
            return
        self._narrowed.clear()
        for subject, fact, is_of_all in _learned(element(test), holds):
            if all(symbol in (None, EVERY) for symbol in subject.at):
                number = subject.value.number
                if is_of_all:
                    self._every[number] = meet(self._every.get(number, ANYTHING), fact)
                else:
                    self._some[number] = fact

    def narrowed(self, value: Value) -> Value:
        """The value as the ops after the branches see it."""
        if value.number not in self._every and value.number not in self._some:
            return value
        if value not in self._narrowed:
            every = value.range.with_finite(meet(value.range, self._every.get(value.number, ANYTHING)))
            some = value.some
            if value.number in self._some:
                case = every.with_finite(meet(every, self._some[value.number]))
                some = (Some(frozenset(range(len(value.shape))), 1, (case,), hash((value.number, case))), *some)
            self._narrowed[value] = replace(value, range=every, some=some)
        return self._narrowed[value]


def _learned(test: Element, holds: bool) -> Iterator[tuple[Element, Range, bool]]:
    """Each fact, and whether it is about every element of its subject or about some element."""
    for subject, fact in consequences(*truth_of(test, holds)):
        yield subject, fact, True
        is_zero = fact.only == 0
        if subject.op not in ("aten::any", "aten::all", "aten::sum") or (fact.zero and not is_zero):
            continue
        terms = subject.row()
        if subject.op == "aten::sum" and terms.range.least < 0:
            continue
        if is_zero == (subject.op == "aten::all"):
            yield *truth_of(terms, not is_zero), False
        else:
            yield from _learned(terms, not is_zero)
