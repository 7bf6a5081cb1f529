"""Quote the code of a failing line in advice. It may be a library's or a notebook's, which no edit can reach."""

import ast
import functools
import linecache
import re
from typing import NamedTuple

from fxnan.findings import Frame
from fxnan.fixes.bounding import other_uses
from fxnan.fixes.source import SourceFile


class Quote(NamedTuple):
    text: str
    """It is ready to take a method."""
    is_repeated: bool
    """It is a variable that has other uses beside this one."""


def quoted_operand(frame: Frame, op: str, position: int) -> Quote | None:
    """Give the operand at `position` of the one call of `op` on the line."""
    if (file := _file_of(frame)) is None:
        return None
    calls = [(node, operands) for node in file.nodes_on(frame.line) if (operands := _operands(file, node, op))]
    if frame.span is not None and len(calls) > 1:
        calls = [call for call in calls if (call[0].end_lineno, call[0].end_col_offset) == frame.span[1::2]]
    if len(calls) != 1 or position >= len(calls[0][1]) or isinstance(operand := calls[0][1][position], ast.Constant):
        return None
    text, is_atom = ast.unparse(operand), isinstance(operand, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    return Quote(text if is_atom else f"({text})", isinstance(operand, ast.Name) and bool(other_uses(file, operand)))


def setting_for(frame: Frame, keyword: str) -> str | None:
    """If the line passes `keyword=self.a.b`: "a.b", the attribute of the module from which that argument comes."""
    nodes = file.nodes_on(frame.line) if (file := _file_of(frame)) else []
    keywords = (each for node in nodes if isinstance(node, ast.Call) for each in node.keywords)
    given = (ast.unparse(each.value) for each in keywords if each.arg == keyword)
    return next((text.removeprefix("self.") for text in given if re.fullmatch(r"self(\.\w+)+", text)), None)


def _operands(file: SourceFile, node: ast.AST, op: str) -> list[ast.expr]:
    call = file.call(node)
    if op == "reciprocal" and call.name == "div":  # `1 / x` runs as one
        return call.operands[1:]
    return call.operands if call.name == op.removeprefix("special_") else []


def _file_of(frame: Frame) -> SourceFile | None:
    return _parsed(frame.file, "".join(linecache.getlines(frame.file)))


@functools.lru_cache(maxsize=16)
def _parsed(path: str, text: str) -> SourceFile | None:
    try:
        return SourceFile(path, text)
    except (SyntaxError, ValueError):  # the file changed after it was imported, or is a notebook cell with magics
        return None
