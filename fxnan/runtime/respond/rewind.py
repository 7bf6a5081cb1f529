"""Put a healthy snapshot back in place, and impose the mildest remedy that has worked in a trial."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch.distributed import is_distributed, is_split, own_rank
from fxnan._torch.interception import paused
from fxnan._torch.modules import users_path
from fxnan.errors import NonFiniteError
from fxnan.findings import Diagnosis, Event, Forecast, Rewind
from fxnan.graph import sites
from fxnan.report.text import render_forecast, render_rewind
from fxnan.runtime.diagnosis import events
from fxnan.runtime.diagnosis.search import Restart, is_cap_needless, ruin_of, with_remedies
from fxnan.runtime.history.course import WINDOW
from fxnan.runtime.history.history import HISTORIES, History, past_of
from fxnan.runtime.history.past import Past, PastStep, Tweak
from fxnan.runtime.journal.models import root_of
from fxnan.runtime.respond.policy import AUDIENCE, Action, MonitorPolicy, Policy
from fxnan.runtime.respond.ranks import Ranks
from fxnan.runtime.respond.skips import SKIPS, Weights
from fxnan.runtime.state.snapshot import weights_of

_FIRST_LIFT = 8 * WINDOW  # steps after a rewind
_FENCE = 10.0  # times the largest gradient of the healthy steps
_SKIPPABLE = ("data", "transient", "code", "precision", "compiler", "unknown")


class Rescue:
    """Tries remedies for a fault, on all ranks together, and carries out a rewind if that is the answer."""

    def __init__(
        self, event: Event, policy: Policy, weights: Weights, ranks: Ranks | None = None, last: PastStep | None = None
    ) -> None:
        self.event, self._policy, self._history = event, policy, HISTORIES.find(weights)
        self._ranks, self._plan, self._has_gone_wrong = ranks or Ranks(), None, False
        self._can_agree = can_rehearse(self._ranks)
        is_on_guard = self._history is not None and self._history.is_on_guard and event.phase != "update"
        self._is_in_the_shard = is_on_guard and "weights" not in event.spoiled
        if policy._keeps_past and event.diagnosis is not None and self._can_agree and not self._is_in_the_shard:
            rewinds = policy.on_fault == "rewind" or callable(policy.on_fault)
            with paused():
                found = with_remedies(event, self._history, self._ranks, last, rewinds=rewinds)
            self.event, self._plan, self._has_gone_wrong = found

    def decide(self, action: Action, *, can_skip: bool = True) -> tuple[Action, str]:
        """Turn "rewind" into "skip" if that is enough, and into "raise", with the reason, if it is not possible."""
        history, policy, diagnosis = self._history, self._policy, self.event.diagnosis
        past = past_of(history)
        if action == "raise" and past is not None and policy.capture_dir is not None:
            return action, _keep_last_healthy(past, Path(policy.capture_dir))
        if action != "rewind":
            return action, ""
        is_spoiled = self._has_gone_wrong or bool({"weights", "optimizer"} & set(self.event.spoiled))
        is_skippable = not is_spoiled and diagnosis is not None and diagnosis.cause in _SKIPPABLE
        is_skippable |= self._is_in_the_shard
        if is_skippable and can_skip and (history is None or history.has_optimizer or past is None):
            return "skip", ""
        if is_skippable and past is not None and self._can_agree and (course := past.course()) is not None:
            steps = self._ranks.gather(mark.step if (mark := past.healthy_mark(course)) else -1)
            self._plan = next((Restart(mark, Tweak()) for mark in past.marks if mark.step == min(steps)), None)
        obstacle = max(self._ranks.gather(_obstacle(past, self._plan, policy, diagnosis)))
        return ("skip" if is_skippable else "raise", obstacle) if obstacle else ("rewind", "")

    @property
    def _record(self) -> Rewind:
        assert self._history is not None and self._plan is not None and self.event.diagnosis is not None
        return _record_of(self._history, self._plan, self.event.diagnosis, self.event.fix)

    @property
    def words(self) -> str:
        return render_rewind(self._record)

    def rewind(self, gradients: Sequence[torch.Tensor] = ()) -> None:
        assert self._history is not None and self._plan is not None
        _rewind(self._history, self._plan, gradients)
        self._policy._note_rewind(self._record)


def can_rehearse(ranks: Ranks) -> bool:
    """One rank alone must not train again, nor go back."""
    is_alone = not is_distributed() or torch.distributed.get_world_size() == 1
    return is_alone or (bool(ranks.modules) and ranks.size == torch.distributed.get_world_size())


def passes_over(weights: Weights, policy: Policy, ranks: Ranks) -> bool:
    """Decide to leave out a step that has the rest of a bad shard, which would call for one rewind after another."""
    history = HISTORIES.find(weights)
    past = past_of(history)
    is_due = history is not None and past is not None and history.is_fenced and past.passed_over < policy.max_skips
    if not any(ranks.gather(is_due)):
        return False
    if history is not None and past is not None:
        past.passed_over, past.fence_until = past.passed_over + 1, history.step + WINDOW
        policy._amend_rewinds(passed_over=past.passed_over)
    return True


def look_into_worry(weights: Weights, policy: Policy, ranks: Ranks, gradients: Sequence[torch.Tensor] = ()) -> bool:
    """Check for a ruin or, if it is time, whether a cap is still needed. Say whether the run has been rewound."""
    history = HISTORIES.find(weights)
    past, rewinds = past_of(history), policy.on_fault == "rewind"
    is_lift = bool(history and past and history.step >= past.lift_at and not past.is_worried)
    if past is not None:
        past.is_worried = False
    if not can_rehearse(ranks):
        return False
    if all(ranks.gather(is_lift)):
        assert history is not None and past is not None
        past.lift_at = history.step + max(history.step // 2, _FIRST_LIFT)
        if is_cap_needless(history, ranks):
            past.caps, past.lift_at = Tweak(), math.inf
            policy._amend_rewinds(lifted_at=history.step)
        return False
    if (found := ruin_of(history, ranks, rewinds=rewinds)) is None:
        return False
    (warning, plan), outcome = found, ""
    assert history is not None and warning.diagnosis is not None
    if rewinds and (obstacle := max(ranks.gather(_obstacle(past, plan, policy, warning.diagnosis)))):
        _give_up(warning, obstacle, policy)
    if rewinds and plan is not None:
        _rewind(history, plan, gradients)
        policy._note_rewind(record := _record_of(history, plan, warning.diagnosis, warning.fix))
        outcome = render_rewind(record)
    policy._warn_of(warning, outcome)
    return rewinds


def look_back(history: History, policy: Policy) -> None:
    """At the end of a run there is no time left to recover, so a shorter stretch of high losses counts."""
    past = history.past
    if past is None or past.is_ruined or policy._lasting or not (policy._keeps_past and can_rehearse(Ranks())):
        return
    if (course := past.course()) is not None and course.is_ruined(past.patience, 2) and not past.is_sweeping():
        with paused():
            if (found := ruin_of(history, Ranks(), rewinds=False, windows=2)) is not None:
                policy._warn_of(found[0])


def _obstacle(past: Past | None, plan: Restart | None, policy: Policy, diagnosis: Diagnosis | None) -> str:
    if past is None or not isinstance(policy, MonitorPolicy) or past.obstacle:
        return f"the run cannot be rewound, because {past.obstacle if past and past.obstacle else 'it has no snapshot'}"
    if past.rewinds >= policy.max_rewinds:
        return f"the run has been rewound {past.rewinds} times already (max_rewinds={policy.max_rewinds})"
    if plan is None:
        untried = diagnosis and diagnosis.untried
        return f"the run cannot be rewound, because {untried or 'no remedy that fxnan can impose has worked'}"
    return ""


def _give_up(warning: Forecast, obstacle: str, policy: Policy) -> None:
    event = events.unexplained(sites.users(sites.caller()), "forward", warning.text, warning.fix)
    event = policy._placed(replace(event, diagnosis=warning.diagnosis, rank=own_rank() and 0))
    message = render_forecast(warning, "error", obstacle)
    for hear in AUDIENCE:
        hear(event, "raise", message)
    raise NonFiniteError(message, event)


def _record_of(history: History, plan: Restart, diagnosis: Diagnosis, fix: str) -> Rewind:
    steps = {"step": history.step, "to_step": plan.mark.step}
    return Rewind(**steps, cause=diagnosis.cause, why=diagnosis.summary, remedy=plan.remedy, fix=fix)


def _rewind(history: History, plan: Restart, gradients: Sequence[torch.Tensor]) -> None:
    """The gradients that are waiting belong to the weights of before, so their step is skipped."""
    past, change = history.past, plan.change
    assert past is not None
    with paused(), torch.no_grad():
        past.go_back_to(plan.mark)
        for optimizer in past.live_optimizers().values() if change.has_fresh_state else ():
            optimizer.state.clear()
        weights = past.trained()
        for gradient in (*gradients, *(weight.grad for weight in weights)):
            if gradient is not None:
                gradient.zero_()
        SKIPS.start_afresh(weights)
    if change.is_a_cap:
        past.caps, past.lift_at = change.on_top_of(past.caps), history.step + _FIRST_LIFT
    if change.left_out:
        sizes = (backward.gradients for step in past.last_steps(WINDOW) for backward in step.backwards)
        past.fence, past.fence_until = _FENCE * max(sizes, default=math.inf), history.step + WINDOW
        past.was_rewound_for_data, past.passed_over = True, 0
    history.start_afresh(plan.mark.step)


@contextlib.contextmanager
def capped(optimizer: Optimizer, number: int, caps: Tweak) -> Iterator[None]:
    """Have the caps hold for one step. The script's schedulers and saved settings see only their own values."""
    if caps.limit < math.inf and getattr(optimizer, "grad_scale", None) is None:
        nn.utils.clip_grad_norm_(weights_of(optimizer), caps.limit)
    with contextlib.ExitStack() as undo:
        for position, group in enumerate(optimizer.param_groups):
            for name in caps.settings.keys() & group.keys():
                undo.callback(group.__setitem__, name, group[name])
                group[name] = caps.settings[name]
            if isinstance(own := group.get("lr"), torch.Tensor):
                undo.callback(own.copy_, own.clone())
                own.clamp_(0 if caps.is_floored else -math.inf, caps.rate_for(math.inf, (number, position)))
            elif own is not None:
                undo.callback(group.__setitem__, "lr", own)
                group["lr"] = caps.rate_for(own, (number, position))
        yield


def _keep_last_healthy(past: Past, folder: Path) -> str:
    """Write the last snapshot that was shown to be healthy, as plain state dicts, and give a line that says so."""
    mark = None if (course := past.course()) is None else past.healthy_mark(course)
    root = root_of(past.models)
    is_sharded = is_split(root)
    if mark is None or mark.level is None or (own_rank() and not is_sharded):
        return ""
    path = folder / (f"last-healthy-rank-{own_rank()}.pt" if is_sharded else "last-healthy.pt")
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with paused(), contextlib.ExitStack() as undo:
            folder.mkdir(parents=True, exist_ok=True)
            undo.callback(draft.unlink, missing_ok=True)
            undo.callback(past.put_back, past.checkpoint())
            states = [optimizer.state_dict() for optimizer in past.visit(mark).values()]
            model = {users_path(name): value for name, value in root.state_dict().items()}
            torch.save({"step": mark.step, "model": model, "optimizers": states}, draft)
            draft.replace(path)
    except Exception as error:  # a full disk must not hide the fault
        return f"the last healthy state could not be written to {folder}: {error}"
    return f"the last healthy state, of step {mark.step}, is in {path}"
