"""Give Python a value for a tensor on the meta device, which has none."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxnan._torch.ops import changes_in_place, is_random
from fxnan.graph.step import Step


class _UnknownError(Exception):
    pass


def stand_in(tensor: torch.Tensor, node: fx.Node, step: Step, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The real values, if they follow from constants and real `inputs`. Otherwise False, or ones.

    A test is most often one for a short cut, such as "nothing is masked", so False takes the general path.
    """
    done: dict[fx.Node, Any] = {}

    def real(item: Any) -> Any:
        if not isinstance(item, fx.Node):
            return torch.device("cpu") if isinstance(item, torch.device) else item
        if item not in done:
            done[item] = compute(item)
        return done[item]

    def compute(item: fx.Node) -> Any:
        if (source := step.sources.get(item)) is not None:
            known = inputs.get(source.name) if source.role == "input" else source.tensor
            if known is None or known.is_meta:
                raise _UnknownError
            return known.detach().cpu()
        if is_random(item.target):
            raise _UnknownError
        arguments: Any = fx.node.map_aggregate((item.args, item.kwargs), real)
        args, kwargs = arguments
        target: Any = item.target
        return target(args[0].clone(), *args[1:], **kwargs) if changes_in_place(target) else target(*args, **kwargs)

    try:
        values: torch.Tensor = real(node)
    except (_UnknownError, RuntimeError):  # the latter includes a chain too deep to follow
        return torch.full(tensor.shape, tensor.dtype != torch.bool, dtype=tensor.dtype, device="cpu")
    return values
