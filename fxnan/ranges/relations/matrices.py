"""What keeps a matrix from being singular: the range of its diagonal, and its least eigenvalue."""

import math
from collections.abc import Hashable

import torch

from fxnan.ranges.arithmetic import loosened
from fxnan.ranges.evaluate import exact_result, finish
from fxnan.ranges.floats import format_of
from fxnan.ranges.range import INF, NON_NEGATIVE, ZERO, Range, between, meet, range_of
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations.elements import Element, element, position_in
from fxnan.ranges.relations.forms import form, pairs
from fxnan.ranges.relations.sums import as_sum
from fxnan.ranges.relations.symbols import broadcast, leaves
from fxnan.ranges.value import Value

_DEPTH = 8
_ROW, _COLUMN = "row", "column"
_LARGEST_CONSTANT = 512


def _entry(matrix: Value, row: Hashable, column: Hashable, batch: tuple[Hashable, ...] | None = None) -> Element:
    batch = position_in(matrix).at[:-2] if batch is None else batch
    return element(matrix, broadcast((*batch, row, column), matrix.shape))


def diagonal_of(matrix: Value) -> Range:
    """The range of the main diagonal in the last two dimensions."""
    return meet(matrix.range, _on_diagonal(_entry(matrix, _ROW, _ROW), _DEPTH))


def _on_diagonal(x: Element, depth: int) -> Range:
    value = x.value
    if x.at[-2:] != (_ROW, _ROW) or not depth:
        return x.range
    if value.constant is not None:
        return x.range.with_finite(range_of(value.constant.diagonal(0, -2, -1)))
    if value.op in RULES and RULES[value.op].pointwise:
        exact = exact_result(value, lambda each: meet(each.range, _on_diagonal(x.beside(each), depth - 1)))
        return meet(x.range, finish(exact, value))
    if value.op in ("aten::tril", "aten::triu"):
        offset = value.argument(1, "diagonal", 0) * (1 if value.op == "aten::tril" else -1)
        return meet(x.range, _on_diagonal(x.operand(0), depth - 1) if offset >= 0 else ZERO)
    if _is_diagonal(value):
        return meet(x.range, value.args[0].range)
    if value.op in ("aten::linalg_cholesky_ex", "aten::cholesky"):  # it raises unless every pivot is positive
        floor = max(definite_margin(value.args[0]), format_of(value.dtype).least)
        return x.range.within(low=math.sqrt(floor) / 2)
    return x.range.with_finite(meet(x.range, NON_NEGATIVE)) if _is_gram(x) else x.range


def _is_diagonal(value: Value) -> bool:
    settings = value.argument(1, "offset", 0), value.argument(2, "dim1", -2), value.argument(3, "dim2", -1)
    return value.op == "aten::diag_embed" and settings == (0, -2, -1)


def _is_gram(x: Element) -> bool:
    """Say whether the matrix is `A @ A.T`, however the sum is written."""
    found = []
    for index in ((_ROW, _COLUMN), (_COLUMN, _ROW)):
        total = as_sum(Element(x.value, (*x.at[:-2], *index))) if len(x.at) > 1 else None
        factors = total.factors([("inner", i) for i in range(len(total.rows[0].at))]) if total else ()
        if len(factors) != 2 or x.op.endswith("norm") or any(set(index) <= set(leaves(each.at)) for each in factors):
            return False
        found.append([each.key for each in factors])
    return found[0] == found[1][::-1]


def is_skew(matrix: Value) -> bool:
    """Whether the matrix is `A - A.T`."""
    x, mirrored = _entry(matrix, _ROW, _COLUMN), _entry(matrix, _COLUMN, _ROW)
    return any(a.key == b.key for a, _ in pairs(x, "sub") for _, b in pairs(mirrored, "sub"))


def definite_margin(matrix: Value) -> float:
    """The least eigenvalue, less the error of a factorisation. If it is positive, none fails on the matrix."""
    size = matrix.shape[-1]
    if size != matrix.shape[-2] or matrix.range.is_empty or matrix.dtype.is_complex:
        return -INF
    if size == 1:
        return matrix.range.low
    error = size * (size + 1) * format_of(matrix.dtype).ulp * matrix.range.magnitude
    return _least_eigenvalue(_entry(matrix, _ROW, _COLUMN), size, _DEPTH) - error


def _least_eigenvalue(x: Element, size: int, depth: int) -> float:
    """Of the symmetric matrix that `x` is up to rounding. An error of e in each entry moves it by at most size * e."""
    value, limits = x.value, format_of(x.value.dtype)
    if not {_ROW, _COLUMN} & set(leaves(x.at)):  # one number, added to every entry
        return min(x.range.low * size, 0.0)
    if set(x.at[-2:]) != {_ROW, _COLUMN} or value.shape[-2:] != (size, size) or not depth:
        return -INF
    rounding = size * (limits.ulp * x.range.magnitude + limits.least)
    if value.constant is not None and size <= _LARGEST_CONSTANT and value.range.is_finite:
        exact = value.constant.double()
        return float(torch.linalg.eigvalsh(exact).min()) - size * float((exact - exact.mT).abs().max()) - rounding
    if _is_diagonal(value):
        return float(value.args[0].range.low)
    if _is_gram(x) and (total := as_sum(x)) is not None:
        relative, grain = total.errors(x)
        return -size * (relative * x.range.magnitude + grain)
    if form(x).op == "add":
        return sum(_least_eigenvalue(each, size, depth - 1) for each in form(x).operands) - rounding
    for matrix, factor in (*pairs(x, "mul"), *pairs(x, "div")):
        scale = loosened(between(factor.range.low, factor.range.high)._replace(dtype=value.dtype))
        if scale.low > 0 and not {_ROW, _COLUMN} & set(leaves(factor.at)):
            least = _least_eigenvalue(matrix, size, depth - 1)
            ends = (scale.low, scale.high)
            return min(least * end if x.op != "aten::div" else least / end for end in ends) - rounding
    return -INF
