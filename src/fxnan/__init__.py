"""Find the line that makes a PyTorch model go NaN, before training or the moment it happens."""

from fxnan.analysis import analyze
from fxnan.audit.asserting import assert_safe
from fxnan.capture.load import Capture, load_capture
from fxnan.custom import register_rule
from fxnan.errors import FxnanError, GuardWarning, InputError, NonFiniteError, NonFiniteWarning
from fxnan.findings import Event, Finding
from fxnan.guarantees import Boxes, Labels, Mask, TokenIds
from fxnan.guard.backend import Guard, guarded
from fxnan.precision import headroom
from fxnan.report.headroom import Headroom
from fxnan.report.load import load_report
from fxnan.report.report import Report
from fxnan.watching.watch import watch

__all__ = [
    "Boxes",
    "Capture",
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
    "assert_safe",
    "guarded",
    "headroom",
    "load_capture",
    "load_report",
    "register_rule",
    "watch",
]
