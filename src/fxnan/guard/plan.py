"""Choose the ops to guard, with the same range analysis as `analyze`. No example value is assumed."""

from dataclasses import dataclass, field

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import outside_modes
from fxnan.graph.joint import ORIGINAL
from fxnan.graph.step import Source, Spec, Step, info
from fxnan.hazards.escapes import escaping_faults
from fxnan.hazards.faults import Fault
from fxnan.ranges.interpreter import interpret
from fxnan.ranges.sources import any_finite, known
from fxnan.ranges.value import Basis, Value, values_in


@dataclass(frozen=True)
class Suspect:
    """An op that can make a value that escapes."""

    fault: Fault
    nan_only: bool
    """Its result may hold a mask's infinities in a healthy step."""


@dataclass
class Plan:
    step: Step | None = None
    suspects: dict[str, Suspect] = field(default_factory=dict)
    """By the node's name in the joint graph."""
    masks: set[tuple[str, str]] = field(default_factory=set)
    """The name of each output or buffer that may hold a deliberate infinity, with "+inf" or "-inf"."""


def plan_guards(step: Step) -> Plan:
    with outside_modes():
        ranges = interpret(step.graph, {node: _unknown(node, source) for node, source in step.sources.items()})
    plan = Plan(step)
    unruled = [Fault(node, kinds.UNEXPLAINED, reaches=tuple(step.sinks)) for node in ranges.without_rule]
    for fault in (*escaping_faults(step, ranges), *unruled):
        if not fault.deliberate and fault.source is None:
            results = values_in([ranges.values[fault.node]])
            has_mask = any(hazard.deliberate for value in results for hazard in value.range.inf)
            plan.suspects.setdefault(fault.node.meta[ORIGINAL], Suspect(fault, has_mask))
    for sink in step.sinks:
        if sink.role in ("output", "buffer") and isinstance(value := ranges.values[sink.node], Value):
            for sign, blame in (("+inf", value.range.pos_inf), ("-inf", value.range.neg_inf)):
                if any(hazard.deliberate for hazard in blame):
                    plan.masks.add((sink.name, sign))
    return plan


def _unknown(node: fx.Node, source: Source) -> Value:
    spec = info(node).result
    assert isinstance(spec, Spec)
    return known(source.tensor, Basis.DECLARED) if type(source.tensor) is torch.Tensor else any_finite(spec)
