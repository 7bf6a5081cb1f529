"""Edits that compute the same value more safely: in a stable form, or in float32."""

import ast
import re
from collections.abc import Iterator

import torch

from fxnan.fixes.expressions import WrittenCall
from fxnan.fixes.source import Change, Edit, SourceFile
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


_ARITHMETIC = frozenset("add sub mul div pow neg matmul mm bmm sum mean square abs sqrt exp prod cumsum".split())


def in_float32(file: SourceFile, node: ast.AST, dtype: torch.dtype, *, is_autocast: bool) -> Iterator[Edit]:
    """Cast the tensors that the expression starts from, and cast back only if what follows needs it."""
    call = file.call(node)
    operands = [each for each in call.operands if not isinstance(each, ast.Constant | ast.Starred | ast.Tuple)]
    roots = [root for each in operands for root in _roots(file, each)]
    for group in dict.fromkeys(map(tuple, (roots[:1], roots, operands[:1], operands))):
        if not group or not isinstance(node, ast.expr):
            continue
        casts = tuple(change for each in group for change in file.then(each, ".float()"))
        name = next((each.id for each in group if isinstance(each, ast.Name)), None)
        if is_autocast:
            yield from (casts + region for region in _outside_autocast(file, node, name))
        yield casts
        back = f".to({f'{name}.dtype' if name else file.spell(str(dtype))})"
        outermost = [each for each in file.around(node) if isinstance(each, ast.expr)][-1]
        yield from (casts + file.then(each, back) for each in dict.fromkeys((outermost, node)))
        if returned := _returned(file, node):
            yield casts + tuple(c for each in returned for c in file.then(each, f".to({file.spell(str(dtype))})"))


def saturated(file: SourceFile, node: ast.AST, dtype: torch.dtype) -> Iterator[Edit]:
    """Where a mask near the limit is added to, the sum may as well stop at the limit."""
    if isinstance(node, ast.expr) and file.call(node).name in ("add", "sub"):
        yield file.then(node, f".clamp_min({file.spell('torch.finfo')}({file.spell(str(dtype))}).min)")


def _returned(file: SourceFile, node: ast.AST) -> list[ast.expr]:
    """What the function returns after the node."""
    returns = (each for each in ast.walk(scope_of(file, node)) if isinstance(each, ast.Return))
    return [each.value for each in returns if each.value is not None and file.span(each) > file.span(node)]


def _roots(file: SourceFile, node: ast.expr) -> list[ast.expr]:
    call = file.call(node)
    if call.name not in _ARITHMETIC:
        return [] if isinstance(node, ast.Constant) or file.code(node).startswith("self.") else [node]
    operands = call.operands if isinstance(node, ast.BinOp) else call.operands[:1]
    return [root for each in operands for root in _roots(file, each)]


def _outside_autocast(file: SourceFile, node: ast.AST, tensor: str | None) -> Iterator[Edit]:
    """Autocast would cast the operands down again, so the statement gets a block of its own."""
    statement = file.statement_of(node)
    start, end = file.span(statement)
    indent = file.text[file.text.rfind("\n", 0, start) + 1 : start]
    is_simple = not hasattr(statement, "body") and not re.search("'''|\"\"\"", file.code(statement))
    if tensor is None or not is_simple or not indent.isspace():
        return
    step, newline = "\t" if "\t" in indent else "    ", file.newline
    opening = f"with {file.spell('torch.autocast')}({tensor}.device.type, enabled=False):{newline}{indent}{step}"
    breaks = (start + match.end() for match in re.finditer("\n", file.text[start:end]))
    yield (Change(file, start, start, opening), *(Change(file, at, at, step) for at in breaks))
