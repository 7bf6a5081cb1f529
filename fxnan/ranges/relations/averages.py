"""Facts about weighted averages: blends, mixes under softmax weights, and variances written as E[x^2] - E[x]^2."""

import itertools
import math

import torch

from fxnan.ranges.arithmetic import loosened
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.range import ONE, REALS, ZERO, Range, between, join
from fxnan.ranges.relations.elements import Element, element, reduced_dims, row_in
from fxnan.ranges.relations.symbols import EVERY, is_single
from fxnan.ranges.value import Value


def mix(weights: Value, dims: set[int], values: Range, error: float = 0.0) -> Range:
    """A bound on the sum along `dims` of `weights` times `values`; all reals if the weights are not shares.

    The weights are read with a relative `error`.
    """
    return _mix(row_in(weights, dims), values, math.prod(weights.shape[dim] for dim in dims), error)


def weighted_sum(terms: Value, dims: set[int]) -> Range:
    """The same for a sum whose terms may be shares, or products with shares."""
    row, count = row_in(terms, dims), math.prod(terms.shape[dim] for dim in dims)
    if not row.is_plain("aten::mul"):
        return _mix(row, ONE, count)
    mixes = (_mix(row.operand(i), row.operand(1 - i).range, count) for i in (0, 1))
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


def blend(first: Element, second: Element) -> Range:
    """A bound on `first + second`, if that is `t * a + (1 - t) * b` with t in [0, 1]; otherwise all reals."""
    if not (first.is_plain("aten::mul") and second.is_plain("aten::mul")):
        return REALS
    for (one, other), i, j in itertools.product(((first, second), (second, first)), (0, 1), (0, 1)):
        t, rest = one.operand(i), other.operand(j)
        is_share = t.range.least >= 0 and t.range.greatest <= 1
        is_rest = rest.is_plain("aten::rsub") and rest.value.args[1].range.only == 1 and rest.operand(0).key == t.key
        if is_share and is_rest:
            return between_ends(one.operand(1 - i).range, other.operand(1 - j).range, first.value.dtype)
    return REALS


def between_ends(a: Range, b: Range, dtype: torch.dtype) -> Range:
    """The finite values of a blend of `a` and `b`. Rounded, `t + (1 - t)` is still at most 1."""
    hull, limits = join(a, b), format_of(dtype)
    margin = 4 * limits.ulp * hull.magnitude + limits.least
    result = between(max(hull.low - margin, 0.0 if hull.low >= 0 else -math.inf), hull.high + margin)
    return result.within(high=1.0) if hull.high <= 1 else result


def least_variance(first: Element, second: Element) -> float:
    """A lower bound on `first - second`, if that is E[x^2] - E[x]^2. Only rounding makes it negative."""
    mean = _squared(second)
    if mean is None or mean.op != first.op or mean.at != first.at or not is_single(first.at):
        return -math.inf
    window = _window(first.value)
    if window is None or not _same_settings(first.value, mean.value):
        return -math.inf
    x = _squared(element(first.value.args[0]))
    if x is None or x.key != element(mean.value.args[0]).key:
        return -math.inf
    terms, weight = window
    dtypes = {each.value.dtype for each in (first, second, element(first.value.args[0]))}
    own, exact = max(format_of(each).ulp for each in dtypes), format_of(compute_dtype(first.value.dtype)).ulp
    slack = 2 * (terms + 2) * exact + 3 * own + max(weight - 1, 0.0)
    slack += 2.02 * first.value.factor_error + 4.04 * mean.value.factor_error
    return -slack * max(weight, 1.0) * x.range.magnitude * x.range.magnitude - 4 * max(
        format_of(d).least for d in dtypes
    )


def _squared(x: Element) -> Element | None:
    """What `x` is the square of."""
    if x.is_plain("aten::mul") and x.operand(0).key == x.operand(1).key:
        return x.operand(0)
    return x.operand(0) if x.is_plain("aten::pow") and x.value.args[1].range.only == 2 else None


def _window(average: Value) -> tuple[int, float] | None:
    """How many terms an average has, and the most that their weights add up to."""
    if average.op == "aten::mean":
        source = average.args[0]
        return math.prod(source.shape[dim] for dim in reduced_dims(source, average.argument(1, "dim"))), 1.0
    if average.op in ("aten::avg_pool2d", "aten::avg_pool3d") and not average.argument(6, "divisor_override"):
        return max(average.args[1]) ** int(average.op[-2]), 1.0
    if average.op == "aten::convolution":
        _, kernel, bias, *_, transposed = average.args[:7]
        if kernel.constant is not None and kernel.range.least >= 0 and bias is None and not transposed:
            weights = kernel.constant.flatten(1).sum(1, dtype=torch.float64)
            return kernel.numel // kernel.shape[0], float(weights.max())
    return None


def _same_settings(a: Value, b: Value) -> bool:
    def settings(value: Value) -> list[object]:
        rest = [arg.constant.tolist() if getattr(arg, "constant", None) is not None else arg for arg in value.args[1:]]
        return [value.args[0].shape, value.dtype, value.kwargs, *rest]

    return settings(a) == settings(b)
