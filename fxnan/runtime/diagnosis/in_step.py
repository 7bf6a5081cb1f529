"""Run a step again on all its ranks at once, since none can do so alone if the step has collectives."""

from dataclasses import replace

import torch

from fxnan._torch.autograd import leaves_behind
from fxnan.findings import Event
from fxnan.graph.devices import is_the_users
from fxnan.graph.generators import drawing_from, random_state
from fxnan.graph.nested import named_tensors
from fxnan.runtime.diagnosis.failed_ops import failed_among, first_failed
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.risky import noting_risky_ops
from fxnan.runtime.state.finite import spoiled_among


def birth_in_step(trial: Trial) -> tuple[Event, int] | None:
    """Give the first op that fails on this rank, and its number. The rank with the lowest is the one of the birth."""
    notes = Journal()
    checked = Trial(notes)
    try:
        with trial.conditions(is_in_step=True), drawing_from(random_state()), torch.enable_grad():
            program = trial.noted.program.with_inputs(lambda _, x: x.detach().clone().requires_grad_(x.requires_grad))
            with noting_risky_ops(notes, lambda op, run, args, kwargs: run(*args, **kwargs)):
                checked.roots = [loss for loss in named_tensors(program.forward()).values() if loss.requires_grad]
                seeds = list(map(torch.ones_like, checked.roots))
                torch.autograd.grad(checked.roots, leaves_behind(checked.roots), seeds, allow_unused=True)
    except Exception as error:  # the ranks run the same code, so they all stop here
        if is_the_users(error):
            raise
        return None
    if (event := first_failed(checked, "forward" if spoiled_among(checked.roots) else "backward")) is None:
        return None
    failed = (note for note in failed_among(notes.stretch.notes) if note.is_backward == (event.phase == "backward"))
    number = min(map(notes.stretch.notes.index, failed))
    cause = f"{event.cause.partition(';')[0]}, and was the first op to fail when all ranks ran the step again"
    return replace(event, cause=cause), number
