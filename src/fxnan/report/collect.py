"""Turn faults into findings: one for each op on a line, with the strongest evidence that there is for it."""

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fxnan import kinds
from fxnan.findings import SEVERITIES, Finding, Link, Severity
from fxnan.fixes.advice import advice, promise_for
from fxnan.graph.step import Conflict, Info, Step, info
from fxnan.hazards import causes
from fxnan.hazards.escapes import escaping_faults, norm_stack
from fxnan.hazards.faults import Fault
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.value import Value
from fxnan.witness.probes import EXAMPLE, Evidence

Path = tuple[Step, Ranges]


@dataclass
class _Group:
    path: Path
    """The one on which the ranges first allow the fault."""
    possible: list[Fault] = field(default_factory=list)
    seen: list[Evidence] = field(default_factory=list)


def collect_findings(
    paths: Sequence[Path], starved: Iterable[Fault], evidence: Sequence[Evidence], *, may_grow: bool
) -> list[Finding]:
    """If float16 results `may_grow` with the weights, one that came close to the limit is a warning."""
    groups: dict[Hashable, _Group] = {}

    def group_of(fault: Fault, path: Path = paths[0]) -> _Group:
        return groups.setdefault(_line(info(fault.node), fault), _Group(path))

    for path in paths:
        for fault in escaping_faults(*path):
            if (group := group_of(fault, path)).path is path:
                group.possible.append(fault)
    for fault in starved:
        if not (group := group_of(fault)).possible:
            group.possible.append(fault)
    for each in evidence:
        if not _is_close_call(each):
            group_of(each.fault).seen.append(each)
    step, ranges = paths[0]
    findings = [*_conflicts(step.conflicts), *map(_finding, groups.values())]
    if may_grow and not any(each.kind == kinds.OVERFLOW.name and each.severity != "note" for each in findings):
        findings += _close_calls(paths, evidence)
    shown = {finding.kind for finding in findings}
    if kinds.ZERO_VARIANCE.name not in shown:
        findings += _norm_stack_note(step, ranges)
    if not shown & {kinds.OVERFLOW.name, kinds.ZERO_VARIANCE.name}:
        findings += _half_precision_note(ranges, groups)
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def _is_close_call(evidence: Evidence) -> bool:
    return evidence.fault.sighting is not None and evidence.fault.sighting.is_close_call


def _close_calls(paths: Sequence[Path], evidence: Iterable[Evidence]) -> Iterator[Finding]:
    """Only where the ranges allow an overflow: a mask near the limit stays where it is."""
    unbounded = {_line(info(node)) for _, ranges in paths for node in ranges.half_overflows}
    lines: dict[Hashable, list[Evidence]] = {}
    for each in evidence:
        if _is_close_call(each) and each.vouched and (line := _line(info(each.fault.node))) in unbounded:
            lines.setdefault(line, []).append(each)
    for first, *rest in lines.values():
        run = first.witness.description
        cause = f"{'on' if run == EXAMPLE else 'where'} {run} {causes.seen_cause(first.fault)}"
        yield _describe(first.fault, "warning", cause, modules=_modules(each.fault for each in (first, *rest)))


def _line(place: Info, fault: Fault | None = None) -> tuple[Hashable, ...]:
    source = str(fault.source) if fault is not None and fault.source is not None else None
    return place.site.file, place.site.line, place.op, source, place.phase == "update"


def _rank(fault: Fault) -> tuple[bool, ...]:
    """Of the faults of one op, the one to show: a swap explains the rest, and forward comes before backward."""
    return fault.kind is not kinds.BCE_SWAPPED, fault.kind is kinds.OVERFLOW, info(fault.node).phase == "backward"


def _finding(group: _Group) -> Finding:
    step, ranges = group.path
    links: tuple[Link, ...] = ()
    faults = group.possible + [each.fault for each in group.seen]
    seen = min(group.seen, key=lambda each: not each.vouched, default=None)
    severity = _severity(group, seen)
    if seen is not None and not group.possible:  # the ranges assumed it away, or the run took another path
        fault, subject, cause = seen.fault, None, causes.seen_cause(seen.fault)
    elif (fault := min(group.possible, key=_rank)).selection is not None:
        cause, link = causes.starved_cause(fault)
        subject, links = None, (link,) * ((link.file, link.line) != _line(info(fault.node))[:2])
    else:
        subject = causes.subject_of(fault, ranges)
        cause = causes.possible_cause(fault, subject)

    witness = None
    if seen is not None:
        words = seen.witness.description + " fails here" * (seen.witness.description == EXAMPLE)
        words += f": {causes.seen_cause(seen.fault)}" if group.possible else ""
        words += "; declare ranges= to say whether your data can be like that" if severity != "error" else ""
        witness = replace(seen.witness, description=words)
    return _describe(
        fault,
        severity,
        cause,
        subject,
        modules=_modules(faults),
        chain=links or causes.chain(fault, subject, step, ranges),
        reaches=causes.reach(sink.key for each in group.possible or faults for sink in each.reaches),
        witness=witness,
    )


def _severity(group: _Group, seen: Evidence | None) -> Severity:
    """A witness makes an error, unless it shows mere magnitude at inputs that the user has not vouched for."""
    if seen is None:
        return "error" if group.possible[0].kind is kinds.ARRIVED else "warning"
    is_magnitude = seen.fault.kind.magnitude or (seen.fault.sighting is not None and seen.fault.sighting.growth > 0)
    if seen.vouched or not is_magnitude:
        return "error"
    return "warning" if group.possible else "note"


def _modules(faults: Iterable[Fault]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(info(fault.node).site.module for fault in faults))


def _describe(fault: Fault, severity: Severity, cause: str, subject: Value | None = None, **details: Any) -> Finding:
    place = info(fault.node)
    details = {"modules": (place.site.module,)} | details
    return Finding(
        stack=place.site.stack,
        module=place.site.module,
        severity=severity,
        kind=fault.kind.name,
        phase=place.phase,
        op=place.op,
        cause=cause,
        fix=advice(fault, subject) + promise_for(fault),
        **details,
    )


def _conflicts(conflicts: Sequence[Conflict]) -> Iterator[Finding]:
    unique = {(_line(conflict.writer), _line(conflict.reader)): conflict for conflict in conflicts}
    for writer, reader, name in unique.values():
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


def _half_precision_note(ranges: Ranges, reported: Container[Hashable]) -> Iterator[Finding]:
    if nodes := [node for node in ranges.half_overflows if _line(info(node)) not in reported]:
        cause = "at the assumed bounds this float16 result could pass 65504"
        cause += f", and so could {len(nodes) - 1} later ones" if len(nodes) > 1 else ""
        yield _describe(Fault(nodes[0], kinds.OVERFLOW), "note", cause)
