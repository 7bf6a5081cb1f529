"""Warn of steady growth before it overflows. A spike that recovers moves the loss, but hardly the weights."""

import itertools
import math
import statistics
from collections.abc import Callable

from fxnan.findings import Forecast
from fxnan.ranges.floats import HALF_LIMIT
from fxnan.report.text import counted
from fxnan.runtime.history.growth import pace_of, steps_until
from fxnan.runtime.history.history import History, Measure
from fxnan.runtime.history.series import Series
from fxnan.runtime.history.trends import WORDS, Trends, module_of

NameOf = Callable[[object], str]
_LIMIT = 1e19  # its square overflows float32
_STEADY: dict[Measure, float] = {"weights": 1e4, "activations": 1e4, "buffers": 1e4, "gradients": 1e6}
"""From this factor over its usual size, steady growth of a measure is a bad sign."""
_WINDOW = 16  # samples
_BLOW = 30.0  # times the loss of the step before


def forecast_for(history: History, name_of: NameOf, typical_input: Callable[[], tuple[float, str]]) -> Forecast | None:
    """There is none after a sudden blow, which says nothing of the next steps, nor in a search for the rate."""
    is_shocked = history.shock is not None and history.shock[0] == history.step
    if is_shocked or any(loss.has_leapt_from_calm(history.step, _BLOW) for loss in history.of("loss")):
        history.quiet_until = history.step + 2 * _WINDOW
    found = _forecast_for(history, name_of, typical_input)
    if found is not None and history.shock is None and any(map(_is_exploding, history.of("loss"))):
        history.quiet_until = -1
    if found is not None and history.past is not None and history.past.is_sweeping():
        history.quiet_until = history.step + 2 * _WINDOW
    return found if history.step > history.quiet_until else None


def _forecast_for(history: History, name_of: NameOf, typical_input: Callable[[], tuple[float, str]]) -> Forecast | None:
    for (measure, _), series in history.series.items():
        is_tight = measure == "float16" and series.recent[-1].total > HALF_LIMIT / 8
        if is_tight and (forecast := _of_float16(history, series, name_of)) is not None:
            return forecast
        is_high = measure in _STEADY and series.recent[-1].total > 4 * series.start
        is_bounded = "eps" in history.settings and measure in ("weights", "activations")  # as Adam's steps are
        is_bounded |= measure == "activations" and history.past is not None and history.past.is_ruined
        if (
            is_high
            and not is_bounded
            and _is_still_rising(history, series)
            and (pace := _pace(history, measure, series))
        ):
            return _of_growth(history, measure, series, pace, name_of, typical_input())
    return None


def _is_exploding(losses: Series) -> bool:
    sizes = [abs(sample.total) for sample in list(losses.recent)[-4:]]
    return len(sizes) == 4 and all(after > 10 * before for before, after in itertools.pairwise(sizes))


def _is_still_rising(history: History, series: Series) -> bool:
    is_fresh = series.count > 1 and series.recent[-1].step >= history.step - 2
    return is_fresh and series.recent[-1].total > series.recent[-2].total * 1.01


def _pace(history: History, measure: Measure, series: Series) -> float | None:
    """The weights need not have grown far if the loss is running away with them."""
    if (pace := pace_of(series, least_factor=_STEADY[measure], least_gain=1.5)) or measure != "weights":
        return pace
    before, last = series.recent[-2].total if series.count > 1 else 0.0, series.recent[-1].total
    is_thrown = last > 1e4 * series.start and last > 1e4 * series.usual() and last > 10 * before
    signs = ((series, factor) for name, factor in (("loss", 1e3), ("gradients", 1e4)) for series in history.of(name))  # type: ignore[arg-type]
    if last > 1.2 * before > 0 and (is_thrown or any(_is_running_away(*sign) for sign in signs)):
        return math.log(min(last, _LIMIT) / before) or 1.0
    return None


def _is_running_away(series: Series, factor: float) -> bool:
    """Tell whether the series has leapt to a new height from a sample that was high already."""
    if series.count < 3 or not abs(series.recent[-1].total) > factor * series.start:
        return False
    *earlier, before, last = (abs(sample.total) for sample in series.recent)
    usual = series.usual()
    return last > factor * usual and last > 3 * max(before, *earlier) and before > 3 * usual


def _of_growth(
    history: History, measure: Measure, series: Series, pace: float, name_of: NameOf, typical_input: tuple[float, str]
) -> Forecast:
    growth, left, size = Trends(history), steps_until(_LIMIT, series, pace), min(series.recent[-1].total, _LIMIT)
    module, reason = growth.module(name_of), growth.reason(name_of, typical_input)
    bound, where = " or more" if size == _LIMIT else "", f", first in `{module}`" if module else ""
    text = f"{WORDS[measure]} has grown from {series.usual():.3g} to {size:.3g}{bound}{where}"
    text += f", and at this pace overflows within {counted(left, 'step')}"
    text += "" if reason.is_the_rate else f"; most likely {reason.words} (untried: {reason.advice})"
    subject = "activations" if measure == "buffers" else measure
    return Forecast(step=history.step, subject=subject, module=module, steps_left=left, text=text)


def _of_float16(history: History, series: Series, name_of: NameOf) -> Forecast | None:
    """The peak may rise to the limit, or stay so near that the scatter between batches reaches it."""
    samples = [sample for sample in list(series.recent)[-_WINDOW:] if 0 < sample.total < math.inf]
    steps, levels = [sample.step for sample in samples], [math.log(sample.total) for sample in samples]
    if len(set(steps)) < 3:
        return None
    slope, intercept = statistics.linear_regression(steps, levels)
    scatter = statistics.stdev(level - slope * step for step, level in zip(steps, levels, strict=True))
    rise, room = slope * (steps[-1] - steps[0]), math.log(HALF_LIMIT) - (intercept + slope * steps[-1])
    distance = (math.log(HALF_LIMIT) - statistics.mean(levels)) / (statistics.stdev(levels) or 1.0)
    if rise > max(4 * scatter, 0.05) and (left := (room - 2 * scatter) / slope) <= max(history.step / 2, _WINDOW):
        how = "at this pace it"
    elif scatter and distance < 3.5 and max(levels) > math.log(HALF_LIMIT / 2):
        left, how = 1 / statistics.NormalDist().cdf(-distance), "as it varies from batch to batch, it"
    else:
        return None
    top, count = max(samples, key=lambda sample: sample.total), max(math.ceil(left), 1)
    module = module_of(history, max(zip(top.parts, top.owners, strict=True))[1], name_of)
    where = f" at `{module}`" if module else ""
    text = f"a float16 value{where} has reached {top.total:,.0f} of 65,504; {how} overflows "
    text += f"in about {counted(count, 'step')} (untried: keep that module in float32, or move to bfloat16)"
    return Forecast(step=history.step, subject="float16", module=module, steps_left=count, text=text)
