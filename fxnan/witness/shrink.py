"""Take back as much of a witness's change as its fault does not need."""

from collections.abc import Callable

import torch

from fxnan.witness.space import Point, Variable, along, changes

_HALVINGS = 3


def shrunk(point: Point, fails: Callable[[Point], bool]) -> Point:
    """First whole tensors, the weights before the inputs; then rows and columns; then how far a weight has moved."""
    point = _without_some(point, sorted(point, key=lambda each: not each.is_weight), fails)
    for variable in point:
        for dim in along(variable.start):
            point = _narrowed(point, variable, dim, fails)
    for _ in range(_HALVINGS):
        nearer = {each: torch.lerp(each.start, value, 0.5) for each, value in point.items() if each.is_weight}
        if not (nearer and fails(point | nearer)):
            break
        point = point | nearer
    return changes(point)


def _without_some(point: Point, group: list[Variable], fails: Callable[[Point], bool]) -> Point:
    """Drop the whole group, or else what can be dropped of each half."""
    rest = {each: value for each, value in point.items() if each not in group}
    if not group or (rest and fails(rest)):
        return rest
    for half in (group[: len(group) // 2], group[len(group) // 2 :]) if len(group) > 1 else ():
        point = _without_some(point, half, fails)
    return point


def _narrowed(point: Point, variable: Variable, dim: int, fails: Callable[[Point], bool]) -> Point:
    """Keep the change at as few positions along `dim` as suffice: the first, or those that halving finds."""
    value = point[variable]
    changed = (value != variable.start).movedim(dim, 0).reshape(value.shape[dim], -1).any(1).nonzero().flatten()

    def only(positions: torch.Tensor) -> Point:
        return point | {variable: variable.start.index_copy(dim, positions, value.index_select(dim, positions))}

    if len(changed) < 2:
        return point
    if fails(only(changed[:1])):
        return only(changed[:1])
    kept = changed
    while len(kept) > 1:
        halves = (half for half in kept.tensor_split(2) if not torch.equal(half, changed[:1]))
        if (half := next((half for half in halves if fails(only(half))), None)) is None:
            break
        kept = half
    return only(kept)
