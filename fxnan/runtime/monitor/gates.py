"""Judge the state itself where it could do harm: before a save, before a checkpoint is lost, and at the end."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from fxnan import kinds
from fxnan._torch import autograd
from fxnan._torch.interception import is_paused, is_tracing, listener
from fxnan._torch.tensors import local
from fxnan.errors import NonFiniteError
from fxnan.findings import Diagnosis, Event
from fxnan.graph import sites
from fxnan.graph.holdings import LONGEST, attributes_of
from fxnan.report.text import plain, render_event, where
from fxnan.runtime.diagnosis import events
from fxnan.runtime.history.history import HISTORIES, History
from fxnan.runtime.journal.journal import THIS_THREAD, Journal
from fxnan.runtime.journal.models import FACTS, names_in_running_code
from fxnan.runtime.monitor.follower import Follower
from fxnan.runtime.respond.policy import Policy, announce, choose
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.state.finite import largest_of, spoiled_among
from fxnan.runtime.state.snapshot import is_plain

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".distcp")
_ARRAYS = (".pkl", ".pickle", ".npy", ".npz")  # these may hold weights, or only a log
_MOST_PATHS = 256
_saved: dict[str, bool] = {}
"""These files were saved in this run. Each stands with whether all of it was finite."""


@autograd.untraced
def before_save(payload: Any, target: Any) -> None:
    if (journal := _idle_journal()) is not None:
        journal.do(_judge_save, journal, payload, _path_of(target))


@autograd.untraced
def before_loss(target: Any, source: Any) -> None:
    path = _path_of(target)
    may_be_good = _saved.get(path, path.lower().endswith(_CHECKPOINTS + _ARRAYS)) and _holds_anything(path)
    if may_be_good and not _saved.get(_path_of(source)) and (journal := _idle_journal()) is not None:
        journal.do(_judge_loss, journal, path)


def judge_state(history: History, policy: Policy) -> None:
    """This is the gate at the end of a run. It says nothing more once spoiled state has been reported."""
    if policy._lasting is None and (spoiled := _spoiled_state(history)):
        event = _event_for(spoiled, "the run ends")
        announce(event, choose(policy, event), policy)


def _idle_journal() -> Journal | None:
    """The files that are written inside a step are a compiler's, or a dump of that step."""
    journal = THIS_THREAD.journal
    if get_worker_info() is not None or (journal.reader is not None and listener() is None):  # it is a forked child
        return None
    if journal.jottings:
        journal.catch_up()
    return None if is_paused() or is_tracing() or journal.unit or autograd.running_backward() >= 0 else journal


def _path_of(target: Any) -> str:
    target = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    with contextlib.suppress(OSError, TypeError):  # it is no path, or the working directory is gone
        return os.path.abspath(os.fsdecode(target))
    return ""


def _holds_anything(path: str) -> bool:
    return bool(os.listdir(path)) if os.path.isdir(path) else os.path.isfile(path) and os.path.getsize(path) > 0


def _knows(journal: Journal) -> bool:
    """Tell whether the script has been told of spoiled state, or has met a NaN by itself."""
    policies = filter(None, (_policy_for(journal, history) for history in HISTORIES.alive()))
    has_met_nan = isinstance(journal.reader, Follower) and journal.reader.passes.knows_of_nan()
    return has_met_nan or any(policy._lasting is not None for policy in policies)


def _policy_for(journal: Journal, history: History) -> Policy | None:
    return journal.reader.door.policy if isinstance(journal.reader, Follower) else UPDATES.policy_of(history)


def _settle(journal: Journal) -> None:
    UPDATES.judge()
    if isinstance(follower := journal.reader, Follower):
        follower.settle(waits=True)
        follower.council.meet()
        if follower.passes.spoiled_buffers():
            journal.end_pass()


def _judge_save(journal: Journal, payload: Any, path: str) -> None:
    """Finite values may always be saved, and a script that knows what it is doing may dump any to a new file."""
    journal.end_aftermath()
    if payload is None:
        return None if path in _saved and not _holds_anything(path) else _judge_loss(journal, path)
    groups = [[tensor for tensor in group if is_plain(local(tensor))] for group in _groups_in(payload, set())]
    spoiled, knows = spoiled_among([tensor for group in groups for tensor in group]), _knows(journal)
    is_new = not (path and _holds_anything(path))
    if not knows or (spoiled and not is_new):
        shapes = {tensor.shape for tensor in spoiled}
        if not knows or shapes & {tensor.shape for tensor in _state_now(journal)}:
            _settle(journal)
        # The guard alone does not see what the script tests.
        for history in HISTORIES.alive() if spoiled and (journal.reader or not is_new) else ():
            if (policy := _policy_for(journal, history)) is not None:
                own = [tensor for tensor in _spoiled_state(history) if tensor.shape in shapes]
                _refuse(own or _spoiled_copies(groups, spoiled, history), policy, "nothing has been saved")
    if path:
        _saved[path] = not spoiled
        for old in list(_saved)[:-_MOST_PATHS]:
            _saved.pop(old, None)
    return None


