"""Stop a run before an op makes a huge tensor, such as all pairs of a mask that keeps everything."""

import contextlib
import math
from typing import Any

import torch
from torch import fx

from fxnan._torch.ops import Op, is_view
from fxnan.graph.aliases import tensors_in


def launch_within(most: int, op: Op, args: Any, kwargs: Any) -> Any:
    """Raises RuntimeError if a result would have over `most` elements, and more than each operand."""
    sizes: list[Any] = []
    fx.node.map_aggregate(args, lambda each: sizes.append(each.numel() if torch.is_tensor(each) else each))
    counts = [each for each in sizes if type(each) is int and each > 1]
    if not is_view(op) and math.prod(counts) > most:
        largest = max((each.numel() for each in tensors_in(args)), default=0)
        if any(each.numel() > max(most, largest) for each in _shapes_of_results(op, args, kwargs)):
            raise RuntimeError(f"{op} would make more than {most} elements")
    return op(*args, **kwargs)


def _shapes_of_results(op: Op, args: Any, kwargs: Any) -> list[torch.Tensor]:
    def on_meta(each: Any) -> Any:
        if isinstance(each, torch.device):
            return torch.device("meta")
        return torch.empty_like(each, device="meta") if isinstance(each, torch.Tensor) else each

    with contextlib.suppress(RuntimeError):  # its size depends on the values, or it has no kernel for shapes
        arguments: Any = fx.node.map_aggregate((args, kwargs), on_meta)
        return tensors_in(op(*arguments[0], **arguments[1]))
    return []
