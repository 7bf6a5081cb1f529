"""List what the guards of a graph test, and why."""

from collections.abc import Iterator

from fxnan.findings import Check, Phase, Site
from fxnan.graph.step import Sink, Spec, info
from fxnan.guard.plan import Plan
from fxnan.hazards.causes import reach

_LEAVES = "whatever leaves a graph is checked, which also catches what the analysis assumed away"


def checks_of(plan: Plan) -> Iterator[Check]:
    for suspect in plan.suspects.values():
        place = info(suspect.fault.node)
        yield _check(place.site, place.op, place.phase, suspect.fault.kind.name, suspect.why)
    if plan.step is None:
        yield _check(Site(), "the outputs, buffers and gradients", "forward", None, "the graph could not be analysed")
        return
    sinks = [sink for sink in plan.step.sinks if _is_float(sink)]
    if forward := [sink for sink in sinks if sink.role != "gradient"]:
        last = max(forward, key=lambda sink: sink.role != "buffer")
        yield _check(info(last.node).site, reach(sink.key for sink in forward), "forward", None, _LEAVES)
    if gradients := [sink.key for sink in sinks if sink.role == "gradient"]:
        yield _check(Site(), reach(gradients), "backward", None, _LEAVES)


def _is_float(sink: Sink) -> bool:
    spec = info(sink.node).result
    return isinstance(spec, Spec) and (spec.dtype.is_floating_point or spec.dtype.is_complex)


def _check(site: Site, subject: str, phase: Phase, kind: str | None, why: str) -> Check:
    return Check(stack=site.stack, module=site.module, subject=subject, phase=phase, kind=kind, why=why)
