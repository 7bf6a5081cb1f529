"""Stand before and behind each optimizer's step: drop the gradients of a faulty one, and check the new weights.

`watch` and the callbacks have every step checked. That would double the guard's cost, so it has only an optimizer's
first steps checked, where wrong settings show; after those, the step that reads a spoiled weight names the optimizer.
On an accelerator only the first check is read at once, and the others when the host next waits anyway.
"""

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
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.blame import update_event
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.respond.policy import Action, Policy, announce, choose
from fxnan.runtime.respond.skips import SKIPS, Weights
from fxnan.runtime.state.finite import FiniteCheck, spoiled_gradients
from fxnan.runtime.state.snapshot import weights_of

_CHECKED_STEPS = 10


class _Guarded(NamedTuple):
    """Guarded steps train this weight."""

    reference: weakref.ref[torch.Tensor]
    name: str
    policy: Policy


class _Written(NamedTuple):
    """Holds a step's new weights. It refers to neither the optimizer nor the model, which must be free to go."""

    weights: Weights
    check: FiniteCheck
    policy: Policy
    place: Event
    """It has the stack of the step and, under a trainer, its number."""


@dataclass
class _LastUpdate:
    """Holds what is known of an optimizer's last step."""

    steps: int = 0
    checked: int = 0
    backwards: int = -1
    """There had been so many healthy guarded calls of `backward()` by then."""
    is_excused: bool = False
    """Its gradients were a faulty step's."""
    versions: dict[int, int] = field(default_factory=dict)
    """Each weight, by id, that it wrote and that has not been checked was left at this version."""
    positions: list[frames.Position] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    unread: _Written | None = None


