"""The table of remedies. Each looks at a `Scene`, and offers the changes that are worth a trial.

They stand in the order in which they are tried. The more particular ones come first, since a low enough learning rate
mends almost anything.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fxnan.findings import Cause
from fxnan.hazards.causes import number_text
from fxnan.report.text import listed
from fxnan.runtime.diagnosis.rehearsal import Ending
from fxnan.runtime.diagnosis.scene import Scene, data_of
from fxnan.runtime.history.course import WINDOW
from fxnan.runtime.history.past import Tweak
from fxnan.runtime.state.checkpoint import state_tensors

_MOST_RUNGS, _MOST_GROUPS = 14, 4
_STANDSTILL = 300  # times less than a rate that has trained, at which nothing goes wrong because nothing moves
_UNSCALED = 30.0


@dataclass(frozen=True)
class Remedy:
    change: Tweak
    advice: str
    cause: Cause
    reason: str
    """If the change works, it has shown this."""
    details: Mapping[str, Any] = field(default_factory=dict)
    ending: Ending | None = None
    """The change has been run already, and has given this."""
    imposed: str | None = None
    """These are the words for what a rewind imposes, if the advice will not do."""


Offer = Callable[[Scene], Iterator[Remedy]]
REMEDIES: list[Offer] = []


def remedy(offer: Offer) -> Offer:
    REMEDIES.append(offer)
    return offer


@remedy
def leave_out_batches(scene: Scene) -> Iterator[Remedy]:
    """A few batches are unlike the others, and have thrown the weights off."""
    bad = scene.bad_steps
    if not bad or (bad == [scene.steps[-1].number] and not scene.steps[-1].updates) or len(bad) == len(scene.steps):
        return
    backwards = [backward for step in scene.steps if step.number in bad for backward in step.backwards]
    found = [scene.outsized(backward) for backward in backwards if scene.rehearsal.has_own_batch(backward)]
    peaks = [peak for peak, _, _ in found[-4:]]
    if scene.agreed(len(peaks) == 4 and all(after > 1.2 * before > 0 for before, after in itertools.pairwise(peaks))):
        return  # they have crept up, as what a model feeds back to itself does
    found = [entry for entry in found if entry[0]] or found
    found = max(scene.rehearsal.team.gather(found), key=lambda found: max((entry[0] for entry in found), default=0))
    indices = sorted({index for _, _, indices in found for index in indices})
    steps = f"batch of step {bad[0]}" if len(bad) == 1 else f"batches of steps {_span(bad)}"
    samples = f"sample{'s' if len(indices) > 1 else ''} {_span(indices)} of the data set" if indices else ""
    peak, size, _ = max(found, default=(0.0, 0.0, []))
    holding = f"values reach {peak:.3g}, where the usual size is {size:.3g}" if peak else "healthy weights fail too"
    reason = f"the {steps} threw the run off; {f'in {samples}' if samples else 'there'}, {holding}"
    advice = f"mend or drop {samples or f'the {steps}'}"
    yield Remedy(
        Tweak(left_out=frozenset(bad)), advice, "data", reason, {"dataset_indices": tuple(indices)}, imposed=""
    )


@remedy
def floor_the_rate(scene: Scene) -> Iterator[Remedy]:
    """The schedule has run past its end."""
    for step in scene.steps:
        for rate in (rate for rate in step.rates().values() if not rate >= 0):
            reason = f"the learning rate is {number_text(rate)} at step {step.number}"
            reason += "" if math.isnan(rate) else ", and a negative one climbs the loss"
            advice = "mend the schedule, which may have run past its end, so that the learning rate stays at 0 or above"
            cause: Cause = "optimizer" if math.isnan(rate) else "divergence"
            yield Remedy(Tweak(is_floored=True), advice, cause, reason, imposed="a learning rate of 0 or more")
            return


@remedy
def mend_the_loop(scene: Scene) -> Iterator[Remedy]:
    """The gradients are never zeroed, or a setting of the optimizer is outside its range."""
    if scene.rehearsal.never_clears:
        uncleared = scene.trends.uncleared()
        yield Remedy(Tweak(clears=True), uncleared.advice, "divergence", uncleared.words)
    for name, value in (("momentum", 0.9), ("weight_decay", 0.0)):
        if (reason := scene.trends.bad_setting(name)) is not None:
            imposed = f"a {name} of {value:g}"
            yield Remedy(Tweak(settings={name: value}), reason.advice, "divergence", reason.words, imposed=imposed)


@remedy
def put_a_setting_back(scene: Scene) -> Iterator[Remedy]:
    """A setting other than the rate, such as the momentum or the decay, has changed since the snapshot."""
    steps = (step for step in scene.rehearsal.steps if scene.mark.step - 4 * WINDOW <= step.number <= scene.onset + 1)
    updates = [step.updates[0] for step in steps if step.updates]
    olds, news = (updates[at].settings[0] if updates else {} for at in (0, -1))
    for name, old in olds.items():
        if isinstance(old, float) and "lr" not in name and isinstance(new := news.get(name), float):
            is_far = max(old, new) > 3 * min(old, new) or (max(old, new) < 1 and 1 - old > 3 * (1 - new))
            if is_far and updates[0].optimizer == updates[-1].optimizer:
                reason = f"the optimizer's {name} has gone from {old:g} to {new:g}"
                yield Remedy(Tweak(settings={name: old}), f"a {name} of {old:g}, as before", "divergence", reason)


@remedy
def start_the_optimizer_afresh(scene: Scene) -> Iterator[Remedy]:
    """The run has gone wrong just after an optimizer's state was loaded."""
    if not scene.mark.step <= scene.past.loaded_at <= scene.onset <= scene.past.loaded_at + WINDOW:
        return
    optimizers = scene.past.live_optimizers().values()
    states = (state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict))
    keys = sorted({f"`{key}`" for state in states for key, value in state.items() if getattr(value, "ndim", 0)})
    if any(map(state_tensors, optimizers)):
        reason = f"the optimizer's state that was loaded ({', '.join(keys)}) gives a huge update"
        advice = "resume with a fresh optimizer, and save its state in float32 and with the weights that it belongs to"
        yield Remedy(Tweak(has_fresh_state=True), advice, "optimizer", reason, imposed="a fresh optimizer state")


