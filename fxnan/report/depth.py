"""How the ranges grow with depth, in a number of bands that does not grow with the model."""

import itertools
import math

from torch import fx

from fxnan.findings import Band, Phase
from fxnan.graph.step import Step, info
from fxnan.graph.walks import levels_of
from fxnan.ranges.floats import dtype_name
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.value import Value

_MOST_BANDS = 120
"""For each pass."""


def bands_of(step: Step, ranges: Ranges) -> tuple[Band, ...]:
    """A node's depth is the length of the longest chain of its own pass that leads to it."""
    bands = []
    phases = {node: info(node).phase for node in step.graph.nodes if node.op == "call_function"}
    order = {node: position for position, node in enumerate(phases)}
    for phase in dict.fromkeys(phases.values()):
        levels = levels_of(step.graph, (node for node, its_phase in phases.items() if its_phase == phase))
        width = math.ceil(len(levels) / _MOST_BANDS)
        for start in range(0, len(levels), width):
            nodes = sorted(itertools.chain(*levels[start : start + width]), key=order.__getitem__)
            values = {n: v for n in nodes if isinstance(v := ranges.values.get(n), Value) and v.dtype.is_floating_point}
            bands += [_band(phase, start + 1, min(start + width, len(levels)), values)] if values else []
    return tuple(bands)


def _band(phase: Phase, first: int, last: int, values: dict[fx.Node, Value]) -> Band:
    finite = [value.range for value in values.values() if not value.range.is_empty]
    widest = info(max(values, key=lambda node: values[node].range.high - values[node].range.low))
    return Band(
        phase=phase,
        first=first,
        last=last,
        low=float(min((each.low for each in finite), default=0)),
        high=float(max((each.high for each in finite), default=0)),
        dtypes=tuple(sorted({dtype_name(value.dtype) for value in values.values()})),
        non_finite=any(not hazard.deliberate for value in values.values() for hazard in value.range.blame),
        widest=widest.op + f" in {widest.site.module}" * bool(widest.site.module),
    )
