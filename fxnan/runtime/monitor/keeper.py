"""Feed a model's past with each healthy `backward()` and each update, and hold updates to what a rewind has imposed."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch
from torch.optim import Optimizer

from fxnan._torch import frames
from fxnan._torch.tensors import local
from fxnan._torch.weak import Ref
from fxnan.errors import FxnanError, InputError
from fxnan.graph.devices import is_the_users
from fxnan.runtime.history.course import WINDOW
from fxnan.runtime.history.history import HISTORIES, History, Norms, past_of
from fxnan.runtime.history.past import Past, PastBackward, PastUpdate
from fxnan.runtime.journal.entries import Call, name_of
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.notices import notify
from fxnan.runtime.journal.recording import Unrecordable
from fxnan.runtime.respond.policy import MonitorPolicy
from fxnan.runtime.respond.rewind import capped
from fxnan.runtime.state.checkpoint import safe_share_of_memory
from fxnan.runtime.state.snapshot import is_plain, weights_of

_SAMPLED = 256  # elements of a weight, from which the rate of an update by hand is told
_LEAP = 10.0
Parameters = ParamSpec("Parameters")
_CAPPED: weakref.WeakKeyDictionary[Optimizer, contextlib.ExitStack] = weakref.WeakKeyDictionary()


class Healthy(NamedTuple):
    """Describes a `backward()` that has been found healthy."""

    root: torch.Tensor
    key: Hashable
    is_fresh: bool
    weights: Sequence[torch.Tensor] = ()
    """There are none if they are those of the step before."""
    gradients: Sequence[torch.Tensor] | None = None
    """`autograd.grad` has given these."""


def _giving_up_on_errors(
    work: Callable[Concatenate[History, Past, Parameters], None],
) -> Callable[Concatenate[History, Past, Parameters], None]:
    """The run is still checked without its past."""

    @functools.wraps(work)
    def run(history: History, past: Past, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        try:
            if not past.obstacle:
                work(history, past, *args, **kwargs)
        except Exception as error:
            if is_the_users(error) or isinstance(error, FxnanError):
                raise
            past.give_up(f"a snapshot could not be taken: {error!r}")
            notify(f"fxnan keeps no more snapshots of this run, and can neither try remedies nor rewind: {error!r}")

    return run


def keep_backward(history: History, policy: MonitorPolicy, journal: Journal, backward: Healthy) -> None:
    if (past := history.past) is not None:
        past.note_thread()
        if past.obstacle and past.may_rewind:
            past.may_rewind = False
            notify(f"fxnan cannot rewind this run, because {past.obstacle}")
        return _keep_backward(history, past, journal, backward)
    room = safe_share_of_memory() if policy.max_snapshot_bytes is None else policy.max_snapshot_bytes
    past = history.past = Past(room, None if policy.snapshot_dir is None else Path(policy.snapshot_dir))
    past.may_rewind = policy.on_fault == "rewind"
    _keep_backward(history, past, journal, backward)
    if past.obstacle and past.may_rewind:
        advice = "name a folder for them with snapshot_dir (--snapshot-dir), or raise max_snapshot_bytes"
        advice = f": {advice}" if past.lacks_room else ""
        raise InputError(f"on_fault='rewind' cannot work, because {past.obstacle}{advice}")
    return None


@_giving_up_on_errors
def _keep_backward(history: History, past: Past, journal: Journal, backward: Healthy) -> None:
    if backward.weights:
        past.models.update(journal.stretch.models)
        past.scaler = past.scaler if journal.scaler is None else Ref(journal.scaler)
        if len(past.weights) != len(history.first_sizes) or not past.weights:
            past.take_in([weight for weight in backward.weights if id(weight) in history.subjects], past.weights)
    if not past.weights:
        return
    last = past.steps[-1].parts[0] if past.steps and past.steps[-1].parts else None
    if not past.steps or past.steps[-1].number != history.step:
        if past.by_hand is not None and not history.has_optimizer:
            _keep_update_by_hand(past)
        if journal.stretch.snapshots and len(past.steps) < 8:  # the model's own code may keep an average
            kept = (tensor for snapshot in journal.stretch.snapshots for tensor in snapshot.tensors())
            past.take_in([tensor for tensor in kept if isinstance(tensor, torch.nn.Parameter)], past.copies)
        past.begin_step(history.step)
    loss, size = history.loss, history.gradient_size
    has_leapt = type(last) is PastBackward and (abs(loss) > _LEAP * abs(last.loss) or size > _LEAP * last.gradients)
    since = history.step - past.leaps[-1][0] if past.leaps else math.inf
    if (has_leapt and since > 0) or (past.written_at == history.step and since > WINDOW):
        _note_sizes(history, past)
    past.recorder.room, recording = past.room_for_batch(is_urgent=has_leapt), None
    try:
        if past.recorder.room and journal.jottings:
            recording = past.recorder.of_jottings(journal.jottings)
        elif past.recorder.room and (root := journal.known(backward.root)) is not None:
            recording = past.recorder.of_stretch(root, journal.stretch)
    except Unrecordable:
        pass
    past.add(PastBackward(backward.key, loss, size, backward.is_fresh, len(past.weights), recording))
    if not history.has_optimizer:
        _before_update_by_hand(past, backward)


def _note_sizes(history: History, past: Past) -> None:
    weights, by_weight = past.trained(), dict[int, float]()
    keys = list(map(id, weights))
    past.leaps.append((history.step, by_weight))
    history.when_read(Norms(weights), lambda sizes: by_weight.update(zip(keys, sizes, strict=True)))


def _before_update_by_hand(past: Past, backward: Healthy) -> None:
    """Keep a few values of a weight and its gradient. A cap can act only on the gradients."""
    weights = backward.weights or past.trained()
    gradients: Sequence[torch.Tensor | None] = backward.gradients or [weight.grad for weight in weights]
    if past.caps.is_a_cap and (rate := past.hand_rate) > 0:
        present = [gradient for gradient in gradients if gradient is not None]
        factor = (past.caps.limit / torch.nn.utils.get_total_norm(present)).clamp(max=1).nan_to_num(1)
        for part in present:
            part.mul_(factor * past.caps.rate_for(rate, (0, 0)) / rate)
    if (gradient := gradients[0]) is not None and is_plain(gradient) and id(weights[0]) in past.weights:
        past.by_hand = (Ref(weights[0]), _sample(weights[0]), _sample(gradient)) if gradient.is_cpu else None


def _keep_update_by_hand(past: Past) -> None:
    """A plain step moves a weight against its gradient. On a device, telling that would take a wait."""
    (reference, before, gradient), past.by_hand = past.by_hand, None
    if (weight := reference()) is not None:
        step, slope = before - _sample(weight), gradient
        rate = (step @ slope / (slope @ slope)).item()
        if math.isnan(rate) or (step - rate * slope).norm() <= step.norm() / 10:
            past.hand_rate = past.hand_rate if math.isnan(rate) else float(f"{rate:.4g}")
            past.add(PastUpdate(None, [{"lr": past.hand_rate}]))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return local(tensor.detach()).flatten()[:_SAMPLED].real.to(torch.float32, copy=True)


def has_past(optimizer: Optimizer) -> bool:
    """Outside a block, only a past that may be rewound to is kept up."""
    return (past := past_of(HISTORIES.find(optimizer.param_groups[0]["params"]))) is not None and past.may_rewind


def can_rewind() -> bool:
    """Tell whether a block may come again that needs to know of the updates in between."""
    return (history := HISTORIES.latest()) is not None and history.past is not None and history.past.may_rewind


def before_update(optimizer: Optimizer, calls: Sequence[Call] | None) -> None:
    """The `calls` have run since `backward()`. Without them, fxnan has not seen what has."""
    history = HISTORIES.find(optimizer.param_groups[0]["params"])
    if history is not None and (past := history.past) is not None:
        after_update(optimizer)  # the last step may have raised
        _keep_update(history, past, optimizer, calls)


def after_update(optimizer: Optimizer) -> None:
    if _CAPPED.data and optimizer in _CAPPED:  # type: ignore[attr-defined]
        _CAPPED.pop(optimizer).close()


@_giving_up_on_errors
def _keep_update(history: History, past: Past, optimizer: Optimizer, calls: Sequence[Call] | None) -> None:
    if not past.optimizers and any(isinstance(thing, Optimizer) for thing in vars(optimizer).values()):
        return past.give_up("its optimizer wraps another")
    number = past.number_of(optimizer)
    settings = [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]
    for group in settings:
        if isinstance(rate := group.get("lr"), torch.Tensor):
            group["lr"] = rate.clone()
    update = PastUpdate(number, settings, *_limits_in(calls)) if calls else PastUpdate(number, settings)
    is_unseen = calls is None or any(call.written and not _is_torchs(call) for call in calls)
    past.add(update)
    history.clips |= min(update.limit, update.value_limit) < math.inf
    if is_unseen and update.limit == math.inf and len(past.optimizers) == 1 and past.steps:
        _measure_clipping(history, past.steps[-1].parts, optimizer)
    if past.caps.is_a_cap:
        _CAPPED[optimizer] = undo = contextlib.ExitStack()
        undo.enter_context(capped(optimizer, number, past.caps))
    return None


def _is_torchs(call: Call) -> bool:
    return frames.is_clipping(name_of(call.target), call.positions)


def _limits_in(calls: Sequence[Call]) -> tuple[float, float]:
    """Read the limits of PyTorch's own clipping from its calls."""
    norm = value = math.inf
    for call in calls:
        name, number = name_of(call.target), call.kwargs.get("max", call.args[-1] if call.args else None)
        if isinstance(number, int | float) and _is_torchs(call):
            norm = number if name in ("__rdiv__", "__rtruediv__") else norm
            value = number if name in ("clamp_", "_foreach_clamp_max_") else value
    return norm, value


def _measure_clipping(history: History, parts: list[Any], optimizer: Optimizer) -> None:
    """Any other clipping shows in gradients that are smaller than `backward()` has left them."""
    gradients = [weight.grad for weight in weights_of(optimizer) if weight.grad is not None]
    before, at = history.gradient_size, len(parts) - 1

    def note(sizes: list[float]) -> None:
        if 0 < (size := math.hypot(*sizes)) < 0.999 * before and at < len(parts) and type(parts[at]) is PastUpdate:
            parts[at], history.clips = parts[at]._replace(limit=size), True

    if gradients and all(map(is_plain, gradients)):
        history.when_read(Norms(gradients), note)
