"""Find the seeds with which the model draws a rare integer, such as the last timestep of a diffusion model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxnan._torch.ops import is_random
from fxnan.graph.generators import drawing_from, random_state, seed_everything
from fxnan.graph.step import Spec, info
from fxnan.graph.walks import ancestors
from fxnan.witness.evidence import Suspect

_MOST_SEEDS = 20_000


def promising_seeds(suspect: Suspect, first: int) -> Iterator[int | None]:
    """Each seed with which an integer behind the fault is at an end of its range, and None for each other one.

    Only the random ops are run, on zeros, so a seed is a guess until the model itself fails with it.
    """
    values = suspect.path.ranges.values
    behind = set(ancestors(info(fault.node).forward or fault.node for fault in suspect.possible))
    draws = [node for node in suspect.path.step.graph.nodes if node.op == "call_function" and is_random(node.target)]
    wanted = [node for node in draws if node in behind and _is_integer(info(node).result)]
    if not wanted:
        return
    draws = draws[: draws.index(wanted[-1]) + 1]
    for seed in range(first + 1, first + _MOST_SEEDS):
        try:
            with drawing_from(random_state()):
                seed_everything(seed % 2**32)
                drawn = {node: _draw(node) for node in draws}
        except RuntimeError:  # the op refuses zeros, as `multinomial` does
            return
        ends = ((drawn[node] == values[node].range.low) | (drawn[node] == values[node].range.high) for node in wanted)
        yield seed % 2**32 if any(bool(each.any()) for each in ends) else None


def _is_integer(result: Any) -> bool:
    return isinstance(result, Spec) and not (result.dtype.is_floating_point or result.dtype == torch.bool)


def _draw(node: fx.Node) -> Any:
    def zeros(operand: fx.Node) -> Any:
        result = info(operand).result
        return torch.zeros(result.shape, dtype=result.dtype) if isinstance(result, Spec) else result

    args, kwargs = fx.node.map_arg((node.args, node.kwargs), zeros)
    target: Any = node.target
    return target(*args, **kwargs)
