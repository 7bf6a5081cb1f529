"""Reports and events as compiler diagnostics."""

import math
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tabulate import tabulate

from fxnan._util.files import short_path
from fxnan.findings import SEVERITIES, Attempt, Diagnosis, Event, Finding, Forecast, Frame, Rewind, Site, Unchecked
from fxnan.kinds import INPLACE_WRITE
from fxnan.kinds.kind import KINDS

_MOST_SAMPLES = 8
PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the optimizer's update"}


def render_report(
    subject: str,
    findings: Sequence[Finding],
    assumptions: Sequence[str],
    unchecked: Sequence[Unchecked],
    hidden: Sequence[str] = (),
    *,
    diff_hint: str = "report.diff()",
) -> str:
    """`hidden` counts what an audit leaves out, as in "2 in the baseline"."""
    blocks = [[f"fxnan: {subject}: {verdict(findings, unchecked, hidden)}"]]
    if findings:
        rows = [
            [plain(cell) for cell in (f.severity, f.kind, f.phase, f.op, where(f.frame), modules_of(f, 1))]
            for f in findings
        ]
        headers = ["severity", "kind", "pass", "op", "line", "module"]
        blocks.append(tabulate(rows, headers, disable_numparse=True).split("\n"))
    blocks += (_finding(each, diff_hint) for each in findings)
    blocks.append(["assumptions:", *(f"  - {line}" for line in assumptions)])
    if unchecked:
        blocks.append(["unchecked:", *(f"  - {located(p)}: {p.cause}" for p in unchecked)])
    return "\n\n".join("\n".join(map(plain, block)) for block in blocks)


def render_event(event: Event, severity: str = "error", *outcomes: str) -> str:
    headline = ", ".join(filter(None, [_headline(severity, event), moment_of(event)]))
    lines = [headline, *_source(event, event.module), f"  {event.cause}", *_chain(event)]
    if event.samples:
        lines.append(f"  samples: {listed(event.samples)}")
    lines += [*_ending(event, event.diagnosis), *[f"  captured: {event.capture}"] * bool(event.capture)]
    return "\n".join(map(plain, [*lines, *(f"  {outcome}" for outcome in outcomes if outcome)]))


def moment_of(event: Event) -> str:
    parts = [(event.step, "at global step"), (event.micro_batch, "micro-batch"), (event.rank, "on rank")]
    return ", ".join(f"{words} {number}" for number, words in parts if number is not None)


def render_forecast(forecast: Forecast, severity: str = "warning", outcome: str = "") -> str:
    title = {"loss": "ruin", "clipping": "clipping"}.get(forecast.subject, "growth")
    lines = [f"{severity}[{title}]: at global step {forecast.step}, {forecast.text}"]
    if forecast.file is not None and forecast.line is not None:
        lines += _source(Site(stack=(Frame(forecast.file, forecast.line, ""),)), "")
    if forecast.diagnosis is not None:
        lines += [*_diagnosis(forecast.diagnosis), *_advice(forecast.fix, forecast.diagnosis)]
    return "\n".join(map(plain, [*lines, *([f"  {outcome}"] if outcome else [])]))


def render_rewind(rewind: Rewind) -> str:
    remedy = f", and goes on with {rewind.remedy}" if rewind.remedy else ""
    return f"the run is rewound from step {rewind.step} to step {rewind.to_step}{remedy}"


def outcome_of(attempt: Attempt) -> str:
    """Say what a remedy that has helped did."""
    if attempt.first_step is None or attempt.loss is None:
        return "With that, the failed step is finite"
    more = f" and {attempt.further_steps} more" if attempt.further_steps else ""
    steps = f"the same {counted(attempt.steps, 'step')}{more} end{'' if more or attempt.steps > 1 else 's'}"
    control = attempt.control_loss
    without = "" if control is None else ", not NaN" if math.isnan(control) else f", not {control:.3g}"
    return f"From step {attempt.first_step}, {steps} with a loss of {attempt.loss:.3g}{without}"


def is_tried(diagnosis: Diagnosis) -> bool:
    return bool(diagnosis.tried) and diagnosis.tried[0].helped


def other_attempts(diagnosis: Diagnosis) -> list[str]:
    others = diagnosis.tried[is_tried(diagnosis) :]
    lines = [f"{attempt.remedy} {'helped too' if attempt.helped else 'did not help'}" for attempt in others]
    return lines + ([f"nothing could be tried, because {diagnosis.untried}"] if diagnosis.untried else [])


def _advice(fix: str, diagnosis: Diagnosis | None) -> list[str]:
    if diagnosis is None:
        return [f"  fix: {fix}"]
    first = f"fix, tried: {fix}. {outcome_of(diagnosis.tried[0])}" if is_tried(diagnosis) else f"fix, untried: {fix}"
    return [f"  {first}", *(f"    {line}" for line in other_attempts(diagnosis))]


def verdict(findings: Sequence[Finding], unchecked: Sequence[Unchecked], hidden: Sequence[str] = ()) -> str:
    counts = Counter(finding.severity for finding in findings)
    parts = [counted(counts[severity], severity) for severity in SEVERITIES if counts[severity]]
    if not (counts["error"] or counts["warning"]):
        quiet = "no error or warning" if unchecked or findings else "safe under the assumptions below"
        parts.insert(0, "no new error or warning" if hidden else quiet)
    return ", ".join(parts + [counted(len(unchecked), "unchecked place")] * bool(unchecked) + [*hidden])


