"""The ops whose kernels refuse some values, and how to keep such values from them.

On the CPU such a kernel raises. On CUDA it asserts on the device, after which the process cannot use the GPU at all.
Each test is written with `call(op, *args)`, so that it can run now or be added to a graph.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from fxnan import kinds
from fxnan._torch.ops import Op, qualified_name
from fxnan.kinds.kind import Domain

aten = torch.ops.aten
CallOp = Callable[..., Any]


CHANCE = Domain(kinds.FAILED_CHECK, 0.0, 1.0)
RATE = Domain(kinds.FAILED_CHECK, low=0.0)
SPREAD = replace(RATE, operand=1)
BCE = replace(CHANCE, kind=kinds.BCE_DOMAIN)


class Demand(NamedTuple):
    """What a kernel demands of one operand."""

    domain: Domain
    complaint: str
    """As PyTorch words it on the CPU."""
    test: Callable[[CallOp, Any], Any] | None = None
    """True for each row that obeys, if the domain is not all."""


def _inside(call: CallOp, x: Any, domain: Domain) -> Any:
    return call(aten.logical_and.default, call(aten.ge.Scalar, x, domain.low), call(aten.le.Scalar, x, domain.high))


def _can_be_drawn_from(call: CallOp, x: Any) -> Any:
    least, most = call(aten.amin.default, x, [-1], True), call(aten.amax.default, x, [-1], True)
    has_weight = call(aten.logical_and.default, call(aten.gt.Scalar, most, 0), call(aten.lt.Scalar, most, torch.inf))
    return call(aten.logical_and.default, _inside(call, least, RATE), has_weight)


_CHANCE = "bernoulli expects 0 <= p <= 1"
_SPREAD = Demand(SPREAD, "normal expects all elements of std >= 0.0")
_DEMANDS: dict[tuple[str, str | None], tuple[Demand, ...]] = {
    ("aten::binary_cross_entropy", None): (
        Demand(BCE, "all elements of input should be between 0 and 1"),
        Demand(replace(BCE, operand=1), "all elements of target should be between 0 and 1"),
    ),
    **{("aten::bernoulli", each): (Demand(CHANCE, _CHANCE),) for each in ("default", "out")},
    **{("aten::bernoulli", each): (Demand(replace(CHANCE, operand=1), _CHANCE),) for each in ("Tensor", "Tensor_out")},
    ("aten::multinomial", None): (
        Demand(RATE, "probability tensor contains `inf`, `nan`, an element < 0 or a row of zeros", _can_be_drawn_from),
    ),
    ("aten::poisson", None): (Demand(RATE, "invalid Poisson rate, expected rate to be non-negative"),),
    **{("aten::normal", f"{mean}_Tensor{out}"): (_SPREAD,) for mean in ("float", "Tensor") for out in ("", "_out")},
}


@cache
def demands_of(op: Any) -> tuple[Demand, ...]:
    if not isinstance(op, Op):
        return ()
    name, overload = qualified_name(op), str(op).rpartition(".")[2]
    return _DEMANDS.get((name, overload)) or _DEMANDS.get((name, None), ())


def demanding_ops() -> list[Op]:
    packets = (getattr(aten, name.partition("::")[2]) for name in dict.fromkeys(name for name, _ in _DEMANDS))
    return [op for packet in packets for overload in packet.overloads() if demands_of(op := getattr(packet, overload))]


def confined(call: CallOp, demand: Demand, x: Any, like: torch.Tensor) -> tuple[Any, Any]:
    """The operand with a harmless value where it is outside, and whether it was. `like` has its dtype and device."""
    is_inside = demand.test(call, x) if demand.test else _inside(call, x, demand.domain)
    fill = call(aten.scalar_tensor.default, float(demand.domain.harmless), dtype=like.dtype, device=like.device)
    return call(aten.where.self, is_inside, x, fill), call(aten.any.default, call(aten.logical_not.default, is_inside))


class IndexBounds(NamedTuple):
    """An index of an op, which has to lie from `low` to `high` unless it is `ignored`."""

    indices: torch.Tensor
    low: int
    high: int
    ignored: int | None = None


def _along(x: torch.Tensor, dim: int, index: torch.Tensor, *_: Any, wraps: bool = False) -> list[IndexBounds]:
    size = x.shape[dim] if x.dim() else 1
    return [IndexBounds(index, -size * wraps, size - 1)]


def _advanced(x: torch.Tensor, indices: Sequence[torch.Tensor | None], *_: Any) -> list[IndexBounds]:
    found, dim = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        found += [] if index is None or is_mask else _along(x, dim, index, wraps=True)
        dim += index.dim() if index is not None and is_mask else 1
    return found


def _labels(
    x: torch.Tensor, labels: torch.Tensor, weight: Any, reduction: int, ignored: int, *_: Any
) -> list[IndexBounds]:
    return [IndexBounds(labels, 0, x.shape[min(1, x.dim() - 1)] - 1, ignored)]


def _rows(table: torch.Tensor, index: torch.Tensor, *_: Any) -> list[IndexBounds]:
    return _along(table, 0, index)


def _flat(x: torch.Tensor, index: torch.Tensor, *_: Any) -> list[IndexBounds]:
    return [IndexBounds(index, -x.numel(), x.numel() - 1)]


_INDEXED: dict[str, Callable[..., list[IndexBounds]]] = {
    **dict.fromkeys("gather scatter scatter_add scatter_reduce".split(), _along),
    **dict.fromkeys("index_select index_add index_copy index_reduce".split(), _along),
    "index_fill": lambda *args: _along(*args, wraps=True),
    **dict.fromkeys("index index_put _index_put_impl".split(), _advanced),
    **dict.fromkeys("embedding _embedding_bag _embedding_bag_forward_only".split(), _rows),
    **dict.fromkeys(("take", "put"), _flat),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _labels),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), lambda gradient, *args: _labels(*args)),
    "embedding_dense_backward": lambda gradient, index, rows, *_: [IndexBounds(index, 0, rows - 1)],
    "multi_margin_loss": lambda x, labels, *_: _along(x, -1, labels),
}
_BOUNDS: Mapping[str, Callable[..., list[IndexBounds]]] = {f"aten::{name}": find for name, find in _INDEXED.items()}


def bounds_of(op: Any, args: Sequence[Any]) -> list[IndexBounds]:
    """Of the indices that would reach an accelerator's kernel. The CPU's kernels raise, which does no harm."""
    find = _BOUNDS.get(qualified_name(op))
    if find is None or args[0].device.type in ("cpu", "meta"):
        return []
    return [each for each in find(*args) if each.indices.numel() and not each.indices.is_floating_point()]
