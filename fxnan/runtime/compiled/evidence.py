"""Add what the flags of a guarded step say to the evidence that the monitor judges."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import nn

from fxnan import kinds
from fxnan._torch import autograd
from fxnan._torch.frames import BackwardStart
from fxnan.findings import Event
from fxnan.graph import sites
from fxnan.graph.step import SinkRole
from fxnan.runtime.compiled import trail
from fxnan.runtime.compiled.calls import GraphCall, Half, call_of
from fxnan.runtime.compiled.flags import ExitCheck
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.trial import Trial, trial_of
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.monitor.follower import supervisor_of
from fxnan.runtime.respond.evidence import StepEvidence
from fxnan.runtime.respond.policy import Policy

_MOST_LENT = 2  # of each half, the calls for whose replay FSDP gathers weights


class CompiledEvidence(StepEvidence):
    def __init__(self, journal: Journal, policy: Policy, start: BackwardStart, calls: Sequence[GraphCall]) -> None:
        """The flags of the `calls` have been read."""
        self._calls, leaves = calls, _leaves_beyond(start)
        self.dropped: Sequence[GraphCall] = ()
        """No `backward()` ran through these calls, but the value may have come from them."""
        self._functions = list(dict.fromkeys(filter(None, (call.function for call in calls))))
        self._sees_every_leaf = bool(start.roots) and start.accumulates and all(w.grad is not None for w in leaves)
        escapes = {call: [alarm for alarm in call.alarms if self._has_escaped(call, alarm)] for call in calls}
        self._escapes = {call: alarms for call, alarms in escapes.items() if alarms}
        self._first = [*trail.in_time(self._escapes, "forward"), *trail.in_time(self._escapes, "backward")][:1]
        policy = self._first[0].graph.policy if self._first else policy  # each model may have a Guard of its own
        own = [weight for call in calls if "backward" in call.readings for weight in call.weights]
        super().__init__(
            journal=journal,
            policy=supervisor_of(journal) or policy,
            start=start,
            weights=[weight for weight in dict.fromkeys((*own, *leaves)) if weight.requires_grad and weight.is_leaf],
            losses=_losses_beyond(start),
            leaves=leaves,
            models=[model for call in calls for model in call.stack.modules[-1:]],
        )

    def is_suspect(self) -> bool:
        return bool(self._escapes or self.spoiled() or self._spoiled_results())

    def fault(self, scale: float) -> Event | None:
        self._calls = sorted({*self._calls, *filter(GraphCall.read, self.dropped)}, key=lambda call: call.time)
        if (event := trail.explain(self._escapes, self._calls, "forward", self.trial)) is not None:
            return event
        if (has_loss := "loss" in dict(self.spoiled(scale))) or self._spoiled_results():
            if (event := self._born_outside("forward")).kind != kinds.UNEXPLAINED.name or has_loss:
                return event
            for function in self._functions:
                function.learn_masks()
            if self._spoiled_results():
                return event
        if not (trail.in_time(self._escapes, "backward") or self.spoiled()):
            return None
        if scale > 1:
            event = trail.singularity(self._calls, scale, self.trial)
            is_all_compiled = not (self.losses or self.leaves or any(call.is_part for call in self._calls))
            return event or (None if is_all_compiled else self.trial.birth)
        return trail.explain(self._escapes, self._calls, "backward", self.trial) or self._born_outside("backward")

    def _born_outside(self, half: Half) -> Event:
        """The value may also have been born in a graph that handed it on."""
        event = self.trial.birth or trail.first_event({call: call.alarms for call in self._calls}, half, self.trial)
        cause = "every compiled graph is clear: the value was born in uncompiled code that leads to this line"
        return event or events.unexplained(sites.caller_of(self.start.frame), half, cause, events.WATCH_IT)

    def damage(self, scale: float) -> Iterator[tuple[SinkRole, str]]:
        for call, alarms in self._escapes.items():
            yield from (alarm.key for alarm in alarms if call.is_alarm(alarm) and alarm.test != "domain")
        yield from self._spoiled_results()
        yield from super().damage(scale)

    @cached_property
    def trial(self) -> Trial:
        self.journal.catch_up()
        for call in self._calls:
            if call.function is not None and (unit := call.function.unit) is not None and not unit.positions:
                unit.positions = list(call.stack.positions[call.stack.depth :])
        trial = trial_of(self.journal, self.start.roots, list(filter(None, (part.unit for part in self._functions))))
        trial.snapshots += (snapshot for call in self._calls for snapshot in call.snapshots)
        if (function := self._first[0].function if self._first else None) and (function.args or function.kwargs):
            trial.failed_call = {"model": function.compiled, "args": function.args, "kwargs": function.kwargs}
            if function.unit is not None and function.unit.random is not None:
                trial.failed_call["random"] = function.unit.random
        return trial

    def modules_to_replay(self) -> list[nn.Module]:
        alarms = {call: call.alarms for call in self._calls}
        halves = trail.in_time(alarms, "forward"), trail.in_time(alarms, "backward")
        return [module for half in halves for call in list(half)[:_MOST_LENT] for module in call.stack.modules]

    def _spoiled_results(self) -> list[tuple[SinkRole, str]]:
        return [result for function in self._functions for result in function.spoiled_results()]

    def _has_escaped(self, call: GraphCall, alarm: ExitCheck) -> bool:
        """What other code takes in has not escaped yet, since that code may mask it."""
        if alarm.position is None:
            return True
        if any(other.takes(call, alarm) for other in self._calls):
            return False
        if alarm.role == "gradient":
            is_leaf = call.upstream.get(call.graph.names.index(("input", alarm.name))) is None
            return is_leaf or not self._sees_every_leaf
        returned = None if call.function is None else call.function.returned
        return returned is None or (call.time, alarm.name) in returned


def _losses_beyond(start: BackwardStart) -> list[torch.Tensor]:
    nodes = ((root, autograd.behind_factors(root.grad_fn)) for root in start.roots if root.numel() == 1)
    return [root for root, node in nodes if node is not None and call_of(node) is None]


def _leaves_beyond(start: BackwardStart) -> list[torch.Tensor]:
    """Give the weights and inputs whose gradients uncompiled code finishes. A guarded graph checks its own."""
    pending, seen, leaves = [root.grad_fn for root in start.roots if start.accumulates], set(), []
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if (leaf := autograd.leaf_of(node)) is not None:
            leaves.append(leaf)
        elif (call := call_of(node)) is not None and call.args:
            pending += call.upstream.values()
        else:
            pending += [following for following, _ in node.next_functions]
    return leaves
