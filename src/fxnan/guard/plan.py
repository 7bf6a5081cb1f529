"""Choose the ops to guard, with the same range analysis as `analyze`. No example value is assumed."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import is_collective, outside_modes
from fxnan.graph.joint import ORIGINAL
from fxnan.graph.step import Source, Spec, Step, info
from fxnan.hazards.causes import possible_cause, subject_of
from fxnan.hazards.escapes import escaping_faults
from fxnan.hazards.faults import Fault
from fxnan.ranges.interpreter import interpret
from fxnan.ranges.sources import any_finite, known
from fxnan.ranges.value import Basis, Value, values_in

_NO_RULE = "it has no rule, so nothing is proved about its result"


@dataclass(frozen=True)
class Suspect:
    """An op that can make a value that escapes."""

    fault: Fault
    test: Literal["any", "NaN"]
    """Only NaN, if its result may hold a mask's infinities in a healthy step."""
    why: str


@dataclass
class Plan:
    step: Step | None = None
    suspects: dict[str, Suspect] = field(default_factory=dict)
    """By the node's name in the joint graph."""
    masks: set[tuple[str, str]] = field(default_factory=set)
    """The name of each output or buffer that may hold a deliberate infinity, with the test that it would fail."""
    is_self_contained: bool = False
    """Whether a replay can compute the graph's results without the other ranks."""


def plan_guards(step: Step) -> Plan:
    with outside_modes():
        ranges = interpret(step.graph, {node: _unknown(node, source) for node, source in step.sources.items()})
    plan = Plan(step, is_self_contained=not any(is_collective(node.target) for node in step.graph.nodes))
    unruled = [Fault(node, kinds.UNEXPLAINED, reaches=tuple(step.sinks)) for node in ranges.without_rule]
    for fault in (*escaping_faults(step, ranges), *unruled):
        # Any float16 product can overflow. A flag on each would cost, and a replay finds those without one.
        if not fault.deliberate and fault.source is None and not fault.kind.magnitude:
            results = values_in([ranges.values[fault.node]])
            has_mask = any(hazard.deliberate for value in results for hazard in value.range.inf)
            why = _NO_RULE if fault.kind is kinds.UNEXPLAINED else possible_cause(fault, subject_of(fault, ranges))
            plan.suspects.setdefault(fault.node.meta[ORIGINAL], Suspect(fault, "NaN" if has_mask else "any", why))
    for sink in step.sinks:
        if sink.role in ("output", "buffer") and isinstance(value := ranges.values[sink.node], Value):
            for sign, blame in (("+inf", value.range.pos_inf), ("-inf", value.range.neg_inf)):
                if any(hazard.deliberate for hazard in blame):
                    plan.masks |= {(sink.name, sign), (sink.name, "inf")}
    return plan


def _unknown(node: fx.Node, source: Source) -> Value:
    spec = info(node).result
    assert isinstance(spec, Spec)
    return known(source.tensor, Basis.DECLARED) if type(source.tensor) is torch.Tensor else any_finite(spec)
