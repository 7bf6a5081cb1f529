"""How the ranges grow with depth, in a number of bands that does not grow with the model."""

import math

from torch import fx

from fxnan.findings import Band, Phase
from fxnan.graph.step import Step, info
from fxnan.ranges.floats import dtype_name
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.value import Value

_MOST_BANDS = 120
"""For each pass."""


def bands_of(step: Step, ranges: Ranges) -> tuple[Band, ...]:
    """A node's depth is the length of the longest chain of its own pass that leads to it."""
    depths: dict[Phase, dict[fx.Node, int]] = {}
    for node in step.graph.nodes:
        if node.op == "call_function":
            own = depths.setdefault(info(node).phase, {})
            own[node] = 1 + max((own.get(each, 0) for each in node.all_input_nodes), default=0)
    bands = []
    for phase, own in depths.items():
        deepest = max(own.values())
        width = math.ceil(deepest / _MOST_BANDS)
        groups: dict[int, dict[fx.Node, Value]] = {}
        for node, depth in own.items():
            value = ranges.values.get(node)
            if isinstance(value, Value) and value.dtype.is_floating_point:
                groups.setdefault((depth - 1) // width * width + 1, {})[node] = value
        bands += [_band(phase, first, min(first + width - 1, deepest), groups[first]) for first in sorted(groups)]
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
