"""A second example with padding, for code that drops a mask which masks nothing."""

from collections.abc import Mapping

import torch

from fxnan.graph.program import Program
from fxnan.graph.step import Step
from fxnan.graph.walks import ancestors
from fxnan.ranges.inputs import InputRange


def padded(program: Program, step: Step, inputs: Mapping[str, InputRange]) -> tuple[Program, str] | None:
    """The example with the end of each uniform mask flipped, if Python looked at one; and that in words.

    The ranges of the masks stay as they are, so the analysis of this path covers every pattern of padding.
    """
    changes = {}
    for name in _read_by_python(step):
        given, tensor = inputs[name], program.inputs[name]
        fill = given.example.only
        if fill in (0, 1) and (given.range.low, given.range.high) == (0, 1) and tensor.layout == torch.strided:
            flipped = tensor.detach().clone(memory_format=torch.contiguous_format)
            flipped.view(-1)[-1] = 1 - fill
            changes[name] = flipped.requires_grad_(tensor.requires_grad)
    if not changes:
        return None
    words = " and ".join(f"`{name}` has its last element flipped" for name in changes)
    return program.with_inputs(lambda name, tensor: changes.get(name, tensor)), words


def _read_by_python(step: Step) -> list[str]:
    """The inputs from which a tensor comes that decided a branch, a size or a number."""
    behind = set(ancestors(node for node, _ in step.reads))
    return [source.name for node, source in step.sources.items() if source.role == "input" and node in behind]
