"""A script's step, with the script's own names for its inputs and weights."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from fxnan.audit.editing import StepPatcher
from fxnan.audit.written import Expression, expression_of, is_literal
from fxnan.fixes.source import Sources
from fxnan.graph.holdings import holdings
from fxnan.graph.program import Program
from fxnan.runtime.journal.batches import Origin
from fxnan.runtime.journal.entries import Call, NotedTensor, Stretch, Trait, calls_behind, name_of, traits_of
from fxnan.runtime.journal.inputs import Selection
from fxnan.runtime.journal.models import variable_for
from fxnan.runtime.journal.step import NotedStep

_HARMLESS = frozenset("neg add sub __rsub__ mul div view reshape flatten squeeze unsqueeze t permute detach".split())
"""With one tensor operand, these only respell an input, as `1 - y` does."""
_LONGEST_NAME = 40


class ScriptStep(NotedStep):
    def __init__(
        self, roots: Sequence[NotedTensor], stretch: Stretch, units: Sequence[Call] = (), *, is_as_noted: bool = False
    ) -> None:
        """If it `is_as_noted`, it has the journal's inputs and names, such as `input.1`, which `ranges` may use."""
        super().__init__(roots, stretch, [*units, *_decisions_about(roots, stretch)], from_batches=True)
        self._is_as_noted, self._files = is_as_noted, Sources()
        self._expressions = {call: found for call in self.calls if (found := expression_of(call, self._files))}
        self._inputs = set(vars(NotedStep)["sources"].func(self))
        while not is_as_noted and (value := next(filter(self._is_respelled, self._given), None)) is not None:
            self._start_before(value)

    def _is_respelled(self, value: NotedTensor) -> bool:
        """Tell whether a line of the step has made the value from another, on which it must go on depending."""
        call = value.call
        if call is None or value.is_derived or value.origin or len(call.operands) != 1 or call.written:
            return False
        if name_of(call.function) not in _HARMLESS and traits_of(call.function)[0] is not Trait.MOVES:
            return False
        if (source := self._preparation.tensor_of(call.operands[0])) is None or source.requires_grad:
            return False
        is_inline = isinstance(self._code_of(value), ast.Call | ast.BinOp | ast.UnaryOp)
        return is_inline or any(other.is_derived and other.time < call.time for other in self.calls)

    def _start_before(self, value: NotedTensor) -> None:
        call = value.call
        assert call is not None
        del self._given[value]
        if (source := call.operands[0]).call not in self.calls:
            self._given.setdefault(source, self._preparation.tensor_of(source))
        if value in self._inputs:
            self._inputs.add(source)
        self.calls = sorted({*self.calls, call}, key=lambda each: each.time)
        if (found := expression_of(call, self._files)) is not None:
            self._expressions[call] = found

    def _code_of(self, value: NotedTensor) -> ast.expr | None:
        """Find what the script writes for the value where it first uses it."""
        uses: Iterable[Expression] = filter(None, map(self._expressions.get, self.calls))
        return next((code for use in uses for code, its in use.parts if its is value), None)

    @cached_property
    def sources(self) -> dict[NotedTensor, Origin | Selection | None]:
        """What an input was made from is an input too, whatever its shape."""
        found = set(vars(NotedStep)["sources"].func(self)) | self._inputs
        return {value: self._preparation.source_of(value) for value in self._given if value in found}

    @cached_property
    def names(self) -> dict[NotedTensor, str]:
        noted: dict[NotedTensor, str] = vars(NotedStep)["names"].func(self)
        if self._is_as_noted:
            return noted
        names: dict[NotedTensor, str] = {}
        for value, source in self.sources.items():
            is_field = isinstance(source, Origin) and source.field == noted[value]
            is_selection = isinstance(source, Selection) and noted[value].isidentifier()
            name = noted[value] if is_field or is_selection else self._name_of(value) or noted[value]
            names[value] = _unique(name, names.values())
        return names

    def _name_of(self, value: NotedTensor) -> str:
        """Give its variable, or else its code. That of `torch.tensor(states)` is `states`."""
        if (tensor := value.reference()) is not None and (name := variable_for(tensor)):
            return name
        code = self._code_of(value)
        while value.call is None and isinstance(code, ast.Call) and code.args and not is_literal(code.args[0]):
            code = code.args[0]
        text = "" if code is None else ast.unparse(code)
        return text if len(text) <= _LONGEST_NAME and "=" not in text else ""

    def whole(self, leaves: Iterable[torch.Tensor]) -> Program:
        """Give the program with all that it trains among the `leaves`, and with a way to try edits on it."""
        known = set(map(id, (*self.root.parameters(), *self.inputs.values())))
        values = {id(tensor): value for value, tensor in self._given.items()}
        held = {id(thing): path for module in self.root.modules() for path, thing in holdings(module)}
        taken, loose = [name for name, _ in self.root.named_parameters()], dict[str, torch.Tensor]()
        for key, leaf in {id(leaf): leaf for leaf in leaves if id(leaf) not in known}.items():
            name = self._name_of(values[key]) if key in values else variable_for(leaf)
            loose[_unique(name or held.get(key, "weight"), [*taken, *loose])] = leaf
        patcher = StepPatcher(self.calls, self.roots, self._stretch, self._expressions)
        return replace(self.program, loose_weights=loose, patcher=patcher)

    @property
    def leaves(self) -> list[torch.Tensor]:
        return [each for each in self._given.values() if each is not None and each.requires_grad and each.is_leaf]


def _unique(name: str, taken: Iterable[str]) -> str:
    taken = list(taken)
    return f"{name}.{len(taken)}" if name in taken else name


def _decisions_about(roots: Sequence[NotedTensor], stretch: Stretch) -> list[Call]:
    """Find where Python has read something that shares an operand with the loss, other than to print it."""

    def lineage(values: Sequence[NotedTensor]) -> set[NotedTensor]:
        found = {*values, *(each for call in calls_behind(values, stretch) for each in call.operands)}
        return {each for each in found if each.call is not None or not each.is_derived}

    reads = (call for call in stretch.calls if not call.is_unit and traits_of(call.function)[0] is Trait.READS)
    used = lineage(roots)
    return [
        call
        for call in reads
        if name_of(call.function) not in ("__format__", "__repr__") and used & lineage(call.operands)
    ]
