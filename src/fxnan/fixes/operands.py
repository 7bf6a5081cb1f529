"""Facts about a failing op's operands that decide which advice fits."""

import torch
from torch import fx

from fxnan import kinds
from fxnan.graph.step import Spec, info
from fxnan.hazards.faults import Fault


def divides_by_a_count(fault: Fault) -> bool:
    divisor = fault.node.args[-1] if fault.kind is kinds.ZERO_DENOMINATOR and fault.node.args else None
    spec = info(divisor).result if isinstance(divisor, fx.Node) else None
    return isinstance(spec, Spec) and not spec.dtype.is_floating_point


def reads_float16(node: fx.Node, depth: int = 2) -> bool:
    """A decomposed op casts its operands up first."""
    is_half = info(node).float_dtype == torch.float16
    return is_half or (depth > 0 and any(reads_float16(each, depth - 1) for each in node.all_input_nodes))
