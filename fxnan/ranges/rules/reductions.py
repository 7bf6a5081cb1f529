"""Sums, extremes, spreads and lengths."""

import math
from typing import Any

import torch

from fxnan import kinds
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import can_be_true, loosened, truth
from fxnan.ranges.evaluate import from_operands
from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.range import EMPTY, NOBODY, ONE, Range, between, exactly, fault, join, stored
from fxnan.ranges.registry import aten, prims, rule
from fxnan.ranges.relations import elementwise
from fxnan.ranges.relations.elements import reduced_dims
from fxnan.ranges.relations.rows import some_in_each
from fxnan.ranges.rules.movement import positions
from fxnan.ranges.rules.transcendental import pow_
from fxnan.ranges.value import Basis, Value


def count(x: Value, dim: Any) -> int:
    """How many elements a reduction over `dim` gathers into one."""
    return math.prod(x.shape[each] for each in reduced_dims(x, dim))


def intermediate(x: Range, out: Value) -> Range:
    """A partial result inside a kernel, which can underflow and overflow there."""
    return stored(x, compute_dtype(out.dtype), assume_finite=out.basis >= Basis.SATURATED)


def _terms(out: Value, x: Value) -> Range:
    """The operand in the dtype that the reduction is asked to work in."""
    if out.dtype.is_floating_point and x.dtype != out.dtype:
        return stored(x.range, out.dtype, assume_finite=out.basis == Basis.ASSUMED)
    return x.range if out.dtype.is_floating_point else stored(x.range, torch.int64)


def floor_of_sum(x: Value, dim: Any) -> float:
    """A sum of terms that are not negative is at least its largest term."""
    dims = reduced_dims(x, dim)
    if x.range.least < 0 or not x.numel:
        return -math.inf
    peak = max(x.range.least, _special_peak(x, dims))
    if x.patterned and not peak and 0 < (floor := elementwise.row_floor(x, dims)) < math.inf:
        peak = max(x.range.tiny, floor)
    if x.range.tiny >= 1:  # whole numbers add up exactly, as far as a count can matter
        peak = max([peak, *(min(f.count, 256) for f in some_in_each(x, dims) if not any(c.zero for c in f.cases))])
    return peak


def _special_peak(x: Value, dims: set[int]) -> float:
    """A number that a special element of each row reaches."""
    return max((min(case.least for case in fact.cases) for fact in some_in_each(x, dims)), default=-math.inf)


