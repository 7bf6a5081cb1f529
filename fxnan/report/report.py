"""The object that `analyze` returns, and how to read one back."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from fxnan._util.files import read_document
from fxnan.errors import FxnanError, InputError
from fxnan.findings import Finding
from fxnan.report.html import to_html
from fxnan.report.results import Contents, Result
from fxnan.report.stored import FORMAT, VERSION, contents_from_json, to_json


class FollowUp(Protocol):
    """The work on a report that needs the model, and is done only if it is asked for."""

    def diff(self) -> str: ...

    def write_test(self, path: Path, findings: list[Finding], build: Callable[[], Any] | None) -> None: ...


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Contents):
    """What one analysis found. `print` it."""

    _follow_up: FollowUp | None = field(default=None, compare=False)

    @property
    def ok(self) -> bool:
        """True if there is no error, no warning, and no op without a rule."""
        return all(finding.severity == "note" for finding in self.findings) and all(
            place.reason != "no rule" for place in self.unchecked
        )

    def diff(self) -> str:
        """The checked edits as a unified diff, for `patch -p0` in the working directory. It writes no file.

        Unless `confirm=True` has checked them all, the first call does, which runs and analyses the model again.
        """
        if self._diff is None:
            object.__setattr__(self, "_diff", self._with_model().diff())
        return self._diff or ""

    def write_test(
        self, path: str | os.PathLike[str], *, finding: Finding | None = None, build: Callable[[], Any] | None = None
    ) -> Path:
        """Write a pytest file with one test for each witness. A test fails until its fault is mended.

        Args:
            path: The `.py` file. Data that is too large for it goes beside it, with the suffix `.pt`.
            finding: Write only this one's witness.
            build: A class or function that makes the model from no arguments. Give it if the fix may be in `__init__`.

        Raises:
            InputError: There is no witness, or a test could not import the model or the loss.
        """
        chosen = self.findings if finding is None else [finding]
        if not (proved := [each for each in chosen if each.witness is not None]):
            raise InputError("there is no witness to write; analyze(..., confirm=True) searches for one")
        self._with_model().write_test(Path(path), proved, build)
        return Path(path)

    def to_json(self) -> str:
        """The text that `load_report` reads, with paths relative to the working directory."""
        return to_json([Result("", self)], Path.cwd())

    def to_html(self) -> str:
        """One page that needs no other file."""
        return to_html([Result("", self)])

    def _with_model(self) -> FollowUp:
        if self._follow_up is None:
            raise FxnanError("this is a stored copy of a report, without its model; run the analysis again")
        return self._follow_up

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_follow_up": None}

    def __repr__(self) -> str:
        return Result("", self).text()

    def _repr_html_(self) -> str:
        return to_html([Result("", self)], is_fragment=True)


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
