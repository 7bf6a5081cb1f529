"""The checks around an optimizer's step, which the callbacks share with `watch`.

On an accelerator the new weights are looked at after each step, but from the second step on the host reads the result
only when it next waits for the device anyway.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.optim import Optimizer

from fxnan._torch.frames import BackwardStart
from fxnan._torch.tensors import local
from fxnan.findings import Event
from fxnan.graph import sites
from fxnan.guard import events, updates
from fxnan.guard.blame import spoiled_by
from fxnan.guard.policy import Policy, announce, choose
from fxnan.guard.ranks import ALONE
from fxnan.guard.response import Response, Verdict
from fxnan.guard.screen import Screen, spoiled_gradients
from fxnan.watching.explainer import Explainer, Spoiled, with_names


@dataclass
class _Outcome:
    """Of one step. It refers to neither the optimizer nor the model, which must be free to go before it is read."""

    weights: Sequence[torch.Tensor]
    before: Screen
    after: Screen
    policy: Policy
    place: Event
    """Has the stack of the step and, under a trainer, its number."""


@dataclass
class _Past:
    """What is known of an optimizer's steps."""

    left_finite: bool = False
    """If the last one did not, a weight may hold a mask or an old fault."""
    names: dict[int, str] = field(default_factory=dict)
    """Of its weights on an accelerator, by id."""
    unread: _Outcome | None = None


_pasts: "weakref.WeakKeyDictionary[Optimizer, _Past]" = weakref.WeakKeyDictionary()


class Update:
    """One step of an optimizer. Make it when the gradients are final."""

    def __init__(self, optimizer: Optimizer, policy: Policy, explainer: Explainer) -> None:
        self._optimizer, self._policy, self._explainer = optimizer, policy, explainer
        self._past = past = _pasts.setdefault(optimizer, _Past())
        _judge(optimizer, past, is_prompt=False)
        # Of a sharded weight each rank sees its own part, and they would not agree.
        self._weights = [
            each for each in updates.weights_of(optimizer) if each.grad is not None and local(each) is each
        ]
        if updates.is_excused(optimizer) or getattr(optimizer, "found_inf", None) is not None:
            self._weights = []
        self._before, past.left_finite = Screen([] if past.left_finite else self._weights), False

    def check_gradients(self, *, are_unseen: bool = False) -> None:
        """Code between `backward()` and the step can spoil them too. They `are_unseen` if no check came before."""
        is_free = all(each.is_cpu for each in self._weights)
        if not (is_free or are_unseen or self._explainer.may_have_changed(self._weights)):
            return
        spoiled: Spoiled = [("gradient", weight) for weight in spoiled_gradients(self._weights)]
        if spoiled and (event := self._explainer.explain(spoiled, 1.0)) is not None:
            weights, self._weights = self._weights, []
            response = Response(self._policy, ALONE, BackwardStart([], True, None), weights, [], lambda: None)
            try:
                response.act(Verdict(with_names(event, spoiled, self._explainer)))
            finally:
                updates.intercept(self._optimizer)

    def check_weights(self) -> None:
        past, after = self._past, Screen(self._weights)
        is_prompt = after.is_ready or not past.names
        if is_prompt and not after.read() and all(each.is_cpu for each in self._weights):
            past.left_finite = bool(self._weights)
            return
        past.names |= {id(each): self._explainer.name_of(each) for each in self._weights if id(each) not in past.names}
        place = self._policy._placed(events.unexplained(sites.users(sites.caller()), "update", "", ""))
        past.unread = _Outcome(self._weights, self._before, after, self._policy, place)
        if is_prompt:
            _judge(self._optimizer, past, is_prompt=True)


def judge_updates() -> None:
    """Read what the optimizers' last steps have left, and report a weight that one has spoiled."""
    for optimizer, past in list(_pasts.items()):
        _judge(optimizer, past, is_prompt=False)


def _judge(optimizer: Optimizer, past: _Past, *, is_prompt: bool) -> None:
    outcome, past.unread = past.unread, None
    if outcome is None:
        return
    after = outcome.after.read()
    past.left_finite = not after
    if spoiled := [outcome.weights[at] for at in sorted(after) if at not in outcome.before.read()]:
        names = [past.names[id(each)] for each in spoiled]
        event = spoiled_by(optimizer, spoiled[0], names[0], outcome.place.stack, is_prompt=is_prompt)
        event = events.with_damage(event, [("weight", name or str(at)) for at, name in enumerate(names)])
        event = replace(event, step=outcome.place.step)
        announce(event, choose(outcome.policy, event), outcome.policy)
