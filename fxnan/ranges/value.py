"""One tensor of the graph as the interpreter sees it: its range, and the op and operands that made it."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import fx

from fxnan.graph.step import info
from fxnan.ranges.floats import TF32_ULP
from fxnan.ranges.range import EMPTY, Range


class Basis(IntEnum):
    """How much the bounds of a value say about real runs, and so whether its overflow is worth a report."""

    DECLARED = 0
    """They follow from declared ranges and constants alone."""
    SATURATED = 1
    """Weights lie upstream, but an op such as `sigmoid` has bounded the value whatever they are."""
    ASSUMED = 2
    """They grow with the assumed bounds of weights or inputs, and pass any limit in a deep net."""


class Some(NamedTuple):
    """Each row along `dims` has at least `count` special elements, and each of them is in one of the `cases`."""

    dims: frozenset[int]
    count: int  # type: ignore[assignment]
    cases: tuple[Range, ...]
    key: int
    """Facts with one key, about values of one shape, speak of the same positions."""


@dataclass(eq=False, slots=True, repr=False)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    range: Range = EMPTY
    basis: Basis = Basis.DECLARED
    node: fx.Node | None = None
    """None for a Python number that stands in for a tensor."""
    op: str = ""
    """The qualified name of the op, or "" for a source."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    output: int = 0
    """Which of the op's results this is."""
    number: int = -1
    """Two values with the same number hold the same tensor."""
    constant: torch.Tensor | None = None
    """The tensor itself, where it depends on no input and no moving weight."""
    patterned: bool = False
    """Whether `elementwise.bounds` may know more about single elements than `range` does."""
    bounds: tuple[torch.Tensor, torch.Tensor] | None = None
    """For an input: the least and greatest value of each element, where its guarantee says more than a range."""
    some: tuple[Some, ...] = ()
    gaps: dict[tuple[int, int], float] | None = None
    """For an input: column i of the last dimension exceeds column j by at least `gaps[i, j]`."""
    forms: dict[Any, Any] = field(default_factory=dict)
    """The normal forms of its elements that have been asked for, by index."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def factor_error(self) -> float:
        """The relative error with which the op may read each factor of its products."""
        return TF32_ULP if self.node is not None and info(self.node).tf32 else 0.0

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def operands(self) -> list["Value"]:
        return values_in((*self.args, *self.kwargs.values()))


def values_in(arguments: Any) -> list[Value]:
    lists = (tuple(each.values()) if isinstance(each, dict) else each for each in arguments)
    flat = (item for each in lists for item in (each if isinstance(each, list | tuple) else (each,)))
    return [item for item in flat if isinstance(item, Value)]