def _judge_loss(journal: Journal, path: str) -> None:
    if not _knows(journal) or (_holds_anything(path) and not path.lower().endswith(_ARRAYS)):
        _settle(journal)
        if (history := HISTORIES.latest()) is not None and (policy := _policy_for(journal, history)) is not None:
            _refuse(_spoiled_state(history), policy, f"{os.path.basename(path)} is left as it was")


def _refuse(spoiled: Sequence[torch.Tensor], policy: Policy, outcome: str) -> None:
    if not spoiled:
        return
    if policy._lasting is None:
        event = _event_for(spoiled, "this line saves it")
        announce(event, choose(policy, event), policy)
    elif policy._lasting[1] != "warn":
        place = plain(where(next(iter(sites.caller()), None)))
        event, line = policy._lasting[0], f"the state is still spoiled at {place}, so {outcome}"
        raise NonFiniteError(render_event(event, "error", line), event)


def _state_now(journal: Journal) -> list[torch.Tensor]:
    """Give the spoiled weights and buffers, whether or not they have been reported."""
    weights = (tensor for history in HISTORIES.alive() for tensor in _spoiled_state(history))
    return [*weights, *(journal.reader.passes.spoiled_buffers() if isinstance(journal.reader, Follower) else ())]


def _spoiled_state(history: History) -> list[torch.Tensor]:
    return spoiled_among([*history.first_finite(), *UPDATES.moments_for(history)])


def _spoiled_copies(
    groups: Sequence[Sequence[torch.Tensor]], spoiled: Sequence[torch.Tensor], history: History
) -> list[torch.Tensor]:
    """A dict with a tensor for each weight is a copy of the model, such as an average. A mask's -inf is left out."""
    shapes, bad = Counter(weight.shape for weight in history.first_finite()), set(map(id, spoiled))
    models = (model for model in list(FACTS) if HISTORIES.find(model.parameters()) is history)
    own = spoiled_among([tensor for model in models for tensor in (*model.parameters(), *model.buffers())])
    suspect = shapes.keys() - {tensor.shape for tensor in own}
    copies = (group for group in groups if not shapes - Counter(tensor.shape for tensor in group))
    found = (tensor for group in copies for tensor in group if id(tensor) in bad and tensor.shape in suspect)
    tops = ((tensor, largest_of(local(tensor.detach()))) for tensor in found if len(shapes) > 1 or tensor.dim())
    return [tensor for tensor, top in tops if top is not None and not top.read()[0] < math.inf]


def _groups_in(payload: Any, seen: set[int]) -> Iterator[list[torch.Tensor]]:
    """Give the tensors of each container in what is saved."""
    if id(payload) in seen:
        return
    seen.add(id(payload))
    items: Sequence[Any] = [payload] if isinstance(payload, torch.Tensor) else []
    if isinstance(payload, nn.Module):
        items = [*payload.parameters(), *payload.buffers()]
    elif isinstance(payload, Optimizer):
        items = list(payload.state.values())
    elif isinstance(payload, list | tuple):
        items = payload[:LONGEST]
    elif (table := payload if isinstance(payload, Mapping) else attributes_of(payload)) is not None:
        items = list(table.values())
    yield [item for item in items if isinstance(item, torch.Tensor)]
    for item in items:
        if not isinstance(item, torch.Tensor | int | float | str):
            yield from _groups_in(item, seen)


def _event_for(spoiled: Sequence[torch.Tensor], moment: str) -> Event:
    if (event := UPDATES.event_for(spoiled)) is not None:
        return event
    names = [names_in_running_code(None)(tensor) or str(number) for number, tensor in enumerate(spoiled)]
    whose = "a weight, or a copy of one," if names[0].isdigit() else f"`{names[0]}`"
    fix = "look at the code that writes to it outside the optimizer's step, such as an average or a projection"
    event = events.unexplained(sites.users(sites.caller()), "update", f"{whose} holds Inf or NaN as {moment}", fix)
    diagnosis = Diagnosis(cause="unknown", summary="it was spoiled by code that fxnan did not see")
    event = replace(event, kind=kinds.UPDATE.name, diagnosis=diagnosis)
    return events.with_damage(event, [("weight", name) for name in names])
