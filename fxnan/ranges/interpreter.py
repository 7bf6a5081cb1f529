"""Walk a graph once, and give each node a value."""

import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxnan._torch.ops import is_random, qualified_name
from fxnan._util.collector import rarely_collecting
from fxnan.graph.step import Spec, info
from fxnan.ranges import constants
from fxnan.ranges.evaluate import finish, from_operands, signed
from fxnan.ranges.floats import HALF_LIMIT, format_of
from fxnan.ranges.range import REALS, Hazard, Range, exactly
from fxnan.ranges.registry import COMPLEX, RULES, Rule
from fxnan.ranges.relations import elementwise, forms, rows
from fxnan.ranges.relations.branches import Branches
from fxnan.ranges.relations.pointwise import results_of
from fxnan.ranges.relations.tighten import Tightener
from fxnan.ranges.value import Basis, Value, values_in

_UNKNOWN = Rule(lambda out, *args, **kwargs: from_operands(out), unbounded=True, repeatable=False)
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
    path: Branches = field(default_factory=Branches)
    """What the branches that the step took say about its values."""
    tightener: Tightener = field(default_factory=Tightener)


def interpret(graph: fx.Graph, sources: Mapping[fx.Node, Value]) -> Ranges:
    """`sources` has a value for each tensor that the graph does not compute."""
    interpreter = Interpreter()
    with rarely_collecting():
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
        self._folded: dict[int, list[Any] | None] = {}
        self._tightener = self.ranges.tightener

    def add_source(self, node: fx.Node, value: Value) -> None:
        value.node, value.number = node, self._number(node)
        value.range = signed(value.range, node)
        value.patterned = value.bounds is not None or (value.constant is not None and value.range.only is None)
        value.some = tuple(fact._replace(key=value.number) for fact in value.some)
        self._note_hazards(node, value.range)
        self.ranges.values[node] = value

    def run(self, node: fx.Node) -> None:
        values, result = self.ranges.values, info(node).result
        if (holds := info(node).branch) is not None:
            self.ranges.path.take(self._operand(node.all_input_nodes[0]), holds)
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

    def _operand(self, node: fx.Node) -> Any:
        value = self.ranges.values[node]
        return self.ranges.path.narrowed(value) if isinstance(value, Value) else value

    def _arguments(self, node: fx.Node) -> tuple[Any, Any]:
        return fx.node.map_arg((node.args, node.kwargs), self._operand)

    def _apply(self, node: fx.Node, specs: tuple[Spec | None, ...]) -> tuple[Value | None, ...]:
        args, named = self._arguments(node)
        kwargs = {key: item for key, item in named.items() if key != "out"}
        operands = values_in((*args, *kwargs.values()))
        name, rule = _rule_for(node, operands, specs)
        if rule is _UNKNOWN:
            self.ranges.without_rule.append(node)
        if rule.pointwise:
            args = tuple(self._literal(item, node) for item in args)
            kwargs = {key: self._literal(item, node) for key, item in kwargs.items()}

        basis = Basis.ASSUMED if rule.unbounded else max((v.basis for v in operands), default=Basis.DECLARED)
        basis = min(basis, Basis.SATURATED) if rule.saturates else basis
        repeatable = rule.repeatable and not is_random(node.target)
        keys = tuple(map(_key, args))
        identity = (name, keys, _key(tuple(kwargs.items()))) if kwargs else forms.identity(name, keys, args)
        identity = identity if repeatable else node
        outputs = tuple(
            spec and Value(*spec, REALS, basis, node, name, tuple(args), kwargs, i, self._number((identity, i, spec)))
            for i, spec in enumerate(specs)
        )
        first = next(filter(None, outputs), None) or Value((), torch.bool, node=node, args=tuple(args), kwargs=kwargs)
        results = results_of(rule, first, len(outputs))
        if any(_seems_to_fail(each, first) for each in results):
            if self._tightener.tighten(operands):
                results = results_of(rule, first, len(outputs))
            if name in ("aten::div", "aten::mul") and _seems_to_fail(results[0], first):
                results = [self._tightener.quotient(first, results[0])]
        results += [_UNKNOWN.function(first) for _ in outputs[len(results) :]]
        is_uniform = results[0] is not None and results[0].only is not None  # then the range says everything
        if repeatable and not is_uniform and first.number not in self._folded:  # each layer may build the same mask
            self._folded[first.number] = constants.fold(first, specs)
        folded = None if is_uniform else self._folded.get(first.number)

        for value, result in zip(outputs or (first,), results, strict=False):
            if value is not None:
                self._store(value, result, rule, None if folded is None else folded[value.output])
        return outputs

    def _store(self, value: Value, exact: Range, rule: Rule, constant: torch.Tensor | None) -> None:
        assert value.node is not None
        value.range = finish(exact, value)
        is_half = value.dtype == torch.float16
        if is_half and exact.magnitude > HALF_LIMIT and value.basis == Basis.ASSUMED:
            self.ranges.half_overflows.append(value.node)
        if constant is not None:
            value.constant, value.range = constant, constants.range_with_values(constant, value)
            value.patterned = value.range.only is None
        elif elementwise.keeps_pattern(value.op) and not value.dtype.is_complex:
            value.patterned = value.op in elementwise.PIECEWISE or any(v.patterned for v in value.operands())
            if rule.moves and value.patterned and _takes_part(value):
                value.range = elementwise.Elementwise().range_of(value)
        value.some = rows.derive(value)
        # A check that fails has no result to carry its blame.
        carrier = value.range if value.dtype.is_floating_point or value.dtype.is_complex else signed(exact, value.node)
        if self._note_hazards(value.node, carrier):  # beside a pole the result is huge, which is no second fault
            value.basis = Basis.ASSUMED

    def _note_hazards(self, node: fx.Node, x: Range) -> bool:
        """Remember the hazards born at `node`, and say whether one is an accidental infinity."""
        born = [] if x.is_finite else [hazard for hazard in x.blame if hazard.node is node]
        for hazard in sorted(born, key=lambda hazard: hazard.kind.name):
            self.ranges.hazards.setdefault(hazard, hazard)
        return any(not hazard.deliberate and hazard in x.inf for hazard in born)

    def _literal(self, item: Any, node: fx.Node) -> Any:
        if not isinstance(item, bool | int | float):
            return item
        dtype = torch.float64 if isinstance(item, float) else torch.int64
        literal = signed(exactly(float(item))._replace(dtype=dtype), node)
        return Value((), dtype, literal, number=self._number(repr(float(item) if abs(item) <= 256 else item)))

    def _number(self, identity: Hashable) -> int:
        return self._numbers.setdefault(identity, len(self._numbers))


