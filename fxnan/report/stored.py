"""Reports as JSON, and back. schema.json describes the format."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fxnan._util.files import short_path
from fxnan.findings import SEVERITIES, Band, Event, Finding, Frame, Hop, Link, Site, StoredFrame, Unchecked, Witness
from fxnan.kinds.kind import KINDS
from fxnan.report.results import Contents, Result

FORMAT, VERSION = "fxnan-report", 1
_FIELDS: dict[type[Site], tuple[str, ...]] = {
    Finding: ("severity", "kind", "phase", "op", "cause", "fix", "reaches", "search", "safe_if", "edit"),
    Unchecked: ("op", "reason"),
    Link: ("text",),
    Hop: ("role", "text", "range"),
}

Json = Mapping[str, Any]


def to_json(results: Sequence[Result], root: Path, stale: Sequence[Json] = ()) -> str:
    """Paths are relative to `root`."""
    targets = [{"target": r.target, "error": r.error or None, "report": _report(r, root)} for r in results]
    document = {"format": FORMAT, "version": VERSION, "targets": targets, "stale": stale}
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _report(result: Result, root: Path) -> Json | None:
    def finding(each: Finding) -> Json:
        return _site(each, root) | {
            "silenced": result.silenced.get(each),
            "modules": each.modules,
            "witness": each.witness and {"description": each.witness.description, "seed": each.witness.seed},
            "chain": [_site(link, root) for link in each.chain],
            **({"also": [_site(link, root) for link in each.also]} if each.also else {}),
            "path": [_site(hop, root) for hop in each.path],
        }

    if (report := result.report) is None:
        return None
    return {
        "subject": report.subject,
        "findings": [finding(each) for each in report.findings],
        "unchecked": [_site(each, root) | {"silenced": result.silenced.get(each)} for each in report.unchecked],
        "assumptions": report.assumptions,
        "diff": report._diff,
        "bands": [asdict(band) for band in report._bands],
    }


def _site(site: Site, root: Path) -> dict[str, Any]:
    """`file` and `line` follow from the stack, and are there for other readers."""
    own = {name: getattr(site, name) for name in _FIELDS[type(site)]}
    place = {"file": site.file and short_path(site.file, root), "line": site.line, "module": site.module}
    return own | place | {"stack": [_frame(frame, root) for frame in site.stack]}


def _frame(frame: Frame, root: Path) -> Json:
    return {
        "file": short_path(frame.file, root),
        "line": frame.line,
        "function": frame.function,
        "span": frame.span,
        "text": frame.text,
        "owner": "torch" if frame.in_torch else "library" if frame.in_library else "user",
    }


def contents_from_json(data: Json) -> Contents:
    """Raises KeyError, TypeError or ValueError if the data is damaged."""
    return Contents(
        subject=data["subject"],
        findings=[_finding_from(each) for each in data["findings"]],
        unchecked=[_site_from(Unchecked, each) for each in data["unchecked"]],
        assumptions=list(data["assumptions"]),
        _diff=data["diff"],
        _bands=tuple(Band(**{**band, "dtypes": tuple(band["dtypes"])}) for band in data["bands"]),
    )


def _finding_from(data: Json) -> Any:
    if data["kind"] not in KINDS or data["severity"] not in SEVERITIES:
        raise ValueError(f"{data['severity']}[{data['kind']}] is not known to this release")
    return _site_from(
        Finding,
        data,
        modules=tuple(data["modules"]),
        witness=data["witness"] and Witness(**data["witness"], args=(), kwargs={}, target=None),
        chain=tuple(_site_from(Link, each) for each in data["chain"]),
        also=tuple(_site_from(Link, each) for each in data.get("also", ())),
        path=tuple(_site_from(Hop, each) for each in data["path"]),
    )


def _site_from(kind: type[Site], data: Json, **nested: Any) -> Any:
    stack = tuple(
        StoredFrame(f["file"], f["line"], f["function"], f["span"] and tuple(f["span"]), f["text"], f["owner"])
        for f in data["stack"]
    )
    return kind(stack=stack, module=data["module"], **{name: data[name] for name in _FIELDS[kind]}, **nested)


def event_to_json(event: Event) -> dict[str, Any]:
    """`file` and `line` follow from the stack, and are there for other readers."""
    return {"file": event.file, "line": event.line, **as_json(event)}


def as_json(record: Any) -> dict[str, Any]:
    fields: dict[str, Any] = _plain(asdict(record))
    return fields


def _plain(value: Any) -> Any:
    """JSON has no Inf or NaN, so they are the strings that `float` reads."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
