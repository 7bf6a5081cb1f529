"""Give a fault its diagnosis: the cause of the lowest rank that holds, with what spoke against those before it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from fxnan import kinds
from fxnan._torch.interception import paused
from fxnan._torch.ops import outside_modes
from fxnan._util.progress import progress
from fxnan.errors import GuardWarning
from fxnan.findings import Attempt, Cause, Diagnosis, Event
from fxnan.graph.devices import is_out_of_memory
from fxnan.runtime.diagnosis.case import Case, Shown
from fxnan.runtime.diagnosis.causes import CAUSES
from fxnan.runtime.diagnosis.trial import Trial


def diagnosed(event: Event, trial: Trial, weights: Sequence[torch.Tensor] = ()) -> Event:
    """`weights` are those that the step trains. It never raises, since the fault must be reported all the same."""
    if event.diagnosis is not None or event.kind == kinds.INPLACE_WRITE.name:
        return event
    trial.journal.stretch.is_spoiled = True
    try:
        with paused(), outside_modes():
            return _concluded(Case(event, trial, weights))
    except Exception as error:
        if not is_out_of_memory(error):
            warnings.warn(f"fxnan could not diagnose a fault: {error!r}", GuardWarning, stacklevel=1)
        words = "the experiments ran out of memory" if is_out_of_memory(error) else "the experiments failed"
        return replace(event, diagnosis=Diagnosis(cause="unknown", summary=words))


def _concluded(case: Case) -> Event:
    """The causes of a higher rank cannot change the outcome, so their experiments are not run."""
    evidence: list[str] = []
    reasons: dict[Cause, str] = {}
    with progress("diagnosing a fault", len(CAUSES)) as show:
        for count, (_, (cause, test)) in enumerate(sorted(CAUSES.items())):
            show(count, "")
            evidence += (verdict := test(case)).evidence
            if isinstance(verdict, Shown):
                break
            if verdict.reason:
                reasons[cause] = verdict.reason
    assert isinstance(verdict, Shown), "the cause `unknown` always holds"
    reasons, fix = reasons | dict(verdict.rules_out), verdict.fix or case.event.fix
    diagnosis = Diagnosis(
        cause=cause,
        summary=verdict.summary,
        evidence=tuple(dict.fromkeys(evidence)),
        ruled_out=tuple(f"{other}: {reason}" for other, reason in reasons.items() if reason and other != cause),
        tried=(Attempt(remedy=fix, helped=True),) if verdict.is_tried else (),
        **verdict.details,
    )
    return replace(case.event, diagnosis=diagnosis, fix=fix, **verdict.place)
