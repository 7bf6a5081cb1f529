"""What to do about a fault: raise, warn or skip."""

import warnings
from collections.abc import Callable
from typing import Literal, Protocol

from fxnan.errors import InputError, NonFiniteError, NonFiniteWarning
from fxnan.findings import Event
from fxnan.graph.sites import caller
from fxnan.report.text import render_event

Action = Literal["warn", "skip", "raise"]
ACTIONS: tuple[Action, ...] = ("warn", "skip", "raise")
"""From the mildest to the strictest."""
OnFault = Action | Callable[[Event], Action]


class Policy(Protocol):
    on_fault: OnFault
    max_skips: int


def check_policy(policy: Policy) -> None:
    if not callable(policy.on_fault) and policy.on_fault not in ACTIONS:
        raise InputError(f"on_fault must be 'raise', 'warn', 'skip' or a callable, not {policy.on_fault!r}")
    if isinstance(policy.max_skips, bool) or not isinstance(policy.max_skips, int) or policy.max_skips < 1:
        raise InputError(f"max_skips must be a whole number of at least 1, not {policy.max_skips!r}")


def choose(policy: Policy, event: Event) -> Action:
    action = policy.on_fault(event) if callable(policy.on_fault) else policy.on_fault
    if action not in ACTIONS:
        error = InputError(f"on_fault must return 'raise', 'warn' or 'skip', not {action!r}")
        raise error from NonFiniteError(render_event(event), event)
    return action


def announce(event: Event, action: Action, policy: Policy, skipped: int) -> None:
    """`skipped` counts the steps in a row that have been skipped, this one included; 0 outside training."""
    if action == "raise":
        raise NonFiniteError(render_event(event), event)
    if action == "skip" and "weights" in event.spoiled:
        raise NonFiniteError(render_event(event, outcome="skipping cannot mend a weight: load a checkpoint"), event)
    if action == "skip" and skipped > policy.max_skips:
        outcome = f"the {skipped - 1} steps before this one were skipped too (max_skips={policy.max_skips})"
        raise NonFiniteError(render_event(event, outcome=outcome), event)
    outcome = "the step is skipped" if action == "skip" and skipped else ""
    # With no registry, Python shows a warning again although its text is the same.
    file, line = next(((frame.file, frame.line) for frame in caller()), ("fxnan", 0))
    warnings.warn_explicit(NonFiniteWarning(render_event(event, "warning", outcome), event), None, file, line)
