"""The object that `analyze` returns."""

from dataclasses import dataclass

from fxnan.findings import Finding, Unchecked
from fxnan.report.text import render_report


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What one analysis found. `print` it."""

    findings: list[Finding]
    """Errors first, then warnings, then notes."""
    assumptions: list[str]
    unchecked: list[Unchecked]
    subject: str
    """What was analysed, in words."""

    @property
    def ok(self) -> bool:
        """True if there is no error, no warning, and no op without a rule."""
        return all(finding.severity == "note" for finding in self.findings) and all(
            place.reason != "no rule" for place in self.unchecked
        )

    def __repr__(self) -> str:
        return render_report(self.subject, self.findings, self.assumptions, self.unchecked)
