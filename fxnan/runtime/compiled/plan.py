"""Choose the ops to guard, with the same range analysis as `analyze`, and list them. No example value is assumed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import outside_modes
from fxnan.findings import Check, Phase, Site
from fxnan.graph.joint import ORIGINAL
from fxnan.graph.step import Source, Spec, Step, info
from fxnan.hazards.causes import possible_cause, reach, subject_of
from fxnan.hazards.escapes import escaping_faults
from fxnan.hazards.faults import Fault
from fxnan.ranges.interpreter import interpret
from fxnan.ranges.sources import any_finite, known
from fxnan.ranges.value import Basis, Value, values_in

_NO_RULE = "it has no rule, so nothing is proved about its result"


@dataclass(frozen=True)
class GuardedOp:
    """This op can make a value that escapes."""

    fault: Fault
    test: Literal["any", "NaN"]
    """Only NaN is tested if its result may hold a mask's infinities in a healthy step."""
    why: str


@dataclass
class Plan:
    step: Step | None = None
    suspects: dict[str, GuardedOp] = field(default_factory=dict)
    """The key is the node's name in the joint graph."""
    masks: set[tuple[str, str]] = field(default_factory=set)
    """The outputs and buffers with these names may hold a deliberate infinity, which would fail these tests."""


def plan_guards(step: Step) -> Plan:
    with outside_modes():
        ranges = interpret(step.graph, {node: _unknown(node, source) for node, source in step.sources.items()})
    plan = Plan(step)
    unruled = [Fault(node, kinds.UNEXPLAINED, reaches=tuple(step.sinks)) for node in ranges.without_rule]
    for fault in (*escaping_faults(step, ranges), *unruled):
        # Any float16 product can overflow. A flag on each would cost, and a replay finds those without one.
        if not fault.deliberate and fault.source is None and not fault.kind.magnitude:
            results = values_in([ranges.values[fault.node]])
            has_mask = any(hazard.deliberate for value in results for hazard in value.range.inf)
            why = _NO_RULE if fault.kind is kinds.UNEXPLAINED else possible_cause(fault, subject_of(fault, ranges))
            plan.suspects.setdefault(fault.node.meta[ORIGINAL], GuardedOp(fault, "NaN" if has_mask else "any", why))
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


_LEAVES = "whatever leaves a graph is checked, which also catches what the analysis assumed away"


def checks_of(plan: Plan) -> Iterator[Check]:
    for suspect in plan.suspects.values():
        place = info(suspect.fault.node)
        yield _check(place.site, place.op, place.phase, suspect.fault.kind.name, suspect.why)
    if plan.step is None:
        yield _check(Site(), "the outputs, buffers and gradients", "forward", None, "the graph could not be analysed")
        return
    dtypes = ((sink, spec.dtype) for sink in plan.step.sinks if isinstance(spec := info(sink.node).result, Spec))
    sinks = [sink for sink, dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    if forward := [sink for sink in sinks if sink.role != "gradient"]:
        last = max(forward, key=lambda sink: sink.role != "buffer")
        yield _check(info(last.node).site, reach(sink.key for sink in forward), "forward", None, _LEAVES)
    if gradients := [sink.key for sink in sinks if sink.role == "gradient"]:
        yield _check(Site(), reach(gradients), "backward", None, _LEAVES)


def _check(site: Site, subject: str, phase: Phase, kind: str | None, why: str) -> Check:
    return Check(stack=site.stack, module=site.module, subject=subject, phase=phase, kind=kind, why=why)
