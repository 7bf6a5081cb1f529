"""Bound arithmetic in which one element occurs more than once, such as a discriminant.

Ranges treat each occurrence as a number of its own. Here the arithmetic is multiplied out, and the polynomial is
bounded by its coefficients in the Bernstein basis, between which all its values lie. The rounding of each op is
added to that as an absolute error.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from fxnan.ranges.floats import format_of, nearest
from fxnan.ranges.range import REALS, Range, between
from fxnan.ranges.relations.elements import Element
from fxnan.ranges.relations.forms import Form, form

_MOST_OPS, _MOST_TERMS, _MOST_COEFFICIENTS = 24, 32, 128
_LARGEST = 1e30
_OWN_ERROR = 2.0**-44
"""Of this module's arithmetic in float64, relative to the size of the terms."""

Monomial = tuple[int, ...]
"""The positions of its unknowns in order, each as often as its power."""


class _Polynomial(NamedTuple):
    terms: dict[Monomial, float]
    error: float
    """How far the value that PyTorch computes can be from the polynomial's."""
    size: float
    """A bound on the sum of the terms' magnitudes, before any of them cancel."""


class _TooLargeError(Exception):
    pass


def polynomial_range(x: Element) -> Range:
    """A bound on the finite values of `x`; all reals if its arithmetic repeats no element."""
    expansion = _Expansion(x)
    if not expansion.is_opened(x):
        return REALS
    try:
        whole = expansion.of(x)
        low, high = _bernstein(whole.terms, [each.range for each in expansion.unknowns])
    except _TooLargeError:
        return REALS
    slack = whole.error + _OWN_ERROR * whole.size
    return between(low - slack, high + slack)


def _arithmetic(x: Element) -> Form:
    found = form(x) if x.value.dtype.is_floating_point and x.value.constant is None else Form()
    is_scaling = found.op == "div" and found.operands[1].value.node is None and found.operands[1].range.only
    return found if found.op in ("add", "sub", "mul", "neg") or is_scaling else Form()


class _Expansion:
    """Opens only the ops behind which some element occurs twice, so that all others keep their own ranges."""

    def __init__(self, root: Element) -> None:
        self.unknowns: list[Element] = []
        self._forms: dict[Hashable, Form] = {}
        self._uses: Counter[Hashable] = Counter()
        self._done: dict[Hashable, _Polynomial] = {}
        self._opened: dict[Hashable, bool] = {}
        waiting = [root]
        for x in waiting:
            if x.key not in self._forms and len(self._forms) < _MOST_OPS and (found := _arithmetic(x)).op:
                self._forms[x.key] = found
                varying = [each for each in found.operands if each.range.only is None]
                self._uses.update(each.key for each in varying)
                waiting += varying

    def is_opened(self, x: Element) -> bool:
        if x.key not in self._opened:
            operands = self._forms.get(x.key, Form()).operands
            self._opened[x.key] = any(self._uses[each.key] > 1 or self.is_opened(each) for each in operands)
        return self._opened[x.key]

    def of(self, x: Element) -> _Polynomial:
        if x.key not in self._done:
            if x.range.is_empty or x.range.magnitude > _LARGEST:
                raise _TooLargeError
            self._done[x.key] = self._opened_up(x) if self.is_opened(x) else self._closed(x)
        return self._done[x.key]

    def _closed(self, x: Element) -> _Polynomial:
        if (number := x.range.only) is not None:
            return _Polynomial({(): number}, 0.0, abs(number))
        self.unknowns.append(x)
        return _Polynomial({(len(self.unknowns) - 1,): 1.0}, 0.0, x.range.magnitude)

    def _opened_up(self, x: Element) -> _Polynomial:
        op, operands = self._forms[x.key]
        limits = format_of(x.value.dtype)
        parts = [self.of(each) for each in operands]
        sizes = [each.range.magnitude for each in operands]
        if op == "neg":
            return _negated(parts[0])
        if op == "div":  # a kernel may round the divisor, and may multiply by its rounded reciprocal
            if not limits.normal < sizes[1] < 1 / limits.normal:
                raise _TooLargeError
            sizes[1] = 1 / sizes[1]
            parts[1] = _Polynomial({(): 1 / parts[1].terms[()]}, 2 * limits.ulp * sizes[1], sizes[1])
        for i, each in enumerate(operands):
            if each.value.node is None and op != "div":  # a written number is rounded first
                parts[i] = parts[i]._replace(error=abs(nearest(sizes[i], x.value.dtype) - sizes[i]))
        a, b = parts
        if op in ("add", "sub"):
            exact = _sum(a, b if op == "add" else _negated(b))
        else:
            exact = _product(a, b)._replace(error=sizes[0] * b.error + sizes[1] * a.error + a.error * b.error)
        if len(exact.terms) > _MOST_TERMS or not exact.error + exact.size < _LARGEST:
            raise _TooLargeError
        return exact._replace(error=exact.error + limits.ulp * x.range.magnitude + limits.least)


def _negated(a: _Polynomial) -> _Polynomial:
    return a._replace(terms={monomial: -factor for monomial, factor in a.terms.items()})


def _sum(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    terms = {monomial: a.terms.get(monomial, 0.0) + b.terms.get(monomial, 0.0) for monomial in a.terms | b.terms}
    return _Polynomial(terms, a.error + b.error, a.size + b.size)


def _product(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    terms: dict[Monomial, float] = {}
    for (first, p), (second, q) in itertools.product(a.terms.items(), b.terms.items()):
        monomial = tuple(sorted(first + second))
        terms[monomial] = terms.get(monomial, 0.0) + p * q
    return _Polynomial(terms, 0.0, a.size * b.size)


def _bernstein(terms: dict[Monomial, float], unknowns: list[Range]) -> tuple[float, float]:
    powers = [([monomial.count(i) for i in range(len(unknowns))], factor) for monomial, factor in terms.items()]
    degrees = [max(each[i] for each, _ in powers) for i in range(len(unknowns))]
    if math.prod(degree + 1 for degree in degrees) > _MOST_COEFFICIENTS or max(degrees, default=0) > 8:
        raise _TooLargeError
    tables = [
        [[_of_power(power, highs, degree, x) for power in range(degree + 1)] for highs in range(degree + 1)]
        for degree, x in zip(degrees, unknowns, strict=True)
    ]
    coefficients = [
        sum(factor * math.prod(row[power] for row, power in zip(rows, each, strict=True)) for each, factor in powers)
        for rows in itertools.product(*tables)
    ]
    if not all(map(math.isfinite, coefficients)):
        raise _TooLargeError
    return min(coefficients), max(coefficients)


def _of_power(power: int, highs: int, degree: int, x: Range) -> float:
    """A Bernstein coefficient of `x ** power`: the mean product of `power` of `degree` ends, `highs` of them high."""
    ways = ((k, math.comb(highs, k) * math.comb(degree - highs, power - k)) for k in range(power + 1))
    return sum(count * x.high**k * x.low ** (power - k) for k, count in ways) / math.comb(degree, power)
