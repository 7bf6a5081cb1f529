"""Complex numbers and Fourier transforms. The range of a complex tensor holds both its real and imaginary parts."""

import math
from typing import Any

from fxnan import kinds
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.recorder import kernel_result
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.arithmetic import loosened, spoiled_by, truth
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.range import EMPTY, INF, NOBODY, UNIT, ZERO, Blame, Range, between, exactly, fault, join
from fxnan.ranges.registry import COMPLEX, aten, on_complex, rule
from fxnan.ranges.relations import views
from fxnan.ranges.rules.movement import number
from fxnan.ranges.rules.reductions import count
from fxnan.ranges.value import Value

_ROOT_2 = 1.4143
_DEPTH = 8


def _named(names: str) -> list[str]:
    return [name if "::" in name else f"aten::{name}" for name in names.split()]


def _numbers(out: Value) -> list[Range]:
    """The operands that can be values of the result, numbers included: not the masks or the indices."""
    data = [each.range for each in out.operands() if each.dtype.is_floating_point or each.dtype.is_complex]
    scalars = [each for each in (*out.args, *out.kwargs.values()) if isinstance(each, int | float | complex)]
    return data + [number(each) for each in scalars]


def _within(size: float, out: Value, blame: Blame = NOBODY) -> Range:
    """Each part is at most `size` in magnitude, and any part that is not finite spoils the result."""
    finite = loosened(between(-size, size)._replace(dtype=out.dtype.to_real()), 64)
    return spoiled_by(finite, *(each.range for each in out.operands()), *_numbers(out)).plus(blame, blame, blame)


def _modulus(x: Value | complex) -> float:
    is_real = isinstance(x, Value) and not x.dtype.is_complex
    return number(x).magnitude * (1 if is_real else _ROOT_2)


@on_complex(*CASTS, kernel_result, *_named("view_as_real view_as_complex complex neg prims::neg _neg_view"))
@on_complex(*_named("_conj _conj_physical conj_physical prims::conj prims::conj_physical prims::real prims::imag"))
@on_complex(*_named("where prims::where masked_fill masked_select masked_scatter as_strided _reshape_alias gather"))
@on_complex(*_named("index _unsafe_index index_select embedding index_fill index_copy take diagonal_backward"))
@on_complex(*_named("full full_like new_full fill scalar_tensor zeros zeros_like new_zeros zero _efficientzerotensor"))
@on_complex(*_named("prims::broadcast_in_dim prims::squeeze prims::transpose prims::view_of prims::split_dim"))
@on_complex(*_named("prims::collapse_view prims::rev reflection_pad1d reflection_pad2d replication_pad1d"))
def same_parts(out: Value, *args: Any, **kwargs: Any) -> Range:
    first = out.operands()[:1] if out.op.removesuffix(COMPLEX) in CASTS else []
    whole = join(ZERO, *_numbers(out), *(each.range for each in first))
    return loosened(join(whole, ranges.neg(whole))._replace(dtype=out.dtype.to_real()))


@on_complex(*UNINITIALISED, repeatable=False)
def empty(out: Value, *args: Any, **kwargs: Any) -> Range:
    return EMPTY


@on_complex(*_named("ones ones_like new_ones eye rand rand_like"))
def unit(out: Value, *args: Any, **kwargs: Any) -> Range:
    return UNIT


@on_complex(*_named("randn randn_like"))
def noise(out: Value, *args: Any, **kwargs: Any) -> Range:
    return between(-9.0, 9.0)


@on_complex(*_named("add sub rsub prims::add prims::sub"))
def add(out: Value, a: Value, b: Value | complex, alpha: complex = 1) -> Range:
    return _within((number(a).magnitude + number(b).magnitude) * max(_ROOT_2 * abs(alpha) * (alpha != 1), 1), out)


@on_complex(*_named("mul prims::mul"))
def mul(out: Value, a: Value, b: Value | complex) -> Range:
    return _within(ranges.times(_modulus(a), _modulus(b)), out)


@on_complex(*_named("mm bmm mv dot vdot"))
def matmul(out: Value, a: Value, b: Value) -> Range:
    return _within(ranges.times(_modulus(a), _modulus(b)) * a.shape[-1] * 1.01, out)


