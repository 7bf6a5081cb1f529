"""Describe the birth of an Inf or NaN at one op of a real run."""

import math
from typing import Any

import torch
from torch import fx

from fxnan import kinds
from fxnan.findings import Operand
from fxnan.hazards.faults import Fault, Sighting
from fxnan.ranges.interpreter import Interpreter
from fxnan.ranges.range import Range, range_of
from fxnan.ranges.registry import has_rule
from fxnan.ranges.value import Value
from fxnan.trace.scans import First, Scan


def operand_values(node: fx.Node, args: Any, kwargs: Any) -> dict[fx.Node, Any]:
    """Pair the node's operands with the real values that it was called with."""
    found: dict[fx.Node, Any] = {}

    def pair(template: Any, real: Any) -> None:
        if isinstance(template, fx.Node):
            found[template] = real
        elif isinstance(template, dict):
            pair(list(template.values()), real.values())
        elif isinstance(template, list | tuple):
            for each in zip(template, real, strict=False):
                pair(*each)

    pair(node.args, args)
    pair([node.kwargs[key] for key in kwargs], kwargs.values())
    return found


def born_at(scan: Scan, first: First) -> Fault:
    """The op's own rule, run on the real operands, says what kind of fault it is."""
    node, interpreter = scan.node, Interpreter()
    for operand in node.all_input_nodes:
        if (extent := scan.extents.get(operand)) is None:
            interpreter.ranges.values[operand] = scan.numbers.get(operand)
        else:
            values = _only(first.element(operand), extent.spec.dtype) if scan.is_pointwise else extent.range
            interpreter.add_source(operand, Value(*extent.spec, values))
    interpreter.run(node)

    summaries = []
    for argument in node.args:
        if isinstance(argument, fx.Node) and argument in scan.extents:
            summaries.append(
                scan.extents[argument].operand(float(first.element(argument).real) if scan.is_pointwise else None)
            )
        elif scan.is_pointwise:
            number = scan.numbers.get(argument) if isinstance(argument, fx.Node) else argument
            if isinstance(number, int | float):
                summaries.append(Operand(shape=(), low=number, high=number, value=number))
    seen = Sighting(first.value, tuple(summaries), first.index, spread=first.spread)

    born = [hazard for hazard in interpreter.ranges.hazards if hazard.node is node]
    several = interpreter.ranges.values[node]
    if isinstance(several, tuple):  # what another result may hold is beside the point
        same = [value for value in several if value is not None and value.shape == scan.shape]
        born = [hazard for hazard in born if any(hazard in value.range.blame for value in same)] or born
    if not born:
        return Fault(node, kinds.OVERFLOW if has_rule(node.target) else kinds.UNEXPLAINED, sighting=seen)
    hazard = min(born, key=lambda each: (each.deliberate == math.isnan(seen.value), each.kind.magnitude))
    return Fault(node, hazard.kind, hazard.operand, seen, deliberate=hazard.deliberate)


def _only(number: complex, dtype: torch.dtype) -> Range:
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return range_of(torch.tensor(number, dtype=wide, device="cpu"))._replace(dtype=dtype)
