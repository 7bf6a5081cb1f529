"""A finished audit: its exit code, and its text in each format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fxnan.audit.baseline import BaselineEntry
from fxnan.findings import Severity
from fxnan.report.annotations import to_github, to_sarif
from fxnan.report.html import to_html
from fxnan.report.results import Result
from fxnan.report.stored import to_json
from fxnan.report.text import counted, plain

CLEAN, FAILED, BROKEN = 0, 1, 2


@dataclass(frozen=True)
class Audit:
    results: Sequence[Result]
    stale: Sequence[BaselineEntry]
    level: Severity
    root: Path
    """Of the repository."""

    @property
    def status(self) -> int:
        if any(result.report is None for result in self.results):
            return BROKEN
        return FAILED if any(result.failing(self.level) for result in self.results) else CLEAN

    @property
    def summary(self) -> str:
        """The stale entries, and a last line that counts everything that was not proved safe."""
        failing = sum(len(result.failing(self.level)) for result in self.results)
        broken = sum(result.report is None for result in self.results)
        counts = {
            "below that": sum(len(set(result.findings) - set(result.failing(self.level))) for result in self.results),
            "silenced": sum(len(result.silenced) for result in self.results),
        }
        unchecked = sum(len(result.report.unchecked) for result in self.results if result.report)
        parts = [counted(len(self.results), "target"), f"{counted(failing, 'finding')} at or above {self.level}"]
        parts += [f"{count} {words}" for words, count in counts.items() if count]
        parts += [f"{counted(unchecked, 'place')} unchecked"] * bool(unchecked)
        parts += [f"{counted(broken, 'target')} not analysed"] * bool(broken)
        stale = ["stale in the baseline (--update-baseline drops them):", *(f"  - {each}" for each in self.stale), ""]
        word = {CLEAN: "passed", FAILED: "failed", BROKEN: "is incomplete"}[self.status]
        return "\n".join(map(plain, [*(stale if self.stale else ()), f"audit {word}: {', '.join(parts)}"]))


def result_text(result: Result) -> str:
    if result.report is not None:
        return result.text(diff_hint="--diff")
    return "\n".join(map(plain, f"fxnan: {result.target}: {result.verdict}: {result.error}".split("\n")))


FORMATS: dict[str, Callable[[Audit], str]] = {
    "text": lambda verdict: "\n\n".join([*map(result_text, verdict.results), verdict.summary]) + "\n",
    "json": lambda verdict: to_json(verdict.results, verdict.root, [each._asdict() for each in verdict.stale]),
    "sarif": lambda verdict: to_sarif(verdict.results, verdict.root),
    "github": lambda verdict: to_github(verdict.results, verdict.root),
    "html": lambda verdict: to_html(verdict.results, [*map(str, verdict.stale)]),
}
