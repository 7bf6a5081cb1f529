"""Lay out a run's timeline: a panel for each measure over all steps, and close-ups of the last trouble."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 960, 190, 64, 930, 56, 166
_OFF_THE_SCALE = 6.0  # times the spread of the usual values
_CLOSE_UP, _MOST_TRIED = 12, 4  # steps; curves
_ROWS = {"error": 0, "warning": 1, "note": 2, "clean": 3}
Points = Sequence[tuple[int, float]]
Moment = tuple[str, str, int]
"""Something of this severity, with this name, happened at this step."""


class Panel(NamedTuple):
    title: str
    lines: list[tuple[str, str]]
    """These are the label and the SVG points of each curve."""
    levels: list[tuple[float, str]]
    steps: list[tuple[float, int]]
    marks: list[tuple[float, float, str, str]]
    """These are the place, the severity and the label of each moment."""
    remark: str = ""


def panels_of(run: Any) -> Iterator[Panel]:
    troubles = [trouble for trouble in (*run.warnings, *run.faults) if trouble.step is not None]
    troubles.sort(key=lambda trouble: trouble.step)
    tried = next((trouble.diagnosis.tried for trouble in troubles[::-1] if _was_rehearsed(trouble)), ())
    moments: list[Moment] = [("warning", "warning", warning.step) for warning in run.warnings]
    moments += [("error", "fault", fault.step) for fault in run.faults if fault.step is not None]
    moments += [("clean", "rewind", rewind.step) for rewind in run.rewinds]
    snapshots = {*(rewind.to_step for rewind in run.rewinds), *(attempt.first_step for attempt in tried[:1])}
    moments += [("note", "snapshot", step) for step in sorted(snapshots)]
    groups = itertools.groupby((curve for curve in run.curves if curve.points), lambda curve: curve.panel)
    panels = [(title, [(curve.label, curve.points) for curve in curves]) for title, curves in groups]
    last = max([1, *(step for curve in run.curves for step, _ in curve.points), *(step for _, _, step in moments)])
    calm = min([last + 1, *map(_onset_of, troubles)])
    for title, curves in panels:
        yield _panel(title, curves, range(last + 1), moments, None if title == "learning rate" else calm)
        if title == "loss" and troubles:
            first, end = max(_onset_of(troubles[-1]) - _CLOSE_UP, 0), troubles[-1].step
            yield _panel("loss in the last steps before the trouble", curves, range(first, max(end, 1) + 1), moments)
        if title == "loss" and tried:
            lines = [(f"{a.remedy}{'' if a.helped else ' (did not help)'}", a.curve) for a in tried[:_MOST_TRIED]]
            end = max((step for _, points in lines for step, _ in points), default=last)
            span = range(tried[0].first_step, max(end, tried[0].first_step + 1) + 1)
            yield _panel(
                "loss under each remedy that was tried", [("the run", curves[0][1]), *lines], span, moments, end
            )


def _onset_of(trouble: Any) -> int:
    onset = trouble.diagnosis and trouble.diagnosis.onset
    return int(trouble.step if onset is None else onset)


def _was_rehearsed(trouble: Any) -> bool:
    return trouble.diagnosis is not None and any(attempt.curve for attempt in trouble.diagnosis.tried)


def _panel(
    title: str, curves: Sequence[tuple[str, Points]], span: range, moments: Sequence[Moment], calm: int | None = None
) -> Panel:
    """The values before the step `calm` set the scale. Any that would flatten them run off its edge."""

    def x(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - span.start) / (len(span) - 1), 1)

    curves = [(label, [p for p in points if p[0] in span and math.isfinite(p[1])]) for label, points in curves]
    values = [value for _, points in curves for _, value in points] or [0.0]
    shown = _in_the_usual_range(values, [v for _, points in curves for s, v in points if calm is not None and s < calm])
    y, levels = _axis(shown)
    lines = [(label, " ".join(f"{x(s)},{y(v)}" for s, v in (*points[:1], *points))) for label, points in curves]
    stride = math.ceil(_round_step(len(span) / 8))
    labelled = {severity: step for severity, _, step in reversed(moments) if step in span}
    marks = [
        (x(step), 10.0 + 13 * _ROWS[severity], severity, f"{words}, step {step}" if labelled[severity] == step else "")
        for severity, words, step in moments
        if step in span
    ]
    remark = f"up to {max(values, key=abs):.3g}, off this scale" if len(shown) < len(values) else ""
    steps = [(x(step), step) for step in span if not step % stride]
    return Panel(title, lines, [(y(level), f"{level:.3g}") for level in levels], steps, marks, remark)


def _in_the_usual_range(values: list[float], usual: list[float]) -> list[float]:
    if len(usual) < 4:
        return values
    low, _, high = statistics.quantiles(usual)
    reach = max(_OFF_THE_SCALE * (high - low), abs(high), abs(low)) or math.inf
    start = abs(usual[0] - high)  # a run begins far from where it settles
    return [value for value in values if low - max(reach, start) <= value <= high + max(reach, start)]


def _axis(values: Sequence[float]) -> tuple[Callable[[float], float], list[float]]:
    """It is logarithmic where the values span three powers of ten. With both signs it is linear around 0."""
    low, high = min(values), max(values)
    scale: Callable[[float], float] = float
    if low > 0 and high > 1000 * low:
        scale, powers = math.log10, (math.log10(low), math.log10(high))
        stride = math.ceil((powers[1] - powers[0]) / 4)
        levels = [10.0**power for power in range(math.ceil(powers[0]), math.floor(powers[1]) + 1, stride)]
    elif high - low > 1e4 and low <= 0:
        scale, levels = math.asinh, [low, high]
    else:
        size = _round_step((high - low) / 3 or abs(high) or 1.0)
        levels = [size * count for count in range(math.ceil(low / size), math.floor(high / size) + 1)]
    bottom, span = scale(low), scale(high) - scale(low)

    def y(value: float) -> float:
        if not low <= value <= high:
            return BOTTOM + 4 if value < low else TOP - 6
        return round(BOTTOM - (BOTTOM - TOP) * ((scale(value) - bottom) / span if span else 0.5), 1)

    return y, levels if span and levels else [low]


def _round_step(size: float) -> float:
    decade = 10.0 ** math.floor(math.log10(size))
    return next(digit * decade for digit in (1, 2, 5, 10) if digit * decade >= size)