@remedy
def widen_the_weights(scene: Scene) -> Iterator[Remedy]:
    """The optimizer works in float16."""
    if scene.is_alone and any(weight.dtype is torch.float16 for weight in scene.past.trained()):
        reason = "the weights are in float16, so the optimizer's small moments and its eps round to 0"
        advice = "keep the weights in float32, and use autocast for speed"
        yield Remedy(Tweak(dtype=torch.float32), advice, "precision", reason)


@remedy
def raise_eps(scene: Scene) -> Iterator[Remedy]:
    """The optimizer divides by a moment that can be 0, and adds next to nothing."""
    groups = (group for update in scene.steps[0].updates for group in update.settings)
    for eps in [eps for group in groups if isinstance(eps := group.get("eps"), int | float) and eps < 1e-20][:1]:
        reason = f"the optimizer's eps is {eps:g}, so it divides by 0 where a gradient is 0"
        yield Remedy(
            Tweak(settings={"eps": 1e-8}), "give the optimizer eps=1e-8", "optimizer", reason, imposed="eps=1e-8"
        )


@remedy
def standardise(scene: Scene) -> Iterator[Remedy]:
    """The inputs have been large from the first step on."""
    if not scene.is_alone or scene.mark.step != scene.history.first_step or scene.course.progress:
        return
    large = {data.shape[1:]: data.float() for data in data_of(scene.probes[0]) if data.abs().mean() >= _UNSCALED}
    moments = {shape: (data.mean(0), data.std(0).nan_to_num(1).clamp_min(1e-6)) for shape, data in large.items()}

    def scaled(data: torch.Tensor) -> torch.Tensor:
        if not (data.is_floating_point() and data.shape[1:] in moments and data.abs().mean() >= _UNSCALED / 4):
            return data
        mean, scatter = moments[data.shape[1:]]
        return ((data - mean) / scatter).to(data)

    if large:
        size = max(data.abs().max().item() for data in large.values())
        reason = f"the data is unscaled, and reaches {size:.3g}"
        advice = "standardise each column of the inputs and the targets to a mean of 0 and a variance of 1"
        if (ending := scene.run(Tweak(data=scaled))).loss < ending.losses[0]:  # the losses before are on another scale
            yield Remedy(Tweak(data=scaled), advice, "divergence", reason, ending=ending)


