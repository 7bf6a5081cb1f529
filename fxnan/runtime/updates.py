"""Stand before and behind each optimizer's step: drop the gradients of a faulty one, and check the new weights.

`watch` and the callbacks have every step checked. That would double the guard's cost, so it has only an optimizer's
first steps checked, where wrong settings show; after those, the step that reads a spoiled weight names the optimizer.
On an accelerator only the first check is read at once, and the others when the host next waits anyway.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fxnan import kinds
from fxnan._torch import frames
from fxnan._torch.autograd import version_of, versions_of
from fxnan._torch.tensors import is_freed, local
from fxnan.findings import Diagnosis, Event, Frame
from fxnan.graph import sites
from fxnan.runtime import events
from fxnan.runtime.blame import update_event
from fxnan.runtime.finite import FiniteCheck, spoiled_gradients
from fxnan.runtime.policy import Action, Policy, announce, choose
from fxnan.runtime.skips import Skips, Weights, weights_of

_CHECKED_STEPS = 10


class _Guarded(NamedTuple):
    """A weight that guarded steps train."""

    reference: weakref.ref[torch.Tensor]
    name: str
    policy: Policy


class _Written(NamedTuple):
    """A step's new weights. It refers to neither the optimizer nor the model, which must be free to go."""

    weights: Weights
    check: FiniteCheck
    policy: Policy
    place: Event
    """Has the stack of the step and, under a trainer, its number."""


@dataclass
class _LastUpdate:
    """What is known of an optimizer's last step."""

    steps: int = 0
    checked: int = 0
    backwards: int = -1
    """The count of healthy guarded `backward()` calls at that time."""
    is_excused: bool = False
    """Its gradients were a faulty step's."""
    versions: dict[int, int] = field(default_factory=dict)
    """Of each weight that it wrote and that has not been checked, by id."""
    positions: list[frames.Position] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    unread: _Written | None = None


