"""The report of `fxnan inspect`, as text, JSON or HTML."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from fxnan._util.files import write_atomically
from fxnan.report.html import render
from fxnan.report.text import counted, plain

FORMAT, VERSION = "fxnan-inspection", 1
_SHOWN = 5  # tensors of a checkpoint


class Oddity(NamedTuple):
    tensor: str
    words: str
    growth: float
    is_spoiled: bool


class Inspected(NamedTuple):
    path: str
    step: int | None
    tensors: int
    error: str
    oddities: Sequence[Oddity]
    """The worst comes first."""

    @property
    def state(self) -> str:
        is_spoiled = any(odd.is_spoiled for odd in self.oddities)
        return "spoiled" if is_spoiled else "unreadable" if self.error else "healthy"

    @property
    def remark(self) -> str:
        more = f", and {len(self.oddities) - 1} more" if len(self.oddities) > 1 else ""
        return self.error or next((f"`{odd.tensor}` {odd.words}{more}" for odd in self.oddities), "")


class Inspection(NamedTuple):
    checkpoints: Sequence[Inspected]
    """They are in the order of their steps."""

    @property
    def last_healthy(self) -> str | None:
        return next((one.path for one in reversed(self.checkpoints) if one.state == "healthy"), None)

    def with_state(self, state: str) -> list[Inspected]:
        return [one for one in self.checkpoints if one.state == state]

    @property
    def verdict(self) -> str:
        return (
            f"the last healthy checkpoint is {self.last_healthy}" if self.last_healthy else "no checkpoint is healthy"
        )

    @property
    def firsts(self) -> list[tuple[str, list[str]]]:
        """Say what grew first and what went bad first, in a run that has been spoiled."""
        found = []
        for first in self.with_state("spoiled")[:1]:
            grown = next(one for one in self.checkpoints if one.oddities)
            found += [(f"first to grow, in {grown.path}", grown.oddities)] if grown is not first else []
            found.append((f"first to go bad, in {first.path}", [odd for odd in first.oddities if odd.is_spoiled]))
        return [(title, _lines(oddities)) for title, oddities in found]

    def to_text(self) -> str:
        rows = [
            [plain(str(cell)) for cell in (_step(one), one.state, one.path, one.remark)] for one in self.checkpoints
        ]
        lines = [tabulate(rows, ["step", "state", "checkpoint", ""], disable_numparse=True), ""]
        for title, tensors in self.firsts:
            lines += [plain(f"{title}:"), *(plain(f"  {line}") for line in tensors)]
        return "\n".join([*lines, plain(f"fxnan: {self.verdict}")])

    def to_json(self) -> str:
        def entry(one: Inspected) -> dict[str, object]:
            own = {"path": one.path, "step": one.step, "state": one.state, "error": one.error or None}
            return own | {
                kind: {odd.tensor: odd.words for odd in one.oddities if odd.is_spoiled == is_spoiled}
                for kind, is_spoiled in (("spoiled", True), ("grown", False))
            }

        document = {"format": FORMAT, "version": VERSION, "last_healthy": self.last_healthy}
        return json.dumps(document | {"checkpoints": list(map(entry, self.checkpoints))}, indent=2) + "\n"

    def write(self, path: Path) -> None:
        is_json = path.suffix.lower() == ".json"
        text = self.to_json() if is_json else render("checkpoints.html", is_fragment=False, inspection=self)
        write_atomically(path, text.encode())


def _step(one: Inspected) -> str:
    return "" if one.step is None else str(one.step)


def _lines(oddities: Sequence[Oddity]) -> list[str]:
    more = [f"and {counted(len(oddities) - _SHOWN, 'more tensor')}"] if len(oddities) > _SHOWN else []
    return [*(f"`{odd.tensor}` {odd.words}" for odd in oddities[:_SHOWN]), *more]
