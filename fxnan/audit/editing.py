"""Run a script's step with edited source, although most of its lines lie in no function that runs again.

The step is a list of calls. The smallest call that holds a change gives way to its edited expression, in which each
piece of unchanged code stands for the value that it had in the step.
"""

import ast
import builtins
import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fxnan.audit.written import Expression, frame_of
from fxnan.findings import Frame
from fxnan.fixes.patching import Patcher, renumber
from fxnan.fixes.source import Change, SourceFile, by_file
from fxnan.fixes.variables import scope_of
from fxnan.runtime.journal.entries import Call, Nested, NotedTensor, Stretch, calls_behind

Table = Mapping[str, Any]
"""It has the value of each piece of code."""


class StepPatcher(Patcher):
    def __init__(
        self, calls: list[Call], roots: Sequence[NotedTensor], stretch: Stretch, expressions: Mapping[Call, Expression]
    ) -> None:
        """The list of `calls` is the one that the step runs, and is changed while an edit is applied."""
        super().__init__()
        self._calls, self._roots, self._stretch, self._expressions = calls, roots, stretch, expressions
        self._frames = {frame_of(call): call for call in calls}

    def reaches(self, file: SourceFile, frame: Frame) -> bool:
        return self._frames[frame] in self._expressions if frame in self._frames else super().reaches(file, frame)

    @contextlib.contextmanager
    def applied(self, changes: Iterable[Change]) -> Iterator[None]:
        changes = list(dict.fromkeys(changes))
        added: dict[object, Call] = {}
        rewritten = [pair for file, own in by_file(changes).items() for pair in self._rewritten(file, own, added)]
        needed = set(calls_behind(self._roots, self._stretch))
        with super().applied(changes), contextlib.ExitStack() as undo:
            for call, fields in rewritten:
                for name, value in fields.items():
                    undo.callback(setattr, call, name, getattr(call, name))
                    setattr(call, name, value)
            others = [call for call in self._calls if call not in needed]
            wanted = [*self._roots, *(value for call in others for value in call.operands)]
            kept = {*calls_behind(wanted, self._stretch), *others}
            undo.callback(self._calls.__setitem__, slice(None), list(self._calls))
            self._calls[:] = sorted(filter(kept.__contains__, [*added.values(), *self._calls]), key=lambda c: c.time)
            yield

    def _rewritten(
        self, file: SourceFile, changes: list[Change], added: dict[object, Call]
    ) -> Iterator[tuple[Call, dict[str, Any]]]:
        """Give the new fields of each call. The calls for new assignments are `added`."""
        own = {call: its for call in self._calls if (its := self._expressions.get(call)) and its.file.path == file.path}
        if any(expression.file.text != file.text for expression in own.values()):
            raise ValueError("the file has changed since the step ran")
        lines = [change for change in changes if change.text.strip() and change.text.rstrip(" \t").endswith("\n")]
        groups = self._grouped(file, [change for change in changes if change not in lines], own.values())
        for call, expression in own.items():
            above = [line for line in lines if _governs(line, expression)]
            if any(line.text.strip().endswith(":") for line in above):  # a block without autocast
                yield call, {"autocast": None}
            assigned = dict(line.text.strip().split(" = ", 1) for line in above if not line.text.strip().endswith(":"))
            group = groups.get(file.span(expression.node), [])
            if group or any(ast.unparse(code) in assigned for code, _ in expression.parts):
                tree, table = _edited(expression, file, group), self._table_for(call)
                for name in assigned.keys() & {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}:
                    _check_rebinding(name, table.get(name), _code(call))
                    value = ast.parse("\n" * (expression.node.lineno - 1) + assigned[name]).body[0]
                    fields = _evaluating(value, table, call)
                    new = replace(call, written=(), read=None, **fields)
                    maker = added.setdefault((assigned[name], *map(id, fields["args"])), new)
                    table[name] = NotedTensor(torch.empty(0), maker)
                yield call, _evaluating(tree, table, call)

    def _grouped(
        self, file: SourceFile, changes: list[Change], expressions: Iterable[Expression]
    ) -> dict[tuple[int, int], list[Change]]:
        """Within each outermost call, all changes go to the smallest call that holds them."""
        spans = sorted({file.span(each.node) for each in expressions}, key=lambda span: span[1] - span[0])
        frames = (frame for frame in self._frames if frame is not None and frame.file == file.path)
        statements = {file.span(file.statement_of(node)) for node in filter(None, map(file.node_at, frames))}
        outermost: dict[tuple[int, int], list[Change]] = {}
        for change in changes:
            if span := next((span for span in reversed(spans) if _holds(span, [change])), None):
                outermost.setdefault(span, []).append(change)
            elif change.text.strip() and any(_holds(span, [change]) for span in statements):
                raise ValueError("the change lies in no call that can be made again")
        return {next(span for span in spans if _holds(span, group)): group for group in outermost.values()}

    def _table_for(self, call: Call) -> dict[str, Any]:
        """Where the same code has had several values, the latest counts."""
        behind = [*(each for each in calls_behind(call.operands, self._stretch) if each.time < call.time), call]
        near = (self._expressions[each] for each in behind if each in self._expressions and _code(each) is _code(call))
        return {ast.unparse(code): value for each in near for code, value in each.parts}


