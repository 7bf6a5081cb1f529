"""A second look at the operands of an op that seems able to fail, with the algebra that is too slow for every op."""

import torch

from fxnan.graph.step import info
from fxnan.ranges.evaluate import finish
from fxnan.ranges.range import Range, meet
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations.elements import element, position_in
from fxnan.ranges.relations.elementwise import Elementwise
from fxnan.ranges.relations.kinship import Kinship
from fxnan.ranges.relations.pointwise import results_of
from fxnan.ranges.relations.questions import closer_range, ratio
from fxnan.ranges.value import Basis, Value

_DEPTH, _STRIDE = 200, 20
"""An op takes a stride of the depth, except a view or a pointwise op with real bounds, whose chains can be long."""


class Tightener:
    """Narrows the finite part of ranges in place. Who is to blame for a value that is not finite stays as it is."""

    def __init__(self) -> None:
        self._depths: dict[Value, int] = {}
        self._narrowed: set[Value] = set()
        self.kinship = Kinship()
        self._divided: set[Value] = set()

    def tighten(self, operands: list[Value]) -> bool:
        """Whether any of them is narrower than its rule made it."""
        elementwise = Elementwise(closely=True)
        for each in operands:
            self._visit(each, _DEPTH, elementwise)
        return not self._narrowed.isdisjoint(operands)

    def leave(self, value: Value) -> None:
        """Its range is wider than its rule's on purpose."""
        self._depths[value] = _DEPTH

    def quotient(self, value: Value, exact: Range) -> Range:
        """A part over its whole is bounded, and is 0/0 rather than infinite where the whole is 0."""
        if value in self._divided or _is_gradient(value):
            return exact
        self._divided.add(value)
        bound, vanishes = ratio(position_in(value), self.kinship)
        result = exact.with_finite(meet(exact, bound))
        if not vanishes or value.op != "aten::div":
            return result
        passed_on = value.args[0].range.inf
        return result._replace(pos_inf=result.pos_inf & passed_on, neg_inf=result.neg_inf & passed_on)

    def _visit(self, value: Value, depth: int, elementwise: Elementwise) -> None:
        is_open = value.op in RULES and value.constant is None and not value.dtype.is_complex and value.numel
        if not is_open or depth < self._depths.get(value, 1 - _STRIDE) + _STRIDE or value.range.only is not None:
            return
        is_first, self._depths[value] = value not in self._depths, depth
        operands, before = value.operands(), value.range
        rule = RULES[value.op]
        is_light = rule.moves or (rule.pointwise and not rule.saturates and value.basis != Basis.ASSUMED)
        for each in operands:
            self._visit(each, depth - (1 if is_light else _STRIDE), elementwise)
        if not value.output and not self._narrowed.isdisjoint(operands):
            _narrow(value, finish(results_of(rule, value)[0] or value.range, value))
        if is_first and value.dtype != torch.bool and not value.range.is_empty:
            if not _is_gradient(value):
                _narrow(value, self.quotient(value, closer_range(position_in(value), self.kinship)))
            _narrow(value, elementwise.range_of(value))
        if value.range != before:
            self._narrowed.add(value)


def _is_gradient(value: Value) -> bool:
    """A gradient fails at what it computes from forward values, and is otherwise assumed to fit."""
    nodes = (element(operand).value.node for operand in value.operands() if operand.numel)
    return any(node is not None and info(node).phase == "backward" for node in nodes)


def _narrow(value: Value, fact: Range) -> None:
    value.range = value.range.with_finite(meet(value.range, fact))
