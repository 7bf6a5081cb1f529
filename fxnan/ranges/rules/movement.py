"""Ops that move, pick or scatter elements."""

import math
from typing import Any

import torch

from fxnan import kinds
from fxnan.graph.aliases import Layout, after_write
from fxnan.ranges import arithmetic as ranges
from fxnan.ranges.range import EMPTY, NOBODY, ZERO, Range, between, exactly, fault, join
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.relations.cases import given, kept_by
from fxnan.ranges.relations.elements import element, position_in
from fxnan.ranges.relations.matrices import diagonal_of
from fxnan.ranges.value import Value


def number(x: Value | complex) -> Range:
    """The range of an argument that may be a tensor or a Python number."""
    if isinstance(x, complex):
        return join(exactly(x.real), exactly(x.imag))
    return x.range if isinstance(x, Value) else exactly(float(x))


def positions(count: int) -> Range:
    return between(0.0, max(count - 1.0, 0.0))


_REARRANGE = (
    "alias detach clone lift_fresh lift_fresh_copy view _unsafe_view reshape expand permute t transpose squeeze "
    "unsqueeze select slice split split_with_sizes unsafe_split unsafe_split_with_sizes unbind unfold flip "
    "roll repeat pixel_shuffle pixel_unshuffle channel_shuffle"
)


