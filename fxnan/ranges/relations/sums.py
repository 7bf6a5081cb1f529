"""One form for everything that adds up a row: `sum`, `mean`, a norm's squares, `matmul`, `einsum`, and filters."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from fxnan.ranges.floats import compute_dtype, format_of
from fxnan.ranges.range import UNIT, between
from fxnan.ranges.relations.elements import Element, element, is_read_exactly, row_of, unknown
from fxnan.ranges.relations.forms import pairs
from fxnan.ranges.relations.symbols import EVERY, replaced
from fxnan.ranges.value import Value

PRODUCTS = frozenset({"aten::mm", "aten::bmm", "aten::mv", "aten::dot"})
SUMS = PRODUCTS | {"aten::sum", "aten::mean", "aten::cumsum", "aten::linalg_vector_norm"}
FILTERS = frozenset({"aten::avg_pool2d", "aten::avg_pool3d", "aten::convolution", "aten::constant_pad_nd"})
_LARGEST_KERNEL = 2**14


class Sum(NamedTuple):
    """An element, raised to `power`, is `scale` times the sum of `count` products of one element from each row."""

    rows: tuple[Element, ...]
    count: int  # type: ignore[assignment]
    scale: float = 1.0
    power: int = 1
    weight: tuple[Element, ...] = ()
    """A filter's weights add up to this, and its one row is the element that a draw by those weights gives."""

    def terms(self, symbols: Sequence[Hashable]) -> tuple[Element, ...]:
        return tuple(row.filled(symbols) for row in self.rows)

    def factors(self, symbols: Sequence[Hashable]) -> tuple[Element, ...]:
        """Return the same, with a product that was computed before the sum taken apart."""
        terms = self.terms(symbols)
        return next(pairs(terms[0], "mul"), terms) if len(terms) == 1 else terms

    def errors(self, x: Element) -> tuple[float, float]:
        dtypes = (x.value.dtype, self.rows[0].value.dtype)
        return error_of(x.value, self.count, max(dtypes, key=lambda dtype: format_of(dtype).ulp))


def error_of(value: Value, count: int, dtype: torch.dtype) -> tuple[float, float]:
    """Return the error of a sum of `count` products: relative to the sum of their magnitudes, and from underflow."""
    relative = 1.01 * (count + 2) * format_of(compute_dtype(dtype)).ulp + 2 * format_of(dtype).ulp
    least = max(format_of(dtype).least, format_of(value.dtype).least)
    return (relative + 2.02 * value.factor_error, (count + 1) * least) if dtype.is_floating_point else (0.0, 0.0)


def as_sum(x: Element) -> Sum | None:
    value = x.value
    if value.op not in SUMS or not (source := value.args[0]).numel or not is_read_exactly(source, value):
        return None
    if may_have_wrapped(value):
        return None
    if value.op in PRODUCTS:
        other, inner = value.args[1], EVERY if source.shape[-1] > 1 else None
        left = Element(source, (*x.at[: len(source.shape) - 1], inner))
        right = Element(other, (*x.at[: len(other.shape) - 2], inner, x.at[-1]) if other.shape[1:] else (inner,))
        is_square = left.filled(["inner"]).key == right.filled(["inner"]).key
        return Sum((row_of(source, left.at),) * 2 if is_square else (left, right), source.shape[-1])
    count = source.numel // value.numel
    if value.op == "aten::linalg_vector_norm":
        return Sum((x.row(2),) * 2, count, power=2) if value.argument(1, "ord", 2) == 2 else None
    if value.op != "aten::cumsum":
        return Sum((x.row(),), count, 1 / count if value.op == "aten::mean" else 1)
    if not (x.at and source.range.is_finite) or (count := source.shape[value.args[1]]) == 1:
        return None
    is_counted = Element(Value((1, count), value.dtype, UNIT), (x.key, EVERY))
    return Sum((Element(source, replaced(x.at, value.args[1] % len(x.at), EVERY)), is_counted), count)


def may_have_wrapped(value: Value) -> bool:
    return not value.dtype.is_floating_point and value.range.magnitude >= format_of(value.dtype).largest


def as_filter(x: Element, draw: Hashable) -> Sum | None:
    """Describe a weighted average of a window. Padding with zeros is one too, of one element or none."""
    value, source, count, most = x.value, x.value.args[0], 1, 1.0
    if value.op == "aten::convolution":
        _, kernel, bias, *_, transposed = value.args[:7]
        if kernel.range.least < 0 or not kernel.range.is_finite or bias is not None or transposed:
            return None
        count = kernel.numel // kernel.shape[0]
        known = None if kernel.constant is None else kernel.constant.cpu().double().flatten(1).sum(1).max()
        most = (count * kernel.range.high if known is None else float(known)) * (1 + count * 2.0**-52)
    elif value.argument(2, "value", 0) if value.op.endswith("pad_nd") else value.argument(6, "divisor_override"):
        return None
    elif not value.op.endswith("pad_nd"):
        count = max(value.args[1]) ** int(value.op[-2])
    weight = unknown((_settings(value), x.at), between(0.0, most))
    is_plain = source.range.is_finite and most < 1e30 and source.dtype == value.dtype and source.numel
    return Sum((moved_from(x, draw),), count, 1 / count, weight=(weight,)) if is_plain else None


def moved_from(x: Element, name: Hashable = None) -> Element:
    """Name the element that an op takes from its first operand. Ops with equal settings take the same position."""
    source, place = x.value.args[0], (name, _settings(x.value), x.at)
    return element(source, tuple((place, dim) if size > 1 else None for dim, size in enumerate(source.shape)))


def _settings(value: Value) -> str:
    def described(item: object) -> object:
        if not isinstance(item, Value):
            return item
        is_small = item.constant is not None and item.numel <= _LARGEST_KERNEL
        contents = item.constant.tolist() if item.constant is not None and is_small else item.range.only
        return item.shape, f"#{item.number}" if contents is None else contents

    return repr((value.op, value.args[0].shape, [described(item) for item in value.args[1:]], value.kwargs))
