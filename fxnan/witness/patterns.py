"""Structured inputs and weights, such as real data and real training produce by accident."""

import collections
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from fxnan.ranges.floats import format_of
from fxnan.witness.probes import QUICK, corners
from fxnan.witness.space import Point, Variable, along

_CORNERS, _MIXES, _FAINT_LEVELS, _MOST_SWEEPS = 56, 96, 5, 1024
T = TypeVar("T")


def input_patterns(inputs: Sequence[Variable], chance: random.Random) -> Iterator[Point]:
    """The families take turns, so that a short budget still tries some of each. Mixes of them come last."""
    real = [each for each in inputs if not each.start.is_complex()]
    families: list[Iterable[Point]] = [_of_one(each) for each in real]
    families += [_copies(real), _faint(real)]
    families.append(point for point, _ in itertools.islice(corners(inputs), QUICK, QUICK + _CORNERS))
    yield from in_turns(*families)
    yield from in_turns(*map(_every_integer, real))
    yield from (mixed_pattern(real, chance) for _ in range(_MIXES * (len(real) > 1)))


def in_turns(*streams: Iterable[T]) -> Iterator[T]:
    """One item from each, until all have run out."""
    running = collections.deque(map(iter, streams))
    while running:
        stream = running.popleft()
        for item in itertools.islice(stream, 1):
            running.append(stream)
            yield item


def mixed_pattern(inputs: Sequence[Variable], chance: random.Random) -> Point:
    """Up to three inputs, each in a pattern drawn at random."""
    point: Point = {}
    for each in chance.sample(list(inputs), min(len(inputs), chance.choice((2, 3)))):
        _, level = chance.choice(each.levels)
        region = chance.choice(list(_regions(each.start)))
        repeated = [_repeated(each.start, dim) for dim in along(each.start)]
        point[each] = chance.choice([level, _patched(each.start, region, level), chance.choice([level, *repeated])])
    return point


def _of_one(variable: Variable) -> Iterator[Point]:
    values = in_turns(_repeats(variable), _parts(variable))
    return ({variable: value} for value in values)


def _copies(inputs: Sequence[Variable]) -> Iterator[Point]:
    """One argument equal to another, or opposite to it."""
    for sign in (1, -1):
        for first, second in itertools.permutations(inputs, 2):
            alike = first.start.shape == second.start.shape and first.is_continuous == second.is_continuous
            if alike and (sign == 1 or first.is_continuous):
                value = second.start.to(first.start.device)
                yield {first: first.clipped(value if sign == 1 else -value)}


def _repeats(variable: Variable) -> Iterator[torch.Tensor]:
    """Duplicate rows, constants, and for integers each class that is near an end."""
    start, (low, high) = variable.start, variable.ends
    yield from (_repeated(start, dim) for dim in along(start))
    if variable.is_continuous:
        yield from (torch.full_like(start, number) for number in (low / 2 + high / 2, 0.3 * low + 0.7 * high, 1, -1))
    elif start.dtype != torch.bool:
        numbers = {low + 1, low + 2, high - 1, 1, *start.flatten()[:2].tolist(), *start.flatten()[-1:].tolist()}
        yield from (torch.full_like(start, int(n)) for n in sorted(numbers) if low < n < high and math.isfinite(n))


def _every_integer(variable: Variable) -> Iterator[Point]:
    """Each value of a range that is not too wide, as many at a time as the tensor holds."""
    start, (low, high) = variable.start, variable.limits
    count = high - low + 1
    if not (start.is_floating_point() or start.dtype == torch.bool) and count <= _MOST_SWEEPS * start.numel():
        positions = torch.arange(start.numel(), device=start.device).view(start.shape)
        for first in range(0, int(count), start.numel()):
            yield {variable: (int(low) + (first + positions) % int(count)).to(start.dtype)}


def _parts(variable: Variable) -> Iterator[torch.Tensor]:
    """One row, column, position or half at a level, and the rest as it was or at the opposite level."""
    start = variable.start
    levels = list(dict(variable.levels).values())
    if variable.given is not None and variable.given.range.neg_inf:
        levels.insert(0, torch.full_like(start, -math.inf))
    for region, level in itertools.product(_regions(start), levels):
        yield _patched(start, region, level)
    for region, (inside, outside) in itertools.product(_regions(start), itertools.permutations(levels[-2:], 2)):
        yield _patched(outside, region, inside)


def _faint(inputs: Sequence[Variable]) -> Iterator[Point]:
    """All inputs together, as the parts of a complex number would be, and then each alone."""
    floats = [each for each in inputs if each.is_continuous]
    for group in [floats, *([each] for each in floats if len(floats) > 1)]:
        for level in range(_FAINT_LEVELS):
            yield {each: each.clipped(each.start * faint_scales(each.start.dtype)[level]) for each in group}


def faint_scales(dtype: torch.dtype) -> tuple[float, ...]:
    """Values whose square is subnormal, small ones, those whose square is 0, and subnormal ones."""
    normal = format_of(dtype).normal
    return normal**0.5 / 64, 1e-2, 1e-4, normal**0.75, normal / 64


def _regions(tensor: torch.Tensor) -> Iterator[tuple[slice, ...]]:
    first, last, whole = slice(0, 1), slice(-1, None), slice(None)
    dims = list(along(tensor))
    choices = [{dim: first} for dim in dims] + [{dim: last} for dim in dims[:1] + dims[1:][-1:]]
    if len(dims) > 1:
        half = tensor.shape[dims[-1]] // 2
        choices += [{dims[0]: first, dims[-1]: part} for part in (slice(0, half), slice(half, None))]
        choices.append(dict.fromkeys(dims, first))
    if len(dims) > 2:  # one token of one sample, and one pixel with all of its channels
        choices += [{dim: first for dim in dims if dim != kept} for kept in (dims[-1], dims[1])]
    return (tuple(choice.get(dim, whole) for dim in range(tensor.dim())) for choice in choices or [{}])


def _patched(tensor: torch.Tensor, region: tuple[slice, ...], patch: torch.Tensor) -> torch.Tensor:
    result = tensor.clone()
    result[region] = patch[region]
    return result


def _repeated(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.narrow(dim, 0, 1).expand_as(tensor).clone()


def weight_patterns(layer: Sequence[Variable]) -> Iterator[Point]:
    """What training can do to one layer: kill it or a unit of it, saturate it, flip it, or make its units alike."""
    yield {each: torch.zeros_like(each.start) for each in layer}
    for scale in (4, -4, 100):
        yield {each: each.clipped(each.start * scale) for each in layer}
    vectors = [each for each in layer if each.start.dim() < 2]
    for end in (0, 1):
        saturated = {each: torch.full_like(each.start, each.limits[end]) for each in vectors or layer}
        yield saturated
        yield {each: torch.zeros_like(each.start) for each in layer} | saturated
    if rows := [each for each in layer if each.start.dim() and len(each.start) > 1]:
        yield {each: _repeated(each.start, 0) for each in rows}
        for dead in (slice(0, 1), slice(1, None)):
            yield {each: _patched(each.start, (dead,), torch.zeros_like(each.start)) for each in rows}
