"""The geometry of a run's timeline: one panel for each measure, over the same steps."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 960, 166, 64, 930, 32, 142


class Panel(NamedTuple):
    title: str
    lines: list[tuple[str, str]]
    """The label and the SVG points of each curve."""
    levels: list[tuple[float, str]]
    steps: list[tuple[float, int]]
    marks: list[tuple[float, str, str]]
    """The place, the severity and the label of each warning and fault."""


def panels_of(run: Any) -> Iterator[Panel]:
    events = [("warning", "warning", each.step) for each in run.warnings]
    events += [("error", "fault", each.step) for each in run.faults if each.step is not None]
    last = max([1, *(step for curve in run.curves for step, _ in curve.points), *(step for _, _, step in events)])

    def x(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last, 1)

    steps = [(x(step), step) for step in range(0, last + 1, math.ceil(_round_step(last / 8)))]
    labelled = {severity: step for severity, _, step in reversed(events)}
    marks = [
        (x(step), severity, f"{words}, step {step}" * (labelled[severity] == step)) for severity, words, step in events
    ]
    for title, group in itertools.groupby((each for each in run.curves if each.points), lambda curve: curve.panel):
        curves = list(group)
        y, levels = _axis([value for curve in curves for _, value in curve.points])
        lines = [
            (each.label, " ".join(f"{x(step)},{y(value)}" for step, value in (each.points[0], *each.points)))
            for each in curves
        ]
        yield Panel(title, lines, [(y(level), f"{level:.3g}") for level in levels], steps, marks)


def _axis(values: Sequence[float]) -> tuple[Callable[[float], float], list[float]]:
    """Logarithmic where the values span more than three powers of ten. With both signs it is linear around 0."""
    low, high = min(values), max(values)
    scale: Callable[[float], float] = float
    if low > 0 and high > 1000 * low:
        scale, powers = math.log10, (math.log10(low), math.log10(high))
        stride = math.ceil((powers[1] - powers[0]) / 4)
        levels = [10.0**each for each in range(math.ceil(powers[0]), math.floor(powers[1]) + 1, stride)]
    elif high - low > 1e4 and low <= 0:
        scale, levels = math.asinh, [low, high]
    else:
        stride_size = _round_step((high - low) / 3 or abs(high) or 1.0)
        levels = [
            stride_size * each for each in range(math.ceil(low / stride_size), math.floor(high / stride_size) + 1)
        ]
    bottom, span = scale(low), scale(high) - scale(low)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * ((scale(value) - bottom) / span if span else 0.5), 1)

    return y, levels if span and levels else [low]


def _round_step(size: float) -> float:
    decade = 10.0 ** math.floor(math.log10(size))
    return next(each * decade for each in (1, 2, 5, 10) if each * decade >= size)
