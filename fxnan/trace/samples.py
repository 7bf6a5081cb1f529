"""Say which samples of a batch a fault belongs to, by following the batch's dimension through the graph."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from fxnan._torch.ops import qualified_name
from fxnan.graph.aliases import found_in
from fxnan.graph.step import Spec, Step
from fxnan.hazards.faults import Fault
from fxnan.trace.scans import is_pointwise

Shape = tuple[int, ...]
_RESHAPES = {f"aten::{name}" for name in "view _unsafe_view reshape squeeze unsqueeze".split()}
_REDUCTIONS = {
    f"aten::{name}"
    for name in "sum mean amax amin max min prod any all var std var_mean logsumexp select unbind argmax argmin".split()
}
_LOOKUPS = {"aten::embedding": 1, "aten::index": 1}
_PRODUCTS = {"aten::mm": 0, "aten::addmm": 1}


class Axis(NamedTuple):
    """Position `i` along `dim` belongs to sample `i // period % size`, where size is that of the batch."""

    dim: int
    period: int


def batch_size(inputs: Iterable[torch.Tensor | Spec]) -> int | None:
    """The first dimension that most of the inputs have."""
    sizes = Counter(each.shape[0] for each in inputs if each.shape)
    return max(sizes, key=sizes.__getitem__, default=None)


def samples_of(
    fault: Fault,
    step: Step,
    shape_of: Callable[[fx.Node], Shape | None],
    size: int | None,
    batch: Container[fx.Node] | None = None,
) -> tuple[int, ...]:
    """Empty if the op's result has no dimension for the batch, or if it was lost on the way.

    The samples lie along the first dimension of the nodes in `batch`, by default the step's inputs.
    """
    spread = fault.sighting.spread if fault.sighting else None
    if spread is None or not size:
        return ()
    if batch is None:
        batch = {node for node, source in step.sources.items() if source.role in ("input", "gradient")}
    axes: dict[fx.Node, Axis] = {}
    for node in step.graph.nodes:
        shape = tuple(map(len, spread.along)) if node is spread.node else shape_of(node)
        if node in batch and shape and shape[0] and shape[0] % size == 0:
            axes[node] = Axis(0, shape[0] // size)
        elif shape is not None:
            carried = (
                _carried(node, shape, each, shape_of(each), axes[each], size) for each in _leading(node) if each in axes
            )
            if (axis := next(filter(None, carried), None)) is not None:
                axes[node] = axis
        if node is spread.node:
            break
    if (axis := axes.get(spread.node)) is None:
        return ()
    return tuple(sorted({at // axis.period % size for at in spread.along[axis.dim].cpu().nonzero().flatten().tolist()}))


def _leading(node: fx.Node) -> list[fx.Node]:
    """The operands, and first the one whose rows the result has."""
    position = _LOOKUPS.get(qualified_name(node.target))
    return [*found_in(fx.Node, () if position is None else node.args[position]), *node.all_input_nodes]


def _carried(node: fx.Node, shape: Shape, operand: fx.Node, before: Shape | None, axis: Axis, size: int) -> Axis | None:
    name, rank = qualified_name(node.target), len(before or ())
    if not before:
        return None
    if name in _RESHAPES:
        return _reshaped(axis.period * math.prod(before[axis.dim + 1 :]), shape, size)
    dim = _moved(node, name, operand, axis.dim, rank, len(shape))
    if dim is None:
        # For any other op: the same place if it has kept its length, or else the only dimension of that length.
        fitting = [at for at, length in enumerate(shape) if length == before[axis.dim]]
        dim = axis.dim if axis.dim in fitting else fitting[0] if len(fitting) == 1 and len(shape) != rank else -1
    return Axis(dim, axis.period) if 0 <= dim < len(shape) and shape[dim] == before[axis.dim] else None


def _moved(node: fx.Node, name: str, operand: fx.Node, dim: int, rank: int, new_rank: int) -> int | None:
    """Where the op puts a dimension: -1 if it removes it, and None if that is not known."""
    args: Any = node.args
    if is_pointwise(node) or name == "aten::expand":
        return dim + new_rank - rank
    if name == "aten::permute":
        return [at % rank for at in args[1]].index(dim)
    if name in ("aten::t", "aten::transpose"):
        a, b = (at % rank for at in args[1:3] or (0, 1))
        return {a: b, b: a}.get(dim, dim)
    if name in _PRODUCTS and operand in args[_PRODUCTS[name] :]:
        return dim if dim == args[_PRODUCTS[name] :].index(operand) else -1
    if name == "aten::stack":
        return dim + ((args[1] if len(args) > 1 else 0) % new_rank <= dim)
    if name in _REDUCTIONS and new_rank < rank:
        given: Any = args[1] if len(args) > 1 and args[1] is not None else node.kwargs.get("dim", 0)
        removed = [at % rank for at in (given if isinstance(given, list | tuple) else [given])]
        return -1 if dim in removed else dim - sum(at < dim for at in removed)
    return None


def _reshaped(stride: int, shape: Shape, size: int) -> Axis | None:
    """`stride` elements in a row belong to one sample."""
    for dim, length in enumerate(shape):
        inner = math.prod(shape[dim + 1 :])
        if inner and stride and stride % inner == 0 and inner * length % (stride * size) == 0:
            return Axis(dim, stride // inner)
    return None