class Updates:
    def __init__(self, skips: Skips, diagnosed: Callable[[Event, Weights], Event]) -> None:
        self.healthy_backwards = 0
        """Guarded ones. After one, a weight that is spoiled is the optimizer's doing."""
        self.has_unread = False
        self.guarded: dict[int, _Guarded] = {}
        self._skips, self._diagnosed = skips, diagnosed
        self._histories: weakref.WeakKeyDictionary[Optimizer, _LastUpdate] = weakref.WeakKeyDictionary()
        self._first_looks = WeakIdKeyDictionary()
        """A check of each weight, with its position there. One that held a mask then is not the optimizer's doing."""

    def claim(self, weights: Weights, names: Mapping[int, str], policy: Policy) -> None:
        """A guard trains the weights."""
        self._look_at(weights)
        for weight in weights:
            reference = weakref.ref(weight, partial(self.guarded.pop, id(weight)))
            self.guarded[id(weight)] = _Guarded(reference, names.get(id(weight), ""), policy)

    def inside_backward(self, optimizer: Optimizer) -> None:
        """The optimizer steps before the step can be judged, so its own gradients have to decide."""
        weights = weights_of(optimizer)
        if spoiled_gradients(weights):
            self._history(optimizer).is_excused = True
            for weight in weights:
                weight.grad = None
        self._skips.note_step_inside_backward(weights, was_taken=any(weight.grad is not None for weight in weights))

    def intercept(self, optimizer: Optimizer) -> None:
        """Drop the optimizer's gradients, if they belong to a faulty step."""
        if not (taints := self._skips.settle(weights := weights_of(optimizer))):
            return
        self._history(optimizer).is_excused = True
        action: Action = "skip" if "skip" in taints else "warn"
        event, policy = None, next((each for each in taints if isinstance(each, Policy)), None)
        if policy and action != "skip" and getattr(optimizer, "found_inf", None) is None:  # a fused one skips itself
            cause = "the scaled gradients overflowed, and the optimizer was stepped past the GradScaler"
            event = events.unexplained(sites.users(sites.caller()), "backward", cause, "call scaler.step(optimizer)")
            event = replace(event, kind=kinds.OVERFLOW.name, spoiled=("gradients",))
            event = replace(
                event,
                diagnosis=Diagnosis(
                    cause="optimizer", summary="an update was taken that the scaler would have skipped"
                ),
            )
            action = choose(policy, event)
        if action == "warn" and (event or "warn" in taints):
            self._forget(spoiled_gradients(weights))
        for weight in () if action == "warn" else weights:
            weight.grad = None
        if event and policy:
            announce(event, action, policy, 1)

    def begin(self, optimizer: Optimizer) -> Weights:
        """For `watch` and the callbacks, once the gradients are final. Gives the weights to check after the step."""
        self.judge()
        is_excused = self._history(optimizer).is_excused or self._skips.awaits_optimizer(weights_of(optimizer))
        if is_excused or getattr(optimizer, "found_inf", None) is not None:
            return []
        # Of a sharded weight each rank sees its own part, and they would not agree.
        weights = [each for each in weights_of(optimizer) if each.grad is not None and local(each) is each]
        self._look_at(weights)
        return weights

    def check(self, optimizer: Optimizer, weights: Weights, policy: Policy, name_of: Callable[[Any], str]) -> None:
        """The optimizer has just written the weights."""
        history, check = self._history(optimizer), FiniteCheck(weights)
        history.checked += 1 if check.is_ready else _CHECKED_STEPS
        is_prompt = check.is_ready or not history.names
        if not check.is_ready or check.read():
            history.names |= {id(each): name_of(each) for each in weights if id(each) not in history.names}
            place = policy._placed(events.unexplained(sites.users(sites.caller()), "update", "", ""))
            history.unread, self.has_unread = _Written(weights, check, policy, place), True
            if is_prompt:
                self.judge(is_prompt=True)

    def judge(self, *, is_prompt: bool = False) -> None:
        """Read the checks that are waiting, and report a weight that an optimizer has spoiled."""
        self.has_unread = False
        for optimizer, history in list(self._histories.items()):
            if history.unread is not None:
                (weights, check, policy, place), history.unread = history.unread, None
                if event := self._fault_of(optimizer, weights, check, history.names, place.stack, is_prompt=is_prompt):
                    self._forget([weights[at] for at in check.read()])
                    event = self._diagnosed(replace(event, step=place.step), weights)
                    announce(event, choose(policy, event), policy)

    def after_step(self, optimizer: Optimizer, frame: FrameType) -> None:
        versions = versions_of(optimizer, self.guarded)
        history = self._history(optimizer) if versions else self._histories.get(optimizer) or _LastUpdate()
        is_excused, is_vouched = history.is_excused, history.backwards != self.healthy_backwards
        history.steps += 1
        history.is_excused, history.backwards = False, self.healthy_backwards
        self._skips.note_step(optimizer, was_taken=not is_excused)
        history.versions = versions if is_vouched and not is_excused else {}
        history.positions = frames.positions_to_user(frame)
        if history.versions and history.checked < _CHECKED_STEPS:
            weights = [weight for weight in weights_of(optimizer) if id(weight) in versions]
            if all(local(weight) is weight for weight in weights):
                history.versions = {}
                self.check(optimizer, weights, self.guarded[id(weights[0])].policy, lambda w: self.guarded[id(w)].name)

    def fault_among(self, weights: Weights) -> Event | None:
        """The event, if one of the weights is spoiled and an optimizer's unchecked step was the last to write it."""
        for optimizer, history in list(self._histories.items()):
            written = [weight for weight in weights if history.versions.get(id(weight)) == version_of(weight)]
            names = {id(weight): self.guarded[id(weight)].name for weight in written if id(weight) in self.guarded}
            stack = sites.users(sites.caller_among(history.positions))
            if event := self._fault_of(optimizer, written, FiniteCheck(written), names, stack, is_prompt=False):
                return event
        return None

    def _fault_of(
        self,
        optimizer: Optimizer,
        weights: Weights,
        check: FiniteCheck,
        names: Mapping[int, str],
        stack: tuple[Frame, ...],
        *,
        is_prompt: bool,
    ) -> Event | None:
        looks = ((weights[at], self._first_looks.get(weights[at])) for at in sorted(check.read()))
        if not (spoiled := [weight for weight, look in looks if look and look[1] not in look[0].read()]):
            return None
        event = update_event(
            optimizer,
            spoiled[0],
            names[id(spoiled[0])],
            stack,
            is_prompt=is_prompt,
            is_first=self._history(optimizer).steps <= 1,
        )
        return events.with_damage(event, [("weight", names[id(each)] or str(at)) for at, each in enumerate(spoiled)])

    def _history(self, optimizer: Optimizer) -> _LastUpdate:
        return self._histories.get(optimizer) or self._histories.setdefault(optimizer, _LastUpdate())

    def _look_at(self, weights: Weights) -> None:
        new = [each for each in weights if each not in self._first_looks and not is_freed(local(each))]
        check = FiniteCheck(new)
        self._first_looks.update({weight: (check, at) for at, weight in enumerate(new)})

    def _forget(self, weights: Weights) -> None:
        """They are spoiled, and are looked at anew before an optimizer is blamed again."""
        for weight in weights:
            self._first_looks.pop(weight, None)
            self.guarded.pop(id(weight), None)


def before_update(args: tuple[Any, ...], kwargs: dict[str, Any], action: Callable[[], None]) -> Any:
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
