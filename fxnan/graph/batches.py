"""Read a few batches from a `DataLoader` or another iterable, and name their tensors as the example's are."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fxnan.errors import InputError
from fxnan.graph.generators import drawing_from, random_state
from fxnan.graph.nested import named_tensors
from fxnan.graph.program import Program

MOST_BATCHES = 8


def first_batches(batches: Any) -> list[Any]:
    """Shuffling draws random numbers, so the generators are put back."""
    is_one = isinstance(batches, torch.Tensor | Mapping | str) or type(batches) is tuple
    if is_one or not isinstance(batches, Iterable):
        raise InputError(
            f"batches must be a DataLoader or a list of batches, not {type(batches).__name__}; write [batch] for one"
        )
    own = [each for each in [getattr(batches, "generator", None)] if isinstance(each, torch.Generator)]
    with drawing_from(random_state()), drawing_from(random_state(*own)):
        taken = list(itertools.islice(batches, MOST_BATCHES))
    if not taken:
        raise InputError("batches is empty")
    return taken


def tensors_by_name(batch: Any, program: Program) -> dict[str, torch.Tensor]:
    """A batch holds the arguments by name, or in order with the target last, or is itself the first argument."""
    names = [*program.arg_names, *program.kwargs, program.target_name]
    readings = [named_tensors(batch, names[0]), named_tensors(batch)]
    if isinstance(batch, list | tuple):
        readings.append(named_tensors(dict(zip(names, batch, strict=False))))
    inputs = program.inputs
    best = max(({name: t for name, t in reading.items() if name in inputs} for reading in readings), key=len)
    if not best:
        found = ", ".join(named_tensors(batch, "batch")) or f"no tensor, only a {type(batch).__name__}"
        raise InputError(f"a batch holds {found}, which matches none of the example's tensors: {', '.join(inputs)}")
    return best
