"""Expressions that PyTorch has a stable form of."""

import ast
from collections.abc import Iterator

from fxnan.fixes.expressions import WrittenCall
from fxnan.fixes.source import Edit, SourceFile
from fxnan.fixes.variables import definition, scope_of

_FUNCTIONAL = "torch.nn.functional."


def stable_forms(file: SourceFile, guilty: ast.AST) -> Iterator[Edit]:
    """For the guilty expression, those around it, and those that use the variable which it is assigned to."""
    nodes = [each for each in file.around(guilty) if isinstance(each, ast.expr)]
    for node in dict.fromkeys([*nodes, *_users(file, guilty)]):
        if (text := _Matcher(file, node).stable_form()) is not None:
            yield file.replace(node, text)


def _users(file: SourceFile, guilty: ast.AST) -> Iterator[ast.expr]:
    for name in ast.walk(scope_of(file, guilty)):
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load) and definition(file, name) is guilty:
            yield from (each for each in file.around(name) if isinstance(each, ast.expr))


class _Matcher:
    """Reads one expression, and the local variables in it."""

    def __init__(self, file: SourceFile, node: ast.expr) -> None:
        self._file, self._node = file, node

    def stable_form(self) -> str | None:
        file = self._file
        match file.call(self._node):
            case WrittenCall("log", [operand], []):
                return self._log_of(operand)
            case WrittenCall("log1p", [operand], []):
                if (x := self._inside(operand, "exp")) is not None:
                    return self._functional("softplus", file.code(x))
                if (x := self._inside(self._inside(operand, "neg"), "sigmoid")) is not None:
                    return self._functional("logsigmoid", f"-{file.atom(x)}")
            case WrittenCall("div", [top, bottom], []):
                return self._quotient(top, bottom)
            case WrittenCall("binary_cross_entropy", [guess, *rest], keywords):
                if (x := self._inside(guess, "sigmoid")) is not None:
                    return self._functional("binary_cross_entropy_with_logits", self._listed([x, *rest, *keywords]))
        return None

    def _log_of(self, operand: ast.expr) -> str | None:
        file = self._file
        match self._call(operand):
            case WrittenCall("softmax", [scores, *rest], keywords):
                return f"{file.atom(scores)}.log_softmax({self._listed([*rest, *keywords])})"
            case WrittenCall("sigmoid", [score], []):
                return self._functional("logsigmoid", file.code(score))
            case WrittenCall("sub", [ast.Constant(1), chance], []) if (
                x := self._inside(chance, "sigmoid")
            ) is not None:
                return self._functional("logsigmoid", f"-{file.atom(x)}")
            case WrittenCall("sum", [terms, *rest], keywords) if (x := self._inside(terms, "exp")) is not None:
                dims = self._listed([*rest, *keywords])
                return f"{file.atom(x)}.logsumexp({dims})" if dims else f"{file.atom(x)}.flatten().logsumexp(0)"
            case WrittenCall("add", [left, right], []):
                if (x := self._exponent_after_one(operand)) is not None:
                    return self._functional("softplus", file.code(x))
                if (x := self._inside(left, "exp")) is not None and (y := self._inside(right, "exp")) is not None:
                    return f"{file.atom(x)}.logaddexp({file.code(y)})"
        return None

    def _quotient(self, top: ast.expr, bottom: ast.expr) -> str | None:
        file, x = self._file, self._inside(top, "exp")
        if (y := self._exponent_after_one(bottom)) is not None:
            if isinstance(top, ast.Constant) and top.value == 1:  # 1 / (1 + exp(-x))
                negated = self._inside(y, "neg")
                return f"{file.atom(negated)}.sigmoid()" if negated else f"(-{file.atom(y)}).sigmoid()"
            return f"{file.atom(y)}.sigmoid()" if _same(x, y) else None
        total = self._call(bottom)
        if x is None or total.name != "sum" or not _same(x, self._inside(total.argument(0), "exp")):
            return None
        dim = total.argument(1, "dim", "axis")
        if dim is None:
            return f"{file.atom(x)}.flatten().softmax(0).view_as({file.code(x)})"
        return f"{file.atom(x)}.softmax({file.code(dim)})"

    def _exponent_after_one(self, node: ast.expr) -> ast.expr | None:
        """The x of 1 + exp(x)."""
        match self._call(node):
            case WrittenCall("add", [ast.Constant(1), term] | [term, ast.Constant(1)], []):
                return self._inside(term, "exp")
        return None

    def _call(self, node: ast.expr) -> WrittenCall:
        return self._file.call(definition(self._file, node, self._node))

    def _inside(self, node: ast.expr | None, op: str) -> ast.expr | None:
        """The x of op(x)."""
        call = None if node is None else self._call(node)
        return call.operands[0] if call is not None and call.name == op and len(call.operands) == 1 else None

    def _functional(self, name: str, arguments: str) -> str:
        return f"{self._file.spell(_FUNCTIONAL + name)}({arguments})"

    def _listed(self, arguments: list[ast.expr | ast.keyword]) -> str:
        return ", ".join(map(self._file.code, arguments))


def _same(first: ast.AST | None, second: ast.AST | None) -> bool:
    return first is not None and second is not None and ast.dump(first) == ast.dump(second)
