"""Stand before and behind each optimizer's step: drop the gradients of a faulty one, and check the new weights."""

import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxnan import kinds
from fxnan._torch import frames
from fxnan._torch.autograd import untraced
from fxnan._torch.tensors import is_freed, local
from fxnan.findings import Event, Frame
from fxnan.graph import sites
from fxnan.guard import events, windows
from fxnan.guard.blame import spoiled_by
from fxnan.guard.calls import Call
from fxnan.guard.policy import Policy, announce, choose
from fxnan.guard.ranks import Ranks
from fxnan.guard.screen import Screen


class Overflow(NamedTuple):
    """The verdict on a gradient that was left to a `GradScaler`."""

    policy: Policy


class _Owner(NamedTuple):
    weight: weakref.ref[torch.Tensor]
    name: str
    policy: Policy
    was_finite: bool
    """A weight may hold a mask, which is not the optimizer's doing."""


@dataclass
class _Update:
    """The check of one optimizer step."""

    optimizer: weakref.ref[Optimizer]
    owners: list[_Owner]
    screen: Screen
    positions: list[frames.Position]

    def fault(self, *, has_gradients: bool) -> Event | None:
        owners = [self.owners[position] for position in sorted(self.screen.read())]
        optimizer, weight = self.optimizer(), owners[0].weight() if owners else None
        if optimizer is None or weight is None:
            return None
        stack = _users(sites.caller_among(self.positions))
        event = spoiled_by(optimizer, weight, owners[0].name, stack, has_gradients=has_gradients)
        return event and events.with_damage(event, [("weight", owner.name) for owner in owners])


_owners: dict[int, _Owner] = {}
"""The weights that guarded steps train, by id."""
_overdue: dict[int, dict[int, _Update]] = {}
"""For each thread and optimizer, a check that would have had to wait for an accelerator or for other ranks."""
_excused: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_seen: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()
_hooks: list[Any] = []
_healthy_backwards = 0


def install() -> None:
    """The hooks are global, because nothing leads from a weight to its optimizer. They leave other optimizers alone."""
    if not _hooks:
        _hooks.extend([register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step)])


def note_healthy(calls: Sequence[Call], leaves: Sequence[torch.Tensor], ranks: Ranks) -> None:
    """A `backward()` left finite gradients, so a weight that is spoiled next is the optimizer's doing."""
    global _healthy_backwards
    _healthy_backwards += 1
    for call in calls:
        if call.subject.trained and call.args:
            owner = _owners.get(id(call.args[call.subject.trained[0]]))
            if owner is None or owner.policy is not call.subject.policy:
                _claim(call, leaves, ranks)


def _claim(call: Call, leaves: Sequence[torch.Tensor], ranks: Ranks) -> None:
    weights = {id(weight): weight for weight in (*call.weights, *leaves, *ranks.weights)}
    names = call.weight_names
    new = [
        each for key, each in weights.items() if key not in _owners or _owners[key].policy is not call.subject.policy
    ]
    spoiled = Screen([None if is_freed(local(weight)) else weight for weight in new]).read()
    for position, weight in enumerate(new):
        reference = weakref.ref(weight, functools.partial(_owners.pop, id(weight)))
        _owners[id(weight)] = _Owner(reference, names.get(id(weight), ""), call.subject.policy, position not in spoiled)


def overdue_fault(thread: int) -> Event | None:
    found = [update.fault(has_gradients=False) for update in _overdue.pop(thread, {}).values()]
    return next(filter(None, found), None)


def intercept(optimizer: Optimizer) -> None:
    """Drop the optimizer's gradients, if they belong to a faulty step."""
    weights = _weights_of(optimizer)
    verdicts = windows.settle(weights)
    if verdicts:
        _excused.add(optimizer)
    overflow = next((verdict for verdict in verdicts if isinstance(verdict, Overflow)), None)
    if "skip" in verdicts:
        _drop(weights)
    elif overflow is not None and getattr(optimizer, "found_inf", None) is None:  # a fused optimizer skips by itself
        cause = "the scaled gradients overflowed, and the optimizer was stepped past the GradScaler"
        event = events.unexplained(_users(sites.caller()), "backward", cause, "call scaler.step(optimizer)")
        event = replace(event, kind=kinds.OVERFLOW.name, spoiled=("gradients",))
        if (action := choose(overflow.policy, event)) != "warn":
            _drop(weights)
        announce(event, action, overflow.policy, 1)


@untraced
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _excused:
        _excused.discard(optimizer)
    if not windows.is_calm() and not any(map(callable, (*args[1:], kwargs.get("closure")))):
        intercept(optimizer)


@untraced
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    weights = [weight for weight in _weights_of(optimizer) if id(weight) in _owners]
    if not weights:
        return
    is_excused, is_vouched = optimizer in _excused, _seen.get(optimizer) != _healthy_backwards
    _seen[optimizer] = _healthy_backwards
    windows.note_step(weights, was_taken=not is_excused)
    if is_excused or not is_vouched:
        return
    weights = [weight for weight in weights if weight.grad is not None and _owners[id(weight)].was_finite]
    screen = Screen(weights)
    is_prompt = screen.is_ready and all(type(weight) is torch.nn.Parameter for weight in weights)
    if is_prompt and not screen.read():
        return
    owners = [_owners[id(weight)] for weight in weights]
    update = _Update(weakref.ref(optimizer), owners, screen, frames.positions_from(next(sites.frames())))
    if not is_prompt:
        _overdue.setdefault(threading.get_ident(), {})[id(optimizer)] = update
    elif (event := update.fault(has_gradients=True)) is not None:
        announce(event, choose(owners[0].policy, event), owners[0].policy, 0)


def _weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _drop(weights: Sequence[torch.Tensor]) -> None:
    for weight in weights:
        weight.grad = None


def _users(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(frame for frame in stack if not frame.in_torch)
