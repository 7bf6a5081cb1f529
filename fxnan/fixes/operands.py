"""Facts about a failing op's operands and dtype that decide which advice fits, and with which constants."""

import math

import torch
from torch import fx

from fxnan import kinds
from fxnan.graph.step import Spec, info
from fxnan.hazards.faults import Fault
from fxnan.ranges.floats import format_of


def beside_zero(dtype: torch.dtype) -> tuple[str, ...]:
    """A margin that survives in the dtype. The later ones are for data whose own scale is small."""
    return {torch.float16: ("1e-3", "1e-4"), torch.float64: ("1e-12", "1e-24")}.get(dtype, ("1e-6", "1e-12", "1e-18"))


def beside_one(dtype: torch.dtype) -> str:
    return {torch.float16: "1e-3", torch.bfloat16: "1e-2", torch.float64: "1e-12"}.get(dtype, "1e-6")


def exponent_limits(dtype: torch.dtype) -> tuple[str, ...]:
    """The later ones leave room to square the result, or to sum many."""
    return tuple(str(math.floor(math.log(format_of(dtype).largest) * part)) for part in (0.9, 0.45, 0.23))


def divides_by_a_count(fault: Fault) -> bool:
    divisor = fault.node.args[-1] if fault.kind is kinds.ZERO_DENOMINATOR and fault.node.args else None
    spec = info(divisor).result if isinstance(divisor, fx.Node) else None
    return isinstance(spec, Spec) and not spec.dtype.is_floating_point


def reads_float16(node: fx.Node, depth: int = 2) -> bool:
    """A decomposed op casts its operands up first."""
    is_half = info(node).float_dtype == torch.float16
    return is_half or (depth > 0 and any(reads_float16(each, depth - 1) for each in node.all_input_nodes))
