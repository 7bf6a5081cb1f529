"""The abstract value: an interval with a gap around zero, and who is to blame for each non-finite value."""

import math
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from fxnan import kinds
from fxnan.graph.tensors import real_parts
from fxnan.ranges.floats import format_of, nearest

INF = math.inf
_LARGEST = sys.float_info.max


@dataclass(frozen=True, slots=True)
class Hazard:
    """A place where Inf or NaN can be born. A rule leaves `node` empty, and the interpreter fills it in."""

    kind: kinds.Kind
    node: fx.Node | None = None
    operand: "Range | None" = field(default=None, compare=False)
    deliberate: bool = False
    """An infinity that was written on purpose, such as a mask. The op that turns it into NaN takes the blame."""


Blame = frozenset[Hazard]
NOBODY: Blame = frozenset()
ON_PURPOSE: Blame = frozenset({Hazard(kinds.CONSTANT, deliberate=True)})


def fault(kind: kinds.Kind, operand: "Range | None" = None) -> Blame:
    """Blame the op whose rule is running."""
    return frozenset({Hazard(kind, operand=operand)})


def passed_on(blame: Blame, kind: kinds.Kind, operand: "Range") -> Blame:
    """The blame for a NaN made from an infinity: its maker's if it was an accident, otherwise this op's."""
    accidents = frozenset(hazard for hazard in blame if not hazard.deliberate)
    return blame if len(accidents) == len(blame) else accidents | fault(kind, operand)


class Range(NamedTuple):
    """What every element of a tensor can be. Build one with `between`, which keeps the fields consistent.

    A rule works in real numbers, where an infinite bound means "beyond every float". `stored` then rounds
    the result into its dtype, after which the bounds are finite and only the three blames say otherwise.
    """

    low: float
    high: float
    tiny: float
    """No finite value but zero is smaller than this in magnitude."""
    zero: bool
    nan: Blame = NOBODY
    pos_inf: Blame = NOBODY
    neg_inf: Blame = NOBODY
    dtype: torch.dtype = torch.float64

    @property
    def is_empty(self) -> bool:
        """Whether there is no finite value."""
        return self.low > self.high

    @property
    def inf(self) -> Blame:
        return self.pos_inf | self.neg_inf

    @property
    def blame(self) -> Blame:
        return self.nan | self.pos_inf | self.neg_inf

    @property
    def is_finite(self) -> bool:
        return not (self.nan or self.pos_inf or self.neg_inf)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high, 0.0)

    @property
    def least(self) -> float:
        """The least value, infinities included."""
        return -INF if self.neg_inf else self.low

    @property
    def greatest(self) -> float:
        return INF if self.pos_inf else self.high

    @property
    def only(self) -> float | None:
        """The one value that the range holds, if it holds just one."""
        return self.low if self.low == self.high and self.is_finite else None

    def holds(self, number: float) -> bool:
        if not math.isfinite(number):
            return bool(self.nan if math.isnan(number) else self.pos_inf if number > 0 else self.neg_inf)
        return self.zero if number == 0 else self.low <= number <= self.high and abs(number) >= self.tiny

    def parts(self) -> list[tuple[float, float]]:
        """The negative, zero and positive stretches of the finite values."""
        gap = max(self.tiny, math.ulp(0.0))
        negative = [(self.low, max(self.low, min(self.high, -gap)))] if self.low < 0 else []
        positive = [(min(self.high, max(self.low, gap)), self.high)] if self.high > 0 else []
        return negative + [(0.0, 0.0)] * self.zero + positive

    def plus(self, nan: Blame = NOBODY, pos_inf: Blame = NOBODY, neg_inf: Blame = NOBODY) -> "Range":
        """The range with more ways to be non-finite."""
        if not (nan or pos_inf or neg_inf):
            return self
        return self._replace(nan=self.nan | nan, pos_inf=self.pos_inf | pos_inf, neg_inf=self.neg_inf | neg_inf)

    def with_finite(self, other: "Range") -> "Range":
        """The finite values of `other`, and the blames and dtype of this range."""
        return Range(other.low, other.high, other.tiny, other.zero, self.nan, self.pos_inf, self.neg_inf, self.dtype)

    def within(self, low: float = -INF, high: float = INF) -> "Range":
        """Keep the finite values in [low, high], and all blames."""
        if low <= self.low and self.high <= high:
            return self
        return self.with_finite(between(max(self.low, low), min(self.high, high), self.tiny, self.zero))

    def __str__(self) -> str:
        if self.is_empty:
            return " or ".join(self._specials()) or "empty"
        edge = min(format_of(self.dtype).largest, _LARGEST) if format_of(self.dtype).largest > 1e18 else INF
        left = "(-inf" if self.low <= -edge else f"[{_show(self.low)}"
        right = "inf)" if self.high >= edge else f"{_show(self.high)}]"
        return " or ".join([f"{left}, {right}", *self._specials()])

    def _specials(self) -> list[str]:
        return [name for name, blame in (("-inf", self.neg_inf), ("+inf", self.pos_inf), ("NaN", self.nan)) if blame]


def _show(number: float) -> str:
    short = f"{number + 0.0:.4g}"
    if float(short) != number and abs(float(short)) == 1:  # whether a bound is past 1 often decides the finding
        return f"{number:.9g}"
    return f"{number + 0.0:.0f}" if 1e4 <= abs(number) < 1e6 else short


EMPTY = Range(INF, -INF, INF, False)


