"""DeepSpeed keeps the gradients and the loss scale to itself, and takes the optimizer's step in its own way."""

import gc
import sys
from collections.abc import Sequence
from typing import Any

import torch

from fxnan._torch.autograd import leaf_of, walk_graph

CANNOT_SKIP = "DeepSpeed keeps its own copy of the gradients and steps on it, so fxnan cannot skip a step there"


def engine_behind(roots: Sequence[torch.Tensor]) -> Any:
    """The engine that trains the weights behind a loss, or None. It searches, so call it after a fault."""
    if (kind := getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)) is None:
        return None
    leaves = {id(leaf_of(node)) for node in walk_graph(roots)}
    engines = (each for each in gc.get_referrers(kind, *kind.__subclasses__()) if issubclass(type(each), kind))
    return next((each for each in engines if not leaves.isdisjoint(map(id, each.parameters()))), None)


def scale_of(engine: Any) -> float:
    return float(getattr(engine.optimizer, "cur_scale", None) or 1.0)
