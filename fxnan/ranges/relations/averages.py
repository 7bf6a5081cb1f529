"""Facts about weighted averages: blends, mixes under softmax weights, and variances written as E[x^2] - E[x]^2."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fxnan.ranges.arithmetic import loosened
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.range import ONE, REALS, ZERO, Range, between, join
from fxnan.ranges.relations import views
from fxnan.ranges.relations.elements import Element, element, reduced_dims, row_in
from fxnan.ranges.relations.forms import pairs, root_of_square
from fxnan.ranges.relations.symbols import EVERY, is_single
from fxnan.ranges.value import Value

_DEPTH = 16
_REARRANGEMENTS = views.COPIES | views.RESHAPES | views.PERMUTATIONS | views.SLICES | views.SELECTIONS
_REARRANGEMENTS |= {"aten::index", "aten::_unsafe_index", "aten::index_select", "aten::unfold"}
_REARRANGEMENTS |= {f"aten::{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)}


def mix(weights: Value, dims: set[int], values: Range, error: float = 0.0) -> Range:
    """A bound on the sum along `dims` of `weights` times `values`; all reals if the weights are not shares.

    The weights are read with a relative `error`.
    """
    return _mix(row_in(weights, dims), values, math.prod(weights.shape[dim] for dim in dims), error)


def weighted_sum(terms: Value, dims: set[int]) -> Range:
    """The same for a sum whose terms may be shares, or products with shares."""
    row, count = row_in(terms, dims), math.prod(terms.shape[dim] for dim in dims)
    mixes = [_mix(shares, values.range, count) for shares, values in pairs(row, "mul")] or [_mix(row, ONE, count)]
    return min(mixes, key=lambda each: each.magnitude)


def _mix(row: Element, values: Range, count: int, error: float = 0.0) -> Range:
    dtype = row.value.dtype
    if row.op in CASTS and dtype.is_floating_point:
        row = row.operand(0)
    if row.op not in ("aten::_softmax", "aten::_safe_softmax") or not row.at or values.is_empty:
        return REALS
    dim = row.value.args[1] % len(row.at)
    if row.at[dim] != EVERY or count != row.value.shape[dim]:
        return REALS
    # Each weight is rounded, and the least of them may vanish.
    coarsest = max(dtype, row.value.dtype, key=lambda each: format_of(each).ulp)
    limits = format_of(coarsest)
    slack = 1.01 * error + 4 * limits.ulp + count * (limits.least + 2 * format_of(compute_dtype(coarsest)).ulp)
    hull = join(values, ZERO) if row.op == "aten::_safe_softmax" else values
    margin = slack * hull.magnitude + count * limits.least
    low = hull.low * (1 - slack) - count * limits.least if hull.low >= 0 else hull.low - margin
    return loosened(between(low, hull.high + margin)._replace(dtype=dtype), 1, rounds_once=True)


def blend(x: Element) -> Range:
    """A bound on `t * a + (1 - t) * b` or `b + t * (a - b)` with t in [0, 1]; for anything else, all reals."""
    dtype = x.value.dtype
    for first, second in pairs(x, "add"):
        for t, a in _shares(first):
            for rest, b in pairs(second, "mul"):
                if any(one.range.only == 1 and other.key == t.key for one, other in pairs(rest, "sub")):
                    return between_ends(a.range, b.range, dtype)
    steps = [(b, step, 1) for b, step in pairs(x, "add")] + [(b, step, 0) for b, step in pairs(x, "sub")]
    for b, step, side in steps:
        for _, difference in _shares(step):
            for ends in pairs(difference, "sub"):
                if ends[side].key == b.key and difference.value.dtype == step.value.dtype == dtype:
                    hull = join(ends[0].range, ends[1].range)
                    # From below 0, the rounding of the difference can carry the sum past 1.
                    return between_ends(hull, hull if hull.low >= 0 else between(0.0, 1 + format_of(dtype).ulp), dtype)
    return REALS


def _shares(product: Element) -> Iterator[tuple[Element, Element]]:
    return ((t, rest) for t, rest in pairs(product, "mul") if t.range.least >= 0 and t.range.greatest <= 1)


def between_ends(a: Range, b: Range, dtype: torch.dtype) -> Range:
    """The finite values of a blend of `a` and `b`. Rounded, `t + (1 - t)` is still at most 1."""
    hull, limits = join(a, b), format_of(dtype)
    margin = 4 * limits.ulp * hull.magnitude + limits.least
    result = between(max(hull.low - margin, 0.0 if hull.low >= 0 else -math.inf), hull.high + margin)
    return result.within(high=1.0) if hull.high <= 1 else result


def least_variance(first: Element, second: Element) -> float:
    """A lower bound on `first - second`, if that is E[x^2] - E[x]^2. Only rounding makes it negative."""
    mean = root_of_square(second)
    if mean is None or mean.at != first.at or not is_single(first.at):
        return -math.inf
    if (average := _average(first.value, mean.value, _DEPTH)) is None:
        return -math.inf
    weight, limits = average.weight, format_of(second.value.dtype)
    slack = average.slack + limits.ulp + max(weight - 1, 0.0)
    return -slack * max(weight, 1.0) * average.peak * average.peak - 4 * (limits.least + average.grain)


class _Average(NamedTuple):
    weight: float
    """The most that its weights add up to."""
    slack: float
    """The relative error of E[x^2] and of E[x]^2 together."""
    grain: float
    """Their absolute error, from underflow."""
    peak: float
    """The largest magnitude of x."""


def _average(squares: Value, plain: Value, depth: int) -> _Average | None:
    """If one chain of sums, filters, views and scalings makes the first from x^2 and the second from x."""
    limits = format_of(squares.dtype)
    if (x := root_of_square(element(squares))) is not None and x.key == element(plain).key:
        own = format_of(element(squares).value.dtype)
        return _Average(1.0, own.ulp, own.least, x.range.magnitude) if squares.shape == plain.shape else None
    if not depth or (window := _window(squares)) is None or not _same_settings(squares, plain):
        return None
    if (inner := _average(squares.args[0], plain.args[0], depth - 1)) is None:
        return None
    terms, weight = window
    slack = 2 * (terms + 2) * format_of(compute_dtype(squares.dtype)).ulp + 2 * limits.ulp if terms else 0.0
    slack += 2.02 * squares.factor_error + 4.04 * plain.factor_error
    grain = inner.grain * weight + terms * limits.least * max(inner.peak, 1.0)
    return _Average(inner.weight * weight, inner.slack + slack, grain, inner.peak)


def _window(step: Value) -> tuple[int, float] | None:
    """How many rounded terms a result of the op has, and the most that their weights add up to."""
    source = step.argument(0, "self")
    if not (isinstance(source, Value) and source.dtype.is_floating_point and step.dtype == source.dtype):
        return None
    if step.op in ("aten::mean", "aten::sum"):
        count = math.prod(source.shape[dim] for dim in reduced_dims(source, step.argument(1, "dim")))
        return count, count if step.op == "aten::sum" else 1.0
    if step.op in ("aten::mul", "aten::div") and len(step.args) == 2 and not step.kwargs:
        if (factor := step.args[1].range.only or 0.0) > format_of(step.dtype).normal:
            return 1, factor if step.op == "aten::mul" else 1 / factor
    elif step.op in ("aten::avg_pool2d", "aten::avg_pool3d") and not step.argument(6, "divisor_override"):
        return max(step.args[1]) ** int(step.op[-2]), 1.0
    elif step.op == "aten::convolution":
        _, kernel, bias, *_, transposed = step.args[:7]
        terms = kernel.numel // kernel.shape[0]
        if kernel.range.least >= 0 and bias is None and not transposed:
            if kernel.constant is None:
                return terms, terms * kernel.range.greatest
            return terms, float(kernel.constant.flatten(1).sum(1, dtype=torch.float64).max())
    elif step.op == "aten::constant_pad_nd":
        return None if step.argument(2, "value", 0) else (0, 1.0)
    elif step.op in _REARRANGEMENTS:
        return 0, 1.0
    return None


def _same_settings(a: Value, b: Value) -> bool:
    return (a.op, a.shape, a.dtype, a.output, a.kwargs) == (b.op, b.shape, b.dtype, b.output, b.kwargs) and (
        a.args[0].shape == b.args[0].shape and _are_equal(a.args[1:], b.args[1:])
    )


def _are_equal(a: object, b: object) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    if not (isinstance(a, Value) and isinstance(b, Value)):
        return a == b
    if a.constant is not None and b.constant is not None:
        return torch.equal(a.constant, b.constant)
    return a.number == b.number or (a.shape == b.shape and a.range.only is not None and a.range.only == b.range.only)
