"""Factorisations, inverses, determinants and the matrix exponential."""

import math
from typing import Any

import torch

from fxnan import kinds
from fxnan.graph.step import info
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import loosened, spoiled_by
from fxnan.ranges.evaluate import from_operands
from fxnan.ranges.range import NOBODY, ONE, REALS, ZERO, Blame, Range, between, fault, join
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.relations.elements import element
from fxnan.ranges.relations.matrices import definite_margin, diagonal_of, is_skew
from fxnan.ranges.value import Value

_ORTHONORMAL = between(-1.001, 1.001)


def _size(matrix: Value) -> int:
    return max(matrix.shape[-2:])


def _norm(matrix: Value) -> float:
    """A bound on the singular values."""
    return 1.5 * _size(matrix) * matrix.range.magnitude


def _singular(matrix: Value) -> Blame:
    """Only a positive definite matrix is known not to be."""
    is_safe = not matrix.numel or definite_margin(matrix) > 0 or (matrix.shape[-1] == 1 and not matrix.range.zero)
    return NOBODY if is_safe else fault(kinds.SINGULAR_MATRIX, matrix.range)


def _zero_pivot(triangle: Value) -> Blame:
    return fault(kinds.SINGULAR_MATRIX, triangle.range) if triangle.numel and diagonal_of(triangle).zero else NOBODY


def _pivots(matrix: Value) -> Range:
    return between(-_size(matrix), _size(matrix))


@rule(aten.linalg_cholesky_ex, aten.cholesky, complex=True)
def cholesky(out: Value, matrix: Value, *args: Any, **kwargs: Any) -> tuple[Range, Range]:
    """No entry of the factor is larger than the root of a diagonal entry."""
    is_safe = not matrix.numel or definite_margin(matrix) > 0
    blame = NOBODY if is_safe else fault(kinds.SINGULAR_MATRIX, matrix.range)
    size = 1.01 * math.sqrt(matrix.range.magnitude)
    status = ZERO if is_safe and matrix.range.is_finite else _pivots(matrix)
    return from_operands(out, between(-size, size), blame=blame), status


@rule(aten.linalg_inv_ex, unbounded=True, complex=True)
def inverse(out: Value, matrix: Value, **kwargs: Any) -> tuple[Range, Range]:
    return from_operands(out, blame=_singular(matrix)), _pivots(matrix)


@rule(aten._linalg_solve_ex, unbounded=True, complex=True)
def solve(out: Value, matrix: Value, other: Value, **kwargs: Any) -> tuple[Range, ...]:
    return from_operands(out, blame=_singular(matrix)), from_operands(out), _pivots(matrix), _pivots(matrix)


@rule(aten.linalg_lu_factor_ex, aten.linalg_ldl_factor_ex, unbounded=True, complex=True)
def factor(out: Value, matrix: Value, **kwargs: Any) -> tuple[Range, ...]:
    return from_operands(out, blame=_singular(matrix)), _pivots(matrix), _pivots(matrix)


@rule(aten.linalg_lu, unbounded=True, complex=True)
def lu(out: Value, matrix: Value, pivot: bool = True) -> Range:
    return from_operands(out, blame=NOBODY if pivot else _singular(matrix))


@rule(aten.linalg_lu_solve, aten.linalg_ldl_solve, unbounded=True, complex=True)
def solve_factored(out: Value, factors: Value, *args: Any, **kwargs: Any) -> Range:
    """A factorisation that raises answers for its pivots, and the gradient of `det` moves those that are 0."""
    made = element(factors)
    if made.op in ("aten::_linalg_solve_ex", "aten::linalg_lu_factor_ex", "aten::linalg_ldl_factor_ex"):
        return from_operands(out)
    if made.op == "aten::_linalg_slogdet":
        return from_operands(out, blame=_singular(made.value.args[0]))
    return from_operands(out, blame=NOBODY if _is_gradient_of(out, "linalg_det") else _zero_pivot(factors))


def _is_gradient_of(out: Value, op: str) -> bool:
    return out.node is not None and info(out.node).forward is not None and info(out.node).op == op


@rule(aten.linalg_solve_triangular, unbounded=True, complex=True)
def solve_triangular(out: Value, triangle: Value, other: Value, unitriangular: bool = False, **kwargs: Any) -> Range:
    return from_operands(out, blame=NOBODY if unitriangular else _zero_pivot(triangle))


@rule(aten.triangular_solve, aten.cholesky_solve, unbounded=True, complex=True)
def solve_with_triangle_second(out: Value, other: Value, triangle: Value, *args: Any) -> tuple[Range, Range]:
    is_unit = out.argument(4, "unitriangular", False)
    return from_operands(out, blame=NOBODY if is_unit else _zero_pivot(triangle)), triangle.range


@rule(aten.cholesky_inverse, unbounded=True, complex=True)
def cholesky_inverse(out: Value, triangle: Value, upper: bool = False) -> Range:
    return from_operands(out, blame=_zero_pivot(triangle))


