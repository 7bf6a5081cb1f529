"""The widest range of an input for which the analysis proves a finding gone."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import torch

from fxnan.graph.run import runs_clean
from fxnan.graph.step import info
from fxnan.graph.walks import ancestors
from fxnan.hazards.escapes import escaping_faults
from fxnan.hazards.faults import OpLine
from fxnan.ranges.floats import format_of, nearest
from fxnan.ranges.sources import analyse_step
from fxnan.witness.evidence import Suspect, failures_of
from fxnan.witness.space import Variable
from fxnan.witness.survey import Job, Survey

Interval = tuple[float, float]
_NODES_A_STEP = 3
"""A step of the algebra takes about as long as so many nodes."""
_LEAST_SHARE = 0.1
"""Of the example's values, zeros aside, that must lie in a range for it to be offered."""


def safe_ranges(job: Job, found: Survey, most_nodes: int) -> dict[OpLine, str]:
    """For example "`x` >= 1e-19". The work ends after `most_nodes` have been analysed, with what is proved by then."""
    prover = _Prover(job, found, most_nodes)
    conditions = {}
    for spot, suspect in found.suspects.items():
        if suspect.possible and suspect.possible[0].selection is None and spot.source is None:
            options = (prover.condition(spot, each) for each in _inputs_behind(suspect, job))
            if words := ", or if ".join(filter(None, options)):
                conditions[spot] = words
    return conditions


def _inputs_behind(suspect: Suspect, job: Job) -> Iterator[Variable]:
    """The nearest first. A guarantee is not narrowed."""
    for node in ancestors(info(fault.node).forward or fault.node for fault in suspect.possible):
        source = suspect.path.step.sources.get(node)
        variable = job.space.inputs.get(source.name) if source is not None and source.role == "input" else None
        if variable is None or variable.start.dtype == torch.bool or variable.start.is_complex():
            continue
        if job.inputs[variable.name].promise is None:
            yield variable


class _Prover:
    def __init__(self, job: Job, found: Survey, most_nodes: int) -> None:
        self._job, self._found = job, found
        self._nodes = sum(len(path.step.graph.nodes) for path in found.paths)
        self._passes = most_nodes // self._nodes
        self._left: dict[tuple[Variable, Interval], set[OpLine]] = {}

    def condition(self, spot: OpLine, variable: Variable) -> str | None:
        """Grow a range that is safe, one end after the other."""
        assert variable.given is not None
        whole, grid = variable.given.range, _round_numbers(variable.start.dtype)

        def is_safe(low: float, high: float) -> bool:
            return self._proves(spot, variable, (low, high))

        seed = next((each for each in _seeds(variable, grid) if is_safe(*each)), None)
        if seed is None:
            return None
        downward = [n for n in reversed(grid) if whole.low < n < seed[0]] + [whole.low]
        upward = [n for n in grid if seed[1] < n < whole.high] + [whole.high]
        low = _furthest(seed[0], downward, lambda low: is_safe(low, seed[1]))
        high = _furthest(seed[1], upward, lambda high: is_safe(low, high))
        if self._job.probes:  # the proof assumes that quotients stay finite, which at the very edge they may not
            low = _furthest(seed[0], [n for n in downward if n >= low], lambda n: self._survives(spot, variable, n))
            high = _furthest(seed[1], [n for n in upward if n <= high], lambda n: self._survives(spot, variable, n))
        example, name = variable.given.example, f"`{variable.name}`"
        is_void = low == high and (variable.start.is_floating_point() or example.only != low)
        if is_void or (low, high) == (whole.low, whole.high) or not self._is_livable(variable, low, high):
            return None
        if low == whole.low or high == whole.high:
            return f"{name} <= {_text(high)}" if low == whole.low else f"{name} >= {_text(low)}"
        return f"{_text(low)} <= {name} <= {_text(high)}"

    def _is_livable(self, variable: Variable, low: float, high: float) -> bool:
        """Whether real data could keep to it: some of the example does, and the rest can be moved in with no fault."""
        values = variable.start
        if values.is_meta:
            return (
                variable.given is not None and low <= variable.given.example.high and high >= variable.given.example.low
            )
        counted = values[values != 0] if variable.is_continuous and values.any() else values
        if ((counted >= low) & (counted <= high)).sum() < _LEAST_SHARE * counted.numel():
            return False
        if not (self._job.probes and variable.is_continuous):
            return True
        moved = self._job.space.program_at({variable: variable.clipped(values.clamp(low, high))})
        return runs_clean(moved) or not runs_clean(self._job.space.program)

    def _proves(self, spot: OpLine, variable: Variable, interval: Interval) -> bool:
        """Whether declaring the interval removes the spot, and brings no other."""
        if (variable, interval) not in self._left:
            if self._passes <= 0 or variable.given is None:
                return False
            self._passes -= 1
            ends = (nearest(n, variable.start.dtype) if variable.is_continuous else n for n in interval)
            narrow = variable.given.range.within(*ends)
            inputs = {**self._job.inputs, variable.name: replace(variable.given, range=narrow, declared=True)}
            left = self._left[variable, interval] = set()
            for step in (path.step for path in self._found.paths):
                ranges = analyse_step(step, inputs, trains=self._job.trains)
                left.update(map(OpLine.of, escaping_faults(step, ranges)))
                self._passes -= _NODES_A_STEP * ranges.tightener.kinship.steps // self._nodes
        return self._left[variable, interval] <= self._found.suspects.keys() - {spot}

    def _survives(self, spot: OpLine, variable: Variable, number: float) -> bool:
        """Whether a real step gets past the spot with the input at this value. An integer may be an index."""
        if not variable.is_continuous or number in variable.limits or self._passes <= 0:
            return True
        self._passes -= 1
        program = self._job.space.program_at({variable: variable.clipped(torch.full_like(variable.start, number))})
        return all(OpLine.of(each.fault) != spot for each in failures_of(program))


