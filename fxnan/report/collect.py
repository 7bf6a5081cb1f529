"""Turn faults into findings, one for each op on a line, and list the places about which nothing is proved."""

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

from fxnan import kinds
from fxnan._torch.ops import qualified_name, short_name
from fxnan.findings import SEVERITIES, Finding, Link, Severity, Unchecked
from fxnan.fixes.advice import advice, promise_for
from fxnan.graph.step import Conflict, Info, Step, info
from fxnan.graph.walks import ancestors
from fxnan.hazards import causes
from fxnan.hazards.escapes import forgetful_updates, norm_stack
from fxnan.hazards.faults import Fault, OpLine
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.rules.checks import has_undecided_test
from fxnan.ranges.value import Value
from fxnan.witness.evidence import Evidence, Path, Suspect
from fxnan.witness.survey import Survey

_FORGETFUL = (
    "the optimizer keeps its squared gradients in float16, where that of a gradient below 0.005 is 0; "
    "it then divides by eps alone, and moves the weight by thousands of times the learning rate"
)


def suspect_findings(found: Survey) -> dict[OpLine, Finding]:
    """The findings that a witness can prove and an edit can remove."""
    findings = {spot: _finding(suspect) for spot, suspect in found.suspects.items()}
    if not any(each.kind == kinds.OVERFLOW.name and each.severity != "note" for each in findings.values()):
        findings |= {spot: _close_call(calls) for spot, calls in found.close_calls.items() if spot not in findings}
    return findings


def all_findings(found: Survey, suspected: Iterable[Finding]) -> list[Finding]:
    """With the writes in place and the notes, and the most severe first."""
    step, ranges = found.paths[0].step, found.paths[0].ranges
    findings = [*_conflicts(step.conflicts), *suspected]
    forgetful = {OpLine.of(fault): fault for fault in forgetful_updates(step)}
    findings += (_describe(fault, "warning", _FORGETFUL) for fault in forgetful.values())
    shown = {finding.kind for finding in findings}
    if kinds.ZERO_VARIANCE.name not in shown:
        findings += _norm_stack_note(step, ranges)
    if not shown & {kinds.OVERFLOW.name, kinds.ZERO_VARIANCE.name}:
        findings += _half_precision_note(ranges, {*found.suspects, *forgetful})
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def _close_call(calls: Sequence[Evidence]) -> Finding:
    first = calls[0]
    cause = f"{f'where {first.words}' if first.words else 'on the example'} {causes.seen_cause(first.fault)}"
    return _describe(first.fault, "warning", cause, modules=_modules(each.fault for each in calls))


def rank(fault: Fault) -> tuple[bool, ...]:
    """Of the faults of one op, the one to show: a swap explains the rest, and forward comes before backward."""
    return fault.kind is not kinds.BCE_SWAPPED, fault.kind is kinds.OVERFLOW, info(fault.node).phase == "backward"


def _finding(suspect: Suspect) -> Finding:
    step, ranges = suspect.path.step, suspect.path.ranges
    links: tuple[Link, ...] = ()
    faults, seen = suspect.faults, next(iter(suspect.seen), None)
    severity, expressions = _severity(suspect, seen), _by_expression(suspect)
    if seen is not None and not suspect.possible:  # the ranges assumed it away, or the run took another path
        fault, subject, cause = seen.fault, None, causes.seen_cause(seen.fault)
    elif (fault := expressions[0]).selection is not None:
        cause, link = causes.starved_cause(fault)
        subject, links = None, (link,) * ((link.file, link.line) != OpLine.of(fault)[:2])
    else:
        subject = causes.subject_of(fault, ranges)
        cause = causes.possible_cause(fault, subject)
    others = {other: causes.subject_of(other, ranges) for other in expressions[1:] if other.selection is None}
    needs_weights = _needs_weights(subject, step, seen)
    fixes = [advice(*each, needs_weights=needs_weights) for each in ((fault, subject), *others.items())]

    witness = None
    if seen is not None:
        words = seen.words or "the example fails here"
        words += f": {causes.seen_cause(seen.fault)}" if suspect.possible else ""
        words += "; declare ranges= to say whether your data can be like that" if severity != "error" else ""
        witness = seen.witness(words)
    return _describe(
        fault,
        severity,
        cause,
        fix="; and ".join(dict.fromkeys(fixes)) + promise_for(fault),
        modules=_modules(faults),
        chain=links or causes.chain(fault, subject, step, ranges),
        also=tuple(_other_hazard(*pair) for pair in others.items()),
        reaches=causes.reach(sink.key for each in suspect.possible or faults for sink in each.reaches),
        witness=witness,
    )


