"""The number formats: their limits, and how a real number rounds in each."""

import math
from functools import cache
from typing import NamedTuple

import torch

HALF_LIMIT = 65504.0
CLOSE_TO_OVERFLOW = HALF_LIMIT / 4
"""Weights are assumed to grow fourfold, so a float16 value beyond this is one layer's growth from the limit."""
TF32_ULP = 2.0**-10
"""TF32 has the exponents of float32 and 10 bits of fraction. A kernel may round to it, or cut."""


class Format(NamedTuple):
    largest: float
    least: float
    """The smallest positive value, which is subnormal."""
    normal: float
    """The smallest positive value with full precision."""
    ulp: float
    """The gap between 1 and the next value."""


@cache
def format_of(dtype: torch.dtype) -> Format:
    if not (dtype.is_floating_point or dtype.is_complex):
        return Format(1.0 if dtype == torch.bool else float(torch.iinfo(dtype).max), 1.0, 1.0, 0.0)
    limits = torch.finfo(dtype)
    return Format(limits.max, limits.smallest_normal * limits.eps, limits.smallest_normal, limits.eps)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which kernels do the arithmetic for a result of `dtype`."""
    return dtype if dtype == torch.float64 else torch.float32


def nearest(number: float, dtype: torch.dtype) -> float:
    """Round as a kernel does. Rounding keeps order, so the rounded bounds of a result bound the rounded result."""
    if dtype == torch.float64 or number == 0 or math.isinf(number):
        return number
    if dtype != torch.float32:
        number = nearest(number, torch.float32)
    largest, least, _, ulp = format_of(dtype)
    if abs(number) < 2 * largest:
        gap = max(math.ldexp(ulp, math.frexp(number)[1] - 1), least)
        number = round(number / gap) * gap
    return number if abs(number) <= largest else math.copysign(math.inf, number)


def next_above(number: float, dtype: torch.dtype) -> float:
    """A bound on the values of `dtype` that exceed `number`: none lies between the two."""
    if not dtype.is_floating_point:
        return math.floor(number) + 1.0
    if number != nearest(number, dtype):
        return number
    _, least, _, ulp = format_of(dtype)
    fraction, exponent = math.frexp(number)
    gap = math.ldexp(ulp, exponent - (2 if fraction == -0.5 else 1))
    return number + (max(gap, least) if number else least)


def next_below(number: float, dtype: torch.dtype) -> float:
    return -next_above(-number, dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