@rule(aten.sum, prims.sum)
def sum_(out: Value, x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> Range:
    result = ranges.total(_terms(out, x), count(x, dim))
    for fact in some_in_each(x, reduced_dims(x, dim)) if x.range.least >= 0 else ():
        if all(case.only == 0 for case in fact.cases):  # these terms add nothing
            result = result.within(high=max(ranges.total(_terms(out, x), max(count(x, dim) - fact.count, 0)).high, 0.0))
    floor = floor_of_sum(x, dim)
    return result.within(low=floor if out.dtype.is_floating_point or floor < 0 else math.floor(floor))


@rule(aten.mean)
def mean(out: Value, x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> Range:
    n = count(x, dim)
    return ranges.div(intermediate(sum_(out, x, dim), out), exactly(n)) if n else ranges.mean(x.range, n)


@rule(aten.cumsum)
def cumsum(out: Value, x: Value, dim: int, **kwargs: Any) -> Range:
    terms = _terms(out, x)
    return join(terms, ranges.total(terms, count(x, dim)))


@rule(aten.prod)
def prod(out: Value, x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> Range:
    return ranges.product(_terms(out, x), count(x, dim))


@rule(aten.cumprod)
def cumprod(out: Value, x: Value, dim: int, **kwargs: Any) -> Range:
    return ranges.product(join(_terms(out, x), ONE), count(x, dim))


@rule(aten.amax, prims.amax)
def amax(out: Value, x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> Range:
    """The maximum is -inf only if a whole row is."""
    if (peak := _special_peak(x, reduced_dims(x, dim))) > -math.inf:
        return x.range.within(low=peak)._replace(neg_inf=NOBODY)
    if (x.patterned or x.range.neg_inf) and (peak := elementwise.row_floor(x, reduced_dims(x, dim))) > -math.inf:
        return x.range.within(low=peak)._replace(neg_inf=NOBODY)
    return x.range


@rule(aten.amin, prims.amin, aten.aminmax)
def amin(out: Value, x: Value, *args: Any, **kwargs: Any) -> Range:
    return x.range


@rule(aten.max)
def max_(out: Value, x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> tuple[Range, Range]:
    return amax(out, x, dim), positions(count(x, dim))


@rule(aten.min)
def min_(out: Value, x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> tuple[Range, Range]:
    return x.range, positions(count(x, dim))


@rule(aten.any, aten.all, aten._is_any_true, saturates=True)
def any_or_all(out: Value, x: Value, *args: Any, **kwargs: Any) -> Range:
    for fact in some_in_each(x, reduced_dims(x, out.argument(1, "dim"))):
        special = join(*fact.cases)
        if not (can_be_true(special) if out.op == "aten::all" else special.zero):
            return truth(out.op == "aten::all", out.op != "aten::all")
    return truth(x.range.zero or not x.numel, can_be_true(x.range) or not x.numel)


def variance(out: Value, x: Range, n: int, correction: float) -> Range:
    if n <= correction:
        blame = fault(kinds.EMPTY_MEAN, exactly(n))
        return EMPTY.plus(nan=blame | x.nan, pos_inf=blame if n > 1 else NOBODY)
    if x.is_empty:
        return ranges.spoiled_by(EMPTY, x)
    spread = x.high - x.low + 8 * format_of(compute_dtype(out.dtype)).ulp * x.magnitude  # the mean is rounded
    most = loosened(between(0.0, spread * spread * n / (n - correction))._replace(dtype=out.dtype), n + 4)
    result = ranges.spoiled_by(intermediate(most, out), x)
    return result._replace(nan=result.nan | result.pos_inf, neg_inf=NOBODY)


@rule(aten.var, aten.var_mean, prims.var)
def var(out: Value, x: Value, dim: Any = None, correction: float | None = None, **kwargs: Any) -> tuple[Range, Range]:
    n = count(x, dim)
    centre = ranges.spoiled_by(loosened(ranges.mean(x.range, n), n + 4), x.range)
    return variance(out, x.range, n, 1 if correction is None else correction), centre


@rule(aten.std, aten.std_mean)
def std(out: Value, x: Value, dim: Any = None, **kwargs: Any) -> tuple[Range, Range]:
    spread, centre = var(out, x, dim, **kwargs)
    root = loosened(ranges.sqrt(spread))
    return _accumulated_wide(root, spread, 2 * x.range.magnitude * math.sqrt(count(x, dim))), centre


def _accumulated_wide(root: Range, squares: Range, bound: float) -> Range:
    """A kernel may sum in float64, and so give a root whose square would not fit."""
    is_clipped = squares.magnitude >= format_of(torch.float32).largest
    return join(root, between(root.high, 1.01 * bound)) if is_clipped else root


@rule(aten.linalg_vector_norm)
def vector_norm(out: Value, x: Value, ord: float = 2, dim: Any = None, *args: Any, **kwargs: Any) -> Range:
    size, n = ranges.absolute(x.range), count(x, dim)
    if ord == 0 or n == 0:
        return between(0.0, n).plus(nan=size.nan)
    if math.isinf(ord):
        return size
    if ord < 0:  # at most the least magnitude
        return join(loosened(size, 64), between(0.0, size.high))
    powers = intermediate(ranges.total(intermediate(pow_(size, exactly(ord)), out), n), out)
    root = join(loosened(pow_(powers, exactly(1 / ord)), 64), size if n == 1 else EMPTY)
    return _accumulated_wide(root, powers, size.magnitude * n)


@rule(aten._cdist_forward, aten._pdist_forward)
def distances(out: Value, a: Value, *args: Any) -> Range:
    b, p = (args[0], args[1]) if out.op == "aten::_cdist_forward" else (a, args[0] if args else 2.0)
    gap, count = ranges.absolute(ranges.sub(a.range, b.range)).magnitude, max(a.shape[-1], 1)
    # The Euclidean kernel may expand the square, whose rounding follows the operands and not their difference.
    most = count if p == 0 else (gap + a.range.magnitude + b.range.magnitude) * count ** min(1 / p, 64)
    return ranges.spoiled_by(between(0.0, 1.01 * most), a.range, b.range)


@rule(aten._cdist_backward, aten._pdist_backward, unbounded=True)
def distances_backward(out: Value, *args: Any) -> Range:
    """The kernels give 0 at a distance of 0, and at a difference of 0 for p below 1."""
    return from_operands(out)
