"""Stand before and behind each optimizer's step: drop the gradients of a faulty one, and check the new state.

The weights are checked after every update, but for the plainest: one of PyTorch's own SGD or Adam, in a wide float, on
gradients that were measured and are modest. Those are checked now and then, and at each save.
"""

import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import NamedTuple

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from fxnan import kinds
from fxnan._torch import frames
from fxnan._torch.autograd import version_of, versions_of
from fxnan._torch.tensors import has_values, local
from fxnan.findings import Diagnosis, Event
from fxnan.graph import sites
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.blame import state_event, update_event
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.history.history import HISTORIES, History, Norms, trained_by
from fxnan.runtime.journal.journal import THIS_THREAD, Journal
from fxnan.runtime.journal.models import names_in_running_code
from fxnan.runtime.respond.policy import Action, Policy, announce, choose
from fxnan.runtime.respond.rewind import Rescue
from fxnan.runtime.respond.skips import SKIPS, Overflow, Weights
from fxnan.runtime.state.finite import spoiled_among, spoiled_gradients
from fxnan.runtime.state.snapshot import CLOCK, weights_of

_PLAIN = (SGD, Adam, AdamW)
_NUMBERS = frozenset({int, float})
_MODEST, _LEAST_EPS = 1e12, 1e-15  # with these and a rate below 1, neither the update nor its moments can overflow
_MOMENTS_EVERY = 64  # steps


@dataclass
class _LastUpdate:
    """Holds what is known of an optimizer's last step."""

    steps: int = 0
    history: int = 0
    """Its weights have the history with this id."""
    vouched_at: int = -1
    is_excused: bool = False
    """Its gradients were a faulty step's."""
    dropped: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    """These weights have had these gradients taken away for the running step."""
    versions: dict[int, int] = field(default_factory=dict)
    """From finite gradients it wrote the weights with these ids, and left them at these versions."""
    was_plain: bool = False
    """It cannot have spoiled a weight, unless from a state that was spoiled."""
    positions: Sequence[frames.Position] = ()
    reported: set[int] = field(default_factory=set)
    """The weights and moments with these ids were spoiled already."""


class _UpdateCheck(NamedTuple):
    """The norms of what an update has written are on their way to the host."""

    optimizer: weakref.ref[Optimizer]
    positions: Sequence[frames.Position]
    history: History
    policy: Policy
    step: int | None
    owners: list[int]
    weights: Norms
    moments: Norms | None


