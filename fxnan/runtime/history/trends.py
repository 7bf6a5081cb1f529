"""Tell from a run's history whether it diverged, where that began, and the likely reason."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fxnan.runtime.history.growth import Rise, rise_of
from fxnan.runtime.history.history import HISTORIES, History, Measure
from fxnan.runtime.history.series import Series

_UNCLEARED_STEPS = 3
_UNSCALED, _RUNAWAY = 100.0, 8.0
_LEAST_RUNAWAY = 12  # samples
WORDS: dict[Measure, str] = {
    "loss": "the loss",
    "gradients": "the gradients' norm",
    "weights": "the weights' norm",
    "activations": "the largest activation",
    "buffers": "the buffers' norm",
}


class Reason(NamedTuple):
    words: str
    advice: str
    is_the_rate: bool = False


class Trends:
    """Knows what has grown by the time of a fault or a warning."""

    def __init__(self, history: History, *, has_finite_weights: bool = True) -> None:
        history.settle(waits=True)
        self._history = history
        self.rises: dict[Measure, Rise] = {}
        for measure in WORDS:
            is_finite = has_finite_weights and measure == "weights"
            if found := [rise for series in history.of(measure) if (rise := rise_of(series, is_finite=is_finite))]:
                self.rises[measure] = max(found, key=lambda rise: rise.factor)

    def factor(self, measure: Measure) -> float:
        return self.rises[measure].factor if measure in self.rises else 1.0

    def is_divergence(self, *, is_overflow: bool, is_narrow: bool) -> bool:
        """Near a pole the loss or the gradients grow as well, but then the weights do not."""
        weights, loss, gradients = self.factor("weights"), self.factor("loss"), self.factor("gradients")
        if weights >= 1e3 or (weights >= 10 and max(loss, gradients) >= 10 and (is_overflow or loss >= 10)):
            return True
        rises = (rise for measure, rise in self.rises.items() if measure in ("loss", "gradients"))
        is_gradual = any(len(rise.samples) > 2 and rise.factor >= 1e3 for rise in rises)
        if is_gradual and (weights >= 2 or (is_overflow and loss >= 100)):
            return True
        return is_overflow and not is_narrow and max(self.factor("activations"), self.factor("buffers")) >= 1e4

    @property
    def grown(self) -> dict[Measure, Rise]:
        found = {measure: rise for measure, rise in self.rises.items() if rise.factor >= 5}
        return found or dict(sorted(self.rises.items(), key=lambda pair: -pair[1].factor)[:1])

    @property
    def onset(self) -> int:
        dense = [rise.onset for measure, rise in self.grown.items() if measure != "activations"]
        return max(min(dense or [rise.onset for rise in self.grown.values()]), 0)

    def module(self, name_of: Callable[[object], str]) -> str:
        for measure in ("gradients", "weights", "activations", "buffers"):
            if (rise := self.grown.get(measure)) is not None and (leader := rise.leader()) is not None:
                return module_of(self._history, leader, name_of)
        return ""

    def evidence(self) -> list[str]:
        return [
            f"{WORDS[measure]} went from {abs(rise.samples[0].total):.3g} at step {max(rise.samples[0].step, 0)} to "
            + ("more than 1e19" if math.isinf(rise.peak) else f"{rise.peak:.3g}")
            for measure, rise in self.grown.items()
        ]

    @property
    def uncleared_since(self) -> int | None:
        """Give the step at which a `backward()` last found cleared gradients, if that was long ago."""
        history = self._history
        trained = {owner for series in history.of("weights") for owner in series.recent[-1].owners}
        since = max((step for weight, step in history.cleared.items() if weight in trained), default=history.step)
        return since if history.step - since >= _UNCLEARED_STEPS else None

    def uncleared(self) -> Reason:
        words = f"the gradients have not been zeroed since step {self.uncleared_since}"
        advice = "call optimizer.zero_grad() once in each step, before backward()"
        return Reason(f"{words}, so each update adds all the earlier ones again", advice)

    def bad_setting(self, name: str) -> Reason | None:
        if (value := self._history.settings.get(name, 0.0)) < 0 or (name == "momentum" and value >= 1):
            right = "below 1, such as 0.9" if name == "momentum" else "of 0 or more"
            return Reason(f"the optimizer's {name} is {value:g}", f"give the optimizer a {name} {right}")
        return None

    @property
    def is_bottomless(self) -> bool:
        return "loss" in self.grown and all(sample.total < 0 for sample in self.grown["loss"].samples[1:])

    def runaway(self, name_of: Callable[[object], str]) -> Reason | None:
        """Find a single number that each update has moved the same way, here or in a model that trains beside this."""
        own = self._history
        since = own.past.last_steps(8)[0].time if own.past and own.past.steps else math.inf
        beside = (other for other in HISTORIES.alive() if other.past and other.past.steps)
        for history in {own: None} | {
            other: None for other in beside if other.past and other.past.steps[-1].time >= since
        }:
            for owner, first, last in (found for series in history.of("weights") for found in _lone_risers(series)):
                if (weight := history.subjects.get(owner, lambda: None)()) is not None and weight.numel() == 1:
                    name = f"`{name_of(weight)}`" if name_of(weight) else "a single parameter"
                    words = f"{name} runs away: its size has only risen, from {first:.3g} to {last:.3g}"
                    return Reason(words, f"clamp {name}, and check that its loss has a minimum that it can reach")
        return None

    def reason(self, name_of: Callable[[object], str], typical_input: tuple[float, str] = (0.0, "")) -> Reason:
        """Guess from the history alone. Only a trial can show that the guess is right."""
        history, rate, (size, field) = self._history, self._rate(), typical_input
        if self.uncleared_since is not None:
            return self.uncleared()
        if found := self.bad_setting("momentum") or self.bad_setting("weight_decay") or self.runaway(name_of):
            return found
        if (value := history.settings.get("lr", 0.0)) < 0:
            return Reason(f"the learning rate is negative, {value:.3g}", "mend the schedule, so that it stops at 0")
        if self.is_bottomless:
            words = "the loss falls without bound, so the optimizer gains from ever larger weights"
            return Reason(words, "check the sign of each term of the loss, and bound the one that can fall for ever")
        if size >= _UNSCALED and all(series.start >= _UNSCALED / 10 for series in history.of("activations")):
            words = f"the inputs are unscaled: a typical row of `{field}` reaches {size:.3g}, too much for {rate}"
            return Reason(words, f"standardise `{field}` to a mean of 0 and a variance of 1, and the targets too")
        if "weights" in self.rises and self.factor("weights") < 1.2 and self.factor("gradients") < 1e3:
            words = "the weights hardly moved, so the growth is in state that passes from step to step"
            return Reason(words, "reset or normalise the state that the model keeps between steps")
        clipping = "" if history.clips else ", or clip the gradients with torch.nn.utils.clip_grad_norm_"
        return Reason(f"{rate} is too high", f"lower the learning rate{clipping}", is_the_rate=True)

    def _rate(self) -> str:
        samples = [sample for series in self._history.of("learning rate") for sample in series.samples]
        if not (before := [sample for sample in samples if sample.step <= self.onset] or samples[:1]):
            return "the learning rate"
        latest = max(sample.step for sample in before)
        return f"the learning rate of {max(sample.total for sample in before if sample.step == latest):.3g}"


def _lone_risers(series: Series) -> Iterator[tuple[int, float, float]]:
    """Give each part that has crept up without a fall, while the rest has not grown, with its first and last size."""
    samples = [sample for sample in series.samples if sample.owners == series.recent[-1].owners]
    for at, owner in enumerate(samples[-1].owners if len(samples) >= _LEAST_RUNAWAY else ()):
        first, late = samples[0].parts[at], [sample.parts[at] for sample in samples[len(samples) // 2 :]]
        if late == sorted(late) and max(_RUNAWAY, 3 * first, 1.2 * late[0]) < late[-1] < 100 * late[0]:
            before, after = (math.hypot(*ends.parts[:at], *ends.parts[at + 1 :]) for ends in (samples[0], samples[-1]))
            if after <= 5 * before and late[-1] < 1e4:
                yield owner, first, late[-1]


def module_of(history: History, owner: int, name_of: Callable[[object], str]) -> str:
    """Give the path of a module, or of a weight's module. A weight at the top of its model keeps its own name."""
    subject = history.subjects[owner]() if owner in history.subjects else None
    name = "" if subject is None else name_of(subject)
    return name if callable(subject) else name.rpartition(".")[0] or name
