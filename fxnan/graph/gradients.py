"""Run the backward pass of a step whose gradients are only looked at, without paying for the large ones."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fxnan._torch.autograd import Storage, has_tensor_hooks, leaves_fed_by, running_node, storage_of, walk_graph
from fxnan._torch.control import has_hook_after_accumulation
from fxnan._torch.ops import Op, outside_modes
from fxnan.graph.aliases import tensors_in
from fxnan.graph.tensors import peak_of
from fxnan.graph.undo import Launch

aten = torch.ops.aten
_LARGE = 2**18
_WIDE = (torch.float64, torch.float32, torch.bfloat16)
_HARMLESS = 1e30  # it is lost in the rounding of any sum that is near the limit of those dtypes


def gradients_of(
    roots: list[torch.Tensor], seeds: list[Any], leaves: list[torch.Tensor], early: Callable[..., None] | None
) -> list[torch.Tensor | None]:
    """A large gradient may go to `early` instead, with its leaf. It is then let go, and its memory serves the next."""
    is_hooked = any(has_hook_after_accumulation(leaf) for leaf in leaves)
    if is_hooked or any(node.name() == "CheckpointFunctionBackward" for node in walk_graph(roots)):
        # Such hooks and reentrant checkpointing work only through `.grad`, which `Undo` puts back.
        for leaf in leaves:
            if leaf.is_leaf:
                leaf.grad = None
        torch.autograd.backward(roots, seeds)
        return [leaf.grad if leaf.is_leaf else None for leaf in leaves]
    gone: set[int] = set()

    def let_go(leaf: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if early is None or type(gradient) is not torch.Tensor or gradient.layout != torch.strided:
            return None
        early(leaf, gradient)
        gone.add(id(leaf))
        with outside_modes():
            return gradient.new_zeros(()).expand_as(gradient)

    with contextlib.ExitStack() as hooks:
        for leaf in filter(_is_large, leaves):
            hooks.enter_context(leaf.register_hook(partial(let_go, leaf)))
        gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
    return [None if id(leaf) in gone else gradient for leaf, gradient in zip(leaves, gradients, strict=True)]


def sparing(leaves: Sequence[torch.Tensor], launch: Launch) -> Launch:
    """Give zeros for the gradient of a large weight matrix, where the peaks of the op's operands prove it finite.

    With a small batch those gradients are most of the work on a CPU. Elsewhere, reading the peaks would cost more.
    """
    plain = (each for each in leaves if _is_large(each) and each.is_cpu and each.dtype in _WIDE)
    spared = {id(each) for each in plain if not (has_tensor_hooks(each) or has_hook_after_accumulation(each))}
    zeros: set[Storage] = set()

    def is_spared(rows: int, columns: int) -> bool:
        fed = () if (node := running_node()) is None else leaves_fed_by(node)
        return any(id(each) in spared and each.numel() == rows * columns for each in fed)

    def shape_of_zeros(op: Op, args: Any) -> Sequence[int] | None:
        if op is aten.mm.default:
            (rows, terms), columns, factors = args[0].shape, args[1].shape[1], args
            if terms >= min(rows, columns):  # then the weight may be a factor, and the result another's gradient
                return None
        elif op is aten.embedding_dense_backward.default:
            rows, terms, columns, factors = args[2], args[1].numel(), args[0].shape[-1], args[:1]
        else:  # a tied weight's two gradients are added
            is_sum = op is aten.add.Tensor and [storage_of(each) in zeros for each in tensors_in(args)] == [True, True]
            return args[0].shape if is_sum else None
        is_fit = args[0].dtype in _WIDE and is_spared(rows, columns)
        return (rows, columns) if is_fit and terms * math.prod(map(peak_of, factors)) < _HARMLESS else None

    def run(op: Op, args: Any, kwargs: Any) -> Any:
        if (shape := shape_of_zeros(op, args)) is None:
            return launch(op, args, kwargs)
        zeros.add(storage_of(result := args[0].new_zeros(()).expand(shape)))
        return result

    return run if spared else launch


def _is_large(leaf: torch.Tensor) -> bool:
    return leaf.is_leaf and leaf.numel() >= _LARGE