@remedy
def lower_the_rate(scene: Scene) -> Iterator[Remedy]:
    """Go down a ladder of rates. The highest that holds is at the edge, so the advice is the one below it."""
    tops: dict[tuple[int, int], float] = {}
    for group, rate in (pair for step in scene.steps for pair in step.rates().items()):
        tops[group] = max(tops.get(group, 0.0), scene.past.caps.rate_for(rate, group))
    if not 0 < (top := max(tops.values(), default=0.0)) < math.inf or _is_bottomless(scene):
        return
    endings: dict[float, Ending] = {}
    has_trained = scene.mark.step > scene.history.first_step or scene.past.loaded_at >= scene.mark.step
    least = min(scene.steps[0].rate, top) / _STANDSTILL if has_trained else 0.0
    for rate in itertools.islice(itertools.takewhile(lambda rate: rate >= least, _ladder(top)), _MOST_RUNGS):
        endings[rate] = scene.run(Tweak(rate=rate))
        if len(working := [rate for rate, ending in endings.items() if scene.is_near(ending.loss, 1 / 4)]) > 1:
            break
    best = min(endings, key=lambda rate: (not endings[rate].loss < math.inf, endings[rate].loss))
    rate = working[-1] if working else best
    change, ending, where = Tweak(rate=rate), endings[rate], ""
    kinds = sorted(set(tops.values()), reverse=True)
    for kind in kinds[:_MOST_GROUPS] if working and len(kinds) > 1 else ():
        narrow = replace(change, groups=frozenset(group for group in tops if tops[group] == kind))
        if kind > rate and scene.is_near((alone := scene.run(narrow)).loss, 1 / 4):
            change, ending, top, where = narrow, alone, kind, _words_for(scene, sorted(narrow.groups))
            break
    reason = f"the learning rate{where} {_course_of_the_rate(scene, change, top)}"
    yield Remedy(change, f"a learning rate of {rate:g} or less{where}", "divergence", reason, ending=ending)


@remedy
def clip(scene: Scene) -> Iterator[Remedy]:
    """The script does not clip its gradients."""
    clips = any(min(update.limit, update.value_limit) < math.inf for step in scene.steps for update in step.updates)
    if scene.agreed(clips) or _is_bottomless(scene):
        return
    sizes = [backward.gradients for step in scene.steps[:WINDOW] for backward in step.backwards]
    usual = max(scene.rehearsal.team.gather(min(filter(math.isfinite, sizes), default=1.0)))
    limit = min(1.0 if usual > 0.1 or not usual else next(_ladder(30 * usual)), scene.past.caps.limit / 3)
    reason = "a few large gradients throw the run off"
    yield Remedy(Tweak(limit=limit), f"clipping to a norm of {limit:g}", "divergence", reason)


def _is_bottomless(scene: Scene) -> bool:
    """A slower run would only get there later."""
    return scene.agreed(scene.trends.is_bottomless or scene.trends.runaway(scene.name_of) is not None)


def _ladder(top: float) -> Iterator[float]:
    """Give the numbers 0.3, 0.1, 0.03 and so on that lie well below the top."""
    rungs = (float(f"{digit}e{power}") for power in itertools.count(math.ceil(math.log10(top)), -1) for digit in (3, 1))
    return (rung for rung in rungs if rung < top / 1.5)


def _course_of_the_rate(scene: Scene, change: Tweak, top: float) -> str:
    steps = [step for step in scene.rehearsal.steps if step.updates and step.number >= scene.mark.step - 1]
    of_groups = (
        [rate for group, rate in step.rates().items() if group in (change.groups or [group])] for step in steps
    )
    rates = [max(rates, default=0.0) for rates in of_groups]
    for step, (before, after) in zip(steps[1:], itertools.pairwise(rates), strict=True):
        if after > 3 * before > 0 and after > change.rate:
            return f"jumped from {before:.3g} to {after:.3g} at step {step.number}, which is too high"
    return f"has risen to {top:.3g}, which is too high" if top > 1.2 * rates[0] else f"of {top:.3g} is too high"


def _words_for(scene: Scene, groups: Sequence[tuple[int, int]]) -> str:
    number, position = groups[0]
    name = scene.name_of(scene.past.live_optimizers()[number].param_groups[position]["params"][0])
    return f" for the group of `{name}`" if name else f" for parameter group {position}"


def _span(numbers: Sequence[int]) -> str:
    is_run = len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
    return f"{numbers[0]} to {numbers[-1]}" if is_run else listed(numbers)
