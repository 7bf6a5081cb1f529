"""Describe the birth of an Inf or NaN at one op of a real run, or find the line that made a gradient grow to it."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxnan import kinds
from fxnan.findings import Operand
from fxnan.graph.step import info
from fxnan.hazards.faults import NORMS, Fault, Sighting
from fxnan.ranges.floats import HALF_LIMIT, format_of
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
    if hazard.kind is kinds.CONSTANT_OVERFLOW and not any(map(_looks_written, summaries)):
        return Fault(node, kinds.OVERFLOW, hazard.operand, seen)
    return Fault(node, hazard.kind, hazard.operand, seen, deliberate=hazard.deliberate)


def _looks_written(operand: Operand) -> bool:
    """To the rule any one element is a constant. One that a person wrote is round, or the end of a dtype."""
    sizes = [abs(each) for each in ((operand.low, operand.high) if operand.value is None else [operand.value])]
    return any(
        each > 1e38
        or (each > HALF_LIMIT and math.isclose(each, float(f"{each:.1e}"), rel_tol=1e-6))
        or not operand.shape
        for each in sizes
    )


def _only(number: complex, dtype: torch.dtype) -> Range:
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return range_of(torch.tensor(number, dtype=wide, device="cpu"))._replace(dtype=dtype)


class Growth:
    def __init__(self) -> None:
        self._positions: dict[fx.Node, int] = {}
        self._peaks: dict[fx.Node, float] = {}
        """The largest magnitude at each node that carries the gradient."""

    def note(self, node: fx.Node, peak: float, *, starts: bool = False) -> None:
        self._positions[node] = len(self._positions)
        if starts or any(operand in self._peaks for operand in node.all_input_nodes):
            self._peaks[node] = peak

    def position(self, node: fx.Node) -> int:
        return self._positions.get(node, len(self._positions))

    def blame_amplifier(self, fault: Fault) -> Fault:
        """Move an overflow in backward to the line that did most of the growing, if one did more than half."""
        if fault.kind is not kinds.OVERFLOW or fault.node not in self._peaks or fault.sighting is None:
            return fault
        gains: dict[object, float] = defaultdict(float)
        nodes: dict[object, fx.Node] = {}
        node, size = fault.node, format_of(info(fault.node).float_dtype).largest
        while earlier := [each for each in node.all_input_nodes if 0 < self._peaks.get(each, 0) < math.inf]:
            before = max(earlier, key=self._peaks.__getitem__)
            place = info(node)
            line: object = "norms" if place.op in NORMS else (place.site.file, place.site.line, place.op)
            gains[line] += math.log10(size / self._peaks[before])
            nodes.setdefault(line, node)
            node, size = before, self._peaks[before]
        grown = {line: gain for line, gain in gains.items() if gain > 0}
        if not grown:
            return fault
        line = max(grown, key=grown.__getitem__)
        if grown[line] <= sum(grown.values()) / 2 or (nodes[line] is fault.node and line != "norms"):
            return fault
        seen = replace(fault.sighting, growth=grown[line])
        return replace(
            fault, node=nodes[line], kind=kinds.ZERO_VARIANCE if line == "norms" else fault.kind, sighting=seen
        )
