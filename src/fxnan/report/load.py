"""`load_report`: read a report back from JSON."""

import os
from pathlib import Path

from fxnan.documents import read_document
from fxnan.errors import InputError
from fxnan.report.report import Report
from fxnan.report.stored import FORMAT, VERSION, contents_from_json


def load_report(path: str | os.PathLike[str], *, target: str | None = None) -> Report:
    """Read what `fxnan audit --format json` or `report.to_json()` wrote. It runs no code, and reads no other file.

    The report has every finding, silenced or not. Its witnesses have their descriptions, and no tensors.

    Args:
        path: The JSON file.
        target: Which target's report to read, if the file has several.

    Raises:
        InputError: The file is no report, is damaged or too new, or has no report for the target.
    """
    with read_document(Path(path), FORMAT, VERSION) as document:
        entries = {each["target"]: each for each in document["targets"]}
        name = next(iter(entries)) if target is None and len(entries) == 1 else target
        if name not in entries:
            raise InputError(f"target must be one of those in {path}: {', '.join(map(repr, entries))}; not {target!r}")
        if entries[name]["report"] is None:
            raise InputError(f"{name} could not be analysed: {entries[name]['error']}")
        return Report(**vars(contents_from_json(entries[name]["report"])))
