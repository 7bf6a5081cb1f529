"""Find the two lines behind autograd's "modified by an inplace operation", by running the step again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fxnan import kinds
from fxnan._torch import frames
from fxnan._torch.weak import Ref, still_alive
from fxnan.findings import Event, Link
from fxnan.graph.checks import OVERWRITTEN
from fxnan.graph.program import Program
from fxnan.graph.sites import called_from, caller_among, users
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.entries import calls_behind
from fxnan.runtime.journal.journal import Journal

Update = tuple[str, Sequence[frames.Position], Sequence[Ref[torch.Tensor]]]
"""An optimizer of this name stepped at this place, and wrote these weights."""


def event_for_overwrite(journal: Journal, error: BaseException, update: Update | None) -> Event | None:
    """If no call of the step is the writer, the last `update` may be."""
    values, stretch = journal.results_among(frames.failed_roots(error)), journal.stretch
    writes = [call for call in stretch.calls if call.written]
    data = calls_behind([call.written[0] for call in writes], stretch)
    trial = Trial(journal, values, [*writes, *data])
    if trial.program is None:
        return None
    event = _conflict_in(trial, trial.program)
    if event is None and update is not None:
        name, positions, references = update
        weights = still_alive(references)
        stack = users(caller_among(positions))

        def overwrite_weights(loss: Any) -> Any:
            with torch.no_grad():
                called_from(stack, lambda: [weight.mul_(1) for weight in weights], (), {})
            return loss

        if (event := _conflict_in(trial, replace(trial.program, loss_fn=overwrite_weights))) is not None:
            return replace(event, op=name)
    return event


def _conflict_in(trial: Trial, program: Program) -> Event | None:
    if (recorded := trial.record(program)) is None or not recorded[0].conflicts:
        return None
    writer, reader, name = recorded[0].conflicts[0]
    tensor = f"`{name}`" if name else "a tensor"
    link = Link(stack=reader.site.stack, module=reader.site.module, text=f"{reader.op} saved it for its gradient")
    return Event(
        stack=writer.site.stack,
        module=writer.site.module,
        kind=kinds.INPLACE_WRITE.name,
        phase="backward",
        op=writer.op,
        cause=f"{tensor} is {OVERWRITTEN} on this line, and backward still needs its old value",
        fix=kinds.INPLACE_WRITE.fix,
        source=name or None,
        chain=(link,),
    )
