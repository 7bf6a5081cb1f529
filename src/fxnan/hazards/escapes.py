"""The hazards whose Inf or NaN can reach a loss, an output, a gradient or a buffer."""

import math

from torch import fx

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.graph.step import Sink, Step, info
from fxnan.hazards.faults import Fault, as_users_know_it, may_leave
from fxnan.ranges.floats import format_of
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.range import Hazard
from fxnan.ranges.rules.norms import GAIN_POSITIONS
from fxnan.ranges.value import Value

_HANDLED_GRADIENTS = {("cumprod", kinds.ZERO_DENOMINATOR), ("logcumsumexp", kinds.EXP_OVERFLOW)}
"""Gradient formulas of PyTorch's that steer clear of a hazard by an argument that ranges cannot follow."""


def escaping_faults(step: Step, ranges: Ranges) -> list[Fault]:
    """In graph order. A failed domain check escapes by raising."""
    reached: dict[Hazard, list[Sink]] = {}
    for sink in step.sinks:
        value = ranges.values[sink.node]
        for hazard in value.range.blame if isinstance(value, Value) else ():
            if not may_leave(sink, deliberate=hazard.deliberate):
                reached.setdefault(hazard, []).append(sink)
    faults = []
    for hazard in ranges.hazards:
        if hazard.node is not None and (hazard in reached or hazard.kind.raises) and not _is_handled(hazard):
            kind, source = as_users_know_it(hazard.kind, hazard.node), step.sources.get(hazard.node)
            sinks = tuple(reached.get(hazard, ()))
            faults.append(Fault(hazard.node, kind, hazard.operand, None, source, hazard.deliberate, sinks))
    return faults


def _is_handled(hazard: Hazard) -> bool:
    assert hazard.node is not None
    place = info(hazard.node)
    return place.forward is not None and (place.op, hazard.kind) in _HANDLED_GRADIENTS


def norm_stack(step: Step, ranges: Ranges) -> list[tuple[Fault, float]]:
    """The norm layers on a path whose gains can overflow a gradient, each with log10 of its greatest gain."""
    gains: dict[fx.Node, tuple[float, fx.Node | None]] = {}  # the best path to each node, and the last norm on it
    own: dict[fx.Node, tuple[float, fx.Node | None]] = {}
    worst, excess = None, 0.0
    for node in step.graph.nodes:
        total, last = max(
            (gains.get(each, (0.0, None)) for each in node.all_input_nodes), key=_total, default=(0.0, None)
        )
        if node.op == "call_function" and (position := GAIN_POSITIONS.get(qualified_name(node.target))) is not None:
            gain = ranges.values.get(node.args[position])
            if isinstance(gain, Value) and gain.range.high > 1 and not gain.range.inf:
                own[node] = math.log10(gain.range.high), last
                total, last = total + own[node][0], node
                room = math.log10(format_of(ranges.values[node.args[0]].dtype).largest)
                if total - room > excess:
                    worst, excess = node, total - room
        if last is not None:
            gains[node] = total, last
    path = []
    while worst is not None:
        if info(worst).forward is not None:
            path.append((Fault(worst, kinds.ZERO_VARIANCE), own[worst][0]))
        worst = own[worst][1]
    return path


def _total(path: tuple[float, fx.Node | None]) -> float:
    return path[0]
