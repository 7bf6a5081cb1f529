"""Stand before and behind each optimizer's step: drop the gradients of a faulty one, and check the new weights.

The check reads the norms that the history takes: at each step under `watch` and the callbacks, and otherwise at the
first steps and then now and then. In between, the step that reads a spoiled weight names the optimizer.
"""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import FrameType

from torch.optim import Optimizer

from fxnan import kinds
from fxnan._torch import frames
from fxnan._torch.autograd import version_of, versions_of
from fxnan._torch.tensors import local
from fxnan.findings import Diagnosis, Event
from fxnan.graph import sites
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.blame import update_event
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.history.history import HISTORIES, History
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.models import names_in_running_code
from fxnan.runtime.respond.policy import Action, Policy, announce, choose
from fxnan.runtime.respond.skips import SKIPS, Weights
from fxnan.runtime.state.finite import spoiled_among, spoiled_gradients
from fxnan.runtime.state.snapshot import CLOCK, weights_of


@dataclass
class _LastUpdate:
    """Holds what is known of an optimizer's last step."""

    steps: int = 0
    vouched_at: int = -1
    is_excused: bool = False
    """Its gradients were a faulty step's."""
    versions: dict[int, int] = field(default_factory=dict)
    """From finite gradients it wrote the weights with these ids, and left them at these versions."""
    positions: Sequence[frames.Position] = ()
    reported: set[int] = field(default_factory=set)
    """The weights with these ids were spoiled already."""
    unread: tuple[History, Policy, int | None] | None = None
    """The new weights' norms are on their way to this history. The number is the trainer's step."""


class Updates:
    def __init__(self) -> None:
        self.has_unread = False
        self._lasts: weakref.WeakKeyDictionary[Optimizer, _LastUpdate] = weakref.WeakKeyDictionary()
        self._vouched: weakref.WeakKeyDictionary[History, tuple[int, weakref.ref[Policy], bool]]
        self._vouched = weakref.WeakKeyDictionary()

    def vouch(self, history: History, policy: Policy, *, checks_each: bool = False) -> None:
        """Hear that a model's gradients are finite, so that a weight that is spoiled next is its optimizer's doing."""
        self._vouched[history] = next(CLOCK), weakref.ref(policy), checks_each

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
        if policy and action != "skip" and not _skips_itself(optimizer):
            cause = "the scaled gradients overflowed, and the optimizer was stepped past the GradScaler"
            event = events.unexplained(sites.users(sites.caller()), "backward", cause, "call scaler.step(optimizer)")
            found = Diagnosis(cause="optimizer", summary="an update was taken that the scaler would have skipped")
            event = replace(event, kind=kinds.OVERFLOW.name, spoiled=("gradients",), diagnosis=found)
            action = choose(policy, event)
        if action == "warn" and (event or "warn" in taints):
            self._last(optimizer).reported.update(map(id, spoiled_gradients(weights)))
        for weight in () if action == "warn" else weights:
            weight.grad = None
        if event and policy:
            announce(event, action, policy, 1)

    def unchecked_gradients(self, optimizer: Optimizer) -> Weights:
        """Give the weights whose final gradients one rank can check, unless a fault has been found in them already."""
        weights = weights_of(optimizer)
        if self._last(optimizer).is_excused or SKIPS.awaits_optimizer(weights) or _skips_itself(optimizer):
            return []
        return [weight for weight in weights if weight.grad is not None and local(weight) is weight]

    def after_step(self, optimizer: Optimizer, history: History | None, frame: FrameType) -> None:
        last = self._last(optimizer)
        is_excused, last.is_excused, last.steps, last.versions = last.is_excused, False, last.steps + 1, {}
        SKIPS.note_step(optimizer, was_taken=not is_excused)
        if history is None:
            return
        time, reference, checks_each = self._vouched.get(history) or (last.vouched_at, None, False)
        is_vouched, last.vouched_at = time != last.vouched_at and not is_excused, time
        policy = reference() if reference and is_vouched else None
        weights = HISTORIES.note_update(history, optimizer, is_due=checks_each and policy is not None)
        if policy is not None:
            last.versions, last.positions = versions_of(optimizer), frames.positions_to_user(frame.f_back)
            if weights and local(weights[0]) is weights[0]:  # of a sharded weight the ranks would not agree
                step = policy._placed(events.unexplained((), "update", "", "")).step
                last.unread, self.has_unread = (history, policy, step), True
                if weights[0].is_cpu or last.steps == 1:  # any other is read when the host next waits anyway
                    self.judge(is_prompt=True)

    def judge(self, *, is_prompt: bool = False) -> None:
        """Read the checks that are waiting, and report a weight that an optimizer has spoiled."""
        self.has_unread = False
        for optimizer, last in list(self._lasts.items()):
            if last.unread is not None:
                (history, policy, step), last.unread = last.unread, None
                history.settle(waits=True)
                if all(math.isfinite(series.recent[-1].total) for series in history.of("weights")):
                    last.versions, last.reported = {}, set()
                elif event := self.fault_among(weights := weights_of(optimizer), is_prompt=is_prompt):
                    event = diagnosed(replace(event, step=step), Trial(Journal()), weights)
                    announce(event, choose(policy, event), policy)

    def fault_among(self, weights: Weights, *, is_prompt: bool = False) -> Event | None:
        """Give the event if one of the weights is spoiled, and an optimizer's step was the last to write it."""
        trained = set(map(id, history.first_finite())) if (history := HISTORIES.find(weights)) else set[int]()
        for optimizer, last in list(self._lasts.items()):
            versions = {key: last.versions[key] for key in (last.versions.keys() & trained) - last.reported}
            if spoiled := spoiled_among([own for own in weights if versions.get(id(own)) == version_of(own)]):
                last.reported.update(map(id, spoiled))
                names, stack = list(map(names_in_running_code(None), spoiled)), sites.caller_among(last.positions)
                event = update_event(optimizer, spoiled[0], names[0], sites.users(stack), is_prompt, last.steps <= 1)
                return events.with_damage(event, [("weight", name or str(at)) for at, name in enumerate(names)])
        return None

    def _last(self, optimizer: Optimizer) -> _LastUpdate:
        return self._lasts.get(optimizer) or self._lasts.setdefault(optimizer, _LastUpdate())


UPDATES = Updates()


def _skips_itself(optimizer: Optimizer) -> bool:
    """A fused optimizer is told of an overflow by its scaler."""
    return getattr(optimizer, "found_inf", None) is not None
