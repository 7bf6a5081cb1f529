"""What a probe or a search may change: each input within its range, and the weights within their reach."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fxnan.errors import InputError
from fxnan.graph.program import Program
from fxnan.graph.tensors import peak_of
from fxnan.guarantees import Mask
from fxnan.ranges.floats import format_of
from fxnan.ranges.inputs import InputRange
from fxnan.ranges.promises import Extreme, promise_of
from fxnan.ranges.sources import reach_of


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor that may change."""

    name: str
    start: torch.Tensor
    given: InputRange | None = None
    """None for a weight."""

    @property
    def is_weight(self) -> bool:
        return self.given is None

    @property
    def is_continuous(self) -> bool:
        return self.start.is_floating_point() and not (self.given and isinstance(self.given.guarantee, Mask))

    @cached_property
    def limits(self) -> tuple[float, float]:
        """An integer may be an index, so an undeclared one stays inside the example's values."""
        if self.given is None:
            size = min(reach_of(peak_of(self.start)), format_of(self.start.dtype).largest)
            return -size, size
        x, example = self.given.range, self.given.example
        if not (self.given.declared or x.dtype.is_floating_point or example.is_empty):
            x = example
        return x.low, x.high

    @cached_property
    def ends(self) -> tuple[float, float]:
        """The limits, or the example's extent on a side that has none."""
        low, high = self.limits
        if self.given is None or self.given.example.is_empty:
            return low, high
        edge = format_of(self.start.dtype).largest if self.start.itemsize > 1 else math.inf
        return low if low > -edge else self.given.example.low, high if high < edge else self.given.example.high

    @cached_property
    def levels(self) -> tuple[Extreme, ...]:
        """Blank, low and high."""
        if self.given is not None and self.given.promise is not None:
            return self.given.promise.extremes
        low, high = self.ends
        numbers = [n if self.start.is_floating_point() else int(n) for n in (min(max(0.0, low), high), low, high)]
        shown = [str(bool(n)) if self.start.dtype == torch.bool else f"{n:g}" for n in numbers]
        return tuple((f"all {text}", torch.full_like(self.start, n)) for text, n in zip(shown, numbers, strict=True))

    def clipped(self, value: torch.Tensor) -> torch.Tensor:
        """Within the limits. A mask's -inf stays where the example has it."""
        if not self.start.is_floating_point():
            return value.to(self.start.dtype)
        inside = value.nan_to_num().clamp(*self.limits).to(self.start.dtype)
        return torch.where(self.start.isneginf(), self.start, inside)

    def admits(self, value: torch.Tensor) -> bool:
        """Whether the value obeys everything that the report assumes."""
        if value.is_complex():
            return any(torch.equal(value, level) for _, level in self.levels)
        low, high = self.limits
        wide = value if value.is_floating_point() else value.cpu().double()
        inside = (wide >= low) & (wide <= high)
        if self.given is not None and self.given.range.neg_inf:
            inside |= wide.isneginf()
        if not bool(inside.all()):
            return False
        try:
            if self.given is not None and self.given.guarantee is not None:
                promise_of(self.given.guarantee, self.name, value)
        except InputError:
            return False
        return True


Point = dict[Variable, torch.Tensor]
"""The tensors that differ from the example's and the model's own."""


class Space:
    def __init__(self, program: Program, inputs: Mapping[str, InputRange], *, trains: bool) -> None:
        """The weights move only if the model `trains`."""
        self.program = program
        self.inputs = {
            name: Variable(name, tensor.detach(), inputs[name])
            for name, tensor in program.inputs.items()
            if _can_vary(tensor)
        }
        named = program.weights.items() if trains else ()
        self.weights = {
            name: Variable(name, weight.detach())
            for name, weight in named
            if weight.requires_grad and weight.is_floating_point() and _can_vary(weight)
        }

    def program_at(self, point: Point) -> Program:
        changed = {variable.name: value for variable, value in point.items() if not variable.is_weight}

        def fill(name: str, tensor: torch.Tensor) -> torch.Tensor:
            return changed[name].detach().requires_grad_(tensor.requires_grad) if name in changed else tensor

        state = {variable.name: value.detach() for variable, value in point.items() if variable.is_weight}
        return replace(self.program.with_inputs(fill), state=state)

    def point_of(self, program: Program) -> Point:
        point = {self.inputs[name]: tensor.detach() for name, tensor in program.inputs.items() if name in self.inputs}
        return changes(point | {self.weights[name]: value for name, value in program.state.items()})


def changes(point: Point) -> Point:
    """Without the tensors that are as they were."""
    return {variable: value for variable, value in point.items() if not torch.equal(value, variable.start)}


def is_vouched(point: Point) -> bool:
    """Whether the user has declared the range of each input that differs."""
    return all(variable.given is None or variable.given.declared for variable in point)


def random_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Uniform in [0, 1), and the same on every device."""
    return torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device)


def along(tensor: torch.Tensor) -> Iterator[int]:
    """The dimensions that have more than one position."""
    return (dim for dim, size in enumerate(tensor.shape) if size > 1)


def _can_vary(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() > 0
