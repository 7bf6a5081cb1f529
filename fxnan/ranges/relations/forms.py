"""The normal form of an element: one name for each piece of arithmetic, however it was spelled.

`elements` folds away views, lossless casts and indexing, and the interpreter numbers equal sub-expressions alike.
What is left is folded here. Spellings share a form only if they round alike, so a fact is stated once, on the form.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from fxnan.ranges.range import ZERO
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations.elements import FOLLOWED, Element, is_read_exactly, position_of_extreme
from fxnan.ranges.relations.symbols import At, is_single
from fxnan.ranges.value import Value

_NAMES = {f"aten::{name}": name for name in ("add", "sub", "rsub", "mul", "div", "pow", "clamp", "hypot")}
_NAMES |= {f"aten::{name}": name for name in ("neg", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "relu")}
_NAMES |= {"aten::maximum": "max", "aten::clamp_min": "max", "aten::minimum": "min", "aten::clamp_max": "min"}
OPS = frozenset(_NAMES)
_OF_TWO = {"aten::prod": "mul", "aten::sum": "add"}
_MAY_NEGATE = {"aten::neg", *FOLLOWED}
_CONE, _SHORT = 32, 4
_UNARY = frozenset({"neg", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "relu"})
_COMMUTATIVE = frozenset({"aten::add", "aten::mul", "aten::maximum", "aten::minimum"})
_ZERO = Element(Value((), torch.float64, ZERO, number=-2), ())


class Form(NamedTuple):
    op: str = ""
    """add, sub, mul, div, max, min, hypot, neg, abs, sqrt, rsqrt, reciprocal or exp; or "" for anything else."""
    operands: tuple[Element, ...] = ()


def form(x: Element) -> Form:
    known: dict[Hashable, Form] = x.value.forms
    return known.get(x.at) or known.setdefault(x.at, _form(x))


def _form(x: Element) -> Form:
    """An op has no form if it scales by `alpha`, has a rounding mode, or rounds an operand first."""
    value = x.value
    if value.op in _OF_TWO and value.args[0].numel == 2 * value.numel > 0 and value.args[0].dtype == value.dtype:
        return Form(_OF_TWO[value.op], tuple(row)) if (row := members(x)) else Form()
    name = _NAMES.get(value.op)
    if name in ("add", "sub") and list(value.kwargs) == ["alpha"]:
        name = {1: name, -1: "sub" if name == "add" else "add"}.get(value.kwargs["alpha"].range.only)
    elif value.kwargs:
        return Form()
    if name is None or value.dtype == torch.bool:
        return Form()
    args = [arg for arg in value.args if arg is not None]
    if len(args) != (1 if name in _UNARY else 2) or not all(is_read_exactly(arg, value) for arg in args):
        return Form()
    operands = tuple(map(x.beside, args))
    match name:
        case "relu":
            return Form("max", (*operands, _ZERO))
        case "clamp":
            return Form("min" if value.args[1] is None else "max", operands)
        case "pow":
            base = operands[:1]
            powers = {2: "mul", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
            name = powers.get(operands[1].range.only or 0, "")
            return Form(name, base * 2 if name == "mul" else base) if name else Form()
        case "rsub":
            return _signed("sub", *reversed(operands))
        case "add" | "sub":
            return _signed(name, *operands)
    return Form(name, operands)


def _signed(name: str, first: Element, second: Element) -> Form:
    """`a + -b` and `-b + a` are `a - b`, and `a - -b` is `a + b`."""
    if second.op == "aten::neg":
        return Form("sub" if name == "add" else "add", (first, second.operand(0)))
    if first.op == "aten::neg" and name == "add":
        return Form("sub", (second, first.operand(0)))
    return Form(name, (first, second))


def pairs(x: Element, op: str) -> Iterator[tuple[Element, Element]]:
    """The operands, if the element has that form; in both orders, if the order does not matter."""
    if (
        op == "sub"
        and x.op == "aten::add"
        and not x.value.kwargs
        and all(each.op not in _MAY_NEGATE for each in x.value.operands())
    ):
        return  # most sums end here, before their operands are traced
    name, operands = form(x)
    if name == op:
        yield operands[0], operands[1]
        if op not in ("sub", "div"):
            yield operands[1], operands[0]


def inside(x: Element, op: str) -> Element | None:
    """The y of `op(y)`."""
    name, operands = form(x)
    return operands[0] if name == op else None


def is_never_negative(*factors: Element) -> bool:
    """Say whether each factor of a product that can be negative is there an even number of times."""
    odd: set[Hashable] = set()
    for x in (flat := list(factors)):
        if x.range.least < 0 and (found := form(x)).op == "mul" and len(flat) < _CONE:
            flat += found.operands
        elif x.range.least < 0:
            odd ^= {x.key}
    return not odd


def is_choice(x: Element) -> bool:
    return x.op in ("aten::where", "aten::masked_fill", "aten::index_put") or form(x).op in ("max", "min")


def is_extreme(x: Element, which: str) -> bool:
    """Whether `x` is the result of a `max`, `min` or `median` (say `which`) over some dimensions."""
    if x.op == "aten::aminmax":
        return which == ("min", "max")[x.value.output]
    return x.op in (f"aten::a{which}", f"aten::{which}") and x.value.output == 0 and len(x.value.operands()) == 1


def attained(extreme: Element) -> Element:
    """Return the element of its row that an extreme is."""
    which = next(which for which in ("max", "min") if is_extreme(extreme, which))
    row = extreme.row(traced=False)
    return row.filled([position_of_extreme(which, row, i) for i in range(len(row.open_sizes))])


def members(extreme: Element) -> list[Element]:
    """List the elements of a reduction's row, if it is short."""
    row = extreme.row(traced=False)
    is_short = len(row.open_sizes) == 1 and row.open_sizes[0] <= _SHORT and is_single(extreme.at)
    return [row.filled([At(i)]) for i in range(row.open_sizes[0])] if is_short else []


def cone(x: Element) -> list[Element]:
    """List `x` and the nearest elements from which pointwise ops compute it, once for each use."""
    found, opened = [x], set()
    for each in found:
        if each.key not in opened and len(found) < _CONE and each.op in RULES and RULES[each.op].pointwise:
            opened.add(each.key)
            operands = (each.beside(operand) for operand in each.value.operands() if operand.range.only is None)
            found += {operand.key: operand for operand in operands}.values()
    return [alias for each in found for alias in (each, *each.aliases)]


def identity(op: str, keys: tuple[Hashable, ...], args: tuple[object, ...]) -> Hashable:
    """What two ops without keywords have in common if they give the same tensor. `keys` stand for the `args`."""
    if len(args) != 2 or not all(isinstance(arg, Value) for arg in args):
        return op, keys
    first, second = args
    assert isinstance(first, Value) and isinstance(second, Value)
    if op == "aten::pow" and second.node is None and second.range.only == 2 and first.dtype.is_floating_point:
        return "aten::mul", frozenset(keys[:1])
    return op, frozenset(keys) if op in _COMMUTATIVE and first.dtype == second.dtype else keys
