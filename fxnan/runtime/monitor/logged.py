"""Tell a loss from a number that is only logged, since an Inf or NaN in the latter does no harm."""

import re
from collections.abc import Container

from fxnan import kinds
from fxnan.findings import Event
from fxnan.graph.sites import caller_among
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.entries import MIXING, Call, NotedTensor, name_of

_LOSS = "loss|criterion|cross_?entropy|nll|kl_?div|elbo"
_NAME = re.compile(_LOSS, re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"[\w.\[\]'\"]*({_LOSS})[\w\]'\"]*(\s*\+?=[^=]|\.append\()", re.IGNORECASE)
_NOTHING_COUNTS = (kinds.EMPTY_MEAN.name, kinds.ZERO_DENOMINATOR.name)


def new_parts_of(number: NotedTensor) -> list[NotedTensor]:
    """Give what this stretch has added to a running total, which may have been spoiled long before."""
    call = number.call
    if call is None or call.is_unit or not (call.written or name_of(call.function) in MIXING):
        return [number]
    operands = [value for value in call.operands if value.call is not None and value.is_derived]
    if call.written or len(operands) < len(call.operands):
        return [part for value in operands for part in new_parts_of(value)]
    return [number]


def spoils_a_loss(event: Event | None, trial: Trial, trained: Container[object]) -> bool:
    """`event` is the birth of a spoiled number, if it is known. `backward()` has run through the `trained` places.

    The number counts if the batch brought the value, or if the model, a loss function or a line of training made it.
    A constant such as `best = inf` does not, and nor does a mean over a class that has no sample.
    """
    calls = [call for call in trial.noted.calls if call.is_derived]
    if event is None:
        return not trial.again.fails and any(_is_a_loss(call, trained) for call in calls)
    if event.arrived_in is not None:
        given = trial.inputs.get(event.source or "")
        return given is not None and given.dim() > 0
    if event.kind == kinds.CONSTANT.name or any(0 in operand.shape for operand in event.operands):
        return False
    makers = [call for call in trial.noted.calls if _lies_in(event, call)]
    if any(not call.is_derived or _is_a_loss(call, trained) or _has_weights(call) for call in makers):
        return True
    is_named = any(_NAME.search(frame.function) or _ASSIGNMENT.match(frame.source) for frame in event.stack)
    return is_named and event.kind not in _NOTHING_COUNTS


def _lies_in(event: Event, call: Call) -> bool:
    return set(caller_among(call.positions)) <= set(event.stack)


def _is_a_loss(call: Call, trained: Container[object]) -> bool:
    name = name_of(call.function) or type(call.function).__name__
    return bool(_NAME.search(name)) or tuple(call.positions[:1]) in trained


def _has_weights(call: Call) -> bool:
    return any(next(model.parameters(), None) is not None for model in call.models)
