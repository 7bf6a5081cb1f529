"""Read an op and its operands from any of its spellings."""

import ast
import re
from collections.abc import Container
from typing import NamedTuple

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