class Updates:
    def __init__(self) -> None:
        self.healthy_backwards = 0
        """This counts the guarded ones. After one, a weight that is spoiled is the optimizer's doing."""
        self.has_unread = False
        self.guarded: dict[int, _Guarded] = {}
        self._lasts: weakref.WeakKeyDictionary[Optimizer, _LastUpdate] = weakref.WeakKeyDictionary()
        self._first_looks = WeakIdKeyDictionary()
        """Each weight stands with its first check, and its position there. One that held a mask then is not the optimizer's doing."""

    def claim(self, weights: Weights, names: Mapping[int, str], policy: Policy) -> None:
        """Hear that the weights are trained under this policy."""
        self._look_at(weights)
        for weight in weights:
            reference = weakref.ref(weight, partial(self.guarded.pop, id(weight)))
            self.guarded[id(weight)] = _Guarded(reference, names.get(id(weight), ""), policy)

    def is_guarded(self, optimizer: Optimizer) -> bool:
        return bool(self.guarded) and any(id(weight) in self.guarded for weight in weights_of(optimizer))

    def inside_backward(self, optimizer: Optimizer) -> None:
        """The optimizer steps before the step can be judged, so its own gradients have to decide."""
        weights = weights_of(optimizer)
        if spoiled_gradients(weights):
            self._last(optimizer).is_excused = True
            for weight in weights:
                weight.grad = None
        SKIPS.note_step_inside_backward(weights, was_taken=any(weight.grad is not None for weight in weights))

    def intercept(self, optimizer: Optimizer) -> None:
        """Drop the optimizer's gradients, if they belong to a faulty step."""
        if not (taints := SKIPS.settle(weights := weights_of(optimizer))):
            return
        self._last(optimizer).is_excused = True
        action: Action = "skip" if "skip" in taints else "warn"
        event, policy = None, next((taint for taint in taints if isinstance(taint, Policy)), None)
        if policy and action != "skip" and getattr(optimizer, "found_inf", None) is None:  # a fused one skips itself
            cause = "the scaled gradients overflowed, and the optimizer was stepped past the GradScaler"
            event = events.unexplained(sites.users(sites.caller()), "backward", cause, "call scaler.step(optimizer)")
            found = Diagnosis(cause="optimizer", summary="an update was taken that the scaler would have skipped")
            event = replace(event, kind=kinds.OVERFLOW.name, spoiled=("gradients",), diagnosis=found)
            action = choose(policy, event)
        if action == "warn" and (event or "warn" in taints):
            self._forget(spoiled_gradients(weights))
        for weight in () if action == "warn" else weights:
            weight.grad = None
        if event and policy:
            announce(event, action, policy, 1)

    def begin(self, optimizer: Optimizer) -> Weights:
        """`watch` and the callbacks call this once the gradients are final, and get the weights to check later."""
        self.judge()
        is_excused = self._last(optimizer).is_excused or SKIPS.awaits_optimizer(weights_of(optimizer))
        if is_excused or getattr(optimizer, "found_inf", None) is not None:
            return []
        # Of a sharded weight each rank sees its own part, and they would not agree.
        weights = [weight for weight in weights_of(optimizer) if weight.grad is not None and local(weight) is weight]
        self._look_at(weights)
        return weights

    def check(self, optimizer: Optimizer, weights: Weights, policy: Policy, name_of: Callable[[Any], str]) -> None:
        """Check the weights that the optimizer has just written."""
        last, check = self._last(optimizer), FiniteCheck(weights)
        last.checked += 1 if check.is_ready else _CHECKED_STEPS
        is_prompt = check.is_ready or not last.names
        if not check.is_ready or check.read():
            last.names |= {id(weight): name_of(weight) for weight in weights if id(weight) not in last.names}
            place = policy._placed(events.unexplained(sites.users(sites.caller()), "update", "", ""))
            last.unread, self.has_unread = _Written(weights, check, policy, place), True
            if is_prompt:
                self.judge(is_prompt=True)

    def judge(self, *, is_prompt: bool = False) -> None:
        """Read the checks that are waiting, and report a weight that an optimizer has spoiled."""
        self.has_unread = False
        for optimizer, last in list(self._lasts.items()):
            if last.unread is not None:
                (weights, check, policy, place), last.unread = last.unread, None
                if event := self._fault_of(optimizer, weights, check, last.names, place.stack, is_prompt=is_prompt):
                    self._forget([weights[at] for at in check.read()])
                    event = diagnosed(replace(event, step=place.step), Trial(Journal()), weights)
                    announce(event, choose(policy, event), policy)

    def after_step(self, optimizer: Optimizer, frame: FrameType) -> None:
        versions = versions_of(optimizer, self.guarded)
        last = self._last(optimizer) if versions else self._lasts.get(optimizer) or _LastUpdate()
        is_excused, is_vouched = last.is_excused, last.backwards != self.healthy_backwards
        last.steps += 1
        last.is_excused, last.backwards = False, self.healthy_backwards
        SKIPS.note_step(optimizer, was_taken=not is_excused)
        last.versions = versions if is_vouched and not is_excused else {}
        last.positions = frames.positions_to_user(frame)
        if last.versions and last.checked < _CHECKED_STEPS:
            weights = [weight for weight in weights_of(optimizer) if id(weight) in versions]
            if all(local(weight) is weight for weight in weights):
                last.versions = {}
                self.check(optimizer, weights, self.guarded[id(weights[0])].policy, lambda w: self.guarded[id(w)].name)

    def fault_among(self, weights: Weights) -> Event | None:
        """Give the event, if one of the weights is spoiled and an optimizer's unchecked step was the last to write it."""
        for optimizer, last in list(self._lasts.items()):
            written = [weight for weight in weights if last.versions.get(id(weight)) == version_of(weight)]
            names = {id(weight): self.guarded[id(weight)].name for weight in written if id(weight) in self.guarded}
            stack = sites.users(sites.caller_among(last.positions))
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
        name, is_first = names.get(id(spoiled[0]), ""), self._last(optimizer).steps <= 1
        event = update_event(optimizer, spoiled[0], name, stack, is_prompt=is_prompt, is_first=is_first)
        damage = [names.get(id(weight)) or str(number) for number, weight in enumerate(spoiled)]
        return events.with_damage(event, [("weight", name) for name in damage])

    def _last(self, optimizer: Optimizer) -> _LastUpdate:
        return self._lasts.get(optimizer) or self._lasts.setdefault(optimizer, _LastUpdate())

    def _look_at(self, weights: Weights) -> None:
        new = [weight for weight in weights if weight not in self._first_looks and not is_freed(local(weight))]
        check = FiniteCheck(new)
        self._first_looks.update({weight: (check, at) for at, weight in enumerate(new)})

    def _forget(self, weights: Weights) -> None:
        """They are spoiled, and are looked at anew before an optimizer is blamed again."""
        for weight in weights:
            self._first_looks.pop(weight, None)
            self.guarded.pop(id(weight), None)


UPDATES = Updates()
