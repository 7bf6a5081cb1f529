"""Find the line that makes a PyTorch model go NaN, before training or the moment it happens."""

from fxnan.analysis import analyze
from fxnan.custom import register_rule
from fxnan.errors import FxnanError, GuardWarning, InputError, NonFiniteError, NonFiniteWarning
from fxnan.findings import Event, Finding
from fxnan.guarantees import Boxes, Labels, Mask, TokenIds
from fxnan.guard.backend import Guard, guarded
from fxnan.precision import headroom
from fxnan.report.headroom import Headroom
from fxnan.report.report import Report

__all__ = [
    "Boxes",
    "Event",
    "Finding",
    "FxnanError",
    "Guard",
    "GuardWarning",
    "Headroom",
    "InputError",
    "Labels",
    "Mask",
    "NonFiniteError",
    "NonFiniteWarning",
    "Report",
    "TokenIds",
    "analyze",
    "guarded",
    "headroom",
    "register_rule",
]
