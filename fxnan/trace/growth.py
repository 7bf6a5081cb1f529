"""Find the line that made a gradient grow, when it overflows in some innocent op further on."""

import math
from collections import defaultdict
from dataclasses import replace

from torch import fx

from fxnan import kinds
from fxnan.graph.step import info
from fxnan.hazards.faults import NORMS, Fault
from fxnan.ranges.floats import format_of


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
