"""Softmax, and the attention kernels built on it."""

import math
from typing import Any

from fxnan import kinds
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import loosened, spoiled_by
from fxnan.ranges.range import EMPTY, INF, NOBODY, REALS, ZERO, Blame, Range, between, join, passed_on
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.relations.elements import element
from fxnan.ranges.rules.reductions import amax, count
from fxnan.ranges.value import Value


def _spoiled_rows(out: Value, x: Value, dim: int) -> Blame:
    """Softmax subtracts each row's maximum, which gives NaN if that is infinite."""
    return _overflowed_rows(x.range) | passed_on(amax(out, x, dim).neg_inf, kinds.MASKED_SOFTMAX, x.range)


def _overflowed_rows(x: Range) -> Blame:
    return x.nan | passed_on(x.pos_inf, kinds.INF_MINUS_INF, x)


def _log_shares(out: Value, x: Value, dim: int) -> Range:
    if x.range.is_empty:
        return EMPTY.plus(neg_inf=x.range.neg_inf)
    n = max(count(x, dim), 1)
    least = between(x.range.low - x.range.high - math.log(n), 0.0)._replace(dtype=out.dtype)
    return loosened(least, n + 4).plus(neg_inf=x.range.neg_inf)


def _shares(out: Value, x: Value, dim: int) -> Range:
    return loosened(ranges.exp(_log_shares(out, x, dim)._replace(dtype=out.dtype))).within(0.0, 1.0)


@rule(aten._softmax, saturates=True)
def softmax(out: Value, x: Value, dim: int, half_to_float: bool) -> Range:
    return _shares(out, x, dim).plus(nan=_spoiled_rows(out, x, dim))


@rule(aten._safe_softmax, saturates=True)
def safe_softmax(out: Value, x: Value, dim: int, dtype: Any = None) -> Range:
    """It gives zeros for a row that is all -inf."""
    return _shares(out, x, dim).plus(nan=_overflowed_rows(x.range))


@rule(aten._log_softmax)
def log_softmax(out: Value, x: Value, dim: int, half_to_float: bool) -> Range:
    return _log_shares(out, x, dim).plus(nan=_spoiled_rows(out, x, dim))


@rule(aten.logsumexp)
def logsumexp(out: Value, x: Value, dim: Any, keepdim: bool = False) -> Range:
    top = amax(out, x, dim)._replace(dtype=out.dtype)
    return ranges.add(top, loosened(between(0.0, math.log(max(count(x, dim), 1)) + 1e-6)._replace(dtype=out.dtype)))


@rule(aten._softmax_backward_data)
def softmax_backward(out: Value, gradient: Value, shares: Value, dim: int, dtype: Any) -> Range:
    """shares * (gradient - the mean of the gradient under the shares)"""
    most = shares.range.magnitude
    is_softmax = element(shares).op in ("aten::_softmax", "aten::_safe_softmax")
    size = gradient.range.magnitude * (2.01 if is_softmax else most * (1 + most * count(shares, dim)))
    result = loosened(between(-size, size)._replace(dtype=out.dtype), count(shares, dim) + 4)
    return spoiled_by(result, gradient.range, shares.range)


@rule(aten._log_softmax_backward_data)
def log_softmax_backward(out: Value, gradient: Value, log_shares: Value, dim: int, dtype: Any) -> Range:
    """gradient - exp(log_shares) * sum(gradient)"""
    pulled = ranges.mul(ranges.total(gradient.range, count(gradient, dim)), between(0.0, 1.0))
    return ranges.sub(gradient.range, loosened(pulled)).plus(nan=log_shares.range.nan)


_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_FORWARD = [f"aten::_scaled_dot_product_{kernel}" for kernel in (*_KERNELS, "fused_attention_overrideable")]
_INNER = [f"aten::_{kernel}" for kernel in _KERNELS[1:]]
"""What the libraries for packed sequences call."""
_LOGSUMEXP = 1


def _without_mask(x: Value) -> Range:
    """The fused kernels give zeros for a row that its mask closes."""
    return x.range._replace(neg_inf=NOBODY)


@rule(*_FORWARD, *(f"{kernel}_forward" for kernel in _INNER), unbounded=True, scratch=(_LOGSUMEXP,))
def attention(out: Value, query: Value, key: Value, value: Value, *args: Any, **kwargs: Any) -> tuple[Range, ...]:
    """On CUDA the logsumexp is padded with +inf, or with memory that nothing wrote."""
    masks = map(_without_mask, out.operands()[3:])
    dropout = next((arg for arg in (*args, kwargs.get("dropout_p")) if isinstance(arg, float)), 0.0)
    hull = join(value.range, ZERO)
    scale = 1 / (1 - dropout) if dropout < 1 else 0.0
    mixed = loosened(between(hull.low * scale, hull.high * scale)._replace(dtype=out.dtype), 2**17)
    rest = spoiled_by(between(-INF, INF), query.range, key.range, *masks)
    mixed = REALS if value.dtype.itemsize == 1 else mixed  # in float8 the values have scales of their own
    return spoiled_by(mixed, value.range, rest), rest, *[between(0.0, INF)] * 7


@rule(*(f"{kernel}_backward" for kernel in (*_FORWARD, *_INNER)), unbounded=True)
def attention_backward(out: Value, *args: Any, **kwargs: Any) -> Range:
    operands = out.operands()
    return spoiled_by(REALS, *(x.range for x in operands[:4]), *map(_without_mask, operands[4:]))


@rule(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(out: Value, x: Value, dim: int) -> Range:
    growth = between(0.0, math.log(max(count(x, dim), 1)) + 1e-6)._replace(dtype=out.dtype)
    return loosened(ranges.add(x.range, loosened(growth)), count(x, dim))
