"""Linear forms over products of atoms, and their least value when each atom lies in an interval."""

import math
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

Monomial = tuple[int, ...]
"""The atoms of a product in order, each as often as its power."""
Span = tuple[Decimal, Decimal]
_MOST_CORNERS = 27


class Linear(dict[Monomial, Decimal]):
    """The coefficient of each monomial. None is 0."""

    @classmethod
    def of(cls, terms: Iterable[tuple[Monomial, Decimal]]) -> "Linear":
        total = cls()
        for monomial, factor in terms:
            if factor := total.pop(monomial) + factor if monomial in total else factor:
                total[monomial] = factor
        return total

    def plus(self, other: "Linear") -> "Linear":
        return Linear.of((*self.items(), *other.items()))

    def times(self, other: "Linear") -> "Linear":
        return Linear.of((tuple(sorted(m + n)), p * q) for m, p in self.items() for n, q in other.items())


def without(monomial: Monomial, atom: int, count: int = 1) -> Monomial:
    first = monomial.index(atom) if count else 0
    return monomial[:first] + monomial[first + count :]


class Box(dict[Monomial, Span]):
    """The interval of each atom, from which that of a product follows."""

    def __missing__(self, monomial: Monomial) -> Span:
        ends = [Decimal(1)]
        for atom, power in Counter(monomial).items():
            low, high = self[(atom,)]
            own = [math.prod([end] * power, start=Decimal(1)) for end in (low, high, min(max(low, Decimal(0)), high))]
            ends = [end * other for end in (min(ends), max(ends)) for other in own]
        self[monomial] = min(ends), max(ends)
        return self[monomial]

    def sign(self, monomial: Monomial, factor: Decimal) -> int:
        """Return 1 if the term is never negative, -1 if it is never positive, and otherwise 0."""
        low, high = self[monomial]
        return (1 if low >= 0 else -1 if high <= 0 else 0) * (1 if factor > 0 else -1)

    def magnitude(self, monomial: Monomial) -> Decimal:
        return max(-self[monomial][0], self[monomial][1])

    def least(self, form: Linear, corners: int = _MOST_CORNERS) -> Decimal:
        """Bound the form from below. An atom of several terms takes one value in all, by the Bernstein basis."""
        plain = sum((factor * self[monomial][factor < 0] for monomial, factor in form.items()), Decimal(0))
        for (a, b), factor in (term for term in form.items() if len(term[0]) == 2 and term[0][0] != term[0][1]):
            if min(form.get((a, a), 0), form.get((b, b), 0)) > 0:  # the square of `a + b` or `a - b` is not negative
                half = abs(factor) * Decimal("0.5")
                plain = max(
                    plain, self.least(form.plus(Linear({(a, b): -factor, (a, a): -half, (b, b): -half})), corners)
                )
                break
        uses = Counter(atom for monomial in form for atom in set(monomial))
        atom = max(uses, key=uses.__getitem__, default=0)
        degree = max((monomial.count(atom) for monomial in form), default=0)
        if uses[atom] < 2 or degree > 2 or corners <= degree:
            return plain
        low, high = self[(atom,)]
        powers = [(1, low, low * low), (1, high, high * high), (1, (low + high) * Decimal("0.5"), low * high)]
        best = Decimal("Infinity")
        for values in powers[: degree + 1]:
            terms = ((without(m, atom, m.count(atom)), factor * values[m.count(atom)]) for m, factor in form.items())
            if (best := min(best, self.least(Linear.of(terms), corners // (degree + 1)))) <= plain:
                return plain
        return best
