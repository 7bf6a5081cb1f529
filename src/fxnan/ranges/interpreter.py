"""Walk a graph once, and give each node a value."""

import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxnan._torch.ops import is_random, qualified_name
from fxnan.graph.step import Spec, info
from fxnan.ranges import constants, elementwise, rules
from fxnan.ranges.arithmetic import spoiled_by
from fxnan.ranges.evaluate import finish, signed
from fxnan.ranges.floats import format_of
from fxnan.ranges.range import REALS, Hazard, Range, exactly
from fxnan.ranges.registry import RULES, Rule
from fxnan.ranges.relations import related_result
from fxnan.ranges.value import Basis, Value, values_in

_UNKNOWN = Rule(lambda out, *args, **kwargs: spoiled_by(REALS, *(v.range for v in out.operands())), unbounded=True)
_SMALL = 2**16  # the pieces of a `cat` are followed at every slice, so only in tensors of at most this size


@dataclass
class Ranges:
    """The result of the analysis of one graph."""

    values: dict[fx.Node, Any] = field(default_factory=dict)
    """A `Value` for a node that gives a tensor, a tuple for one that gives several."""
    hazards: dict[Hazard, Hazard] = field(default_factory=dict)
    """Every hazard, in graph order. The value is the key itself, with the operand that its node really has."""
    without_rule: list[fx.Node] = field(default_factory=list)
    half_overflows: list[fx.Node] = field(default_factory=list)
    """Float16 results that were assumed to stay finite."""


def interpret(graph: fx.Graph, sources: Mapping[fx.Node, Value]) -> Ranges:
    """`sources` has a value for each tensor that the graph does not compute."""
    interpreter = Interpreter()
    for node in graph.nodes:
        if node in sources:
            interpreter.add_source(node, sources[node])
        elif node.op != "output":
            interpreter.run(node)
    return interpreter.ranges


class Interpreter:
    def __init__(self) -> None:
        self.ranges = Ranges()
        self._numbers: dict[Hashable, int] = {}

    def add_source(self, node: fx.Node, value: Value) -> None:
        value.node, value.number = node, self._number(node)
        value.range = signed(value.range, node)
        value.patterned = value.constant is not None and value.range.only is None
        self._note_hazards(node, value.range)
        self.ranges.values[node] = value

    def run(self, node: fx.Node) -> None:
        values, result = self.ranges.values, info(node).result
        if node.op != "call_function" or isinstance(result, int | float):
            values[node] = result
        elif node.target is operator.getitem:
            whole = values[node.all_input_nodes[0]]
            values[node] = None if whole is None else whole[node.args[1]]
        elif result is None:
            values[node] = None
        else:
            outputs = self._apply(node, (result,) if isinstance(result, Spec) else result)
            values[node] = outputs[0] if isinstance(result, Spec) else outputs

    def _apply(self, node: fx.Node, specs: tuple[Spec | None, ...]) -> tuple[Value | None, ...]:
        name = qualified_name(node.target)
        args, named = fx.node.map_arg((node.args, node.kwargs), self.ranges.values.__getitem__)
        kwargs = {key: item for key, item in named.items() if key != "out"}
        operands = values_in((*args, *kwargs.values()))
        rule = _rule_for(name, node, operands, specs)
        if rule is _UNKNOWN:
            self.ranges.without_rule.append(node)
        if rule.pointwise:
            args = tuple(self._literal(item, node) for item in args)
            kwargs = {key: self._literal(item, node) for key, item in kwargs.items()}

        basis = Basis.ASSUMED if rule.unbounded else max((v.basis for v in operands), default=Basis.DECLARED)
        basis = min(basis, Basis.SATURATED) if rule.saturates else basis
        repeatable = rule is not _UNKNOWN and not is_random(node.target) and name not in rules.UNREPEATABLE
        identity = (name, _key(args), _key(tuple(kwargs.items()))) if repeatable else node
        op = "" if rule is _UNKNOWN else name
        outputs = tuple(
            spec and Value(*spec, REALS, basis, node, op, tuple(args), kwargs, i, self._number((identity, i, spec)))
            for i, spec in enumerate(specs)
        )
        first = next(filter(None, outputs), None) or Value((), torch.bool, node=node, args=tuple(args), kwargs=kwargs)
        exact = related_result(first) if rule.pointwise else rule.function(first, *args, **kwargs)
        results = [exact] * max(len(outputs), 1) if isinstance(exact, Range) else exact
        is_uniform = results[0] is not None and results[0].only is not None  # then the range says everything
        folded = constants.fold(first, specs) if repeatable and not is_uniform else None

        for value, result in zip(outputs or (first,), results, strict=False):
            if value is not None:
                self._store(value, result, rule, None if folded is None else folded[value.output])
        return outputs

    def _store(self, value: Value, exact: Range, rule: Rule, constant: torch.Tensor | None) -> None:
        assert value.node is not None
        value.range = finish(exact, value)
        is_half = value.dtype == torch.float16
        if is_half and exact.magnitude > format_of(torch.float16).largest and value.basis == Basis.ASSUMED:
            self.ranges.half_overflows.append(value.node)
        if constant is not None:
            value.constant, value.range = constant, constants.range_with_values(constant, value.range)
            value.patterned = value.range.only is None
        elif elementwise.keeps_pattern(value.op):
            value.patterned = value.op in elementwise.PIECEWISE or any(v.patterned for v in value.operands())
            if rule.moves and value.patterned and _takes_part(value):
                value.range = elementwise.tightened(value.range, value)
        # A check that fails has no result to carry its blame.
        carrier = value.range if value.dtype.is_floating_point else signed(exact, value.node)
        if self._note_hazards(value.node, carrier):  # beside a pole the result is huge, which is no second fault
            value.basis = Basis.ASSUMED

    def _note_hazards(self, node: fx.Node, x: Range) -> bool:
        """Remember the hazards born at `node`, and say whether one is an accident."""
        born = [] if x.is_finite else [hazard for hazard in x.blame if hazard.node is node]
        for hazard in sorted(born, key=lambda hazard: hazard.kind.name):
            self.ranges.hazards.setdefault(hazard, hazard)
        return any(not hazard.deliberate for hazard in born)

    def _literal(self, item: Any, node: fx.Node) -> Any:
        if not isinstance(item, bool | int | float):
            return item
        dtype = torch.float64 if isinstance(item, float) else torch.int64
        literal = signed(exactly(float(item))._replace(dtype=dtype), node)
        return Value((), dtype, literal, number=self._number(repr(item)))

    def _number(self, identity: Hashable) -> int:
        return self._numbers.setdefault(identity, len(self._numbers))


def _rule_for(name: str, node: fx.Node, operands: list[Value], specs: tuple[Spec | None, ...]) -> Rule:
    rule = RULES.get(name, _UNKNOWN)
    is_complex = any(each is not None and each.dtype.is_complex for each in (*operands, *specs))
    reinterprets = name == "aten::view" and isinstance(node.args[1], torch.dtype)
    return _UNKNOWN if reinterprets or (is_complex and not rule.moves) else rule


def _takes_part(value: Value) -> bool:
    """Whether the value leaves out some elements of a small tensor that has pieces."""
    source = value.operands()[0]
    return source.numel <= _SMALL and (value.numel < source.numel or value.op in ("after_write", "aten::slice_scatter"))


def _key(item: Any) -> Hashable:
    if isinstance(item, Value):
        return item.number
    return tuple(map(_key, item)) if isinstance(item, list | tuple) else repr(item)
