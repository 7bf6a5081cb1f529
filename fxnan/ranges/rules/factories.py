"""Ops that make a tensor from numbers."""

from typing import Any

from fxnan.graph.raw import UNINITIALISED
from fxnan.ranges.arithmetic import spoiled_by
from fxnan.ranges.range import EMPTY, ONE, REALS, ZERO, Range, between, join
from fxnan.ranges.registry import aten, prims, rule
from fxnan.ranges.rules.movement import number, positions
from fxnan.ranges.value import Value


@rule(*UNINITIALISED, saturates=True, repeatable=False)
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


@rule(prims.iota)
def iota(out: Value, length: int, *, start: float, step: float, **kwargs: Any) -> Range:
    ends = float(start), float(start + step * max(length - 1, 0))
    return between(min(ends), max(ends))


@rule(aten.linspace)
def linspace(out: Value, start: Value | float, end: Value | float, *args: Any, **kwargs: Any) -> Range:
    ends = join(number(start), number(end))
    return spoiled_by(between(ends.low, ends.high) if ends.is_finite else REALS, ends)


@rule(aten.resize, aten.resize_as, repeatable=False, assumes="adds only memory that is written before it is read")
def resize(out: Value, x: Value, *args: Any, **kwargs: Any) -> Range:
    return x.range


@rule(aten.hann_window, aten.hamming_window, aten.blackman_window, aten.bartlett_window, aten.kaiser_window)
def window(out: Value, *args: Any, **kwargs: Any) -> Range:
    """It is a constant, so its real values replace this."""
    coefficients = sum(abs(arg) for arg in args if isinstance(arg, float))
    return between(-1.01 - coefficients, 1.01 + coefficients)


@rule(aten.tril_indices, aten.triu_indices)
def triangle_indices(out: Value, rows: int, columns: int, *args: Any, **kwargs: Any) -> Range:
    return positions(max(rows, columns))
