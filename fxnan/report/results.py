"""What every format prints: the reports of some targets, and what the user has accepted of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fxnan.findings import SEVERITIES, Band, Finding, Frame, Problem, Severity, Unchecked
from fxnan.report.text import located, plain, render_report, verdict

Silencer = Literal["baseline", "comment", "config"]
_HIDDEN: dict[Silencer, str] = {"baseline": "in the baseline", "comment": "ignored", "config": "ignored"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Contents:
    """The part of a report that is plain data."""

    findings: list[Finding]
    """Errors first, then warnings, then notes."""
    assumptions: list[str]
    unchecked: list[Unchecked]
    subject: str
    """What was analysed, in words."""
    _bands: tuple[Band, ...] = field(default=(), compare=False)
    _diff: str | None = field(default="", compare=False)
    """None while there are edits left to check."""


@dataclass(frozen=True)
class Result:
    """One target's report, or the error that took its place."""

    target: str
    report: Contents | None = None
    error: str = ""
    home: Frame | None = None
    """The line that defines the target."""
    silenced: Mapping[Problem, Silencer] = field(default_factory=dict)

    @property
    def problems(self) -> list[Problem]:
        """Those that are not silenced."""
        every: list[Problem] = [] if self.report is None else [*self.report.findings, *self.report.unchecked]
        return [each for each in every if each not in self.silenced]

    @property
    def findings(self) -> list[Finding]:
        return [each for each in self.problems if isinstance(each, Finding)]

    @property
    def unchecked(self) -> list[Unchecked]:
        return [each for each in self.problems if isinstance(each, Unchecked)]

    @property
    def unproved_ops(self) -> list[str]:
        """A line for each op without a rule, which a test that passes must still show."""
        return [plain(f"{located(each)}: {each.cause}") for each in self.unchecked if each.reason == "no rule"]

    @property
    def verdict(self) -> str:
        return "could not be analysed" if self.report is None else verdict(self.findings, self.unchecked, self._hidden)

    def failing(self, level: Severity) -> list[Problem]:
        return [each for each in self.problems if SEVERITIES.index(each.severity) <= SEVERITIES.index(level)]

    def text(self, diff_hint: str = "report.diff()") -> str:
        assert self.report is not None
        subject = ": ".join(filter(None, (self.target, self.report.subject)))
        parts = self.findings, self.report.assumptions, self.unchecked, self._hidden
        return render_report(subject, *parts, diff_hint=diff_hint)

    @property
    def _hidden(self) -> Sequence[str]:
        counts = Counter(_HIDDEN[each] for each in self.silenced.values())
        return [f"{count} {words}" for words, count in sorted(counts.items())]
