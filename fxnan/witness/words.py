"""Say what is special about a witness."""

from collections.abc import Iterator

import torch

from fxnan.witness.space import Point, Space, Variable, along

_MOST_NAMED = 3
_TINY = 1e-3

Box = tuple[slice, ...]


def describe(point: Point, space: Space) -> str:
    """For example "row 0 of `features` is constant (all 0), with the weights as they are"."""
    inputs = _listed([each for each in point if not each.is_weight], point, space)
    if weights := _listed([each for each in point if each.is_weight], point, space):
        return f"{inputs or 'the example'}, once the weights change so that {weights}"
    return inputs + ", with the weights as they are" * bool(inputs and space.program.weights)


def _listed(variables: list[Variable], point: Point, space: Space) -> str:
    parts = [_about(each, point, space) for each in variables[:_MOST_NAMED]]
    more = len(variables) - _MOST_NAMED
    return " and ".join(parts + [f"{more} more {'tensors differ' if more > 1 else 'tensor differs'}"] * (more > 0))


def _about(variable: Variable, point: Point, space: Space) -> str:
    """The widest part of the tensor of which something simple is true; failing that, the part that has changed."""
    value = point[variable]
    tight = _box(value != variable.start)
    whole = tuple(slice(0, size) for size in value.shape)
    for box in (whole, tight[:1] + whole[1:], tight):
        for trait in _traits(variable, box, point, space, is_tight=box == tight):
            return f"{_part(variable, box)} {trait}"
    part = value[tight]
    if variable.is_weight:
        return f"{_part(variable, tight)} moves by up to {_number((part - variable.start[tight]).abs().max())}"
    return f"{_part(variable, tight)} has other values, from {_number(part.min())} to {_number(part.max())}"


def _traits(variable: Variable, box: Box, point: Point, space: Space, *, is_tight: bool) -> Iterator[str]:
    value, start = point[variable], variable.start
    part, before = value[box], start[box]
    if bool((part == (first := part.flatten()[0])).all()):
        is_row = part.numel() > 1 and part.shape != value.shape and variable.is_continuous and not variable.is_weight
        yield f"is constant (all {_number(first)})" if is_row else f"is {'all ' * (part.numel() > 1)}{_number(first)}"
    if variable.given is not None and variable.given.promise is not None and part.shape == value.shape:
        yield from (f"is {words}" for words, level in variable.levels if torch.equal(level, value))
    for other in space.inputs.values() if not variable.is_weight else ():
        theirs = point.get(other, other.start)
        if other is not variable and theirs.shape == value.shape and theirs.dtype == value.dtype:
            if torch.equal(theirs[box].to(part.device), part):
                yield f"equals {_part(other, box)}"
            elif variable.is_continuous and torch.equal(theirs[box].to(part.device), -part):
                yield f"is the negative of {_part(other, box)}"
    for dim in along(value) if is_tight else ():
        source = (*box[:dim], slice(0, 1), *box[dim + 1 :])
        if box[dim].start > 0 and bool((part == value[source]).all()):
            yield f"{'equals' if part.shape[dim] == 1 else 'repeats'} {_part(variable, source)}"
    for dim in along(part):
        if _is_constant(part, dim) and not _is_constant(before, dim):
            yield "has all its rows equal" if dim == 0 and part.dim() > 1 else f"is constant along dimension {dim}"
    if variable.is_continuous and is_tight:
        low, high = variable.ends
        if (peak := float(part.abs().max())) < _TINY * float(before.abs().max()):
            yield f"is tiny (at most {peak:.2g} in magnitude)"
        if bool(((part == low) | (part == high)).all()):
            yield f"is a mix of {low:g} and {high:g}"


def _is_constant(tensor: torch.Tensor, dim: int) -> bool:
    return bool((tensor == tensor.narrow(dim, 0, 1)).all())


def _box(mask: torch.Tensor) -> Box:
    """The smallest that holds every true element."""
    spans = (mask.movedim(dim, 0).reshape(size, -1).any(1).nonzero() for dim, size in enumerate(mask.shape))
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)


def _part(variable: Variable, box: Box) -> str:
    parts = [
        ":" if span.stop - span.start == size else f"{span.start}" if span.stop - span.start == 1 else _span(span)
        for span, size in zip(box, variable.start.shape, strict=True)
    ]
    while parts and parts[-1] == ":":
        parts.pop()
    if len(parts) == 1 and parts[0].isdecimal() and variable.start.dim() > 1:
        return f"row {parts[0]} of `{variable.name}`"
    return f"`{variable.name}[{', '.join(parts)}]`" if parts else f"`{variable.name}`"


def _span(span: slice) -> str:
    return f"{span.start or ''}:{span.stop}"


def _number(value: torch.Tensor) -> str:
    number = value.item()
    return f"{number + 0.0:.4g}" if isinstance(number, float) else str(number)