def _seeds(variable: Variable, grid: list[float]) -> Iterator[Interval]:
    """The example's extent; failing that, the middle or an end of it."""
    assert variable.given is not None
    example, whole = variable.given.example, variable.given.range
    if example.is_empty:
        return
    low = max(grid[max(bisect.bisect_right(grid, example.low) - 1, 0)], whole.low)
    high = min(grid[min(bisect.bisect_left(grid, example.high), len(grid) - 1)], whole.high)
    blank = min(max(0.0, low), high)
    yield from dict.fromkeys([(low, high), (blank, blank), (high, high), (low, low)])


def _furthest(start: float, beyond: list[float], holds: Callable[[float], bool]) -> float:
    """The last of the numbers that holds, by halving. Most often one end needs no bound, so that is tried first."""
    if not beyond or holds(beyond[-1]):
        return beyond[-1] if beyond else start
    count = bisect.bisect_left(range(len(beyond) - 1), True, key=lambda at: not holds(beyond[at]))
    return beyond[count - 1] if count else start


@cache
def _round_numbers(dtype: torch.dtype) -> list[float]:
    """Those with two digits, and a few just beside 1. Far from 1 they have one digit, and none is subnormal."""
    limits = format_of(dtype)
    decades = range(math.floor(math.log10(limits.normal)), math.ceil(math.log10(limits.largest)))
    sizes = {float(f"{digits}e{at - 1}") for at in decades for digits in range(10, 100, 10 if abs(at) > 2 else 1)}
    beside = (float(f"1e-{count}") for count in range(2, 10))
    sizes |= {round(1 + side * gap, 10) for gap in beside for side in (1, -1) if gap > limits.ulp / 2}
    sizes = {n for n in sizes if limits.normal <= n <= limits.largest and (dtype.is_floating_point or n % 1 == 0)}
    return sorted({0.0, *sizes, *(-n for n in sizes)})


def _text(number: float) -> str:
    return f"{number + 0.0:.10g}"
