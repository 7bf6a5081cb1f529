"""Find the line that makes a PyTorch model go NaN, before training or the moment it happens.

Each name is imported at its first use, so importing the package loads no torch and changes nothing in it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxnan.analysis.custom import register_rule as register_rule
    from fxnan.analysis.headroom import headroom as headroom
    from fxnan.analysis.pipeline import analyze as analyze
    from fxnan.audit.asserting import assert_safe as assert_safe
    from fxnan.errors import (
        FxnanError as FxnanError,
        GrowthWarning as GrowthWarning,
        GuardWarning as GuardWarning,
        InputError as InputError,
        NonFiniteError as NonFiniteError,
        NonFiniteWarning as NonFiniteWarning,
    )
    from fxnan.findings import Event as Event, Finding as Finding
    from fxnan.guarantees import Boxes as Boxes, Labels as Labels, Mask as Mask, TokenIds as TokenIds
    from fxnan.report.headroom import Headroom as Headroom
    from fxnan.report.report import Report as Report, load_report as load_report
    from fxnan.runtime.compiled.backend import Guard as Guard
    from fxnan.runtime.monitor.run import run as run
    from fxnan.runtime.monitor.watch import watch as watch
    from fxnan.runtime.respond.capture.load import Capture as Capture, load_capture as load_capture

    guarded: Guard
    """The backend with its defaults, which `backend="fxnan"` also names."""

_HOMES = {
    "analysis.custom": ["register_rule"],
    "analysis.headroom": ["headroom"],
    "analysis.pipeline": ["analyze"],
    "audit.asserting": ["assert_safe"],
    "errors": ["FxnanError", "GrowthWarning", "GuardWarning", "InputError", "NonFiniteError", "NonFiniteWarning"],
    "findings": ["Event", "Finding"],
    "guarantees": ["Boxes", "Labels", "Mask", "TokenIds"],
    "report.headroom": ["Headroom"],
    "report.report": ["Report", "load_report"],
    "runtime.respond.capture.load": ["Capture", "load_capture"],
    "runtime.compiled.backend": ["Guard", "guarded"],
    "runtime.monitor.watch": ["watch"],
    "runtime.monitor.run": ["run"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    if (home := next((home for home, names in _HOMES.items() if name in names), None)) is None:
        raise AttributeError(f"module 'fxnan' has no attribute {name!r}")
    module = importlib.import_module(f"fxnan.{home}")
    return globals().setdefault(name, module.Guard() if name == "guarded" else getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
