"""Choose the curves of a run's report from its history."""

import heapq
import math
from collections.abc import Iterator, Mapping

from fxnan.report.run import Curve
from fxnan.runtime.history.history import History, Measure
from fxnan.runtime.history.series import Series

_PANELS: dict[Measure, str] = {
    "loss": "loss",
    "gradients": "gradient norm",
    "learning rate": "learning rate",
    "float16": "largest float16 activation",
}
_MOST_CURVES = 3  # in a panel


def curves_of(history: History, names: Mapping[int, str]) -> Iterator[Curve]:
    history.settle(waits=True)
    for measure, panel in _PANELS.items():
        found = sorted(history.of(measure), key=lambda series: -series.count)[:_MOST_CURVES]
        for number, series in enumerate(found, 1):
            points = sorted(sample[:2] for sample in (*series.samples, *series.undone) if math.isfinite(sample.total))
            yield Curve(panel, str(number) if len(found) > 1 else "", points)
    modules = {name: points for series in history.of("weights") for name, points in _by_module(series, names).items()}
    growth = {name: points[-1][1] / (points[0][1] or math.inf) for name, points in modules.items()}
    for name in heapq.nlargest(_MOST_CURVES, growth, growth.__getitem__):
        yield Curve("weight norm of the modules that grew most", name, modules[name])


def _by_module(series: Series, names: Mapping[int, str]) -> dict[str, list[tuple[int, float]]]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for sample in sorted((*series.samples, *series.undone), key=lambda sample: sample.step):
        sizes: dict[str, float] = {}
        for owner, size in zip(sample.owners, sample.parts, strict=True):
            module = (name := names.get(owner, "")).rpartition(".")[0] or name
            sizes[module] = math.hypot(sizes.get(module, 0.0), size)
        for module, size in sizes.items():
            if math.isfinite(size):
                curves.setdefault(module, []).append((max(sample.step, 0), size))
    return curves