class Updates:
    def __init__(self) -> None:
        self.unread: list[_UpdateCheck] = []
        self._lasts: weakref.WeakKeyDictionary[Optimizer, _LastUpdate] = weakref.WeakKeyDictionary()
        self._vouched: weakref.WeakKeyDictionary[History, tuple[int, weakref.ref[Policy], bool]]
        self._vouched = weakref.WeakKeyDictionary()

    def vouch(self, history: History, policy: Policy, *, checks_each: bool = False) -> None:
        """Hear that a model's gradients are finite, so that a weight that is spoiled next is its optimizer's doing."""
        self._vouched[history] = next(CLOCK), weakref.ref(policy), checks_each

    def policy_of(self, history: History) -> Policy | None:
        return self._vouched[history][1]() if history in self._vouched else None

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
        policy, event = next((taint for taint in taints if isinstance(taint, Overflow)), (None, None))
        if not policy or action == "skip" or _skips_itself(optimizer):
            event = None
        elif event is not None:
            action = choose(policy, event)
        else:
            cause = "the scaled gradients overflowed, and the optimizer was stepped past the GradScaler"
            event = events.unexplained(sites.users(sites.caller()), "backward", cause, "call scaler.step(optimizer)")
            found = Diagnosis(cause="optimizer", summary="an update was taken that the scaler would have skipped")
            event = replace(event, kind=kinds.OVERFLOW.name, spoiled=("gradients",), diagnosis=found)
            action = choose(policy, event)
        if action == "warn" and (event or "warn" in taints):
            self._last(optimizer).reported.update(map(id, spoiled_gradients(weights)))
        for weight in () if action == "warn" else weights:
            self._last(optimizer).dropped += [] if weight.grad is None else [(weight, weight.grad)]
            weight.grad = None
        if action == "skip" and (aftermath := THIS_THREAD.journal.aftermath) is not None:
            aftermath.begin(sys._getframe(1))
        if event and policy:
            announce(event, action, policy, 1)

    def unchecked_gradients(self, optimizer: Optimizer) -> Weights:
        """Give the weights whose final gradients one rank can check, unless a fault has been found in them already."""
        weights = weights_of(optimizer)
        if self._last(optimizer).is_excused or SKIPS.awaits_optimizer(weights) or _skips_itself(optimizer):
            return []
        return [weight for weight in weights if weight.grad is not None and local(weight) is weight]

    def passes_unchecked(self, optimizer: Optimizer, history: History) -> bool:
        """It stands for `after_step` at a plain update of a quiet step, and says whether this is one."""
        last = self._lasts.get(optimizer)
        if (
            last is None
            or last.history != id(history)
            or not (history.gradient_size < _MODEST and _is_plain(optimizer))
        ):
            return False
        last.steps, last.versions, last.was_plain = last.steps + 1, versions_of(optimizer), True
        return True

    def after_step(self, optimizer: Optimizer, history: History | None, frame: FrameType) -> None:
        last = self._last(optimizer)
        is_excused, last.is_excused, last.steps, last.versions = last.is_excused, False, last.steps + 1, {}
        while last.dropped:  # the script may read them
            weight, gradient = last.dropped.pop()
            weight.grad = gradient.detach().zero_() if gradient.requires_grad else gradient.zero_()
        SKIPS.note_step(optimizer, was_taken=not is_excused)
        if history is None:
            return
        time, reference, checks_each = self._vouched.get(history) or (last.vouched_at, None, False)
        is_vouched, last.vouched_at = time != last.vouched_at and not is_excused, time
        sizes, last.history = HISTORIES.note_update(history, optimizer), id(history)
        if not (reference and is_vouched) or (policy := reference()) is None:
            return
        last.versions, last.positions = versions_of(optimizer), frames.positions_to_user(frame.f_back)
        is_plain, size = _is_plain(optimizer), history.gradient_size
        last.was_plain = sizes is None and is_plain and size < _MODEST and not checks_each
        if last.was_plain:
            return
        weights = trained_by(optimizer)
        if local(weights[0]) is not weights[0] or not has_values(weights[0]):  # ranks would not agree on a shard
            return
        # Without the size of the gradients, the moments are checked at each step that the history notes.
        with_moments = size >= _MODEST or last.steps % _MOMENTS_EVERY == 1 or (sizes and not (is_plain and size >= 0))
        moments = Norms([moment for _, _, moment in _moments_of(optimizer)]) if with_moments else None
        owners, sizes = list(map(id, weights)), sizes or Norms(weights)
        is_ready = sizes.is_ready and not self.unread
        if is_ready and math.isfinite(sum(sizes.read(), 0.0 if moments is None else sum(moments.read()))):
            last.versions, last.reported = {}, set()
            return
        step = policy._placed(events.unexplained((), "update", "", "")).step
        self.unread.append(
            _UpdateCheck(weakref.ref(optimizer), last.positions, history, policy, step, owners, sizes, moments)
        )
        if sizes.is_ready or last.steps == 1:  # any other is read when the host next waits anyway
            self.judge(is_prompt=True)

    def judge(self, *, is_prompt: bool = False) -> bool:
        """Read the checks that are waiting, and report what an optimizer has spoiled. Say whether it has rewound."""
        while self.unread:
            check = self.unread.pop(0)
            check.history.settle(waits=True)
            firsts, optimizer = check.history.first_sizes, check.optimizer()
            pairs = zip(check.owners, check.weights.read(), strict=True)
            sizes = [size for owner, size in pairs if math.isfinite(firsts.get(owner, 0.0))]
            if math.isfinite(sum(sizes, 0.0 if check.moments is None else sum(check.moments.read()))):
                if optimizer is not None:
                    self._last(optimizer).versions, self._last(optimizer).reported = {}, set()
                continue
            weights = [] if optimizer is None else weights_of(optimizer)
            event = self.fault_among(weights, is_prompt=is_prompt) or (optimizer and self._spoiled_moment(optimizer))
            if optimizer is None and not math.isfinite(sum(sizes)):
                cause = "this step wrote Inf or NaN into a weight"
                stack = sites.users(sites.caller_among(check.positions))
                event = replace(events.unexplained(stack, "update", cause, kinds.UPDATE.fix), spoiled=("weights",))
            if event:
                event = diagnosed(replace(event, step=check.step), Trial(Journal()), weights)
                rescue = Rescue(event, check.policy, weights)
                action, outcome = rescue.decide(choose(check.policy, rescue.event))
                announce(rescue.event, action, check.policy, outcome=rescue.words if action == "rewind" else outcome)
                if action == "rewind":
                    rescue.rewind()
                    self.unread.clear()
                    for last in self._lasts.values():
                        last.versions, last.reported = {}, set()
                    return True
        return False

    def moments_for(self, history: History) -> list[torch.Tensor]:
        """Give the state that optimizers keep for the history's weights."""
        optimizers = (optimizer for optimizer in list(self._lasts) if HISTORIES.find(weights_of(optimizer)) is history)
        return [moment for optimizer in optimizers for _, _, moment in _moments_of(optimizer)]

    def event_for(self, spoiled: Weights) -> Event | None:
        """Give the event, with its diagnosis, if an optimizer has spoiled one of these weights or moments."""
        moments = (self._spoiled_moment(optimizer, spoiled) for optimizer in list(self._lasts))
        event = self.fault_among(spoiled) or next(filter(None, moments), None)
        return event and diagnosed(event, Trial(Journal()), spoiled)

    def _spoiled_moment(self, optimizer: Optimizer, among: Weights | None = None) -> Event | None:
        last, moments = self._last(optimizer), {id(entry[2]): entry for entry in _moments_of(optimizer)}
        suspects = [entry[2] for entry in moments.values()] if among is None else among
        spoiled = spoiled_among([part for part in suspects if id(part) in moments.keys() - last.reported])
        last.reported.update(map(id, spoiled))
        for weight, key, moment in (moments[id(part)] for part in spoiled):
            if not spoiled_among([weight]):
                stack = sites.users(sites.caller_among(last.positions))
                return state_event(optimizer, key, moment, names_in_running_code(None)(weight), stack)
        return None

    def fault_among(self, weights: Weights, *, is_prompt: bool = False) -> Event | None:
        """Give the event if one of the weights is spoiled, and an optimizer's step was the last to write it."""
        trained = set(map(id, history.first_finite())) if (history := HISTORIES.find(weights)) else set[int]()
        for optimizer, last in list(self._lasts.items()):
            if last.was_plain and not spoiled_among([moment for _, _, moment in _moments_of(optimizer)]):
                continue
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