def _seems_to_fail(exact: Range | None, value: Value) -> bool:
    if exact is None:
        return False
    if not exact.is_finite and any(hazard.node is None and not hazard.deliberate for hazard in exact.blame):
        return True
    can_overflow = value.dtype.is_floating_point and value.basis != Basis.ASSUMED
    return can_overflow and exact.magnitude > format_of(value.dtype).largest


def _rule_for(node: fx.Node, operands: list[Value], specs: tuple[Spec | None, ...]) -> tuple[str, Rule]:
    name = qualified_name(node.target)
    rule = RULES.get(name)
    is_complex = any(each is not None and each.dtype.is_complex for each in (*operands, *specs))
    if is_complex and not (rule is not None and (rule.moves or rule.complex)):
        name += COMPLEX
    reinterprets = name == "aten::view" and isinstance(node.args[1], torch.dtype)
    return ("", _UNKNOWN) if reinterprets or name not in RULES else (name, RULES[name])


def _takes_part(value: Value) -> bool:
    """Whether the value leaves out some elements of a small tensor that has pieces."""
    source = value.operands()[0]
    return source.numel <= _SMALL and (value.numel < source.numel or value.op in ("after_write", "aten::slice_scatter"))


def _key(item: Any) -> Hashable:
    if isinstance(item, Value):
        return item.number
    return tuple(map(_key, item)) if isinstance(item, list | tuple) else repr(item)
