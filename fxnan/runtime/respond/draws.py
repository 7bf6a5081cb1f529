"""Take back the random numbers that a skipped step has drawn, but not those that chose its batch."""

from fxnan.graph.generators import set_random_state
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.entries import Call, calls_behind, name_of
from fxnan.runtime.journal.inputs import SELECTIONS


def take_back_draws(trial: Trial) -> None:
    """Nothing is taken back if the next batch has been drawn since, for it would be drawn again."""
    stretch, step = trial.journal.stretch, trial.noted
    own = {*step.calls, *calls_behind([value for call in step.calls for value in call.operands], stretch)}
    since = max((call.time for call in _behind_the_batch(trial) if call.random), default=-1)
    drawing = [call for call in stretch.calls if call.random and call.time > since]
    drawing = drawing[next((at for at, call in enumerate(drawing) if call in own), len(drawing)) :]
    if all(call in own or call.is_derived for call in drawing):
        for call in reversed(drawing):
            set_random_state(call.random or {})


def _behind_the_batch(trial: Trial) -> list[Call]:
    """Beside rows from a loader or a table, any other random input is noise."""
    stretch, step = trial.journal.stretch, trial.noted
    if rows := [value for value, source in step.sources.items() if source is not None]:
        selections = (call for call in calls_behind(rows, stretch) if name_of(call.function) in SELECTIONS)
        return calls_behind([value for call in selections for value in call.operands], stretch)
    return calls_behind(step.names, stretch)