def _is_plain(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups if type(optimizer) in _PLAIN else ():
        rate, eps, weights = group["lr"], group.get("eps", 1.0), group["params"]
        first, second = group.get("betas") or (group["momentum"], group["dampening"])
        if not _NUMBERS.issuperset(map(type, (rate, first, second))):  # a tensor may lie on a device
            return False
        if not (0 <= rate < 1 and first < 1 and second < 1 and eps >= _LEAST_EPS and group["weight_decay"] < _MODEST):
            return False
        if weights and weights[0].dtype is torch.float16:
            return False
    return type(optimizer) in _PLAIN


def _moments_of(optimizer: Optimizer) -> Iterator[tuple[torch.Tensor, str, torch.Tensor]]:
    """A single number is left out, since it may be a best loss that starts at inf."""
    for weight, state in list(optimizer.state.items()):
        for key, moment in state.items() if isinstance(state, dict) and isinstance(weight, torch.Tensor) else ():
            is_float = isinstance(moment, torch.Tensor) and moment.is_floating_point()
            if is_float and (moment.dim() or (key != "step" and not weight.dim())):
                yield weight, str(key), moment


def _skips_itself(optimizer: Optimizer) -> bool:
    """A fused optimizer is told of an overflow by its scaler."""
    return getattr(optimizer, "found_inf", None) is not None
