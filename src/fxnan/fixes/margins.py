"""Constants that keep an operand clear of a pole, and that survive in its dtype. The first of each is the usual one."""

import math

import torch

from fxnan.ranges.floats import format_of


def beside_zero(dtype: torch.dtype) -> tuple[str, ...]:
    """The later ones are for data whose own scale is small."""
    return {torch.float16: ("1e-3", "1e-4"), torch.float64: ("1e-12", "1e-24")}.get(dtype, ("1e-6", "1e-12", "1e-18"))


def beside_one(dtype: torch.dtype) -> str:
    return {torch.float16: "1e-3", torch.bfloat16: "1e-2", torch.float64: "1e-12"}.get(dtype, "1e-6")


def exponent_limits(dtype: torch.dtype) -> tuple[str, ...]:
    """The later ones leave room to square the result, or to sum many."""
    return tuple(str(math.floor(math.log(format_of(dtype).largest) * part)) for part in (0.9, 0.45, 0.23))
