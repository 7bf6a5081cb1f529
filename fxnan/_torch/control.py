"""Run `torch.cond`, `while_loop` and `scan` as the Python that they stand for, so that each op inside is seen."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch._higher_order_ops.cond import CondOp
from torch._higher_order_ops.scan import ScanOp
from torch._higher_order_ops.while_loop import WhileLoopOp
from torch.utils._pytree import tree_leaves

from fxnan._torch.autograd import eager_only
from fxnan._torch.patches import patched


@contextlib.contextmanager
def control_flow_in_python(decide: Callable[[Any], bool]) -> Iterator[None]:
    """`decide` is given the predicate of each `cond`, and says whether its first branch is taken."""
    with contextlib.ExitStack() as exits:

        def compile_and_hold_off(original: Any, *args: Any, **kwargs: Any) -> Any:
            """Each of them compiles itself. If that is what imports Dynamo, no stance has been set yet."""
            compiled = original(*args, **kwargs)
            exits.enter_context(eager_only)
            return compiled

        exits.enter_context(patched(CondOp, "__call__", partial(_cond, decide)))
        exits.enter_context(patched(WhileLoopOp, "__call__", _while_loop))
        exits.enter_context(patched(ScanOp, "__call__", _scan))
        if "torch._dynamo" not in sys.modules:
            exits.enter_context(patched(torch, "compile", compile_and_hold_off))
        yield


def _cond(decide: Any, original: Any, op: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    return (true_fn if decide(pred) else false_fn)(*operands)


def _while_loop(original: Any, op: Any, test: Any, body: Any, carried: Any, others: Any, **options: Any) -> Any:
    while test(*carried, *others):
        result = body(*carried, *others)
        carried = tree_leaves(result)
    return tuple(carried)


def _scan(original: Any, op: Any, combine: Any, init: Any, xs: Any, additional_inputs: Any = (), **options: Any) -> Any:
    carried, rows = list(init), []
    for parts in zip(*(each.unbind() for each in xs), strict=True):
        result = tree_leaves(combine(*carried, *parts, *additional_inputs))
        carried = result[: len(carried)]
        rows.append(result[len(carried) :])
    stacked = [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]
    return [*carried, *stacked]


def has_hook_after_accumulation(leaf: torch.Tensor) -> bool:
    """Such a hook runs only when a gradient is added to `.grad`, which `autograd.grad` does not do."""
    return bool(leaf._post_accumulate_grad_hooks)
