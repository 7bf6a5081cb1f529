"""Turn faults into findings: one for each op on a line, with the strongest evidence that there is for it."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fxnan import kinds
from fxnan._torch.ops import qualified_name, short_name
from fxnan.findings import SEVERITIES, Finding, Link, Severity, Unchecked
from fxnan.fixes.advice import advice
from fxnan.graph.step import Conflict, Info, Step, info
from fxnan.hazards import causes
from fxnan.hazards.escapes import escaping_faults, norm_stack
from fxnan.hazards.faults import Fault
from fxnan.ranges.elements import element
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.rules.reductions import BOUND_TESTS, failing_tests
from fxnan.witness.probes import Evidence


@dataclass
class _Group:
    possible: list[Fault] = field(default_factory=list)
    seen: list[Evidence] = field(default_factory=list)


def collect_findings(step: Step, ranges: Ranges, evidence: Iterable[Evidence]) -> tuple[Finding, ...]:
    groups: dict[Hashable, _Group] = {}
    for fault in escaping_faults(step, ranges):
        groups.setdefault(_line(info(fault.node), fault), _Group()).possible.append(fault)
    for each in evidence:
        groups.setdefault(_line(info(each.fault.node), each.fault), _Group()).seen.append(each)
    findings = [*_conflicts(step.conflicts), *(_finding(group, step, ranges) for group in groups.values())]
    shown = {finding.kind for finding in findings}
    if kinds.ZERO_VARIANCE.name not in shown:
        findings += _norm_stack_note(step, ranges)
    if not shown & {kinds.OVERFLOW.name, kinds.ZERO_VARIANCE.name}:
        findings += _half_precision_note(ranges)
    return tuple(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)))


def _line(place: Info, fault: Fault | None = None) -> Hashable:
    source = str(fault.source) if fault is not None and fault.source is not None else None
    return place.site.file, place.site.line, place.op, source


def _rank(fault: Fault) -> tuple[bool, ...]:
    """Of the faults of one op, the one to show: a swap explains the rest, and forward comes before backward."""
    return fault.kind is not kinds.BCE_SWAPPED, fault.kind is kinds.OVERFLOW, info(fault.node).phase == "backward"


def _finding(group: _Group, step: Step, ranges: Ranges) -> Finding:
    seen = min(group.seen, key=lambda each: not each.vouched, default=None)
    faults = group.possible + [each.fault for each in group.seen]
    fault = min(group.possible, key=_rank) if group.possible else faults[group.seen.index(seen)] if seen else faults[0]
    subject = causes.subject_of(fault, ranges) if group.possible else None

    severity: Severity = "warning"
    witness = None
    if seen is not None:
        is_extreme = seen.fault.kind.magnitude or (seen.fault.sighting is not None and seen.fault.sighting.growth > 0)
        severity = "error" if seen.vouched or not is_extreme else "warning" if group.possible else "note"
        words = seen.witness.description
        words += f": {causes.seen_cause(seen.fault)}" if group.possible else ""
        words += "; declare ranges= to say whether your data can be like that" if severity != "error" else ""
        witness = replace(seen.witness, description=words)
    elif fault.kind is kinds.ARRIVED:
        severity = "error"
    return _describe(
        fault,
        severity,
        causes.possible_cause(fault, subject) if group.possible else causes.seen_cause(fault),
        fix=advice(fault, subject),
        modules=_modules(faults),
        chain=causes.chain(fault, subject, step, ranges),
        reaches=causes.reach(sink.key for each in group.possible or faults for sink in each.reaches),
        witness=witness,
    )


def _modules(faults: Iterable[Fault]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(info(fault.node).site.module for fault in faults))


def _describe(fault: Fault, severity: Severity, cause: str, **details: Any) -> Finding:
    place = info(fault.node)
    details = {"fix": advice(fault), "modules": _modules([fault])} | details
    return Finding(
        stack=place.site.stack,
        module=place.site.module,
        severity=severity,
        kind=fault.kind.name,
        phase=place.phase,
        op=place.op,
        cause=cause,
        **details,
    )


def _conflicts(conflicts: Sequence[Conflict]) -> Iterator[Finding]:
    unique = {(_line(conflict.writer), _line(conflict.reader)): conflict for conflict in reversed(conflicts)}
    for writer, reader, name in reversed(unique.values()):
        tensor = f"`{name}`" if name else "a tensor"
        needed = Link(stack=reader.site.stack, module=reader.site.module, text=f"{reader.op} saved it for its gradient")
        yield Finding(
            stack=writer.site.stack,
            module=writer.site.module,
            modules=(writer.site.module,),
            severity="error",
            kind=kinds.INPLACE_WRITE.name,
            phase="backward",
            op=writer.op,
            cause=f"this line writes to {tensor}, whose old value backward still needs",
            chain=(needed,),
            fix=kinds.INPLACE_WRITE.fix,
        )


def _norm_stack_note(step: Step, ranges: Ranges) -> Iterator[Finding]:
    if path := norm_stack(step, ranges):
        faults = [fault for fault, _ in path]
        busiest, _ = Counter(_line(info(fault.node)) for fault in faults).most_common(1)[0]
        first = next(fault for fault in faults if _line(info(fault.node)) == busiest)
        cause = (
            f"where the variance is 0, a norm layer multiplies the gradient by 1/sqrt(eps); "
            f"{len(path)} in a row can multiply it by 1e{sum(gain for _, gain in path):.0f}"
        )
        yield _describe(first, "note", cause, modules=_modules([first, *faults]))


def _half_precision_note(ranges: Ranges) -> Iterator[Finding]:
    if nodes := ranges.half_overflows:
        cause = "at the assumed bounds this float16 result could pass 65504"
        cause += f", and so could {len(nodes) - 1} later ones" if len(nodes) > 1 else ""
        yield _describe(Fault(nodes[0], kinds.OVERFLOW), "note", cause)


def collect_unchecked(step: Step, ranges: Ranges) -> tuple[Unchecked, ...]:
    def at(place: Info, op: str, reason: Any) -> Unchecked:
        return Unchecked(stack=place.site.stack, module=place.site.module, op=op, reason=reason)

    places = [at(info(node), short_name(node.target), "no rule") for node in ranges.without_rule]
    for node, place in step.reads:
        value = ranges.values[node]
        if value.constant is None and value.range.only is None:
            places.append(place)
    for node in step.graph.nodes:
        if node.op == "call_function" and qualified_name(node.target) == "aten::_is_all_true":
            tests = failing_tests(element(ranges.values[node.args[0]]))
            if any(
                test.op not in BOUND_TESTS and not any(v.range.nan for v in test.value.operands()) for test in tests
            ):
                places.append(at(info(node), "argument validation", "argument check"))
    return tuple({(place.file, place.line, place.op): place for place in reversed(places)}.values())[::-1]
