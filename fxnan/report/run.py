"""The report of a whole run, as JSON or HTML."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fxnan._util.files import check_writable, write_atomically
from fxnan.errors import InputError
from fxnan.findings import Event, Forecast, Rewind
from fxnan.report.html import render
from fxnan.report.stored import as_json, event_to_json
from fxnan.report.text import counted

FORMAT, VERSION = "fxnan-run", 1


class Curve(NamedTuple):
    panel: str
    label: str
    points: Sequence[tuple[int, float]]
    """Each is a step and a finite value."""


@dataclass(frozen=True)
class RunReport:
    subject: str
    faults: Sequence[Event] = ()
    warnings: Sequence[Forecast] = ()
    steps: int = 0
    curves: Sequence[Curve] = ()
    notices: Sequence[str] = ()
    rewinds: Sequence[Rewind] = ()

    @property
    def verdict(self) -> str:
        parts = [counted(len(self.faults), "fault") if self.faults else "no fault"]
        counts = {"warning": len(self.warnings), "rewind": len(self.rewinds)}
        parts += [counted(count, noun) for noun, count in counts.items() if count]
        return f"{' and '.join(filter(None, [', '.join(parts[:-1]), parts[-1]]))} in {counted(self.steps, 'step')}"

    def to_json(self) -> str:
        document = {
            "format": FORMAT,
            "version": VERSION,
            "script": self.subject,
            "steps": self.steps,
            "faults": list(map(event_to_json, self.faults)),
            "warnings": list(map(as_json, self.warnings)),
            "rewinds": list(map(as_json, self.rewinds)),
            "notices": list(self.notices),
            "timeline": [each._asdict() for each in self.curves],
        }
        return json.dumps(document, allow_nan=False) + "\n"

    def to_html(self, *, is_fragment: bool = False) -> str:
        return render("run.html", is_fragment=is_fragment, run=self)

    def write(self, path: Path) -> None:
        write_atomically(path, (self.to_json() if path.suffix.lower() == ".json" else self.to_html()).encode())


def check_output(given: str | os.PathLike[str]) -> Path:
    """It is made absolute, since a script may change its directory."""
    if not isinstance(given, str | os.PathLike) or Path(given).suffix.lower() not in (".json", ".html", ".htm"):
        raise InputError(f"the report's file must end in .json or .html, and {str(given)!r} does not")
    check_writable(path := Path(given).expanduser().absolute())
    return path
