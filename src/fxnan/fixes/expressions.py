"""Find an op's operands as the user wrote them."""

import ast
import functools
import linecache
import re

from fxnan.findings import Frame

_OPERATORS = {"div": ast.Div, "reciprocal": ast.Div, "pow": ast.Pow, "remainder": ast.Mod, "floor_divide": ast.FloorDiv}
_NAMESPACES = {"torch", "th", "F", "torch.special", "torch.linalg", "torch.nn.functional", "nn.functional"}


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


def setting_for(frame: Frame, keyword: str) -> str | None:
    """If the line passes `keyword=self.a.b`: "a.b", the attribute of the module from which that argument comes."""
    calls = (node for node in _nodes_at(frame) if isinstance(node, ast.Call))
    given = (ast.unparse(each.value) for call in calls for each in call.keywords if each.arg == keyword)
    return next((text.removeprefix("self.") for text in given if re.fullmatch(r"self(\.\w+)+", text)), None)


def _operands(node: ast.expr | ast.stmt, op: str) -> list[ast.expr]:
    if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) is _OPERATORS.get(op):
        pair = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.target, node.value]
        return pair[1:] if op == "reciprocal" else pair
    if not isinstance(node, ast.Call):
        return []
    if isinstance(node.func, ast.Attribute) and node.func.attr.rstrip("_").replace("arc", "a") == op:
        return node.args if ast.unparse(node.func.value) in _NAMESPACES else [node.func.value, *node.args]
    return node.args if isinstance(node.func, ast.Name) and node.func.id == op else []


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