def between(low: float, high: float, tiny: float = 0.0, zero: bool = True) -> Range:
    """The finite values from `low` to `high`, leaving out those nearer to zero than `tiny`, and zero itself if told."""
    if low > high:
        return EMPTY
    if not low <= high:  # a bound is NaN, from 0 * inf in a rule's arithmetic, and so says nothing
        low, high = -INF, INF
    low, high = min(low, _LARGEST), max(high, -_LARGEST)
    zero = zero and low <= 0 <= high
    negative, positive = low < 0 and low <= -tiny, high > 0 and high >= tiny
    if not (negative or positive):
        return Range(0.0, 0.0, INF, True) if zero else EMPTY
    if not (negative or zero):
        low = tiny = max(low, tiny)
    elif not (positive or zero):
        high = min(high, -tiny)
        tiny = -high
    return Range(low if negative or not zero else 0.0, high if positive or not zero else 0.0, tiny, zero)


def exactly(number: float) -> Range:
    """A number that stands in the program. An infinite one is deliberate."""
    if math.isnan(number):
        return EMPTY.plus(nan=fault(kinds.CONSTANT))
    if math.isinf(number):
        return EMPTY.plus(pos_inf=ON_PURPOSE) if number > 0 else EMPTY.plus(neg_inf=ON_PURPOSE)
    return between(number, number)


ZERO, ONE, UNIT = exactly(0.0), exactly(1.0), between(0.0, 1.0)
REALS, NON_NEGATIVE = between(-INF, INF), between(0.0, INF)


def join(first: Range, *others: Range) -> Range:
    """Every value of any of the ranges."""
    for other in others:
        first = Range(
            min(first.low, other.low),
            max(first.high, other.high),
            min(first.tiny, other.tiny),
            first.zero or other.zero,
            first.nan | other.nan,
            first.pos_inf | other.pos_inf,
            first.neg_inf | other.neg_inf,
            first.dtype,
        )
    return first


def meet(x: Range, fact: Range) -> Range:
    """The values of `x` that `fact` also holds. The blames are those of `x`."""
    finite = between(max(x.low, fact.low), min(x.high, fact.high), max(x.tiny, fact.tiny), x.zero and fact.zero)
    return finite._replace(
        nan=x.nan if fact.nan else NOBODY,
        pos_inf=x.pos_inf if fact.pos_inf else NOBODY,
        neg_inf=x.neg_inf if fact.neg_inf else NOBODY,
        dtype=x.dtype,
    )


def range_of(tensor: torch.Tensor, blame: Blame = ON_PURPOSE) -> Range:
    """The values of a real tensor, with `blame` for those that are not finite."""
    values = real_parts(tensor)
    if not values.is_floating_point():
        values = values.cpu().double()  # some devices have no float64
    elif values.itemsize < 4:
        values = values.float()
    special = EMPTY
    if not bool((is_finite := values.isfinite()).all()):
        seen = (values.isnan(), values == INF, values == -INF)
        special = EMPTY.plus(*(blame if bool(mask.any()) else NOBODY for mask in seen))
        values = values[is_finite]
    if values.numel() == 0:
        return special._replace(dtype=tensor.dtype)
    low, high = values.aminmax()
    is_zero = values == 0
    tiny = float(values.abs().masked_fill(is_zero, INF).min())
    return special.with_finite(between(float(low), float(high), tiny, bool(is_zero.any())))._replace(dtype=tensor.dtype)


def overflowing(x: Range, dtype: torch.dtype, blame: Blame) -> Range:
    """Turn the values that round to an infinity in `dtype` into that infinity."""
    above = not x.is_empty and nearest(x.high, dtype) == INF
    below = not x.is_empty and nearest(x.low, dtype) == -INF
    if not (above or below):
        return x
    largest = format_of(dtype).largest
    low, high = (max(-largest, min(bound, largest)) for bound in (x.low, x.high))
    finite = x.with_finite(between(low, high, min(x.tiny, largest), x.zero))
    return finite.plus(pos_inf=blame if above else NOBODY, neg_inf=blame if below else NOBODY)


def stored(x: Range, dtype: torch.dtype, *, assume_finite: bool = False) -> Range:
    """What is left of exact values once a tensor of `dtype` holds them."""
    if dtype == torch.bool:
        can_be_true = x.magnitude > 0 or not x.is_finite
        return between(0.0 if x.zero else 1.0, 1.0 if can_be_true else 0.0, 1.0)._replace(dtype=dtype)
    if dtype.is_complex:  # a bound on both parts, either of which can be 0
        parts = stored(x.with_finite(between(-x.magnitude, x.magnitude)), dtype.to_real(), assume_finite=assume_finite)
        return parts._replace(dtype=dtype)
    if not dtype.is_floating_point:
        return _stored_as_integer(x, dtype)._replace(dtype=dtype)
    if x.is_empty:
        return x._replace(dtype=dtype)
    if x.magnitude > format_of(dtype).largest:
        x = overflowing(x, dtype, NOBODY if assume_finite else fault(kinds.OVERFLOW, x._replace(dtype=torch.float64)))
    tiny = nearest(x.tiny, dtype)
    low, high = nearest(x.low, dtype), nearest(x.high, dtype)
    finite = between(low, high, max(tiny, format_of(dtype).least), x.zero or tiny == 0)
    return Range(finite.low, finite.high, finite.tiny, finite.zero, x.nan, x.pos_inf, x.neg_inf, dtype)


def _stored_as_integer(x: Range, dtype: torch.dtype) -> Range:
    limits = torch.iinfo(dtype)
    if not x.is_finite or x.low < limits.min or x.high > limits.max:  # undefined, or wrapped around
        return between(float(limits.min), float(limits.max), 1.0)
    return x if x.is_empty else between(float(int(x.low)), float(int(x.high)), 1.0, x.zero or x.tiny < 1)
