"""Ops that draw random numbers."""

import math
from dataclasses import replace
from typing import Any

from fxnan import kinds
from fxnan._torch.ops import changes_in_place
from fxnan.graph.refusals import CHANCE, RATE, SPREAD
from fxnan.kinds.kind import Domain
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.floats import compute_dtype, format_of, next_below
from fxnan.ranges.range import INF, NOBODY, NON_NEGATIVE, REALS, UNIT, Blame, Range, between, fault, join
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.relations.rows import some_in_each
from fxnan.ranges.rules.movement import number, positions
from fxnan.ranges.value import Value

_NORMAL = between(-9.0, 9.0)  # the Box-Muller transform of a 53-bit uniform stays below 8.6


@rule(aten.rand, aten.rand_like, saturates=True)
def rand(out: Value, *args: Any, **kwargs: Any) -> Range:
    return between(0.0, next_below(1.0, out.dtype))


@rule(aten.uniform)
def uniform(out: Value, like: Value, low: float = 0.0, high: float = 1.0, **kwargs: Any) -> Range:
    return between(low, max(low, next_below(high, out.dtype)))


@rule(aten.randn, aten.randn_like, saturates=True)
def randn(out: Value, *args: Any, **kwargs: Any) -> Range:
    return _NORMAL


def _check(x: Range, domain: Domain) -> Blame:
    """The blame if PyTorch refuses the operand."""
    return x.nan | (fault(domain.kind, x) if x.least < domain.low or x.greatest > domain.high else NOBODY)


def _fills(out: Value) -> bool:
    """Whether the op is the in-place form, whose first argument only gives the shape."""
    return out.node is not None and changes_in_place(out.node.target)


@rule(aten.normal)
def normal(out: Value, *args: Any, **kwargs: Any) -> Range:
    first = 1 if _fills(out) else 0
    return _normal(number(out.argument(first, "mean", 0.0)), number(out.argument(first + 1, "std", 1.0)))


@rule(aten.normal_functional)
def normal_functional(out: Value, like: Value, mean: float = 0.0, std: float = 1.0, **kwargs: Any) -> Range:
    return _normal(number(mean), number(std))


def _normal(mean: Range, std: Range) -> Range:
    return ranges.loosened(ranges.add(mean, ranges.mul(std, _NORMAL))).plus(nan=_check(std, SPREAD))


@rule(aten.bernoulli, saturates=True)
def bernoulli(out: Value, first: Value, p: Value | float | None = None, **kwargs: Any) -> Range:
    chance = number(p) if p is not None else UNIT if _fills(out) else first.range
    return between(0.0, 1.0, 1.0).plus(nan=_check(chance, CHANCE))


@rule(aten.exponential)
def exponential(out: Value, like: Value, rate: float = 1.0, **kwargs: Any) -> Range:
    """The kernels keep it clear of 0, so that Gumbel noise is finite; float16 can still round it there."""
    return between(1e-20 / rate, 40.0 / rate)


@rule(aten.randint, aten.randint_like, aten.randperm, saturates=True)
def randint(out: Value, *args: Any, **kwargs: Any) -> Range:
    *low, high = (arg for arg in args if isinstance(arg, int))
    return between(float(low[0]) if low else 0.0, high - 1.0, 1.0)


@rule(aten.multinomial, saturates=True)
def multinomial(out: Value, weights: Value, *args: Any, **kwargs: Any) -> Range:
    """It also refuses a row of zeros."""
    facts = some_in_each(weights, {len(weights.shape) - 1})
    is_blank = weights.range.zero and all(join(*fact.cases).zero for fact in facts) and not weights.range.nan
    blank = fault(kinds.FAILED_CHECK, weights.range) if is_blank else NOBODY
    finite = replace(RATE, high=format_of(weights.dtype).largest)
    return positions(weights.shape[-1]).plus(nan=_check(weights.range, finite) | blank)


@rule(aten.random, saturates=True)
def random_integers(out: Value, like: Value, *ends: int | None, **kwargs: Any) -> Range:
    low, high = ends if len(ends) == 2 else (0, *ends) if ends else (0, None)
    return between(float(low or 0), min(INF if high is None else high - 1.0, format_of(out.dtype).largest), 1.0)


@rule(aten.log_normal)
def log_normal(out: Value, like: Value, mean: float = 1.0, std: float = 2.0, **kwargs: Any) -> Range:
    return ranges.exp(_normal(number(mean), number(std))._replace(dtype=out.dtype))


@rule(aten.cauchy)
def cauchy(out: Value, like: Value, median: float = 0.0, sigma: float = 1.0, **kwargs: Any) -> Range:
    """The tangent of a float is below 1e19."""
    return between(median - 1e19 * sigma, median + 1e19 * sigma)


@rule(aten.geometric)
def geometric(out: Value, like: Value, p: float, **kwargs: Any) -> Range:
    return between(0.0, 1 - 40 / math.log1p(-p), 1.0)


@rule(aten.poisson)
def poisson(out: Value, rate: Value, *args: Any, **kwargs: Any) -> Range:
    return between(0.0, 2 * rate.range.magnitude + 1000, 1.0).plus(nan=_check(rate.range, RATE), pos_inf=rate.range.inf)


@rule(aten.binomial)
def binomial(out: Value, trials: Value, p: Value, *args: Any, **kwargs: Any) -> Range:
    return ranges.spoiled_by(between(0.0, trials.range.magnitude + 1), trials.range, p.range)


@rule(aten._standard_gamma, unbounded=True)
def standard_gamma(out: Value, shape: Value, *args: Any, **kwargs: Any) -> Range:
    """The kernel clamps its result to the least normal float."""
    return ranges.spoiled_by(NON_NEGATIVE.within(low=format_of(compute_dtype(out.dtype)).normal), shape.range)


@rule(aten._sample_dirichlet, saturates=True)
def dirichlet(out: Value, concentration: Value, *args: Any, **kwargs: Any) -> Range:
    least = format_of(compute_dtype(out.dtype)).normal
    return ranges.spoiled_by(between(least, next_below(1.0, compute_dtype(out.dtype))), concentration.range)


@rule(aten._standard_gamma_grad, aten._dirichlet_grad, unbounded=True, assumes="is finite for positive parameters")
def implicit_gradient(out: Value, *args: Value) -> Range:
    return ranges.spoiled_by(REALS, *(each.range for each in args))