def _check_rebinding(name: str, old: Any, code: CodeType) -> None:
    """One step does not show what a new assignment does to the next, or to the scope of its name."""
    if isinstance(old, NotedTensor):
        is_weight = old.call is None and (old.is_weight or old.is_derived)
        is_local = code.co_name == "<module>" or name in (*code.co_varnames, *code.co_cellvars)
        if is_weight or not is_local:
            raise ValueError("the variable must keep its value")


def _code(call: Call) -> CodeType:
    return call.positions[0][0]


def _holds(span: tuple[int, int], changes: Iterable[Change]) -> bool:
    return all(span[0] <= change.start and change.end <= span[1] for change in changes)


def _governs(line: Change, expression: Expression) -> bool:
    """Tell whether a new line opens a block around the expression, or makes the last assignment to a name before it."""
    file, scope = expression.file, scope_of(expression.file, expression.node)
    start = file.span(file.statement_of(expression.node))[0]
    if line.text.strip().endswith(":") or line.start >= start:
        return line.start == start
    name = line.text.partition(" = ")[0]
    stores = (each for each in ast.walk(scope) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    is_in_scope = scope is file.tree or file.span(scope)[0] < line.start
    return is_in_scope and not any(each.id == name and line.start <= file.span(each)[0] < start for each in stores)


def _edited(expression: Expression, file: SourceFile, changes: list[Change]) -> ast.stmt:
    (start, end), (text, lines) = file.span(expression.node), file.edited(changes)
    code = text[start : end + len(text) - len(file.text)]
    code = code if isinstance(expression.node, ast.AugAssign) else f"({code})"
    tree = ast.parse("\n" * (expression.node.lineno - 1) + code).body[0]
    renumber(tree, lines)
    return tree


class _Substitution(ast.NodeTransformer):
    """Puts a parameter in the place of each piece of code whose value is known."""

    def __init__(self, table: Table) -> None:
        self._table, self.values = table, dict[str, Any]()

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.expr) or isinstance(node, ast.Constant) or ast.unparse(node) not in self._table:
            return self.generic_visit(node)
        self.values[name := f"_{len(self.values)}"] = self._table[ast.unparse(node)]
        return ast.copy_location(ast.Name(name, getattr(node, "ctx", ast.Load())), node)


def _evaluating(statement: ast.stmt, table: Table, call: Call) -> dict[str, Any]:
    """Give the fields of a call that evaluates an expression or an augmented assignment, on the line that it has."""
    substitution = _Substitution(table)
    edited: Any = substitution.visit(statement)
    module: Any = ast.parse(f"def edited({', '.join(substitution.values)}): return _0")
    if isinstance(edited, ast.AugAssign):
        module.body[0].body.insert(0, edited)
    else:
        module.body[0].body[0] = ast.copy_location(ast.Return(edited.value), edited)
    path = _code(call).co_filename
    code = next(each for each in compile(module, path, "exec").co_consts if isinstance(each, CodeType))
    function = FunctionType(code.replace(co_name=_code(call).co_name), {"__builtins__": builtins} | _globals_of(path))
    args = tuple(substitution.values.values())
    return {"target": function, "args": args, "kwargs": {}, "operands": list(_noted_in(args)), "was_training": None}


def _globals_of(path: str) -> dict[str, Any]:
    """Leave out whatever may hold a tensor, which would be the old one and hide the effect of a changed input."""
    tables = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    return {
        name: value
        for table in tables
        if table.get("__file__") == path
        for name, value in table.items()
        if isinstance(value, ModuleType | int | float | type) or _is_torchs_function(value)
    }


def _is_torchs_function(value: Any) -> bool:
    return isinstance(value, FunctionType | type(len)) and str(value.__module__).startswith("torch")


def _noted_in(value: Any) -> Iterator[NotedTensor]:
    if isinstance(value, NotedTensor):
        yield value
    elif isinstance(value, Nested | list | tuple):
        for item in value.values.values() if isinstance(value, Nested) else value:
            yield from _noted_in(item)
