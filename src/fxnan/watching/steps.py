"""The checks at the end of a `backward()` and around an optimizer's step, which the callbacks share with `watch`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch.frames import BackwardStart
from fxnan._torch.tensors import local
from fxnan.capture.scene import Scene
from fxnan.findings import Event
from fxnan.graph import sites
from fxnan.graph.step import SinkRole
from fxnan.guard import events, updates, windows
from fxnan.guard.blame import spoiled_by
from fxnan.guard.buffers import Copy
from fxnan.guard.ends import Ends
from fxnan.guard.policy import Policy, announce, choose
from fxnan.guard.ranks import ALONE, Ranks
from fxnan.guard.response import Held, Response, Verdict
from fxnan.guard.screen import Screen, spoiled_gradients

Spoiled = Sequence[tuple[SinkRole, torch.Tensor]]
"""For a gradient, the tensor is its weight."""

_held: "weakref.WeakKeyDictionary[nn.Module, Held]" = weakref.WeakKeyDictionary()
_left_finite: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
"""The optimizers whose last step left every weight finite. Of any other, a weight may hold a mask or an old fault."""


class Explainer(Protocol):
    def explain(self, spoiled: Spoiled, scale: float) -> Event | None:
        """None if all that is spoiled is a mask, or goes away without the loss scale."""

    def name_of(self, tensor: torch.Tensor) -> str: ...

    def scene(self) -> Scene | None: ...


@dataclass
class Backward:
    """A `backward()` that has just ended."""

    start: BackwardStart
    weights: Sequence[torch.Tensor]
    is_fresh: bool
    """Its weights had no gradients, so that no step is being accumulated."""
    buffers: Sequence[torch.Tensor]
    """Those that the step has changed."""
    saved: Copy | None
    replicas: Sequence[tuple[nn.Module, bool]]
    """The DDP or FSDP modules that it ran through, each with whether it reduced their gradients."""
    scale: Callable[[], float]

    def conclude(self, policy: Policy, explainer: Explainer, *, is_suspect: bool = False) -> None:
        """It `is_suspect` from the start if a guard has seen a fault."""
        # A step that is being skipped may keep its NaN where no `.grad` shows it yet, as FSDP does until it reduces.
        watched = () if windows.is_being_skipped(self.weights) else self.weights
        ends = Ends([root for root in self.start.roots if root.numel() == 1], watched)
        buffers: Spoiled = [("buffer", self.buffers[at]) for at in Screen(self.buffers).read()]
        is_suspect = is_suspect or bool(ends.spoiled() or buffers)
        if self.saved is not None and self.weights:
            windows.note_start(self.weights[0], self.saved, is_fresh=self.is_fresh)
        if is_suspect:
            self._respond(policy, explainer, lambda: self._diagnose(explainer, ends, buffers))
        elif self.replicas or not windows.is_calm():
            self._respond(policy, explainer, None)

    def _diagnose(self, explainer: Explainer, ends: Ends, buffers: Spoiled) -> Verdict:
        """No loss scale excuses what forward has spoiled."""
        scale = self.scale()
        spoiled = [*ends.spoiled(scale), *buffers]
        forward = [each for each in spoiled if each[0] != "gradient"]
        event = explainer.explain(forward, 1.0) if forward or not spoiled else None
        if event is None and len(spoiled) > len(forward):
            event = explainer.explain([each for each in spoiled if each[0] == "gradient"], scale)
        return Verdict(is_overflow=scale > 1) if event is None else Verdict(with_names(event, spoiled, explainer))

    def _respond(self, policy: Policy, explainer: Explainer, diagnose: Callable[[], Verdict] | None) -> None:
        """Without `diagnose`, this rank has nothing to report."""
        reducing = list(dict.fromkeys(module for module, reduces in self.replicas if reduces))
        ranks = Ranks(reducing)
        weights = list({id(each): each for each in (*self.weights, *ranks.weights)}.values())
        response = Response(policy, ranks, self.start, weights, [self.saved] if self.saved else [], explainer.scene)
        if self.replicas and not reducing:
            if diagnose is not None and (held := response.hold(diagnose())) is not None:
                _held.setdefault(self.replicas[0][0], held)
        elif (held := next(filter(None, [_held.pop(module, None) for module in reducing]), None)) is not None:
            response.act(response.agree(True, functools.partial(Verdict, held.event), held))
        else:
            response.act(response.agree(diagnose is not None, diagnose or Verdict))


def with_names(event: Event, spoiled: Spoiled, explainer: Explainer) -> Event:
    """`reach` leaves out a name that is a number."""
    sinks = [(role, explainer.name_of(each) or str(at)) for at, (role, each) in enumerate(spoiled)]
    return events.with_damage(event, sinks) if sinks else event


class Update:
    """One step of an optimizer. Make it when the gradients are final."""

    def __init__(self, optimizer: Optimizer, policy: Policy, explainer: Explainer) -> None:
        self._optimizer, self._policy, self._explainer = optimizer, policy, explainer
        # Of a sharded weight each rank sees its own part, and they would not agree.
        self._weights = [
            each for each in updates.weights_of(optimizer) if each.grad is not None and local(each) is each
        ]
        if updates.is_excused(optimizer) or getattr(optimizer, "found_inf", None) is not None:
            self._weights = []
        self._before = {} if optimizer in _left_finite else Screen(self._weights).read()
        _left_finite.discard(optimizer)

    def check_gradients(self) -> None:
        """Code between `backward()` and the step, such as clipping, can spoil them too."""
        spoiled: Spoiled = [("gradient", weight) for weight in spoiled_gradients(self._weights)]
        if spoiled and (event := self._explainer.explain(spoiled, 1.0)) is not None:
            weights, self._weights = self._weights, []
            response = Response(self._policy, ALONE, BackwardStart([], True, None), weights, [], lambda: None)
            try:
                response.act(Verdict(with_names(event, spoiled, self._explainer)))
            finally:
                updates.intercept(self._optimizer)

    def check_weights(self) -> None:
        after = Screen(self._weights).read()
        if self._weights and not after:
            _left_finite.add(self._optimizer)
        if not (spoiled := [self._weights[at] for at in sorted(after) if at not in self._before]):
            return
        name, stack = self._explainer.name_of(spoiled[0]), sites.users(sites.caller())
        event = spoiled_by(self._optimizer, spoiled[0], name, stack, is_prompt=True)
        event = with_names(event, [("weight", each) for each in spoiled], self._explainer)
        announce(event, choose(self._policy, event), self._policy)
