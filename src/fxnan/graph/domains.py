"""The ops whose kernels refuse some values, and how to keep such values from them.

On the CPU such a kernel raises. On CUDA it asserts on the device, after which the process cannot use the GPU at all.
Each test is written with `call(op, *args)`, so that it can run now or be added to a graph.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from fxnan._torch.ops import Op, qualified_name

aten = torch.ops.aten
Call = Callable[..., Any]


class Domain(NamedTuple):
    """What one operand has to obey."""

    position: int
    test: Callable[[Call, Any], Any]
    """True for each element, or each row, that does."""
    fill: float
    """A value that does."""
    complaint: str
    """As PyTorch words it on the CPU."""


def _in_unit(call: Call, x: Any) -> Any:
    return call(aten.logical_and.default, call(aten.ge.Scalar, x, 0), call(aten.le.Scalar, x, 1))


def _not_negative(call: Call, x: Any) -> Any:
    return call(aten.ge.Scalar, x, 0)


def _can_be_drawn_from(call: Call, x: Any) -> Any:
    least, most = call(aten.amin.default, x, [-1], True), call(aten.amax.default, x, [-1], True)
    has_weight = call(aten.logical_and.default, call(aten.gt.Scalar, most, 0), call(aten.lt.Scalar, most, torch.inf))
    return call(aten.logical_and.default, _not_negative(call, least), has_weight)


_CHANCE = "bernoulli expects 0 <= p <= 1"
_SPREAD = Domain(1, _not_negative, 1.0, "normal expects all elements of std >= 0.0")
_DOMAINS: dict[tuple[str, str | None], tuple[Domain, ...]] = {
    ("aten::binary_cross_entropy", None): (
        Domain(0, _in_unit, 0.5, "all elements of input should be between 0 and 1"),
        Domain(1, _in_unit, 0.5, "all elements of target should be between 0 and 1"),
    ),
    **{("aten::bernoulli", each): (Domain(0, _in_unit, 0.5, _CHANCE),) for each in ("default", "out")},
    **{("aten::bernoulli", each): (Domain(1, _in_unit, 0.5, _CHANCE),) for each in ("Tensor", "Tensor_out")},
    ("aten::multinomial", None): (
        Domain(
            0, _can_be_drawn_from, 1.0, "probability tensor contains `inf`, `nan`, an element < 0 or a row of zeros"
        ),
    ),
    ("aten::poisson", None): (Domain(0, _not_negative, 1.0, "invalid Poisson rate, expected rate to be non-negative"),),
    **{("aten::normal", f"{mean}_Tensor{out}"): (_SPREAD,) for mean in ("float", "Tensor") for out in ("", "_out")},
}


@cache
def domains_of(op: Any) -> tuple[Domain, ...]:
    if not isinstance(op, Op):
        return ()
    name, overload = qualified_name(op), str(op).rpartition(".")[2]
    return _DOMAINS.get((name, overload)) or _DOMAINS.get((name, None), ())


def confined(call: Call, domain: Domain, x: Any, like: torch.Tensor) -> tuple[Any, Any]:
    """The operand with the fill value where it is outside, and whether it was. `like` has its dtype and device."""
    is_inside = domain.test(call, x)
    fill = call(aten.scalar_tensor.default, domain.fill, dtype=like.dtype, device=like.device)
    return call(aten.where.self, is_inside, x, fill), call(aten.any.default, call(aten.logical_not.default, is_inside))


class Bounds(NamedTuple):
    """An index of an op, which has to lie from `low` to `high` unless it is `ignored`."""

    indices: torch.Tensor
    low: int
    high: int
    ignored: int | None = None


def _along(x: torch.Tensor, dim: int, index: torch.Tensor, *_: Any, wraps: bool = False) -> list[Bounds]:
    size = x.shape[dim] if x.dim() else 1
    return [Bounds(index, -size * wraps, size - 1)]


def _advanced(x: torch.Tensor, indices: Sequence[torch.Tensor | None], *_: Any) -> list[Bounds]:
    found, dim = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        found += [] if index is None or is_mask else _along(x, dim, index, wraps=True)
        dim += index.dim() if index is not None and is_mask else 1
    return found


def _labels(x: torch.Tensor, labels: torch.Tensor, weight: Any, reduction: int, ignored: int, *_: Any) -> list[Bounds]:
    return [Bounds(labels, 0, x.shape[min(1, x.dim() - 1)] - 1, ignored)]


def _rows(table: torch.Tensor, index: torch.Tensor, *_: Any) -> list[Bounds]:
    return _along(table, 0, index)


def _flat(x: torch.Tensor, index: torch.Tensor, *_: Any) -> list[Bounds]:
    return [Bounds(index, -x.numel(), x.numel() - 1)]


_INDEXED: dict[str, Callable[..., list[Bounds]]] = {
    **dict.fromkeys("gather scatter scatter_add scatter_reduce".split(), _along),
    **dict.fromkeys("index_select index_add index_copy index_reduce".split(), _along),
    "index_fill": lambda *args: _along(*args, wraps=True),
    **dict.fromkeys("index index_put _index_put_impl".split(), _advanced),
    **dict.fromkeys("embedding _embedding_bag _embedding_bag_forward_only".split(), _rows),
    **dict.fromkeys(("take", "put"), _flat),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _labels),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), lambda gradient, *args: _labels(*args)),
    "embedding_dense_backward": lambda gradient, index, rows, *_: [Bounds(index, 0, rows - 1)],
    "multi_margin_loss": lambda x, labels, *_: _along(x, -1, labels),
}
_BOUNDS: Mapping[str, Callable[..., list[Bounds]]] = {f"aten::{name}": find for name, find in _INDEXED.items()}


def bounds_of(op: Any, args: Sequence[Any]) -> list[Bounds]:
    """Of the indices that would reach an accelerator's kernel. The CPU's kernels raise, which does no harm."""
    find = _BOUNDS.get(qualified_name(op))
    if find is None or args[0].device.type in ("cpu", "meta"):
        return []
    return [each for each in find(*args) if each.indices.numel() and not each.indices.is_floating_point()]
