"""Find an edit of the guilty line under which the failed step is finite, and check it as `analyze` does."""

from dataclasses import replace

from fxnan.errors import INTERNAL_ERRORS
from fxnan.findings import Attempt, Event
from fxnan.graph.sites import caller_among
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.state.checkpoint import size_of

_LARGEST_MODEL = 2**28  # bytes
_SECONDS = 20.0


def with_edit(event: Event, trial: Trial) -> Event:
    """A line of the loop itself is not run from its source again, so no edit of it can be checked."""
    diagnosis, frame = event.diagnosis, event.frame
    if diagnosis is None or diagnosis.cause != "code" or diagnosis.tried or frame is None or frame.in_library:
        return event
    if trial.program is None or not trial.again.fails or size_of(trial.noted.root.parameters()) > _LARGEST_MODEL:
        return event
    if any(frame in caller_among(call.positions) for call in trial.noted.calls):
        return event
    from fxnan.analysis.pipeline import checked_edit  # a healthy run does not load the analysis

    try:
        with trial.conditions():
            fix = checked_edit(trial.program, (frame.file, frame.line), _SECONDS)
    except (MemoryError, *INTERNAL_ERRORS):  # the user's code need not be fit to be analysed
        return event
    tried = replace(diagnosis, tried=(Attempt(remedy=fix, helped=True),))
    return replace(event, fix=fix, diagnosis=tried) if fix else event
