"""The hazards whose Inf or NaN can reach a loss, an output, a gradient or a buffer."""

import math
from typing import cast

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.graph.step import Sink, Step, info
from fxnan.graph.walks import heaviest_path
from fxnan.hazards.faults import Fault, as_users_know_it, may_leave
from fxnan.ranges.floats import format_of, nearest
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.range import Hazard
from fxnan.ranges.rules.norms import GAIN_POSITIONS
from fxnan.ranges.value import Value

_HANDLED_GRADIENTS = {("cumprod", kinds.ZERO_DENOMINATOR), ("logcumsumexp", kinds.EXP_OVERFLOW)}
"""Gradient formulas of PyTorch's that steer clear of a hazard by an argument that ranges cannot follow."""
_FUSED_ADAMS = ("fused_adam", "fused_adamw")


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


def forgetful_updates(step: Step) -> list[Fault]:
    """Find the fused steps of Adam on float16 weights whose eps is too small for that dtype.

    The kernel divides in float32, so one step is finite. The next divides by a square that was stored as 0.
    """
    fused = (node for node in step.graph.nodes if node.op == "call_function" and info(node).op in _FUSED_ADAMS)
    narrow = (node for node in fused if "eps" in node.kwargs and info(node).float_dtype == torch.float16)
    return [Fault(node, kinds.UPDATE) for node in narrow if not nearest(cast(float, node.kwargs["eps"]), torch.float16)]


def norm_stack(step: Step, ranges: Ranges) -> list[tuple[Fault, float]]:
    """The norm layers on a path whose gains can overflow a gradient, each with log10 of its greatest gain."""
    gains: dict[fx.Node, float] = {}
    for node in step.graph.nodes:
        if node.op == "call_function" and (position := GAIN_POSITIONS.get(qualified_name(node.target))) is not None:
            gain = ranges.values.get(node.args[position])
            if isinstance(gain, Value) and gain.range.high > 1 and not gain.range.inf:
                gains[node] = math.log10(gain.range.high)
    rooms = {node: math.log10(format_of(ranges.values[node.all_input_nodes[0]].dtype).largest) for node in gains}
    if sum(gains.values()) <= min(rooms.values(), default=0):
        return []
    # The longest path ends at a norm layer, by an edge that is the shorter the more room its dtype has.
    ends = {node: 1e3 - room for node, room in rooms.items()}
    path = [node for node in reversed(heaviest_path(step.graph, gains, ends)) if node in gains]
    if sum(gains[node] for node in path) <= rooms[path[0]]:
        return []
    return [(Fault(node, kinds.ZERO_VARIANCE), gains[node]) for node in path if info(node).forward is not None]
