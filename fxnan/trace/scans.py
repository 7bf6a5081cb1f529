"""What the trace back needs to know of an op's result, as a few small reductions that can wait on the device."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import fx

from fxnan._torch.ops import qualified_name
from fxnan.findings import Operand
from fxnan.graph.later import Later
from fxnan.graph.step import Spec
from fxnan.graph.tensors import dense, first_position, real_parts, unravel
from fxnan.hazards.faults import Spread
from fxnan.ranges.range import EMPTY, NOBODY, ON_PURPOSE, Range, between
from fxnan.ranges.registry import RULES


def is_pointwise(node: fx.Node) -> bool:
    rule = RULES.get(qualified_name(node.target))
    return rule is not None and rule.pointwise


class Extent:
    """The range of a tensor, which it does not keep."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.spec, x = Spec.of(tensor), real_parts(tensor)
        self._numbers = None
        if x.numel() and not x.is_meta:
            x = x if x.is_floating_point() else x.long()
            beyond, is_out = math.inf if x.is_floating_point() else torch.iinfo(x.dtype).max, ~x.isfinite()
            is_zero = x == 0
            ends = x.masked_fill(is_out, beyond).amin(), x.masked_fill(is_out, -beyond).amax()
            tiny = x.abs().masked_fill_(is_out | is_zero, beyond).amin()
            seen = torch.stack([mask.any() for mask in (is_zero, x.isnan(), x.isposinf(), x.isneginf())])
            self._numbers = Later(torch.stack([*ends, tiny])), Later(seen)

    @property
    def range(self) -> Range:
        if self._numbers is None:
            return EMPTY._replace(dtype=self.spec.dtype)
        (low, high, tiny), (has_zero, *specials) = (each.read() for each in self._numbers)
        finite = between(float(low), float(high), float(tiny), has_zero)
        return finite.plus(*(ON_PURPOSE if seen else NOBODY for seen in specials))._replace(dtype=self.spec.dtype)

    def operand(self, value: float | None = None) -> Operand:
        x = self.range
        low, high = (x.least, x.greatest) if x.least <= x.greatest else (math.nan, math.nan)
        return Operand(shape=self.spec.shape, low=low, high=high, value=value)


class First:
    """The first of a result's bad elements, and the elements of the operands that broadcasting puts there."""

    def __init__(self, node: fx.Node, result: torch.Tensor, bad: torch.Tensor, operands: Mapping[fx.Node, Any]) -> None:
        position = first_position(bad).view(1)  # an index without dimensions would be read by the host
        self._shape, self._position, self.spread = result.shape, Later(position), Spread.of(node, bad)
        index = unravel(position, result.shape)

        def element(tensor: torch.Tensor) -> Callable[[], Any]:
            whole = tensor.expand(result.shape)
            if tensor.is_cpu and not result.is_cpu:
                return lambda: whole[self.index].item()
            later = Later(whole[tuple(at.to(whole.device) for at in index)].resolve_conj().resolve_neg().clone())
            return lambda: later.read()[0]

        self._value = element(result)
        self._elements = {each: element(real) for each, real in operands.items() if isinstance(real, torch.Tensor)}

    @property
    def index(self) -> tuple[int, ...]:
        return unravel(self._position.read()[0], self._shape)

    @property
    def value(self) -> float:
        return float(self._value().real)

    def element(self, operand: fx.Node) -> Any:
        """None unless the op is pointwise."""
        return self._elements[operand]() if operand in self._elements else None


class Meeting(NamedTuple):
    """Whether the bad elements of a result lie where an operand has its own."""

    nan_at_nan: bool
    nan_at_inf: bool
    inf_at_inf: bool


class Kinds:
    """Whether a tensor has NaN, and whether it has an infinity."""

    def __init__(self, tensor: torch.Tensor) -> None:
        values = dense(tensor)
        self._seen = Later(torch.stack([values.isnan().any(), values.isinf().any()]))

    def has(self, *, is_nan: bool) -> bool:
        return bool(self._seen.read()[not is_nan])


class Scan:
    """Each fact about one result is worked out when it is asked for, or else all of them by `let_go`."""

    def __init__(
        self,
        node: fx.Node,
        result: torch.Tensor,
        operands: Mapping[fx.Node, Any],
        extent_of: Callable[[fx.Node, torch.Tensor], Extent],
    ) -> None:
        self.node, self.shape, self.kinds = node, tuple(result.shape), Kinds(result)
        self.is_pointwise = is_pointwise(node)
        self.numbers = {each: real for each, real in operands.items() if not isinstance(real, torch.Tensor)}
        self._tensors = {each: real for each, real in operands.items() if isinstance(real, torch.Tensor)}
        self._result, self._extent_of = dense(result), extent_of

    def let_go(self) -> None:
        """Start every reduction, and keep no tensor of the step."""
        _ = self._meetings, self._new_infinities, self.first_nan, self.first_inf, self.extents
        del self._result, self._tensors, self._elementwise, self._unmet

    def meeting(self, operand: fx.Node) -> Meeting:
        """In an op that is not pointwise, any element can reach any other."""
        if not self.is_pointwise:
            return Meeting(True, True, True)
        return Meeting(*self._meetings[operand].read()) if operand in self._meetings else Meeting(False, False, False)

    def has_new_infinity(self) -> bool:
        """For a result of operands with infinities: whether it has one elsewhere."""
        return self.is_pointwise and bool(self._new_infinities.read()[0])

    @cached_property
    def extents(self) -> dict[fx.Node, Extent]:
        return {each: self._extent_of(each, real) for each, real in self._tensors.items()}

    @cached_property
    def first_nan(self) -> First:
        return First(self.node, self._result, self._result.isnan(), self._elementwise)

    @cached_property
    def first_inf(self) -> First:
        """One that no operand has in the same place, if there is such."""
        bad = torch.where(self._unmet.any(), self._unmet, self._result.isinf()) if self.is_pointwise else self._unmet
        return First(self.node, self._result, bad, self._elementwise)

    @cached_property
    def _elementwise(self) -> dict[fx.Node, torch.Tensor]:
        return {each: dense(real) for each, real in self._tensors.items()} if self.is_pointwise else {}

    @cached_property
    def _meetings(self) -> dict[fx.Node, Later]:
        nan, inf, found = self._result.isnan(), self._result.isinf(), {}
        for each in self._floats():
            own_nan, own_inf = self._where(each, torch.isnan), self._where(each, torch.isinf)
            found[each] = Later(torch.stack([(nan & own_nan).any(), (nan & own_inf).any(), (inf & own_inf).any()]))
        return found

    @cached_property
    def _unmet(self) -> torch.Tensor:
        elsewhere = (~self._where(each, torch.isinf) for each in self._floats())
        return reduce(torch.logical_and, elsewhere, self._result.isinf())

    @cached_property
    def _new_infinities(self) -> Later:
        return Later(self._unmet.any())

    def _floats(self) -> list[fx.Node]:
        return [each for each, real in self._elementwise.items() if real.is_floating_point() or real.is_complex()]

    def _where(self, operand: fx.Node, test: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Where the operand passes the test, and the op uses it at all."""
        found, name, args = test(self._elementwise[operand]), qualified_name(self.node.target), self.node.args
        found = found.to(self._result.device, non_blocking=found.is_cpu)
        if name not in ("aten::where", "aten::masked_fill"):
            return found
        condition, if_false = (args[0], args[2]) if name == "aten::where" else (args[1], args[0])
        assert isinstance(condition, fx.Node)
        return found & (~self._elementwise[condition] if operand is if_false else self._elementwise[condition])
