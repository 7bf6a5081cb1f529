"""The geometry of the plot of range against depth."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fxnan.findings import Band

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 960, 300, 52, 850, 34, 272
_GAP = 14
_TICKS = {"1": 1.0, "1e3": 1e3, "1e12": 1e12, "1e100": 1e100}
_LINE = 11
"""The height of a label."""


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    y: float
    height: float
    non_finite: bool
    title: str


@dataclass(frozen=True)
class Plot:
    bars: list[Bar]
    ticks: list[tuple[float, str]]
    limits: list[tuple[float, str]]
    passes: list[tuple[float, float, str]]
    """Where each starts and ends, and its caption."""


def plot_of(bands: Sequence[Band]) -> Plot | None:
    """The scale is the root of a logarithm, on which [0, 1] and [0, 1e38] can both be seen."""
    if not bands:
        return None

    import torch  # the command line starts without it

    limits: dict[str, str] = {}
    for name in sorted({name for band in bands for name in band.dtypes}):
        if isinstance(dtype := getattr(torch, name, None), torch.dtype):
            limits[f"{torch.finfo(dtype).max:.2g}"] = name
    largest = {min(float(size), 1e308): name for size, name in limits.items()}
    top = _squeezed(max(largest, default=1e38))

    def y(number: float) -> float:
        return round((TOP + BOTTOM) / 2 - max(-1, min(1, _squeezed(number) / top)) * (BOTTOM - TOP) / 2, 1)

    passes = [list(group) for _, group in itertools.groupby(bands, lambda band: band.phase)]
    room = (RIGHT - LEFT - _GAP * (len(passes) - 1)) / len(passes)
    bars, captions = [], []
    for number, own in enumerate(passes):
        start, unit = LEFT + number * (room + _GAP), room / own[-1].last
        captions.append((start, start + room, f"{own[0].phase}, depth 1 to {own[-1].last:,}"))
        for band in own:
            x, width = round(start + (band.first - 1) * unit, 2), round((band.last - band.first + 1) * unit, 2)
            height = round(max(y(band.low) - y(band.high), 1.5), 1)
            bars.append(Bar(x, width, y(band.high), height, band.non_finite, _title(band)))
    sizes = {text: size for text, size in _TICKS.items() if _squeezed(size) < top and y(size) < y(0) - _LINE}
    ticks = [(y(0), "0"), *((y(s * size), "-" * (s < 0) + text) for text, size in sizes.items() for s in (1, -1))]
    lines = [(y(s * size), f"{name} {'max' if s > 0 else 'min'}") for size, name in largest.items() for s in (1, -1)]
    return Plot(bars, ticks, lines, captions)


def _squeezed(number: float) -> float:
    return math.copysign(math.sqrt(math.log10(1 + abs(number))), number)


def _title(band: Band) -> str:
    depth = f"{band.first}" if band.first == band.last else f"{band.first} to {band.last}"
    others = ", or Inf or NaN" * band.non_finite
    return f"depth {depth}: [{band.low:.4g}, {band.high:.4g}]{others}; widest: {band.widest}"
