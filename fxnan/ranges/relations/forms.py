"""The normal form of an element: one name for each piece of arithmetic, however it was spelled.

`elements` folds away views, lossless casts and indexing, and the interpreter numbers equal sub-expressions alike.
What is left is folded here. Spellings share a form only if they round alike, so a fact is stated once, on the form.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from fxnan.ranges.range import ZERO
from fxnan.ranges.relations.elements import Element, arms, element, is_lossless
from fxnan.ranges.relations.symbols import broadcast, is_single, rank_in, replaced
from fxnan.ranges.relations.views import pieces_of
from fxnan.ranges.value import Value

_NAMES = {f"aten::{name}": name for name in ("add", "sub", "rsub", "mul", "div", "pow", "clamp")}
_NAMES |= {f"aten::{name}": name for name in ("neg", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "relu")}
_NAMES |= {"aten::maximum": "max", "aten::clamp_min": "max", "aten::minimum": "min", "aten::clamp_max": "min"}
_UNARY = frozenset({"neg", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "relu"})
_COMMUTATIVE = frozenset({"aten::add", "aten::mul", "aten::maximum", "aten::minimum"})
_COMPARISONS = {"aten::gt": (0, 1), "aten::ge": (0, 1), "aten::lt": (1, 0), "aten::le": (1, 0)}
_ZERO = Element(Value((), torch.float64, ZERO, number=-2), ())


class Form(NamedTuple):
    op: str = ""
    """add, sub, mul, div, max, min, neg, abs, sqrt, rsqrt, reciprocal or exp; or "" for anything else."""
    operands: tuple[Element, ...] = ()


def form(x: Element) -> Form:
    """An op has no form if it has an `alpha` or a rounding mode, or if it rounds an operand first."""
    value = x.value
    if value.op == "aten::where":
        return _as_extreme(x)
    name = _NAMES.get(value.op)
    if name is None or value.kwargs or value.dtype == torch.bool:
        return Form()
    args = [arg for arg in value.args if arg is not None]
    if len(args) != (1 if name in _UNARY else 2) or not all(_is_read_exactly(arg, value) for arg in args):
        return Form()
    operands = tuple(map(x.beside, args))
    match name:
        case "relu":
            return Form("max", (*operands, _ZERO))
        case "clamp":
            return Form("min" if value.args[1] is None else "max", operands)
        case "pow":
            base = operands[:1]
            return {2: Form("mul", base * 2), 0.5: Form("sqrt", base)}.get(operands[1].range.only or 0, Form())
        case "rsub":
            return _signed("sub", *reversed(operands))
        case "add" | "sub":
            return _signed(name, *operands)
    return Form(name, operands)


def _as_extreme(x: Element) -> Form:
    """`where(a > b, a, b)` is a maximum, if neither is NaN."""
    test, first, second = (x.beside(each) for each in arms(x.value))
    if test.op not in _COMPARISONS or not test.is_plain(test.op) or first.range.nan or second.range.nan:
        return Form()
    if {first.value.dtype, second.value.dtype, test.value.args[0].dtype} != {x.value.dtype}:
        return Form()
    larger, smaller = (test.operand(i).key for i in _COMPARISONS[test.op])
    name = {(larger, smaller): "max", (smaller, larger): "min"}.get((first.key, second.key))
    return Form() if name is None else Form(name, (first, second))


def _is_read_exactly(operand: object, result: Value) -> bool:
    return isinstance(operand, Value) and (operand.node is None or is_lossless(operand.dtype, result.dtype))


def _signed(name: str, first: Element, second: Element) -> Form:
    """`a + -b` and `-b + a` are `a - b`, and `a - -b` is `a + b`."""
    if second.op == "aten::neg":
        return Form("sub" if name == "add" else "add", (first, second.operand(0)))
    if first.op == "aten::neg" and name == "add":
        return Form("sub", (second, first.operand(0)))
    return Form(name, (first, second))


def pairs(x: Element, op: str) -> Iterator[tuple[Element, Element]]:
    """The operands, if the element has that form; in both orders, if the order does not matter."""
    name, operands = form(x)
    if name == op:
        yield operands[0], operands[1]
        if op not in ("sub", "div"):
            yield operands[1], operands[0]


def inside(x: Element, op: str) -> Element | None:
    """The y of `op(y)`."""
    name, operands = form(x)
    return operands[0] if name == op else None


def root_of_square(x: Element) -> Element | None:
    """What `x` is the square of."""
    return next((a for a, b in pairs(x, "mul") if a.key == b.key), None)


def flattened(x: Element, op: str, depth: int = 6) -> Iterator[Element]:
    """The terms of a sum, or the contenders of a maximum, however they were bracketed."""
    name, operands = form(x)
    if name == op and depth:
        for each in operands:
            yield from flattened(each, op, depth - 1)
    else:
        yield x


def alternatives(x: Element) -> list[Element]:
    """If `x` is a copy of one of several elements, as after `where`, `stack` or `y[mask] = z`: all of them."""
    value = x.value
    found: list[tuple[Value, tuple[Hashable, ...]]] = []
    if value.op in ("aten::where", "aten::masked_fill"):
        found = [(arm, x.at) for arm in arms(value)[1:]]
    elif value.op == "aten::stack":
        dim, pieces = pieces_of(value)
        found = [(piece, replaced(x.at, dim)) for piece in pieces]
    elif value.op == "aten::index_put" and not value.argument(3, "accumulate"):
        old, (mask, *others), new = value.args[:3]
        if mask is not None and mask.dtype == torch.bool and not others:
            rank = len(mask.shape)
            written = (rank_in(mask, x.at[:rank]), *x.at[rank:])
            found = [(old, x.at), (new, written)] if len(new.shape) <= len(written) else []
    if not found or not is_single(x.at) or not all(_is_read_exactly(each, value) for each, _ in found):
        return []
    return [element(each, broadcast(index, each.shape)) for each, index in found]


def identity(op: str, keys: tuple[Hashable, ...], args: tuple[object, ...]) -> Hashable:
    """What two ops without keywords have in common if they give the same tensor. `keys` stand for the `args`."""
    if len(args) != 2 or not all(isinstance(arg, Value) for arg in args):
        return op, keys
    first, second = args
    assert isinstance(first, Value) and isinstance(second, Value)
    if op == "aten::pow" and second.node is None and second.range.only == 2 and first.dtype.is_floating_point:
        return "aten::mul", frozenset(keys[:1])
    return op, frozenset(keys) if op in _COMMUTATIVE and first.dtype == second.dtype else keys