@rule(*(f"aten::{name}" for name in _REARRANGE.split()), moves=True)
@rule(*(f"prims::{name}" for name in ("broadcast_in_dim", "squeeze", "transpose", "view_of", "split_dim")))
@rule(*(f"prims::{name}" for name in ("collapse_view", "rev", "device_put")))
@rule(aten.as_strided, repeatable=False)
@rule(aten._reshape_alias, aten.gather, aten.take, aten.embedding)
@rule(aten._conj, aten._to_dense, aten.unfold_copy, aten._values, aten.values, aten._pin_memory)
@rule(*(f"aten::{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)))
@rule(*(f"aten::{mode}{n}d" for mode in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)))
def same_elements(out: Value, x: Value, *args: Any, **kwargs: Any) -> Range:
    return x.range


@rule(aten.index, aten._unsafe_index, aten.index_select)
def indexed(out: Value, x: Value, *args: Any) -> Range:
    """`x[x > 0]` is positive."""
    mask, *others = args[0] if isinstance(args[0], list | tuple) else [None]
    if mask is not None and mask.dtype == torch.bool and not others and x.numel:
        return kept_by(mask, x)
    result, picked = x.range, element(out)
    for condition in picked.conditions():
        result = given(picked, condition, True, result)
    return result


@rule(aten.masked_select)
def masked_select(out: Value, x: Value, mask: Value) -> Range:
    here = position_in(x)
    is_elementwise = x.numel and torch.broadcast_shapes(x.shape, mask.shape) == x.shape
    return given(element(x), here.beside(mask), True, x.range) if is_elementwise else x.range


@rule(aten.diagonal, moves=True)
def diagonal(out: Value, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Range:
    rank = len(x.shape)
    return diagonal_of(x) if offset == 0 and {dim1 % rank, dim2 % rank} == {rank - 2, rank - 1} else x.range


@rule(aten.tril, aten.triu, aten.select_backward, aten.slice_backward, aten.diag_embed, aten.im2col, moves=True)
@rule(aten.diagonal_backward, aten.max_unpool2d, aten.max_unpool3d, aten.masked_scatter_backward)
def with_zeros(out: Value, x: Value, *args: Any, **kwargs: Any) -> Range:
    return join(x.range, ZERO)


@rule(aten.cat, aten.stack, moves=True)
def cat(out: Value, pieces: list[Value], dim: int = 0) -> Range:
    return join(EMPTY, *(piece.range for piece in pieces if piece.numel))


@rule(aten.constant_pad_nd, moves=True)
def constant_pad(out: Value, x: Value, pad: list[int], value: float = 0) -> Range:
    return join(x.range, number(value)) if any(width > 0 for width in pad) else x.range


@rule(aten.copy, moves=True)
def copy(out: Value, destination: Value, source: Value | float, non_blocking: bool = False) -> Range:
    return number(source)


@rule(after_write, moves=True)
def written_through_a_view(out: Value, old: Value, written: Value, seen: Layout, target: Layout) -> Range:
    return written.range if target.covers(seen) else join(old.range, written.range)


@rule(aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, moves=True)
@rule(aten.as_strided_scatter)
def overwritten(out: Value, x: Value, source: Value, *args: Any, **kwargs: Any) -> Range:
    return join(x.range, source.range)


@rule(aten.masked_scatter)
def masked_scatter(out: Value, x: Value, mask: Value, source: Value) -> Range:
    return join(x.range, source.range)


@rule(aten.index_fill, aten.index_copy)
def index_fill(out: Value, x: Value, dim: int, index: Value, source: Value | float) -> Range:
    return join(x.range, number(source))


def _accumulated(x: Range, terms: Range, count: int) -> Range:
    """Each element of `x` has up to `count` terms added to it."""
    return ranges.loosened(ranges.add(ranges.total(join(terms, ZERO), count), x), count)


@rule(aten.index_put, aten._index_put_impl, aten._unsafe_index_put)
def index_put(
    out: Value, x: Value, indices: list[Value | None], new: Value, accumulate: bool = False, *_: Any
) -> Range:
    if accumulate:
        shapes = (i.shape for i in indices if i and i.dtype != torch.bool)
        return _accumulated(x.range, new.range, math.prod(torch.broadcast_shapes(*shapes)))
    mask = indices[0]
    if len(indices) > 1 or mask is None or mask.dtype != torch.bool:
        return join(x.range, new.range)
    if not ranges.can_be_true(mask.range):
        return x.range
    condition = element(mask, position_in(x).at[: len(mask.shape)])  # `x[x == 0] = 1` leaves no zero
    return join(given(element(x), condition, False, x.range), new.range)


@rule(aten._unsafe_masked_index_put_accumulate)
def masked_accumulate(out: Value, x: Value, mask: Value, indices: list[Value | None], new: Value) -> Range:
    """Inductor's form of an embedding's gradient."""
    return _accumulated(x.range, new.range, math.prod(torch.broadcast_shapes(*(i.shape for i in indices if i))))


@rule(aten.scatter_add, aten.index_add)
def scatter_add(out: Value, x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Range:
    return _accumulated(x.range, ranges.mul(source.range, number(alpha)), source.shape[dim] if source.shape else 1)


@rule(aten.put)
def put(out: Value, x: Value, index: Value, source: Value, accumulate: bool = False) -> Range:
    return _accumulated(x.range, source.range, source.numel) if accumulate else join(x.range, source.range)


@rule(aten._sparse_coo_tensor_with_dims_and_tensors, repeatable=False)
def sparse(out: Value, sparse_dims: int, dense_dims: int, size: Any, at: Value, terms: Value, **kwargs: Any) -> Range:
    """As the gradient of a sparse embedding is built. Terms at the same position add up."""
    return _accumulated(ZERO, terms.range, at.shape[-1])


@rule(aten.scatter, aten.scatter_reduce, aten.index_reduce)
def scatter(
    out: Value, x: Value, dim: int, index: Value, source: Value | float, reduce: str = "", include_self: bool = True
) -> Range:
    terms, count = number(source), index.shape[dim if out.op != "aten::index_reduce" else 0] if index.shape else 1
    either = join(x.range, terms)
    if reduce in ("", "amax", "amin"):
        return either
    if reduce in ("multiply", "prod"):
        return join(x.range, ranges.product(join(either, exactly(1.0)), count + 1))
    summed = join(_accumulated(x.range, terms, count), EMPTY if include_self else _accumulated(ZERO, terms, count))
    averaged = either.with_finite(between(either.low, either.high))
    return ranges.loosened(averaged, count + 2).plus(summed.nan) if reduce == "mean" else summed


@rule(aten.embedding_dense_backward, aten.unfold_backward, aten.col2im, aten._adaptive_avg_pool2d_backward)
@rule(aten._adaptive_avg_pool3d_backward, aten.avg_pool2d_backward, aten.avg_pool3d_backward)
@rule(*(f"aten::{kind}_backward" for kind in ("max_pool2d_with_indices", "max_pool3d_with_indices")))
@rule(aten.adaptive_max_pool2d_backward, aten.adaptive_max_pool3d_backward)
@rule(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward)
@rule(*(f"aten::{mode}_pad{n}d_backward" for mode in ("reflection", "replication") for n in (1, 2, 3)))
@rule(*(f"aten::{mode}{n}d_backward" for mode in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)))
def gathered_back(out: Value, gradient: Value, *args: Any, **kwargs: Any) -> Range:
    """Each element is a sum of some of the gradient's elements, each scaled by at most 1."""
    return _accumulated(ZERO, ranges.mul(gradient.range, between(1e-9, 1.0)), gradient.numel)


@rule(aten.sort, aten.topk, aten.kthvalue, aten.median, aten.mode, aten.cummax, aten.cummin)
@rule(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
@rule(
    "prims::_low_memory_max_pool_with_offsets", aten.fractional_max_pool2d, aten.fractional_max_pool3d, aten.nanmedian
)
def with_positions(out: Value, x: Value, *args: Any, **kwargs: Any) -> tuple[Range, Range]:
    nothing = NOBODY if x.numel else fault(kinds.EMPTY_MEAN, ZERO)  # the median of no elements is NaN
    return x.range.plus(nan=nothing if out.numel else NOBODY), positions(x.numel)


@rule(aten._unique, aten._unique2, aten.unique_dim, aten.unique_consecutive)
def unique(out: Value, x: Value, *args: Any, **kwargs: Any) -> tuple[Range, Range, Range]:
    return x.range, positions(x.numel), between(1.0, max(x.numel, 1))


@rule(aten.argmax, aten.argmin, saturates=True)
def position_of_extreme(out: Value, x: Value, *args: Any) -> Range:
    return positions(x.numel // max(out.numel, 1))


@rule(aten.nonzero, aten.searchsorted, saturates=True)
def position(out: Value, x: Value, *args: Any, **kwargs: Any) -> Range:
    return positions(x.numel + 1)


@rule(aten.nonzero_static, saturates=True)
def nonzero_static(out: Value, x: Value, size: int, fill_value: int = -1) -> Range:
    return join(positions(x.numel + 1), number(fill_value))


@rule(aten.repeat_interleave, saturates=True)
def repeated_positions(out: Value, repeats: Value, **kwargs: Any) -> Range:
    return positions(repeats.numel)


@rule(aten.bucketize, saturates=True)
def bucketize(out: Value, x: Value, boundaries: Value, **kwargs: Any) -> Range:
    return positions(boundaries.numel + 1)


@rule("prims::_low_memory_max_pool_offsets_to_indices")
def offsets_to_positions(out: Value, offsets: Value, kernel: Any, size: list[int], *args: Any) -> Range:
    return positions(torch.Size(size).numel())
