"""The one question that relates elements: how low can a linear form over them be?

The latest atom that shares a source with another is replaced by an estimate from its op, until the intervals of the
atoms give a good enough answer. Claims hold wherever the atoms of the form are finite.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import MAX_PREC, Decimal, localcontext
from functools import reduce

from fxnan.ranges.range import meet
from fxnan.ranges.relations.cases import Given
from fxnan.ranges.relations.conditions import Fact, truth_of
from fxnan.ranges.relations.elements import Element, is_lossless
from fxnan.ranges.relations.estimates import Estimate, Option, Scope, Term, before_rounding, estimates, largest_error
from fxnan.ranges.relations.forms import is_choice
from fxnan.ranges.relations.kinship import Kinship
from fxnan.ranges.relations.linear import Box, Linear, Monomial, without
from fxnan.ranges.relations.sequences import in_same_order, known_gap

_STEPS, _MOST_TERMS, _HIGHEST_DEGREE = 160, 12, 6  # these bound the work of one question
_SERIALS = 2**20
_INFINITE, _ZERO = Decimal("Infinity"), Decimal(0)
Signed = tuple[int, int]  # an atom after its factor, which is 1 or 2 with a sign


class _ImpossibleError(Exception):
    """The case at hand has an atom with no finite value."""


@dataclass
class _Question:
    kinship: Kinship
    steps: int = _STEPS
    atoms: dict[Hashable, int] = field(default_factory=dict)
    orders: dict[Hashable, list[tuple[Element, Element, float]]] = field(default_factory=dict)

    def guess(self, attempt: Callable[..., Decimal], *args: object) -> Decimal:
        """Let an attempt use only half of the steps that are left."""
        self.steps -= (kept := self.steps // 2)
        found = attempt(*args)
        self.steps += kept
        return found


def least(terms: Sequence[Term], kinship: Kinship, case: Given | None = None, goal: float = 1e-300) -> float:
    """Bound the sum of the terms from below, and stop at `goal`. It is averaged over `Drawn` positions of level 0."""
    search = _Elimination(_Question(kinship), case or Given(()), {})
    try:
        with localcontext(prec=MAX_PREC):  # sums and products are exact
            bound = search.least(search.linear(terms), Decimal(goal), 0)
    except _ImpossibleError:
        return -math.inf
    return float(bound) or (-math.ulp(0.0) if bound < 0 else 0.0)


class _Elimination:
    """It works within one case. A `level` counts the splits so far, after each of which drawn positions stay fixed."""

    def __init__(self, question: _Question, case: Given, elements: dict[int, Element]) -> None:
        self._question, self._case, self._box = question, case, Box()
        self._elements: dict[int, Element] = {}
        self._gaps: dict[tuple[Signed, Signed], Decimal] = {}
        for x in elements.values():
            self._atom(x)

    def _atom(self, x: Element) -> int:
        atoms = self._question.atoms
        atom = atoms.setdefault(x.key, x.value.number * _SERIALS + len(atoms))
        if atom not in self._elements:
            span = meet(x.range, self._case.ranges[x.key]) if x.key in self._case.ranges else x.range
            if span.is_empty:
                raise _ImpossibleError
            self._elements[atom], self._box[(atom,)] = x, (Decimal(span.low), Decimal(span.high))
        return atom

    def linear(self, terms: Iterable[Term]) -> Linear:
        found = []
        for number, factors in terms:
            factor, atoms = Decimal(number), []
            for x in factors:
                if x.range.low == x.range.high:
                    factor *= Decimal(x.range.low)
                else:
                    atoms.append(self._atom(x))
            found.append((tuple(sorted(atoms)), factor))
        return Linear.of(found)

    def least(self, form: Linear, goal: Decimal, level: int) -> Decimal:
        plain = self._box.least(form)
        if plain >= goal or self._question.steps <= 0 or not (related := self._related(form)):
            return plain
        self._question.steps -= 1
        self._question.kinship.steps += 1
        linked = {atom for monomial in form if not related.isdisjoint(monomial) for atom in monomial}
        core = Linear({monomial: factor for monomial, factor in form.items() if not linked.isdisjoint(monomial)})
        rest = self._box.least(Linear({monomial: form[monomial] for monomial in form if monomial not in core}))
        scale, is_linear = min(map(abs, core.values())), all(len(monomial) == 1 for monomial in core)
        multiples = {scale: 1, -scale: -1, 2 * scale: 2, -2 * scale: -2}  # a float times these is a float
        if len(core) == 2 and is_linear and all(factor in multiples for factor in core.values()):
            first, second = ((multiples[factor], monomial[0]) for monomial, factor in core.items())
            wanted = Decimal(float(goal - rest) / max(float(scale), 1e-300))
            return max(plain, rest + scale * self._gap(first, second, wanted, level))
        x, best = self._next(related), plain - rest
        for other in () if is_linear and is_choice(self._elements[x]) else self._rearranged(core, x, level):
            if (best := max(best, self.least(other, goal - rest, level))) >= goal - rest:
                return rest + best
        return rest + self._opened(core, x, best, goal - rest, level)

    def _next(self, atoms: set[int]) -> int:
        """A choice costs no rounding, so it goes first unless another atom is made from it. Else the latest does."""
        is_made_from, values = self._question.kinship.is_made_from, {x: self._elements[x].value for x in atoms}
        choices = (x for x in sorted(atoms, reverse=True) if is_choice(self._elements[x]))
        free = (x for x in choices if not any(is_made_from(values[y], values[x]) for y in atoms if y > x))
        return next(free, max(atoms))

    def _related(self, form: Linear) -> set[int]:
        atoms = {atom for monomial in form for atom in monomial}
        return {x for x in atoms if any(self._are_related(x, y) for y in atoms if y != x)}

    def _are_related(self, x: int, y: int) -> bool:
        a, b, share = self._elements[x], self._elements[y], self._question.kinship.share_a_source
        links = ((p, q) for larger, smaller, _ in self._orders(a) for p, q in ((larger, smaller), (smaller, larger)))
        return share(a.value, b.value) or any(share(a.value, p.value) and share(b.value, q.value) for p, q in links)

    def _orders(self, x: Element) -> list[tuple[Element, Element, float]]:
        """Add what the masks that selected `x` say to what the case says."""
        if x.at not in (known := self._question.orders):
            known[x.at] = Given(truth_of(condition, True) for condition in x.conditions()).orders
        return self._case.orders + known[x.at]

    def _gap(self, x: Signed, y: Signed, goal: Decimal, level: int) -> Decimal:
        """Bound the sum of two signed atoms."""
        x, y = (x, y) if x[1] > y[1] else (y, x)
        if (x, y) not in self._gaps:
            a, b = self._elements[x[1]], self._elements[y[1]]
            form = Linear({(atom,): Decimal(sign) for sign, atom in (x, y)})
            best = self._box.least(form)
            if x[0] == -y[0]:
                best = max(best, Decimal(known_gap(a, b) if x[0] > 0 else known_gap(b, a)))
            self._gaps[x, y] = best
            if self._next({x[1], y[1]}) == y[1]:
                best = self._opened(form, y[1], best, goal, level + 1)
            elif best < goal:
                has_more = a.op == "aten::mul" and a.range.magnitude <= 1  # a share has exact estimates as well
                self._question.steps -= (kept := self._question.steps // 3 * has_more)
                unrounded = self._unrounded(x, y, goal, level + 1)
                self._question.steps += kept
                best = max(best, -_INFINITE if unrounded is None else unrounded)
                is_exact = unrounded is not None and unrounded < 0  # with rounding it would be no higher
                best = self._opened(form, x[1], best, goal, level + 1, is_exact)
            self._gaps[x, y] = best
        return self._gaps[x, y]

    def _unrounded(self, x: Signed, y: Signed, goal: Decimal, level: int) -> Decimal | None:
        """Rounding keeps order, so a sum of two that is not negative before they are rounded is not so after."""
        a, b = self._elements[x[1]], self._elements[y[1]]
        if x[0] == -y[0] and (operands := in_same_order(a, b, level)) is not None:
            terms: list[Term] = [(x[0], operands[:1]), (y[0], operands[1:])]
            return _ZERO if self.least(self.linear(terms), _ZERO, level + 1) >= 0 else None
        if abs(x[0]) > 1 or (first := before_rounding(a)) is None:
            return None
        best = -_INFINITE
        tries = [(Estimate([(1, (b,))]), is_lossless(b.value.dtype, a.value.dtype))]
        if (rounded := before_rounding(b)) is not None and a.value.dtype == b.value.dtype and abs(y[0]) == 1:
            tries.insert(0 if len(rounded.terms) == len(first.terms) else 1, (rounded, True))
        for second, keeps_order in tries:
            terms = [(sign * k, xs) for (sign, _), each in ((x, first), (y, second)) for k, xs in each.terms]
            exact = self.least(self.linear(terms), goal, level)
            error = Decimal(largest_error(a, first)) + Decimal(largest_error(b, second))
            best = max(best, exact - error, _ZERO if keeps_order and exact >= 0 else best)
            if best >= min(goal, _ZERO):
                break
        return best

    def _rearranged(self, form: Linear, x: int, level: int) -> Iterator[Linear]:
        """Yield forms that are no higher, in which a term with `x` is set against another term."""
        for monomial, other in itertools.permutations(form, 2):
            if x not in monomial or len(other) != len(monomial) or self._question.steps <= 0:
                continue
            rest, here = without(monomial, x), self._elements[x].at
            for y in sorted(set(other) - set(monomial), key=lambda y: self._elements[y].at != here):
                both = (self._box.sign(rest, form[monomial]), x), (self._box.sign(without(other, y), form[other]), y)
                if both[0][0] and both[1][0] and self._are_related(x, y):
                    pair = Linear({(atom,): Decimal(sign) for sign, atom in both})
                    gap = self._question.guess(self._gap, *both, _ZERO, level)
                    if gap >= 0 and self._box.least(pair) < gap:
                        share = min(abs(form[monomial]), abs(form[other])) * self._box.sign(rest, Decimal(1))
                        yield form.plus(Linear.of([*pair.items(), ((), -gap)]).times(Linear({rest: -share})))

    def _opened(self, form: Linear, x: int, best: Decimal, goal: Decimal, level: int, exactly: bool = False) -> Decimal:
        """Improve on `best` by putting each estimate in the place of `x`, or only those that are not rounded."""
        signs = {self._box.sign(without(m, x), factor) for m, factor in form.items() if x in m}
        side, atoms = signs.pop() if len(signs) == 1 else 0, {y: self._elements[y] for m in form for y in m}
        scope = Scope(level, [atoms[y] for m in form if x in m for y in m], [atoms[y] for y in atoms if y != x])
        fits = exactly
        for option in self._options(atoms[x], side, scope) if best < goal else ():
            worst = _INFINITE
            for estimate in () if self._question.steps <= 0 or (exactly and not option[0].side) else option:
                is_split = len(option) > 1 or bool(estimate.given)
                with suppress(_ImpossibleError):
                    search = self._within(estimate.given, atoms) if is_split else self
                    if (other := search._replaced(form, x, estimate)) is None:
                        worst = -_INFINITE
                    elif estimate.side:
                        worst = min(worst, self._question.guess(search.least, other, goal, level + is_split))
                    else:
                        worst, fits = min(worst, search.least(other, goal, level + is_split)), True
                if worst <= best:
                    break
            if (best := max(best, worst) if worst < _INFINITE else best) >= goal:
                break
        if side and not fits and best < goal:  # its interval stands for it, so that the next atom has its turn
            other = self._replaced(form, x, Estimate([(float(self._box[(x,)][side < 0]), ())], side))
            best = best if other is None else max(best, self.least(other, goal, level))
        return best

    def _options(self, x: Element, side: int, scope: Scope) -> list[Option]:
        """List first those that bring in an atom which the form already has."""
        found = list(estimates(x, side, scope)) if x.value.constant is None else []
        keys = {other.key for other in scope.others}
        for larger, smaller, gap in self._orders(x) if side else ():
            own, other = (larger, smaller)[::side]
            if own.key == x.key and (other.key in keys or other.value.number < x.value.number):
                found.insert(0, [Estimate([(1, (other,)), (side * gap, ())], side)])
        return sorted(found, key=lambda option: keys.isdisjoint(y.key for each in option for y in each.elements))

    def _within(self, facts: Sequence[Fact], atoms: dict[int, Element]) -> "_Elimination":
        case = Given([*self._case.facts, *facts])
        case.orders += self._case.orders
        if any(meet(x.range, case.ranges[x.key]).is_empty for x, fact in facts if fact.is_finite):
            raise _ImpossibleError
        return _Elimination(self._question, case, atoms)

    def _replaced(self, form: Linear, x: int, estimate: Estimate) -> Linear | None:
        """Return a form that is no higher, with the estimate for `x`; or None if the estimate does not fit."""
        present = {self._elements[atom].key for monomial in form for atom in monomial}
        is_doubtful = estimate.side and any(not (y.range.is_finite or y.key in present) for y in estimate.elements)
        if is_doubtful or not math.isfinite(estimate.absolute + sum(abs(k) for k, _ in estimate.terms)):
            return None
        centre, touched = self.linear(estimate.terms), [m for m in form if m.count(x) >= estimate.power]
        terms = [self._term(monomial, form[monomial], x, estimate, centre) for monomial in touched]
        kept = [(monomial, form[monomial]) for monomial in form if monomial not in touched]
        found = Linear.of((*kept, *(item for term in terms if term for item in term.items())))
        is_small = len(found) <= _MOST_TERMS and all(len(monomial) <= _HIGHEST_DEGREE for monomial in found)
        return found if terms and None not in terms and is_small else None

    def _term(self, monomial: Monomial, factor: Decimal, x: int, estimate: Estimate, centre: Linear) -> Linear | None:
        times = monomial.count(x) // estimate.power
        times = min(times, 1) if estimate.side else times
        rest = without(monomial, x, times * estimate.power)
        if (estimate.is_average and times > 1) or (estimate.side and self._box.sign(rest, factor) != estimate.side):
            return None
        term = reduce(Linear.times, [centre] * times, Linear({rest: factor}))
        if not (estimate.relative or estimate.absolute):
            return term
        size, growth = self._box.magnitude((x,) * estimate.power), 1 + Decimal(estimate.relative)
        sign = self._box.sign(monomial, factor)
        error = (size * growth + Decimal(estimate.absolute)) ** times - (size * growth if sign else size) ** times
        term = term.plus(Linear.of([((), -error * abs(factor) * self._box.magnitude(rest))]))
        share = growth**times - 1
        return term.times(Linear({(): 1 + share * (-1 if sign > 0 else 2 * -sign)})) if 2 * share < 1 else None
