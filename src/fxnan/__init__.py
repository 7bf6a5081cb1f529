"""Find the line that makes a PyTorch model go NaN, before training or the moment it happens."""

from fxnan.analysis import analyze
from fxnan.errors import FxnanError, GuardWarning, InputError, NonFiniteError
from fxnan.findings import Event, Finding
from fxnan.guard.backend import Guard, guarded
from fxnan.report.report import Report

__all__ = [
    "Event",
    "Finding",
    "FxnanError",
    "Guard",
    "GuardWarning",
    "InputError",
    "NonFiniteError",
    "Report",
    "analyze",
    "guarded",
]