@rule(aten._linalg_det, unbounded=True, complex=True)
def det(out: Value, matrix: Value) -> tuple[Range, ...]:
    """A product of positive pivots can still round to 0."""
    margin = definite_margin(matrix) if matrix.numel else 0.0
    least = min(margin / 2, 1.0) ** _size(matrix) if margin > 0 else -math.inf
    return from_operands(out, REALS.within(low=least)), from_operands(out), _pivots(matrix)


@rule(aten._linalg_slogdet, unbounded=True, complex=True)
def slogdet(out: Value, matrix: Value) -> tuple[Range, ...]:
    is_positive = not matrix.numel or definite_margin(matrix) > 0
    logarithm = from_operands(out).plus(neg_inf=_singular(matrix))
    sign = from_operands(out, ONE if is_positive else _ORTHONORMAL)
    return sign, logarithm, from_operands(out), _pivots(matrix)


def _spectrum(matrix: Value, *, signed: bool) -> Range:
    margin = definite_margin(matrix) if matrix.numel else 0.0
    return between(max(margin, -_norm(matrix) if signed else 0.0), _norm(matrix))


def _refused(matrix: Value) -> Blame:
    """These raise on Inf and NaN."""
    return spoiled_by(ZERO, matrix.range).nan


@rule(aten._linalg_svd, complex=True)
def svd(out: Value, matrix: Value, *args: Any, **kwargs: Any) -> tuple[Range, ...]:
    vectors = _ORTHONORMAL.plus(nan=_refused(matrix))
    return vectors, spoiled_by(_spectrum(matrix, signed=False), matrix.range), vectors


@rule(aten._linalg_eigh, complex=True)
def eigh(out: Value, matrix: Value, *args: Any) -> tuple[Range, Range]:
    return spoiled_by(_spectrum(matrix, signed=True), matrix.range), _ORTHONORMAL.plus(nan=_refused(matrix))


@rule(aten.linalg_eig, aten.linalg_eigvals, aten._linalg_eigvals, complex=True)
def eig(out: Value, matrix: Value) -> tuple[Range, Range]:
    return from_operands(out, between(-_norm(matrix), _norm(matrix))), from_operands(out, _ORTHONORMAL)


@rule(aten.linalg_qr, complex=True)
def qr(out: Value, matrix: Value, mode: str = "reduced") -> tuple[Range, Range]:
    return from_operands(out, _ORTHONORMAL), from_operands(out, between(-_norm(matrix), _norm(matrix)))


@rule(aten.linalg_polar, complex=True)
def polar(out: Value, matrix: Value) -> tuple[Range, Range]:
    return qr(out, matrix)


@rule(aten.linalg_matrix_sqrth, complex=True)
def hermitian_root(out: Value, matrix: Value) -> Range:
    """It takes negative eigenvalues for 0."""
    return from_operands(out, between(-math.sqrt(_norm(matrix)), math.sqrt(_norm(matrix))))


@rule(aten.linalg_lstsq, unbounded=True, complex=True)
def least_squares(out: Value, matrix: Value, *args: Any, driver: str | None = None) -> Range:
    """Only the driver that CUDA uses needs full rank."""
    needs_rank = driver == "gels"
    return from_operands(out, blame=fault(kinds.SINGULAR_MATRIX, matrix.range) if needs_rank else NOBODY)


@rule(aten.linalg_pinv, aten.geqrf, aten.ormqr, aten.linalg_householder_product, unbounded=True, complex=True)
def without_pole(out: Value, *args: Any, **kwargs: Any) -> Range:
    return from_operands(out)


@rule(aten.lu_unpack, complex=True)
def lu_unpack(out: Value, factors: Value, *args: Any) -> Range:
    return join(factors.range, ZERO, ONE)


@rule(aten.linalg_matrix_exp, complex=True)
def matrix_exp(out: Value, matrix: Value) -> Range:
    """The exponential of a skew matrix is a rotation. The gradient is an exponential that is linear in its block."""
    if _is_gradient_of(out, "linalg_matrix_exp") or not matrix.numel:
        return from_operands(out)
    if is_skew(matrix) and _norm(matrix) * torch.finfo(matrix.dtype).eps < 0.01:
        return from_operands(out, between(-2.0, 2.0))
    exponent = _norm(matrix) if matrix.dtype.itemsize > 2 else math.inf  # the 16-bit kernels lose every digit
    size = ranges.exp(between(0.0, exponent)._replace(dtype=matrix.dtype.to_real()))
    return from_operands(out, loosened(between(-size.high, size.high)), blame=size.inf)


@rule(aten._linalg_check_errors)
def check_errors(out: Value, *args: Any, **kwargs: Any) -> Range:
    """The factorisation's own rule has said whether it can fail."""
    return ZERO
