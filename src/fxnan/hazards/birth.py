"""Describe the birth of an Inf or NaN at one op of a real run."""

import math
from typing import Any

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.findings import Operand
from fxnan.graph.step import Spec
from fxnan.graph.tensors import dense, first_index
from fxnan.hazards.faults import Fault, Sighting, Spread
from fxnan.ranges.interpreter import Interpreter
from fxnan.ranges.range import range_of
from fxnan.ranges.registry import RULES, has_rule
from fxnan.ranges.value import Value


def is_pointwise(node: fx.Node) -> bool:
    rule = RULES.get(qualified_name(node.target))
    return rule is not None and rule.pointwise


def operand_tensors(node: fx.Node, args: Any, kwargs: Any) -> dict[fx.Node, Any]:
    """Pair the node's operands with the real values that it was called with."""
    found: dict[fx.Node, Any] = {}

    def pair(template: Any, real: Any) -> None:
        if isinstance(template, fx.Node):
            found[template] = dense(real) if isinstance(real, torch.Tensor) else real
        elif isinstance(template, list | tuple):
            for each in zip(template, real, strict=False):
                pair(*each)

    pair(node.args, args)
    pair([node.kwargs[key] for key in kwargs], kwargs.values())
    return found


def summarise(tensor: torch.Tensor, index: tuple[int, ...] | None) -> Operand:
    values = range_of(tensor)
    low, high = (values.least, values.greatest) if values.least <= values.greatest else (math.nan, math.nan)
    value = None if index is None else float(_at(tensor, index).real)
    return Operand(shape=tuple(tensor.shape), low=low, high=high, value=value)


def _at(tensor: torch.Tensor, index: tuple[int, ...]) -> torch.Tensor:
    """The element that broadcasting puts at `index`."""
    trailing = index[len(index) - tensor.dim() :]
    return tensor.detach()[tuple(at if size > 1 else 0 for at, size in zip(trailing, tensor.shape, strict=True))]


def born_at(node: fx.Node, operands: dict[fx.Node, Any], result: torch.Tensor, bad: torch.Tensor) -> Fault:
    """The op's own rule, run on the real operands, says what kind of fault it is."""
    index = first_index(bad)
    where = index if is_pointwise(node) else None
    interpreter = Interpreter()
    for operand in node.all_input_nodes:
        real = operands.get(operand)
        if isinstance(real, torch.Tensor):
            interpreter.add_source(
                operand, Value(*Spec.of(real), range_of(real if where is None else _at(real, index)))
            )
        else:
            interpreter.ranges.values[operand] = real
    interpreter.run(node)

    summaries = []
    for argument in node.args:
        real = operands.get(argument) if isinstance(argument, fx.Node) else argument
        if isinstance(real, torch.Tensor):
            summaries.append(summarise(real, where))
        elif where is not None and isinstance(real, int | float):
            summaries.append(Operand(shape=(), low=real, high=real, value=real))
    seen = Sighting(float(result[index].real), tuple(summaries), index, spread=Spread.of(node, bad))

    born = [hazard for hazard in interpreter.ranges.hazards if hazard.node is node]
    several = interpreter.ranges.values[node]
    if isinstance(several, tuple):  # what another result may hold is beside the point
        same = [value for value in several if value is not None and value.shape == result.shape]
        born = [hazard for hazard in born if any(hazard in value.range.blame for value in same)] or born
    if not born:
        return Fault(node, kinds.OVERFLOW if has_rule(node.target) else kinds.UNEXPLAINED, sighting=seen)
    hazard = min(born, key=lambda each: (each.deliberate == math.isnan(seen.value), each.kind.magnitude))
    return Fault(node, hazard.kind, hazard.operand, seen, deliberate=hazard.deliberate)
