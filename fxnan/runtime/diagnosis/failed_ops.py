"""Name a line from the notes that `watch` keeps of risky ops, where a second run cannot show the birth."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fxnan import kinds
from fxnan._torch import autograd
from fxnan._torch.ops import qualified_name, short_name
from fxnan.findings import Event, Phase
from fxnan.graph.later import Later
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.sites import caller_among
from fxnan.hazards.causes import number_text
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.batches import Origin
from fxnan.runtime.journal.entries import OpNote, calls_behind
from fxnan.runtime.journal.models import names_in_running_code
from fxnan.runtime.state.finite import spoiled_among
from fxnan.runtime.state.snapshot import is_plain

_BY_CHECKS = "; a second run could not show it, so this is the first op on its way whose check failed"


def failed_among(notes: Sequence[OpNote]) -> dict[OpNote, float]:
    """Give each op whose result held Inf or NaN, with the worst value. All are read with one wait."""
    pending = {note: list(map(Later, note.extremes)) for note in notes if note.extremes}
    seen = ((note, [later.read()[0] for later in extremes]) for note, extremes in pending.items())
    bad = ((note, [value for value in values if not math.isfinite(value)]) for note, values in seen)
    return {note: max(values, key=math.isnan) for note, values in bad if values}


def first_failed(trial: Trial, phase: Phase) -> Event | None:
    """Blame the first op that failed, unless the autograd graph shows that a later one on its way has passed."""
    notes = trial.journal.stretch.notes
    failed = failed_among(notes)
    clear = (note for note in notes if note.extremes and not note.is_backward and note not in failed)
    passed = {number for note in clear for number in note.nodes[-1:]}
    reached = set(map(autograd.sequence_number, autograd.walk_graph(trial.roots, stop_at=passed)))
    suspects = [note for note in failed if note.is_backward or reached >= set(note.nodes[-1:]) or not trial.roots]
    first = next((note for note in suspects if note.is_backward == (phase == "backward")), next(iter(suspects), None))
    return None if first is None else _event_at(first, failed[first], notes, trial)


def birth_of(trial: Trial) -> Event | None:
    """Give the first fault of a second run. If the value was in its inputs already, look for the op that made it."""
    event = trial.birth
    if event is not None and event.arrived_in in ("weight", "buffer"):
        return _spoiled_in_the_step(trial) or event
    value = None if event is None else trial.noted.value_named(event.source)
    if event is None or event.arrived_in != "input" or value is None or (tensor := value.reference()) is None:
        return event
    journal, notes = trial.journal, trial.journal.stretch.notes
    if isinstance(trial.noted.sources[value], Origin):  # a transform of the loader's may have made it
        unnoted = next(iter(failed_among([note for note in notes if not (note.call or note.is_backward)])), None)
        return event if unnoted is None else replace(event, stack=caller_among(unnoted.positions))
    maker = next((note for note in notes if note.memory and is_plain(tensor) and note.holds(tensor)), None)
    if maker is not None and _is_blank(maker):
        cause = "the tensor that is allocated here holds Inf or NaN when first read, and no op has written to it"
        fix = "look at the kernel outside PyTorch that fills it; if there is none, use zeros instead of empty"
        event = events.unexplained(caller_among(maker.positions), "forward", cause, fix)
        return replace(event, op=short_name(maker.op))
    if maker is None and journal.earlier is not None:  # it may have been carried over from the step before
        stretch = journal.earlier
        olds = [old for old in (*stretch.results, *stretch.data) if old.reference() is tensor]
        calls = set(calls_behind(olds, stretch))
        notes = [note for note in stretch.notes if note.call in calls]
    else:
        notes = [note for note in notes if maker is not None and note.call is None]
    failed = failed_among(notes)
    return next((_event_at(note, worst, notes, trial) for note, worst in failed.items()), event)


def _spoiled_in_the_step(trial: Trial) -> Event | None:
    """A second run meets a weight that the step itself has overwritten, and of which no snapshot has a copy."""
    root, notes = trial.noted.root, trial.journal.stretch.notes
    state = spoiled_among([tensor for tensor in (*root.parameters(), *root.buffers()) if notes and is_plain(tensor)])
    write = next((at for at, note in enumerate(notes) if note.is_write and any(map(note.holds, state))), -1)
    return next((_event_at(*failed, notes, trial) for failed in failed_among(notes[: write + 1]).items()), None)


def _event_at(note: OpNote, worst: float, notes: Sequence[OpNote], trial: Trial) -> Event:
    """A backward op has the place of its forward op."""
    makers = (other for other in notes if note.is_backward and note.nodes[0] in other.nodes and not other.is_backward)
    forward = next(makers, note)
    cause = f"{short_name(note.op)} gave {number_text(worst)}{_BY_CHECKS}"
    phase: Phase = "backward" if note.is_backward else "forward"
    event = events.unexplained(caller_among(forward.positions), phase, cause, kinds.UNEXPLAINED.fix)
    layer = forward.module and forward.module()
    module = "" if layer is None else names_in_running_code(trial.noted.root)(layer)
    return replace(event, op=short_name(forward.op), module=module)


def _is_blank(note: OpNote) -> bool:
    return qualified_name(note.op) in UNINITIALISED


def results_held_unseen(notes: Sequence[OpNote]) -> list[torch.Tensor]:
    """Give the results that are still alive of the ops that no noted call ran, as inside `torch.func`."""
    made = filter(None, (note.memory for note in notes if not (note.is_write or _is_blank(note))))
    alive = ((storage, dtype) for reference, dtype in made if (storage := reference()) is not None)
    return [torch.empty(0, dtype=dtype, device=storage.device).set_(storage) for storage, dtype in alive]
