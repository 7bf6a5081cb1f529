"""Take back the random numbers that a skipped step has drawn, but not those that chose its batch."""

from fxnan.findings import Event
from fxnan.graph.generators import set_random_state
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.entries import Call, calls_behind, name_of
from fxnan.runtime.journal.inputs import SELECTIONS


def lies_in_the_batch(event: Event, trial: Trial, *, is_repeated: bool = False) -> bool:
    """If a draw or a module's counter has brought the fault, it would come back with them at every step.

    So the step is tried with the next ones. If it `is_repeated`, those may only have been unlucky too.
    """
    is_data = event.diagnosis is not None and event.diagnosis.cause == "data"
    if (is_data and event.arrived_in == "input") or is_repeated or not trial.again.fails:
        return is_data and not (is_repeated and event.arrived_in != "input")
    drawn = {call for call in _draws_of(trial) if not call.is_derived}
    data = (call for call in _calls_of(trial) if drawn and not call.is_derived)
    noise = [call for call in data if call in drawn or drawn & {*calls_behind(call.operands, trial.journal.stretch)}]
    return (Trial(trial.journal, trial.noted.roots, noise) if noise else trial).fails_afresh()


def take_back_draws(trial: Trial) -> None:
    for call in reversed(_draws_of(trial)):
        set_random_state(call.random or {})


def _draws_of(trial: Trial) -> list[Call]:
    """Nothing counts if the next batch has been drawn since, for it would be drawn again."""
    own, since = _calls_of(trial), max((call.time for call in _behind_the_batch(trial) if call.random), default=-1)
    drawing = [call for call in trial.journal.stretch.calls if call.random and call.time > since]
    drawing = drawing[next((at for at, call in enumerate(drawing) if call in own), len(drawing)) :]
    return drawing if all(call in own or call.is_derived for call in drawing) else []


def _calls_of(trial: Trial) -> set[Call]:
    operands = [value for call in trial.noted.calls for value in call.operands]
    return {*trial.noted.calls, *calls_behind(operands, trial.journal.stretch)}


def _behind_the_batch(trial: Trial) -> list[Call]:
    """Beside rows from a loader or a table, any other random input is noise."""
    stretch, step = trial.journal.stretch, trial.noted
    if rows := [value for value, source in step.sources.items() if source is not None]:
        selections = (call for call in calls_behind(rows, stretch) if name_of(call.function) in SELECTIONS)
        return calls_behind([value for call in selections for value in call.operands], stretch)
    return calls_behind(step.names, stretch)
