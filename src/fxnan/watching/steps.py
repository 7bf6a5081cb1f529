"""The checks at the end of a `backward()`, which the callbacks share with `watch`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fxnan._torch.frames import BackwardStart
from fxnan.guard import windows
from fxnan.guard.buffers import Copy
from fxnan.guard.ends import Ends
from fxnan.guard.policy import Policy
from fxnan.guard.ranks import Ranks
from fxnan.guard.response import Held, Response, Verdict
from fxnan.guard.screen import Screen
from fxnan.watching.explainer import Explainer, Spoiled, with_names
from fxnan.watching.updates import judge_updates

_held: "weakref.WeakKeyDictionary[nn.Module, Held]" = weakref.WeakKeyDictionary()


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

    def conclude(self, policy: Policy, explainer: Explainer) -> None:
        # A step that is being skipped may keep its NaN where no `.grad` shows it yet, as FSDP does until it reduces.
        watched = () if windows.is_being_skipped(self.weights) else self.weights
        ends = Ends([root for root in self.start.roots if root.numel() == 1], watched)
        buffers: Spoiled = [("buffer", self.buffers[at]) for at in Screen(self.buffers).read()]
        is_suspect = bool(ends.spoiled() or buffers) or explainer.has_doubts()
        judge_updates()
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
        event = explainer.explain(forward, 1.0) if forward or not spoiled or explainer.has_doubts() else None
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
