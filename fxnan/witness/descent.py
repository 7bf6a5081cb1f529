"""Follow the gradient of an operand's distance to the bad set, and snap to the exact values that faults need."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import torch

from fxnan.graph.devices import raise_if_out_of_memory
from fxnan.witness.cone import ConeFunction
from fxnan.witness.goals import Goal
from fxnan.witness.patterns import faint_scales
from fxnan.witness.space import Point, Variable, random_like

Aim = Literal["nearest", "any", "all"]
"""Which elements of the operand to push: a fault in one may be masked later, or may need a whole row."""

_STEPS, _PATIENCE, _HITS = 40, 4, 4
_NEWTON = (1.0, 2.0, 0.5, 8.0)
"""Multiples of the step that would reach 0 on a straight line. A sum of squares needs twice that."""
_STRIDES = (0.005, 0.025, 0.1, 0.5, 1.0)
"""Parts of each variable's range, taken against the gradient's sign. They cross the tails of exp and sigmoid."""
_GRIDS = (1, 4, 64)
_NEARER = 1e-3
"""Some faults lie beside the bad set and not in it, so each point that is this much nearer gets a real run."""


class Descent:
    """One descent from one starting point. It yields a point worth a real run, or None after other work."""

    def __init__(self, function: ConeFunction, goal: Goal, start: Point, moving: Sequence[Variable], aim: Aim) -> None:
        self._function, self._goal, self._moving, self._aim = function, goal, moving, aim
        self._start = {each: each.start for each in moving} | start
        self._chosen = torch.ones((), dtype=torch.bool)

    def candidates(self, generator: torch.Generator) -> Iterator[Point | None]:
        point, stalls, hits = self._start, 0, 0
        if not self._choose(generator):
            return
        best = tried = self._score(point)
        for count in range(_STEPS):
            distance, slopes = self._slopes(point)
            if not slopes:
                break
            origin, nearest = point, math.inf
            for move in self._moves(origin, distance, slopes, snaps=count == 0 or stalls == 1):
                score = self._score(move)
                hits += score <= 0
                yield move if score <= 0 and hits <= _HITS else None
                if score < nearest:
                    point, nearest = move, score
                if 0 < score < best / 16:  # the rest would cost more than another gradient
                    break
            stalls = 0 if nearest < 0.95 * best else stalls + 1
            if nearest <= 0 or nearest == math.inf or stalls > _PATIENCE:
                break
            best = min(best, nearest)
            if best < _NEARER * tried:
                tried = best
                yield point
        yield point
        if hits:  # nothing came of the bad set itself, and PyTorch's gradients often handle just that one point
            yield from self._beside(point)

    def _beside(self, point: Point) -> Iterator[Point]:
        """What the descent set to 0 becomes tiny instead."""
        zeroed = {each: (point[each] == 0) & (self._start[each] != 0) for each in self._moving}
        for level in (0, -1):
            faint = {each: self._start[each] * faint_scales(each.start.dtype)[level] for each in zeroed}
            yield point | {each: each.clipped(torch.where(zeroed[each], faint[each], point[each])) for each in zeroed}

    def _distances(self, point: Point) -> torch.Tensor:
        """On the CPU, since some devices have no float64."""
        return self._goal.distance(*(value.cpu().double() for value in self._function(point)))

    def _choose(self, generator: torch.Generator) -> bool:
        """Among the elements that have not failed yet."""
        with torch.no_grad():
            distances = self._distances(self._start)
        is_open = distances.isfinite() & (distances > 0)
        rank = distances if self._aim == "nearest" else random_like(distances, generator)
        first = torch.zeros_like(is_open, memory_format=torch.contiguous_format)
        first.view(-1)[rank.masked_fill(~is_open, math.inf).argmin()] = True
        self._chosen = is_open if self._aim == "all" else first
        return bool(is_open.any())

    def _distance(self, point: Point) -> torch.Tensor:
        return self._distances(point)[self._chosen].clamp_min(0).mean()

    def _score(self, point: Point) -> float:
        """Infinite where the recorded path cannot be followed, or something has failed before this op."""
        try:
            with torch.no_grad():
                score = float(self._distance(point))
        except (RuntimeError, IndexError) as error:
            raise_if_out_of_memory(error)
            return math.inf
        return math.inf if math.isnan(score) else score

    def _slopes(self, point: Point) -> tuple[float, Point]:
        """The distance, and its gradient for each variable that has one."""
        leaves = {each: point[each].detach().requires_grad_() for each in self._moving}
        with torch.enable_grad():
            distance = self._distance(point | leaves)
        if not distance.requires_grad:
            return 0.0, {}
        for scale in (1.0, 1e3, 1e25):  # a gradient underflows long before the value does
            seed = torch.full_like(distance, scale)
            gradients = torch.autograd.grad(distance, list(leaves.values()), seed, retain_graph=True, allow_unused=True)
            found = {
                each: gradient.to_dense().float().nan_to_num(0, 0, 0)
                for each, gradient in zip(leaves, gradients, strict=True)
                if gradient is not None
            }
            if slopes := {each: slope for each, slope in found.items() if slope.any()}:
                peak = max(float(slope.abs().max()) for slope in slopes.values())
                return float(distance.detach()) * scale / peak, {each: slope / peak for each, slope in slopes.items()}
        return 0.0, {}

    def _moves(self, point: Point, distance: float, slopes: Point, *, snaps: bool) -> Iterator[Point]:
        if snaps:
            yield from (point | change for change in _snaps(point, slopes, self._start))
        free = {each: _free(each, point[each], slope) for each, slope in slopes.items()}
        length = sum(float(torch.linalg.vector_norm(slope)) ** 2 for slope in free.values())
        for times in _NEWTON if length else ():
            size = min(times * distance / length, 1e30)
            yield point | {each: each.clipped(point[each] - size * slope) for each, slope in free.items()}
        for part in _STRIDES:
            yield point | {
                each: each.clipped(point[each] - part * _width(each, point[each]) * slope.sign())
                for each, slope in free.items()
            }


def _free(variable: Variable, value: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    """Without the elements that it would push beyond a limit."""
    low, high = variable.limits
    return slope.masked_fill(((value <= low) & (slope > 0)) | ((value >= high) & (slope < 0)), 0)


def _width(variable: Variable, value: torch.Tensor) -> float:
    """Where there is no limit, the strides grow with the value."""
    low, high = variable.ends
    grown = 0.0 if variable.ends == variable.limits else 8 * float(value.nan_to_num(0, 0, 0).abs().max())
    return min(max(high - low, grown) or 1.0, 1e30)


def _snaps(point: Point, slopes: Point, start: Point) -> Iterator[Point]:
    """Set the elements that have any influence to 0, to one value, or to round numbers, whose arithmetic is exact."""

    def snapped(each: Variable, values: torch.Tensor | float) -> torch.Tensor:
        return each.clipped(torch.where(slopes[each] != 0, values, point[each]))

    for group in [list(slopes), *([each] for each in list(slopes)[:4] if len(slopes) > 1)]:
        yield {each: snapped(each, 0.0) for each in group}
    yield {each: snapped(each, float(point[each][slopes[each] != 0].mean())) for each in slopes}
    if any(point[each] is not start[each] for each in slopes):
        for grid in _GRIDS:
            yield {each: snapped(each, (point[each] * grid).round() / grid) for each in slopes}
