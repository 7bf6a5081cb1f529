"""Stand before and behind each optimizer's step: drop the gradients of a faulty one, and check the new weights."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxnan import kinds
from fxnan._torch import frames
from fxnan._torch.autograd import untraced, version_of, versions_of
from fxnan._torch.tensors import is_freed, local
from fxnan.findings import Event
from fxnan.graph import sites
from fxnan.guard import events, windows
from fxnan.guard.blame import spoiled_by
from fxnan.guard.calls import Call
from fxnan.guard.policy import Policy, announce, choose
from fxnan.guard.ranks import Ranks
from fxnan.guard.screen import Screen, spoiled_gradients

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Owner:
    """Of a weight that guarded steps train."""

    weight: weakref.ref[torch.Tensor]
    name: str
    policy: Policy
    first_look: tuple[Screen, int]
    """At the weight as it was first seen, with its position there."""
    is_excused: bool = False

    @property
    def was_finite(self) -> bool:
        """A weight that holds a mask, or that a fault has reached, is not the optimizer's doing."""
        screen, position = self.first_look
        return not (self.is_excused or position in screen.read())


@dataclass
class _History:
    """What is known of an optimizer's last step."""

    checked: int = 0
    backwards: int = -1
    """The count of healthy `backward()` calls at that time."""
    is_excused: bool = False
    """Its gradients were a faulty step's."""
    versions: dict[int, int] = field(default_factory=dict)
    """Of each weight that it wrote and that has not been checked, by id."""
    positions: list[frames.Position] = field(default_factory=list)


# Wrong settings show in an optimizer's first steps, so those are checked at once. To check every step would double
# the guard's cost; a later fault is noticed by the step that reads the weight. On an accelerator each check is a
# wait, so there only the first step has one.
_CHECKED_STEPS = 10
_owners: dict[int, _Owner] = {}
_histories: "weakref.WeakKeyDictionary[Optimizer, _History]" = weakref.WeakKeyDictionary()
_healthy_backwards = 0


# The hooks are global, because nothing leads from a weight to its optimizer. They leave other optimizers alone.
@functools.cache
def follow_steps() -> None:
    register_optimizer_step_post_hook(_after_step)


@functools.cache
def guard_steps() -> None:
    """Needed from the first fault on."""
    register_optimizer_step_pre_hook(_before_step)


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
    screen = Screen([None if is_freed(local(weight)) else weight for weight in new])
    for position, weight in enumerate(new):
        reference = weakref.ref(weight, functools.partial(_owners.pop, id(weight)))
        _owners[id(weight)] = _Owner(reference, names.get(id(weight), ""), call.subject.policy, (screen, position))


def fault_among(weights: Sequence[torch.Tensor]) -> Event | None:
    """The event, if one of the weights is spoiled and an optimizer was the last to write to it."""
    for optimizer, history in list(_histories.items()):
        written = [weight for weight in weights if history.versions.get(id(weight)) == version_of(weight)]
        if (event := _fault_of(optimizer, written, history.positions, is_prompt=False)) is not None:
            return event
    return None


def _fault_of(
    optimizer: Optimizer, weights: Sequence[torch.Tensor], positions: list[frames.Position], *, is_prompt: bool
) -> Event | None:
    suspects = (weights[position] for position in sorted(Screen(weights).read()))
    if not (spoiled := [weight for weight in suspects if _owners[id(weight)].was_finite]):
        return None
    names = [_owners[id(weight)].name for weight in spoiled]
    event = spoiled_by(optimizer, spoiled[0], names[0], sites.users(sites.caller_among(positions)), is_prompt=is_prompt)
    return events.with_damage(event, [("weight", name or str(at)) for at, name in enumerate(names)])


def is_excused(optimizer: Optimizer) -> bool:
    """Whether the step that the optimizer is taking has the gradients of a fault that has been dealt with."""
    history = _histories.get(optimizer)
    return (history is not None and history.is_excused) or windows.awaits_verdict(weights_of(optimizer))


def intercept(optimizer: Optimizer) -> None:
    """Drop the optimizer's gradients, if they belong to a faulty step."""
    weights = weights_of(optimizer)
    verdicts = windows.settle(weights)
    if verdicts:
        _histories.setdefault(optimizer, _History()).is_excused = True
    if "warn" in verdicts and "skip" not in verdicts:
        for weight in spoiled_gradients([weight for weight in weights if id(weight) in _owners]):
            _owners[id(weight)].is_excused = True
    overflow = next((verdict for verdict in verdicts if isinstance(verdict, windows.Overflow)), None)
    if "skip" in verdicts:
        _drop(weights)
    elif overflow is not None and getattr(optimizer, "found_inf", None) is None:  # a fused optimizer skips by itself
        cause = "the scaled gradients overflowed, and the optimizer was stepped past the GradScaler"
        event = events.unexplained(sites.users(sites.caller()), "backward", cause, "call scaler.step(optimizer)")
        event = replace(event, kind=kinds.OVERFLOW.name, spoiled=("gradients",))
        if (action := choose(overflow.policy, event)) != "warn":
            _drop(weights)
        announce(event, action, overflow.policy, 1)


@untraced
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    return None if windows.is_calm() else before_update(args, kwargs, functools.partial(intercept, optimizer))


def before_update(args: tuple[Any, ...], kwargs: dict[str, Any], action: Callable[[], None]) -> Arguments | None:
    """For a step's pre-hook to return. It runs the action once the gradients are final: now, or after the closure."""
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(call_closure, closure, action)}
    if len(args) == 2 and callable(args[1]):
        return (args[0], functools.partial(call_closure, args[1], action)), kwargs
    action()
    return None


def call_closure(closure: Callable[[], Any], action: Callable[[], None]) -> Any:
    loss = closure()
    action()
    return loss


@untraced
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    versions = versions_of(optimizer, _owners)
    if (history := _histories.get(optimizer)) is None:
        if not versions:
            return windows.note_step(optimizer, was_taken=True)
        history = _histories[optimizer] = _History()
    is_excused, is_vouched = history.is_excused, history.backwards != _healthy_backwards
    history.is_excused, history.backwards = False, _healthy_backwards
    windows.note_step(optimizer, was_taken=not is_excused)
    history.versions = versions if is_vouched and not is_excused else {}
    history.positions = frames.positions_to_user(sys._getframe(2))
    if history.versions and history.checked < _CHECKED_STEPS:
        _check_now(optimizer, history)
    return None


def _check_now(optimizer: Optimizer, history: _History) -> None:
    weights = [weight for weight in weights_of(optimizer) if id(weight) in _owners]
    history.checked += 1 if all(weight.is_cpu for weight in weights) else _CHECKED_STEPS
    if any(local(weight) is not weight for weight in weights):
        return  # each rank would see its own shard, and they would not agree
    history.versions = {}
    if (event := _fault_of(optimizer, weights, history.positions, is_prompt=True)) is not None:
        policy = _owners[id(weights[0])].policy
        announce(event, choose(policy, event), policy)


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _drop(weights: Sequence[torch.Tensor]) -> None:
    for weight in weights:
        weight.grad = None