@on_complex(*_named("sum prims::sum cumsum mean"))
def total(out: Value, x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> Range:
    return _within(x.range.magnitude * 1.01 * (1 if out.op.startswith("aten::mean") else count(x, dim)), out)


@on_complex(*_named("addmm baddbmm addmv convolution convolution_backward prod cumprod"), unbounded=True)
@on_complex(*_named("index_put _index_put_impl index_add scatter scatter_add unfold_backward col2im"), unbounded=True)
def sums_of_products(out: Value, *args: Any, **kwargs: Any) -> Range:
    return _within(INF, out)


def _pole(x: Value | complex, kind: kinds.Kind = kinds.ZERO_DENOMINATOR) -> Blame:
    is_zero = x.range.zero if isinstance(x, Value) else x == 0
    return fault(kind, number(x)) if is_zero else NOBODY


@on_complex(*_named("div prims::div"))
def div(out: Value, a: Value, b: Value | complex, rounding_mode: None = None) -> Range:
    least = b.range.tiny if isinstance(b, Value) else abs(b)
    return _within(_modulus(a) / least if least else INF, out, _pole(b))


@on_complex(*_named("reciprocal prims::reciprocal rsqrt"), unbounded=True)
def reciprocal(out: Value, x: Value) -> Range:
    return _within(INF, out, _pole(x))


@on_complex(*_named("pow prims::pow"), unbounded=True)
def power(out: Value, x: Value | complex, exponent: Value | complex) -> Range:
    if isinstance(exponent, int | float):
        return _within(INF, out, _pole(x) if exponent < 0 else NOBODY)
    return _within(INF, out, _pole(x) | fault(kinds.EXP_OVERFLOW, number(exponent)))


@on_complex(*_named("sqrt prims::sqrt"))
def sqrt(out: Value, x: Value) -> Range:
    return _within(math.sqrt(_modulus(x)), out)


@on_complex(*_named("log prims::log log2 log10"))
def log(out: Value, x: Value) -> Range:
    return _within(1100.0, out, _pole(x, kinds.LOG_DOMAIN))


@on_complex(*_named("abs prims::abs"))
def magnitude(out: Value, x: Value) -> Range:
    return _within(_modulus(x), out).within(low=0.0)._replace(neg_inf=NOBODY)


@on_complex(aten.linalg_vector_norm)
def vector_norm(out: Value, x: Value, ord: float = 2, *args: Any, **kwargs: Any) -> Range:
    size = max(_modulus(x), 1.0) * x.numel if ord >= 1 or ord == 0 else INF
    return _within(size, out).within(low=0.0)._replace(neg_inf=NOBODY)


@on_complex(aten.sgn, unbounded=True)
def direction(out: Value, x: Value) -> Range:
    """A quotient by the magnitude, which the kernel lets overflow for a subnormal one."""
    return _within(INF, out)


@rule(aten.angle, saturates=True, complex=True)
def angle(out: Value, x: Value) -> Range:
    return between(-3.15, 3.15).plus(nan=x.range.nan)


@on_complex(aten.polar)
def polar(out: Value, length: Value, phase: Value) -> Range:
    return _within(length.range.magnitude, out)


@on_complex(*_named("eq ne prims::eq prims::ne isnan isinf any all"), saturates=True)
def test(out: Value, *args: Any, **kwargs: Any) -> Range:
    return truth(True, True)


@on_complex(*_named("_local_scalar_dense equal allclose _assert_tensor_metadata"))
def no_tensor(out: Value, *args: Any, **kwargs: Any) -> Range:
    return ZERO


@on_complex(*_named("exp prims::exp"))
def exp(out: Value, x: Value) -> Range:
    """Only the real part can overflow, so `exp(1j * phase)` cannot."""
    grown = ranges.exp(loosened(_real_part(x, _DEPTH)._replace(dtype=out.dtype.to_real()), 64))
    return _within(grown.magnitude, out, grown.pos_inf)


def _real_part(x: Value | complex, depth: int) -> Range:
    if not isinstance(x, Value):
        return exactly(x.real)
    op, whole = x.op.removesuffix(COMPLEX), EMPTY.with_finite(x.range)
    if not x.dtype.is_complex or not depth:
        return whole
    if op in (*CASTS, *views.COPIES, *views.RESHAPES, *views.PERMUTATIONS, *views.SLICES, "aten::complex"):
        return _real_part(x.args[0], depth - 1)
    if op == "aten::neg":
        return ranges.neg(_real_part(x.args[0], depth - 1))
    if op not in _ON_REAL_PARTS or len(x.args) != 2 or x.kwargs:
        return whole
    is_real = [not (each.dtype.is_complex if isinstance(each, Value) else each.imag) for each in x.args]
    if (op == "aten::mul" and not any(is_real)) or (op == "aten::div" and not is_real[1]):
        return whole
    return EMPTY.with_finite(_ON_REAL_PARTS[op](*(_real_part(each, depth - 1) for each in x.args)))


_ON_REAL_PARTS = {"aten::add": ranges.add, "aten::sub": ranges.sub, "aten::mul": ranges.mul, "aten::div": ranges.div}


@on_complex(aten._fft_r2c, aten._fft_c2c, aten._fft_c2r)
def fft(out: Value, x: Value, dims: list[int], normalization: int, *args: Any) -> Range:
    """A sum of n rotated terms, divided by 1, the root of n, or n."""
    n = math.prod(max(x.shape[dim], out.shape[dim]) for dim in dims)
    return _within(1.01 * _modulus(x) * n ** (1 - normalization / 2), out)