def _by_expression(suspect: Suspect) -> list[Fault]:
    """Give one fault for each expression of the line. Among equals, the one that was seen comes first."""
    shown = [info(evidence.fault.node).site.frame for evidence in suspect.seen[:1]]
    firsts: dict[object, Fault] = {}
    for fault in sorted(suspect.possible, key=lambda fault: (rank(fault), info(fault.node).site.frame not in shown)):
        firsts.setdefault(info(fault.node).site.frame, fault)
    return list(firsts.values())


def _other_hazard(fault: Fault, subject: Value | None) -> Link:
    site = info(fault.node).site
    return Link(stack=site.stack, module=site.module, text=causes.possible_cause(fault, subject))


def _needs_weights(subject: Value | None, step: Step, seen: Evidence | None) -> bool:
    """A sample is to blame if the op has failed with the weights as they are, or if no weight reaches the operand."""
    if seen is not None:
        return bool(seen.program.state)
    behind = ancestors([subject.node]) if subject is not None and subject.node is not None else []
    return any(source.role == "weight" for source in filter(None, map(step.sources.get, behind)))


def _severity(suspect: Suspect, seen: Evidence | None) -> Severity:
    """A witness makes an error, unless it shows mere magnitude at inputs that the user has not vouched for."""
    if seen is None:
        return "error" if suspect.possible[0].kind is kinds.ARRIVED else "warning"
    is_magnitude = seen.fault.kind.magnitude or (seen.fault.sighting is not None and seen.fault.sighting.growth > 0)
    if seen.vouched or not is_magnitude:
        return "error"
    return "warning" if suspect.possible else "note"


def _modules(faults: Iterable[Fault]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(info(fault.node).site.module for fault in faults))


def _describe(fault: Fault, severity: Severity, cause: str, fix: str = "", **details: Any) -> Finding:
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
        fix=fix or advice(fault),
        **details,
    )


def _conflicts(conflicts: Sequence[Conflict]) -> Iterator[Finding]:
    unique = {(OpLine.at(conflict.writer), OpLine.at(conflict.reader)): conflict for conflict in conflicts}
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
        busiest, _ = Counter(OpLine.of(fault) for fault in faults).most_common(1)[0]
        first = next(fault for fault in faults if OpLine.of(fault) == busiest)
        cause = (
            f"where the variance is 0, a norm layer multiplies the gradient by 1/sqrt(eps); "
            f"{len(path)} in a row can multiply it by 1e{sum(gain for _, gain in path):.0f}"
        )
        yield _describe(first, "note", cause, modules=_modules([first, *faults]))


def _half_precision_note(ranges: Ranges, reported: Container[Hashable]) -> Iterator[Finding]:
    if nodes := [node for node in ranges.half_overflows if OpLine.at(info(node)) not in reported]:
        cause = "at the assumed bounds this float16 result could pass 65504"
        cause += f", and so could {len(nodes) - 1} later ones" if len(nodes) > 1 else ""
        yield _describe(Fault(nodes[0], kinds.OVERFLOW), "note", cause)


def collect_unchecked(paths: Iterable[Path], settled: Iterable[Unchecked] = ()) -> list[Unchecked]:
    places = {key_of(place): place for path in paths for place in unchecked_in(path.step, path.ranges)}
    gone = set(map(key_of, settled))
    return [place for key, place in places.items() if key not in gone]


def key_of(place: Unchecked) -> Hashable:
    return place.file, place.line, place.op


def unchecked_in(step: Step, ranges: Ranges) -> list[Unchecked]:
    def at(place: Info, op: str, reason: Any) -> Unchecked:
        return Unchecked(stack=place.site.stack, module=place.site.module, op=op, reason=reason)

    places = [at(info(node), short_name(node.target), "no rule") for node in ranges.without_rule]
    for node, place in step.reads:
        value = ranges.values[node]
        if value.constant is None and value.range.only is None and value.numel:
            places.append(place)
    for node in step.graph.nodes:
        is_check = node.op == "call_function" and qualified_name(node.target) == "aten::_is_all_true"
        if is_check and has_undecided_test(ranges.values[node.args[0]]):
            places.append(at(info(node), short_name(node.target), "argument check"))
    return places
