"""Find an op's operands as the user wrote them."""

import ast
import functools
import linecache
import re
from collections.abc import Container
from typing import NamedTuple

from fxnan.findings import Frame

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.Mod: "remainder",
    ast.FloorDiv: "floor_divide",
    ast.MatMult: "matmul",
}
_SYNONYMS = {"divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub"}
_SYNONYMS |= {"expit": "sigmoid", "gammaln": "lgamma"}
NAMESPACES = frozenset({"torch", "th", "F", "nn"})
"""The usual names for PyTorch's modules."""


class WrittenCall(NamedTuple):
    """An op in any of its spellings: `torch.div(a, b)`, `a.div_(b)`, `a / b` and `a /= b` are the same call."""

    name: str
    operands: list[ast.expr]
    keywords: list[ast.keyword]

    def argument(self, position: int, *names: str) -> ast.expr | None:
        named = (each.value for each in self.keywords if each.arg in names)
        return self.operands[position] if position < len(self.operands) else next(named, None)


def call_of(node: ast.AST, namespaces: Container[str] = NAMESPACES) -> WrittenCall:
    """Anything but a call or an operator gets an empty name."""
    match node:
        case ast.BinOp(left, operator, right) | ast.AugAssign(left, operator, right):
            return WrittenCall(_OPERATORS.get(type(operator), ""), [left, right], [])
        case ast.UnaryOp(ast.USub(), operand):
            return WrittenCall("neg", [operand], [])
        case ast.Call(ast.Attribute(owner, name), args, keywords):
            is_function = re.fullmatch(r"[\w.]+", path := ast.unparse(owner)) and path.split(".")[0] in namespaces
            return WrittenCall(_op_name(name), args if is_function else [owner, *args], keywords)
        case ast.Call(ast.Name(name), args, keywords):
            return WrittenCall(_op_name(name), args, keywords)
    return WrittenCall("", [], [])


def _op_name(written: str) -> str:
    name = re.sub("^arc", "a", written.rstrip("_"))
    return _SYNONYMS.get(name, name)


def operand_text(frame: Frame, op: str, position: int) -> str | None:
    """The operand at `position` of the one call of `op` on the line, ready to take a method; or None."""
    calls = [(node, operands) for node in _nodes_at(frame) if (operands := _operands(node, op))]
    if frame.span is not None and len(calls) > 1:
        calls = [call for call in calls if (call[0].end_lineno, call[0].end_col_offset) == frame.span[1::2]]
    if len(calls) != 1 or position >= len(calls[0][1]):
        return None
    operand = calls[0][1][position]
    if isinstance(operand, ast.Constant):
        return None
    text = ast.unparse(operand)
    return text if isinstance(operand, ast.Name | ast.Attribute | ast.Call | ast.Subscript) else f"({text})"


def is_repeated(frame: Frame, text: str) -> bool:
    """Whether the text is a variable that the line's expressions read more than once, and never test."""
    inner = {each for node in _nodes_at(frame) for each in ast.walk(node)}
    inner = {each for each in inner if getattr(each, "lineno", None) == frame.line}
    tested = {each for node in inner if isinstance(node, ast.Compare) for each in ast.walk(node)}
    reads = {each for each in inner if isinstance(each, ast.Name) and each.id == text}
    return len(reads) > 1 and reads.isdisjoint(tested)


def setting_for(frame: Frame, keyword: str) -> str | None:
    """If the line passes `keyword=self.a.b`: "a.b", the attribute of the module from which that argument comes."""
    calls = (node for node in _nodes_at(frame) if isinstance(node, ast.Call))
    given = (ast.unparse(each.value) for call in calls for each in call.keywords if each.arg == keyword)
    return next((text.removeprefix("self.") for text in given if re.fullmatch(r"self(\.\w+)+", text)), None)


def _operands(node: ast.expr | ast.stmt, op: str) -> list[ast.expr]:
    call = call_of(node)
    if op == "reciprocal" and call.name == "div":  # `1 / x` runs as one
        return call.operands[1:]
    return call.operands if call.name == op.removeprefix("special_") else []


def _nodes_at(frame: Frame) -> list[ast.expr | ast.stmt]:
    nodes = _expressions("".join(linecache.getlines(frame.file)))
    return [node for node in nodes if node.lineno <= frame.line <= (node.end_lineno or node.lineno)]


@functools.lru_cache(maxsize=16)
def _expressions(source: str) -> list[ast.expr | ast.stmt]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the file changed after it was imported, or is a notebook cell with magics
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call | ast.BinOp | ast.AugAssign)]