def listed(numbers: Sequence[object]) -> str:
    more = len(numbers) - _MOST_SAMPLES
    return ", ".join(map(str, numbers[:_MOST_SAMPLES])) + (f" and {more} more" if more > 0 else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _finding(finding: Finding, diff_hint: str) -> list[str]:
    lines = [_headline(finding.severity, finding), *_source(finding, modules_of(finding, 4)), f"  {finding.cause}"]
    lines += _chain(finding)
    if finding.witness is not None:
        lines.append(f"  seen: {finding.witness.description}")
    lines += [f"  not seen: {finding.search}"] * bool(finding.search)
    for link in finding.also:
        lines += [f"  also on this line: {link.text}", *(_quoted(link.frame, 4, underline=True) if link.frame else ())]
    lines += _ending(finding)
    if finding.edit:
        lines[-1:] = [
            f"  fix, checked ({diff_hint} has it):",
            *(f"    {line}" for line in changed_lines(finding.edit)),
        ]
    return lines + [f"  safe if {finding.safe_if}"] * bool(finding.safe_if)


def changed_lines(diff: str) -> list[str]:
    """The lines that a unified diff removes and adds, each after its sign, without their common indentation."""
    hunks = re.sub(r"^--- .*\n\+\+\+ .*\n(?=@@ )", "", diff, flags=re.MULTILINE)
    changed = [line.rstrip("\r") for line in hunks.split("\n") if line.startswith(("-", "+"))]
    bodies = textwrap.dedent("\n".join(line[1:] for line in changed)).split("\n")
    return [f"{line[0]} {body}" for line, body in zip(changed, bodies, strict=False)]


def _chain(fault: Finding | Event) -> list[str]:
    lines = []
    for link in fault.chain:
        if link.frame is None:
            lines.append(f"    from {link.text}")
        else:
            lead = "needed at" if fault.kind == INPLACE_WRITE.name else "from"
            lines += [f"    {lead} {located(link)}: {link.text}", *_quoted(link.frame, 6)]
    return lines


def _headline(severity: str, fault: Finding | Event) -> str:
    kind = KINDS[fault.kind]
    return f"{severity}[{kind.name}]: {kind.title}" + ("" if kind is INPLACE_WRITE else f", in {PHASES[fault.phase]}")


def _ending(fault: Finding | Event, diagnosis: Diagnosis | None = None) -> list[str]:
    reach = [f"  reaches: {fault.reaches}"] if fault.reaches else []
    return [*reach, *_diagnosis(diagnosis), *_advice(fault.fix, diagnosis)]


def _diagnosis(diagnosis: Diagnosis | None) -> list[str]:
    if diagnosis is None:
        return []
    lines = [f"  diagnosis[{diagnosis.cause}]: {diagnosis.summary}", *(f"    {each}" for each in diagnosis.evidence)]
    return lines + [f"    not {each}" for each in diagnosis.ruled_out]


def _source(site: Site, module: str) -> list[str]:
    """The guilty line. If that is a library's, the user's call too; and torch's own line, if the op is one of many."""
    frame = site.frame
    lines = [f"  {where(frame)}{f' in {module}' if module else ''}"]
    if frame is None:
        return lines
    lines += _quoted(frame, 4, underline=True)
    if site.stack[-1] is not frame and not site.stack[-1].source.startswith(("return torch.", "return F.")):
        lines += [f"  inside {where(site.stack[-1])}", *_quoted(site.stack[-1], 4)]
    if frame.in_library and (call := site.users_frame):
        lines += [f"  called from {where(call)}", *_quoted(call, 4)]
    return lines


def _quoted(frame: Frame, indent: int, *, underline: bool = False) -> list[str]:
    if not frame.source:
        return []
    lines = [" " * indent + frame.source]
    if underline and frame.columns and frame.span and frame.span[0] == frame.span[1]:
        start, end = (len(frame.text[:column].lstrip()) for column in frame.columns)
        lines.append(" " * (indent + start) + "^" * (end - start))
    return lines


def located(site: Site) -> str:
    return where(site.frame) + (f" in {site.module}" if site.module else "")


def where(frame: Frame | None) -> str:
    if frame is None:
        return "(unknown line)"
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if cell := shell and shell.compile.format_code_name(frame.file):
        return f"{' '.join(cell)}, line {frame.line}"
    return f"{short_path(frame.file, Path.cwd())}:{frame.line}"


def modules_of(finding: Finding, shown: int) -> str:
    names = module_names(finding.modules)
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more} more" if more > 0 else "")


def module_names(paths: Iterable[str]) -> list[str]:
    """`h.{0-11}.attn` for the same module in many blocks."""
    families: dict[str, list[list[str]]] = {}
    for path in filter(None, paths):
        parts = path.split(".")
        families.setdefault(".".join("#" if part.isdecimal() else part for part in parts), []).append(parts)
    return [name for members in families.values() for name in _family(members)]


def _family(members: list[list[str]]) -> list[str]:
    columns = [list(dict.fromkeys(column)) for column in zip(*members, strict=True)]
    varying = [i for i, column in enumerate(columns) if len(column) > 1]
    if len(varying) > 1:  # one family for each value of the innermost number
        last = varying[-1]
        return [name for part in columns[last] for name in _family([m for m in members if m[last] == part])]
    return [".".join(column[0] if len(column) == 1 else _runs(map(int, column)) for column in columns)]


def _runs(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"


def plain(text: str) -> str:
    """Names and source text are the user's, and must not steer a terminal or start a line of their own."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in text)
