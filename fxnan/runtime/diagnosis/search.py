"""Try remedies on the steps that led to a fault or a ruin, and let the one that works decide the diagnosis."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fxnan import kinds
from fxnan._util.progress import progress
from fxnan.findings import Attempt, Cause, Diagnosis, Event, Forecast, Frame
from fxnan.graph import sites
from fxnan.graph.devices import is_out_of_memory, is_the_users
from fxnan.graph.holdings import is_users
from fxnan.graph.nested import named_tensors
from fxnan.hazards.causes import number_text
from fxnan.kinds.kind import KINDS
from fxnan.runtime.diagnosis.rehearsal import Rehearsal, Team, Unfit
from fxnan.runtime.diagnosis.remedies import REMEDIES, Remedy, clip, leave_out_batches, lower_the_rate
from fxnan.runtime.diagnosis.scene import Scene
from fxnan.runtime.history.course import WINDOW
from fxnan.runtime.history.history import History, past_of
from fxnan.runtime.history.past import Mark, PastStep, Tweak
from fxnan.runtime.journal.entries import Stretch, calls_behind, name_of
from fxnan.runtime.state.finite import spoiled_among

_GUESSES = ("detach", "sample", "multinomial", "bernoulli", "argmax")
_RESTART = "go back to a checkpoint from before it"


class Restart(NamedTuple):
    """A rewind would go back to this snapshot, and impose this change."""

    mark: Mark
    change: Tweak
    remedy: str = ""


class _Found(NamedTuple):
    remedy: Remedy | None
    plan: Restart | None
    attempts: tuple[Attempt, ...]
    """The one for the remedy comes first."""
    has_tried_rates: bool = False
    is_repeated: bool = False
    """The control has gone wrong as the run did."""
    untried: str = ""


def with_remedies(
    event: Event, history: History | None, team: Team, last: PastStep | None, *, rewinds: bool
) -> tuple[Event, Restart | None, bool]:
    """Give the event with what was tried, a plan if there is one, and whether the weights have gone wrong."""
    diagnosis = event.diagnosis
    assert diagnosis is not None
    is_plain = diagnosis.cause in ("divergence", "optimizer") or diagnosis.onset is not None or event.phase == "update"
    is_overflow = KINDS[event.kind].goal == "overflow" or event.kind == kinds.UNEXPLAINED.name
    is_likely = is_overflow or event.arrived_in == "weight" or event.kind == kinds.FAILED_CHECK.name
    if not (is_plain or (diagnosis.cause in ("code", "precision", "unknown") and (is_likely or rewinds))):
        return event, None, False
    try:
        rehearsal = Rehearsal(past_of(history), team, last)
        assert history is not None
        scene = Scene(rehearsal, history)
        if not (is_plain or scene.has_grown):
            return event, None, False
        if not (rewinds and is_plain) and scene.agreed(history.step < scene.past.tried_at + 4 * WINDOW):
            raise Unfit(f"remedies were tried at step {scene.past.tried_at} already")
        scene.past.tried_at, lines = history.step, _GuiltyLine()
        if event.phase == "update" and any(is_users(type(own)) for own in scene.past.live_optimizers().values()):
            scene.around_update = lambda: lines
        with _searching(scene):
            found = _search(scene, rewinds=rewinds)
    except Unfit as reason:
        untried = replace(diagnosis, untried=str(reason))
        return replace(event, diagnosis=untried) if is_plain else event, None, is_plain
    if lines.stack:
        cause = f"{lines.words} in the optimizer's step, and so {event.cause}"
        fix = "keep this operand away from 0, as by adding eps before the root or the division"
        return replace(event, stack=lines.stack, cause=cause, fix=fix), None, True
    if not (is_plain or is_likely):
        return event, found.plan, found.plan is not None
    diagnosis, fix = _revised(diagnosis, event.fix, scene, found, is_plain=is_plain)
    return replace(event, diagnosis=diagnosis, fix=fix), found.plan, is_plain or found.plan is not None


def ruin_of(
    history: History | None, team: Team, *, rewinds: bool, windows: int = 3
) -> tuple[Forecast, Restart | None] | None:
    """Check whether a loss that has stayed high comes from worse weights, and if so find out why."""
    try:
        rehearsal = Rehearsal(past_of(history), team)
        assert history is not None
        scene, past, course = Scene(rehearsal, history), rehearsal.past, rehearsal.course
        if not course.is_ruined(past.patience, windows) or scene.agreed(_is_meant_to_move(scene)):
            return None
        with _searching(scene):
            news, olds = (rehearsal.losses_at(mark, scene.latest_batches) for mark in (None, scene.mark))
            now, then = statistics.median(news), statistics.median(olds)
            is_worse = statistics.fmean(new > old for new, old in zip(news, olds, strict=True)) > 0.8
            if not (is_worse and now > then + max(course.margin, now - course.best.loss) / 2):  # the task is harder
                if not scene.agreed(any(scene.outsized(batch)[0] for batch in scene.latest_batches)):  # or it may end
                    past.start_from_here(now)
                return None
            if _is_on_schedule(scene, now) or scene.agreed(rehearsal.reverses_gradients(scene.probes[0])):
                return None
            found = _search(scene, rewinds=rewinds)
    except Unfit:
        return None
    is_explained = found.remedy is not None
    was_written = scene.agreed(past.written_at >= scene.mark.step)
    if not is_explained and ((was_written and not found.is_repeated) or now < course.best.loss + 2 * course.margin):
        if was_written:  # as by pruning
            past.start_from_here(now)
        return None
    past.is_ruined = True
    evidence = f"on the last {len(scene.latest_batches)} batches, the weights of step {scene.mark.step} "
    evidence += f"have a loss of {then:.3g}, and today's have {now:.3g}"
    summary = "the weights have become worse, and nothing shows why"
    diagnosis = Diagnosis(cause="unknown", summary=summary, evidence=(evidence,), onset=scene.onset)
    diagnosis, fix = _revised(diagnosis, _RESTART, scene, found, is_plain=True)
    level = course.recent(past.patience, 1)[0]
    text = (
        f"the loss has gone from {course.best.loss:.3g} to {level:.3g} since step {scene.onset}, and has not recovered"
    )
    return Forecast(step=history.step, subject="loss", text=text, diagnosis=diagnosis, fix=fix), found.plan


def is_cap_needless(history: History | None, team: Team) -> bool:
    """Tell whether the last steps do as well without what a rewind has imposed."""
    with contextlib.suppress(Unfit):
        rehearsal = Rehearsal(past_of(history), team)
        assert history is not None
        scene, caps = Scene(rehearsal, history), rehearsal.past.caps
        with _searching(scene):
            capped = scene.run(Tweak()).loss
            try:
                scene.past.caps = Tweak()
                return scene.run(Tweak()).loss <= capped + scene.course.margin / 8
            finally:
                scene.past.caps = caps
    return False


@contextlib.contextmanager
def _searching(scene: Scene) -> Iterator[None]:
    rehearsal = scene.rehearsal
    try:
        with progress("trying remedies", rehearsal.seconds) as show, rehearsal.staged():
            rehearsal.on_step = lambda seconds: show(seconds, f"{len(scene.attempts)} tried")
            yield
    except Unfit:
        raise
    except Exception as error:  # the user's optimizer or model need not be fit to run again
        if is_the_users(error):
            raise
        raise Unfit("the memory ran out" if is_out_of_memory(error) else f"a second run raised {error!r}") from error


def _search(scene: Scene, *, rewinds: bool) -> _Found:
    """Stop at the first remedy that works. A rewind goes on to one that it can impose."""
    try:
        if not scene.is_repeated:
            return _without_a_change(scene)
    except Unfit as reason:
        return _without_a_trial(scene, str(reason))
    best, plan, attempts, has_tried_rates = None, None, scene.attempts, False
    for offer in REMEDIES:
        if (
            best is not None
            and (plan is not None or not rewinds)
            and not (offer is clip and best.change.rate < math.inf)
        ):
            continue
        try:
            for remedy in offer(scene):
                attempt = scene.attempt(remedy.advice, remedy.change, remedy.ending)
                attempts.insert(0 if attempt.helped and best is None else len(attempts), attempt)
                best = best or (remedy if attempt.helped else None)
                has_tried_rates |= offer is lower_the_rate
                is_too_mild = bool(remedy.change.left_out) and scene.past.was_rewound_for_data
                if attempt.helped and plan is None and remedy.change.can_be_imposed and not is_too_mild:
                    plan = Restart(
                        scene.mark, remedy.change, remedy.advice if remedy.imposed is None else remedy.imposed
                    )
        except Unfit:
            if offer is lower_the_rate and not attempts:
                raise
    if plan is None and best is not None and best.change.left_out:
        plan = Restart(scene.mark, best.change)
    return _Found(best, plan, tuple(attempts), has_tried_rates, is_repeated=True)


def _without_a_trial(scene: Scene, reason: str) -> _Found:
    """Batches on which healthy weights fail too are evidence by themselves, and a rewind past them imposes nothing."""
    remedy = next(leave_out_batches(scene), None)
    return _Found(remedy, None if remedy is None else Restart(scene.mark, remedy.change), (), untried=reason)


def _without_a_change(scene: Scene) -> _Found:
    """The same steps train well, so whatever went wrong was no part of them."""
    jumps = scene.rehearsal.team.gather(scene.jump and (scene.jump[0], scene.name_of(scene.jump[1]), *scene.jump[2:]))
    if (jump := next(filter(None, jumps), None)) is None:
        return _Found(None, Restart(scene.mark, Tweak()), ())
    step, name, before, after = jump
    leap = f"from {before:.3g} to {number_text(after)} by step {step}"
    reason = f"the norm of `{name}` leapt {leap}, which the same steps do not repeat"
    advice = f"{_RESTART}, and suspect the memory, or code that writes to `{name}` or to its moments"
    remedy = Remedy(Tweak(), advice, "weights", reason, {"module": name.rpartition(".")[0]})
    attempt = replace(scene.attempt(advice, Tweak(), scene.control), helped=True, control_loss=None)
    return _Found(remedy, Restart(scene.mark, Tweak()), (attempt,))


def _revised(diagnosis: Diagnosis, fix: str, scene: Scene, found: _Found, *, is_plain: bool) -> tuple[Diagnosis, str]:
    remedy, attempts = found.remedy, found.attempts
    if remedy is None:
        if not is_plain:
            return diagnosis, fix
        if found.has_tried_rates and diagnosis.cause == "divergence" and scene.trends.reason(scene.name_of).is_the_rate:
            diagnosis = replace(
                diagnosis, summary=f"{_lead(diagnosis, scene.onset)}, and a lower learning rate does not help"
            )
            fix = "look at the loss and at the module in which the growth began"
        untried = found.untried or f"the same steps did not go wrong again from step {scene.mark.step}"
        return replace(diagnosis, tried=attempts, untried="" if found.is_repeated else untried), fix
    diagnosis = replace(diagnosis, untried=found.untried)
    cause: Cause = "optimizer" if diagnosis.cause == "optimizer" and remedy.cause == "precision" else remedy.cause
    if diagnosis.cause == "weights" and remedy.change.has_fresh_state:
        return replace(diagnosis, tried=attempts), remedy.advice
    if diagnosis.cause == "data" and (cause != "data" or len(remedy.change.left_out) == 1):
        is_same = cause == "data"  # it has the field and the column too
        if is_same or (diagnosis.field is not None and not remedy.change.is_a_cap):
            return replace(diagnosis, tried=attempts if is_same else ()), fix
    onset = scene.onset if diagnosis.onset is None else diagnosis.onset
    summary = (
        f"{_lead(diagnosis, onset)}; {remedy.reason}" if diagnosis.cause == cause == "divergence" else remedy.reason
    )
    ruled_out = tuple(line for line in diagnosis.ruled_out if not line.startswith(f"{cause}:"))
    revised = replace(diagnosis, cause=cause, summary=summary, ruled_out=ruled_out, tried=attempts, onset=onset)
    return replace(replace(revised, dataset_indices=(), field=None, columns=()), **remedy.details), remedy.advice


def _lead(diagnosis: Diagnosis, onset: int) -> str:
    where = f" in `{diagnosis.module}`" if diagnosis.module else ""
    return f"growth began at step {onset if diagnosis.onset is None else diagnosis.onset}{where}"


def _is_meant_to_move(scene: Scene) -> bool:
    """The loss of a model that plays against another, or that learns from its own guesses, is no measure of it."""
    last = scene.rehearsal.steps[-WINDOW:]
    has_rivals = len({update.optimizer for step in last for update in step.updates}) > 1
    if has_rivals and len({backward.key for step in last for backward in step.backwards}) > 1:
        return True
    if scene.past.guessed_at.maxlen == len(scene.past.guessed_at) and scene.past.guessed_at[0] >= last[0].number:
        return True
    crossings = sum(before * after < 0 for before, after in itertools.pairwise(scene.course.losses.values()))
    if crossings > max(len(scene.course.losses) / 8, WINDOW):  # as a policy gradient's does, which has no best value
        return True
    recordings = [backward.recording for step in last for backward in step.backwards if backward.recording]
    calls = calls_behind([recording.root for recording in recordings], Stretch())
    cuts = (call for call in calls if not call.has_gradients or name_of(call.function) in _GUESSES)
    guesses = calls_behind([call.results() for call in cuts], Stretch())
    weights: list[Any] = [weight for call in guesses for model in call.models for weight in model.parameters()]
    weights += (value.reference() for call in guesses for value in call.operands if value.call is None)
    return any(id(weight) in scene.past.weights for weight in weights)


def _is_on_schedule(scene: Scene, loss: float) -> bool:
    """A schedule has restarted and the loss is as at first, or it is coming down and some progress is left."""
    steps, mark, course = [step for step in scene.steps if step.updates], scene.mark, scene.course
    if not steps:
        return False
    top = max(step.rate for step in steps)
    has_restarted = 1.5 * mark.rate < top <= 1.05 * mark.top_rate
    is_falling = mark.rate < top and 0 < steps[-1].rate < steps[-2:][0].rate
    has_cycles = any("max_lr" in group for update in steps[-1].updates for group in update.settings)
    share = 2 if has_restarted else 3 / 4 if is_falling or has_cycles else 0
    return loss < course.best.loss + share * course.progress


class _GuiltyLine(TorchFunctionMode):
    """Finds the first call in the user's own optimizer that makes Inf or NaN from finite tensors."""

    stack: tuple[Frame, ...] = ()
    words = ""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_clear = not (self.stack or spoiled_among(list(named_tensors([args, kwargs]).values())))
        result = function(*args, **kwargs or {})
        if is_clear and isinstance(result, torch.Tensor) and name_of(function) != "__get__" and spoiled_among([result]):
            value = result[~result.isfinite()].flatten()[0].item()
            self.stack, self.words = sites.caller(), f"{name_of(function).strip('_')} gave {number_text(value)}"
        return result
