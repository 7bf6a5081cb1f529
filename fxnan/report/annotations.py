"""An audit's results for code hosts: SARIF 2.1.0, and the workflow commands of GitHub Actions."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fxnan._util.files import short_path
from fxnan._util.release import version
from fxnan.findings import Finding, Frame, Problem
from fxnan.kinds.kind import KINDS, Kind
from fxnan.report.results import Result
from fxnan.report.text import plain

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_A_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_A_PROPERTY = _IN_A_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def to_sarif(results: Sequence[Result], root: Path) -> str:
    """What is silenced is left out, since code hosts show a suppressed result like any other."""
    problems = [(result, problem) for result in results for problem in result.problems]
    names = sorted({problem.kind for _, problem in problems})
    driver = {"name": "fxnan", "version": version(), "rules": [_rule(KINDS[name]) for name in names]}
    errors = [{"level": "error", "message": _sarif_text(_failure(each))} for each in results if each.report is None]
    run = {
        "tool": {"driver": driver},
        "invocations": [{"executionSuccessful": not errors, "toolExecutionNotifications": errors}],
        "columnKind": "unicodeCodePoints",
        "results": [_sarif_result(*each, root) for each in problems],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def to_github(results: Sequence[Result], root: Path) -> str:
    lines = []
    for result in results:
        if result.report is None:
            lines.append(_command("error", "fxnan", _failure(result), result.home, root))
        for problem in result.problems:
            frame, title = _anchor(result, problem, root), f"fxnan {problem.kind}"
            lines.append(_command(_COMMANDS[problem.severity], title, _message(result, problem, root), frame, root))
    return "".join(lines)


def _anchor(result: Result, problem: Problem, root: Path) -> Frame | None:
    """A code host shows only lines of the repository: the guilty one, the call that leads to it, or the target's."""
    frames = [frame for frame in (*reversed(problem.stack), result.home) if frame and not frame.in_library]
    return next((frame for frame in frames if Path(frame.file).is_relative_to(root)), problem.frame)


def _message(result: Result, problem: Problem, root: Path) -> str:
    lines = [f"{KINDS[problem.kind].title}: {problem.cause}"]
    if problem.frame is not None and problem.frame != _anchor(result, problem, root):
        lines.append(f"at {short_path(problem.frame.file, root)}:{problem.line}: {problem.frame.source}")
    if isinstance(problem, Finding):
        lines += [f"also on this line: {link.text}" for link in problem.also]
        lines += [f"seen: {problem.witness.description}"] if problem.witness else []
        lines += [f"fix: {problem.fix}", *[f"safe if {problem.safe_if}"] * bool(problem.safe_if)]
    lines.append(f"target: {result.target}" + f", module {problem.module}" * bool(problem.module))
    return "\n".join(map(plain, lines))


def _failure(result: Result) -> str:
    return "\n".join(map(plain, f"{result.target} could not be analysed: {result.error}".split("\n")))


def _command(name: str, title: str, message: str, frame: Frame | None, root: Path) -> str:
    def properties() -> Iterator[tuple[str, object]]:
        if frame is not None:
            yield from (("file", plain(short_path(frame.file, root))), ("line", frame.line))
            if frame.columns:
                yield from (("col", frame.columns[0] + 1), ("endColumn", frame.columns[1] + 1))
        yield "title", title

    listed = ",".join(f"{key}={str(value).translate(_IN_A_PROPERTY)}" for key, value in properties())
    return f"::{name} {listed}::{message.translate(_IN_A_MESSAGE)}\n"


def _rule(kind: Kind) -> dict[str, Any]:
    advice = f"For example: {kind.example[0]}\nFix: {kind.general_fix}"
    return {"id": kind.name, "shortDescription": _sarif_text(kind.title), "help": _sarif_text(advice)}


def _sarif_result(result: Result, problem: Problem, root: Path) -> dict[str, Any]:
    frame = _anchor(result, problem, root)
    return {
        "ruleId": problem.kind,
        "level": problem.severity,
        "message": _sarif_text(_message(result, problem, root)),
        "locations": [] if frame is None else [{"physicalLocation": _location(frame, root)}],
        "properties": {"target": result.target},
    }


def _location(frame: Frame, root: Path) -> dict[str, Any]:
    path = short_path(frame.file, root)
    region: dict[str, Any] = {"startLine": frame.line}
    if frame.columns:
        region |= {"startColumn": frame.columns[0] + 1, "endColumn": frame.columns[1] + 1}
    uri = Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path))
    return {"artifactLocation": {"uri": uri}, "region": region}


def _sarif_text(text: str) -> dict[str, str]:
    """In SARIF `{0}` is a placeholder and `[text](address)` a link, even in plain text."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}
