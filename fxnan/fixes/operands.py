"""Facts about a failing op's operands and dtype that decide which advice fits, and with which constants."""

import math
import operator

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.graph.step import Spec, info
from fxnan.graph.walks import breadth_first
from fxnan.hazards.faults import Fault
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.floats import format_of
from fxnan.ranges.registry import RULES

_PRODUCTS = ("mul", "addcmul")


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


def is_compounded(fault: Fault) -> bool:
    """Whether an `exp` is a factor at each step of a recurrence, which overflows under any bound above 1."""
    if fault.kind is not kinds.EXP_OVERFLOW:
        return False
    copies = breadth_first([fault.node], lambda node: filter(_is_copy, node.users))
    uses = [user for node in copies for user in node.users if user.op != "output" and info(user).phase == "forward"]
    return any(info(each).op == "cumprod" or (info(each).op in _PRODUCTS and _recurs(each)) for each in uses)


def _is_copy(node: fx.Node) -> bool:
    name = qualified_name(node.target)
    return node.target is operator.getitem or name in CASTS or (name in RULES and RULES[name].moves)


def _recurs(product: fx.Node) -> bool:
    """Whether its result, at most after a sum, is a factor of the same product in the source."""
    near = [product, *(user for user in product.users if qualified_name(user.target) == "aten::add")]
    later = (user for node in near for user in node.users if user.target is product.target)
    return any(info(each).site == info(product).site and info(each).phase == "forward" for each in later)


def reads_float16(node: fx.Node, depth: int = 2) -> bool:
    """A decomposed op casts its operands up first."""
    is_half = info(node).float_dtype == torch.float16
    return is_half or (depth > 0 and any(reads_float16(each, depth - 1) for each in node.all_input_nodes))
