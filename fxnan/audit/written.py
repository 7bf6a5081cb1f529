"""Tie a call of a script's step to the expression that made it, and its operands to their code."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from fxnan.findings import Frame
from fxnan.fixes.source import SourceFile, Sources
from fxnan.graph.program import positional_names
from fxnan.graph.sites import caller_among
from fxnan.runtime.journal.entries import Call, NotedTensor, name_of

Part = tuple[ast.expr, Any]


class Expression(NamedTuple):
    file: SourceFile
    node: ast.expr | ast.AugAssign
    parts: list[Part]
    """Each operand as it is written, and a module that is called, stands here with the value that it had."""


def frame_of(call: Call) -> Frame | None:
    return next(reversed(caller_among(call.positions)[:1]), None)


def expression_of(call: Call, sources: Sources) -> Expression | None:
    """Give None unless the user's own expression is this very call, and not a function that makes it."""
    if len(call.positions) != 1 or (place := sources.expression(frame_of(call))) is None:
        return None
    file, node = place
    match node:
        case ast.Call():
            parts = _of_call(file, node, call)
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            parts = _of_operator(left, right, call)
        case ast.UnaryOp(_, operand) if name_of(call.function) != "__bool__":
            parts = [(operand, call.args[0])]
        case ast.Subscript(table, index, ast.Load()) if name_of(call.function) == "__getitem__":
            parts = list(zip((table, index), call.args, strict=True))
        case _:
            parts = None
    return None if parts is None else Expression(file, node, list(_with_items(parts)))


def _of_call(file: SourceFile, node: ast.Call, call: Call) -> list[Part] | None:
    is_whole = call.is_unit or isinstance(call.function, type)
    written = getattr(node.func, "attr", getattr(node.func, "id", ""))
    is_spread = any(isinstance(each, ast.Starred) for each in node.args) or any(not each.arg for each in node.keywords)
    if is_spread or not (is_whole or written == name_of(call.function).rpartition("linalg_")[2]):
        return None
    operands = node.args if is_whole else [each for each in file.call(node).operands if ast.unparse(each) != "self"]
    names = [] if call.is_unit else positional_names(call.function)  # `torch.nn.functional` passes some by name
    named = dict(zip(names, call.args, strict=False)) | call.kwargs
    keywords = [*zip(names[len(call.args) :], operands[len(call.args) :], strict=False)]
    keywords += [(str(each.arg), each.value) for each in node.keywords]
    parts = [*zip(operands, call.args, strict=False), *((code, named[key]) for key, code in keywords if key in named)]
    return [*parts, (node.func, call.function)] if is_whole else parts


def _of_operator(left: ast.expr, right: ast.expr, call: Call) -> list[Part] | None:
    """Python swaps the operands if a number comes first, and for `+` and `*` the call does not show it."""
    if len(call.args) != 2:
        return None
    tensor, other = call.args
    name = name_of(call.function)
    if isinstance(other, NotedTensor) or name not in ("add", "mul"):
        is_swapped = name.startswith("__r")
    elif is_literal(left) or _is_result(right, tensor):
        is_swapped = True
    elif is_literal(right) or _is_result(left, tensor):
        is_swapped = False
    else:
        return []
    return [(right, tensor), (left, other)] if is_swapped else [(left, tensor), (right, other)]


def is_literal(node: ast.expr) -> bool:
    return not any(isinstance(each, ast.Name) for each in ast.walk(node))


def _is_result(node: ast.expr, value: NotedTensor) -> bool:
    span = None if value.call is None or (frame := frame_of(value.call)) is None else frame.span
    return span is not None and span[1::2] == (node.end_lineno, node.end_col_offset)


def _with_items(parts: list[Part]) -> Iterator[Part]:
    for node, value in parts:
        yield node, value
        if isinstance(node, ast.List | ast.Tuple) and isinstance(value, list | tuple) and len(node.elts) == len(value):
            yield from _with_items(list(zip(node.elts, value, strict=True)))
