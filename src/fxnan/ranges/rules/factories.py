"""Ops that make a tensor from numbers or from chance."""

import math
from typing import Any

import torch

from fxnan import kinds
from fxnan._torch.ops import changes_in_place
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.floats import next_below
from fxnan.ranges.range import EMPTY, NOBODY, ONE, UNIT, ZERO, Blame, Range, between, fault, join
from fxnan.ranges.registry import rule
from fxnan.ranges.rules.movement import number, positions
from fxnan.ranges.value import Value

aten = torch.ops.aten
UNINITIALISED = tuple(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
_NORMAL = between(-9.0, 9.0)  # the Box-Muller transform of a 53-bit uniform stays below 8.6


@rule(*UNINITIALISED, saturates=True)
def empty(out: Value, *args: Any, **kwargs: Any) -> Range:
    """Assumed to be written before it is read."""
    return EMPTY


@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor, saturates=True)
def zeros(out: Value, *args: Any, **kwargs: Any) -> Range:
    return ZERO


@rule(aten.ones, aten.ones_like, aten.new_ones, saturates=True)
def ones(out: Value, *args: Any, **kwargs: Any) -> Range:
    return ONE


@rule(aten.full, aten.full_like, aten.fill)
def full(out: Value, like: Any, value: Value | float, **kwargs: Any) -> Range:
    return number(value)


@rule(aten.new_full, saturates=True)
def new_full(out: Value, like: Value, size: Any, value: float, **kwargs: Any) -> Range:
    return number(value)


@rule(aten.scalar_tensor)
def scalar_tensor(out: Value, value: float, **kwargs: Any) -> Range:
    return number(value)


@rule(aten.eye)
def eye(out: Value, *args: Any, **kwargs: Any) -> Range:
    return between(0.0, 1.0, 1.0)


@rule(aten.arange)
def arange(out: Value, start: float, end: float | None = None, step: float = 1, **kwargs: Any) -> Range:
    return iota(out, out.numel, start=0 if end is None else start, step=step)


@rule("prims::iota")
def iota(out: Value, length: int, *, start: float, step: float, **kwargs: Any) -> Range:
    ends = float(start), float(start + step * max(length - 1, 0))
    return between(min(ends), max(ends))


@rule(aten.linspace)
def linspace(out: Value, start: Value | float, end: Value | float, *args: Any, **kwargs: Any) -> Range:
    ends = join(number(start), number(end))
    return ends.with_finite(between(ends.low, ends.high))


@rule(aten.rand, aten.rand_like, saturates=True)
def rand(out: Value, *args: Any, **kwargs: Any) -> Range:
    return between(0.0, next_below(1.0, out.dtype))


@rule(aten.uniform)
def uniform(out: Value, like: Value, low: float = 0.0, high: float = 1.0, **kwargs: Any) -> Range:
    return between(low, high)


@rule(aten.randn, aten.randn_like, saturates=True)
def randn(out: Value, *args: Any, **kwargs: Any) -> Range:
    return _NORMAL


def _check(x: Range, low: float, high: float = math.inf) -> Blame:
    """The blame if PyTorch refuses an operand that is not in [low, high]."""
    return x.nan | (fault(kinds.FAILED_CHECK, x) if x.least < low or x.greatest > high else NOBODY)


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
    return ranges.loosened(ranges.add(mean, ranges.mul(std, _NORMAL))).plus(nan=_check(std, 0))


@rule(aten.bernoulli, saturates=True)
def bernoulli(out: Value, first: Value, p: Value | float | None = None, **kwargs: Any) -> Range:
    chance = number(p) if p is not None else UNIT if _fills(out) else first.range
    return between(0.0, 1.0, 1.0).plus(nan=_check(chance, 0, 1))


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
    return positions(weights.shape[-1]).plus(nan=_check(weights.range, 0))
