"""Put checkpoints in the order of their steps, and tell which are spoiled and what went wrong first."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fxnan._torch.tensors import local
from fxnan._util.progress import progress
from fxnan.inspection.finding import Saved, checkpoints_under
from fxnan.inspection.reading import entries_of
from fxnan.report.checkpoints import Inspected, Inspection, Oddity

_STEPS = ("global_step", "step", "iter_num", "iteration", "steps", "iter")
_LOGGED = re.compile(r"(^|\.)(callbacks|loops|hyper_parameters|\w*loss\w*|best\w*|\w*metrics?|m(in|ax)_val)(\.|$)")
_SQUARED = re.compile(r"(exp_avg_sq|square_avg|running_var)$")
_GROWN, _ABSURD, _VAST = 10.0, 1e4, 1e15  # times the first size; times that; an absolute size
_AT_ONCE = 2**22  # elements


@dataclass
class _Measured:
    saved: Saved
    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    step: int | None = None
    error: str = ""

    @property
    def numbers(self) -> tuple[int, ...]:
        return self.saved.numbers if self.step is None else (self.step,)


def inspect(paths: Sequence[str]) -> Inspection:
    found, measured = checkpoints_under(paths), list[_Measured]()
    with progress("reading checkpoints", len(found)) as show, warnings.catch_warnings(action="ignore"):
        for saved in found:
            show(len(measured), saved.path.name)
            measured.append(_measure(saved))
    firsts: dict[str, tuple[float, float]] = {}
    checkpoints = []
    for one in _in_order(measured):
        oddities = [odd for name, now in one.extremes.items() if (odd := _oddity(name, now, firsts.get(name)))]
        firsts = {name: now for name, now in one.extremes.items() if now[1] < math.inf} | firsts
        oddities.sort(key=lambda odd: (not odd.is_spoiled, -odd.growth))
        step = one.numbers[0] if one.numbers else None
        checkpoints.append(Inspected(str(one.saved.path), step, len(one.extremes), one.error, oddities))
    return Inspection(checkpoints)


def _measure(saved: Saved) -> _Measured:
    measured, steps = _Measured(saved), {}
    try:
        for name, value in entries_of(saved):
            if name in _STEPS and (isinstance(value, int) or (value is not None and value.numel() == 1)):
                steps[name] = int(value)
            elif isinstance(value, torch.Tensor) and _is_state(name, value):
                for part in local(value.detach()).flatten().split(_AT_ONCE):
                    part = part.abs() if part.is_complex() else part if part.itemsize > 2 else part.float()
                    low, high = part.min().item(), part.max().item()
                    old = measured.extremes.get(name, (low, high))
                    measured.extremes[name] = min(old[0], low), math.nan if math.isnan(old[1]) else max(high, old[1])
    except Exception as error:  # a damaged file can fail in any way
        measured.error = "it is cut off or damaged" if not isinstance(error, OSError | ValueError) else str(error)
    measured.step = next((steps[name] for name in _STEPS if name in steps), None)
    measured.error = measured.error or ("" if measured.extremes else "it holds no tensor of floats")
    return measured


def _is_state(name: str, tensor: torch.Tensor) -> bool:
    """A loss that is only logged, or a best score that starts at inf, is no state."""
    is_float = (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_meta
    is_logged = _LOGGED.search(name) is not None and not name.endswith(("weight", "bias")) and tensor.dim() < 2
    return is_float and local(tensor).numel() > 0 and not is_logged and not name.endswith((".step", "_scale"))


def _in_order(measured: list[_Measured]) -> list[_Measured]:
    """A name may count epochs where a file counts steps. One without either is placed by the time of its writing."""

    def time_of(one: _Measured) -> float:
        return max((file.stat().st_mtime for file in one.saved.files if file.exists()), default=math.inf)

    by_name = any(one.step is None and one.saved.numbers for one in measured)
    keys = {id(one): one.saved.numbers if by_name else one.numbers for one in measured}
    ordered = sorted((one for one in measured if keys[id(one)]), key=lambda one: (keys[id(one)], time_of(one)))
    for one in sorted((one for one in measured if not keys[id(one)]), key=time_of):
        is_known = one.step is not None and any(other.step is not None for other in ordered)
        before = (
            at + 1
            for at, other in enumerate(ordered)
            if (
                other.step is not None and other.step <= (one.step or 0) if is_known else time_of(other) <= time_of(one)
            )
        )
        ordered.insert(max(before, default=0), one)
    return ordered


def _oddity(name: str, now: tuple[float, float], first: tuple[float, float] | None) -> Oddity | None:
    """A tensor that has had -inf or a huge negative value from the start is a mask."""
    low, high = now
    if not high < math.inf or (low == -math.inf and first is not None and first[0] > -math.inf):
        return Oddity(name, f"holds {'NaN' if math.isnan(high) else 'Inf'}", math.inf, True)
    if low < 0 and _SQUARED.search(name):
        return Oddity(name, f"holds {low:.3g}, and cannot be negative", math.inf, True)
    power, size = 0.5 if _SQUARED.search(name) else 1.0, max(high, -low if first is not None else 0.0)
    start = 1.0 if first is None else max(first[1], -first[0])
    growth = 1.0 if first is None or math.isinf(start) else (size / max(start, 1.0)) ** power
    is_spoiled = growth >= _ABSURD or max(high, 0.0) ** power >= _VAST
    words = f"reaches {size:.3g}" if first is None else f"has grown from {start:.3g} to {size:.3g}"
    return Oddity(name, words, growth, is_spoiled) if is_spoiled or growth >= _GROWN else None
