"""Edits that compute the same value in a stable form."""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fxnan.fixes.expressions import WrittenCall
from fxnan.fixes.source import Edit, SourceFile
from fxnan.fixes.variables import definition, scope_of

_FUNCTIONAL = "torch.nn.functional."


class Activation(NamedTuple):
    """A call of a module has ended in one of PyTorch's layers for a sigmoid or a softmax."""

    op: str
    is_in_sequence: bool
    """The module is a `Sequential`, and otherwise it is that layer itself."""


def stable_forms(file: SourceFile, guilty: ast.AST, activations: Mapping[ast.AST, Activation]) -> Iterator[Edit]:
    """For the guilty expression, those around it, and those that use the variable which it is assigned to.

    A whole loss comes before its parts.
    """
    nodes = [each for each in file.around(guilty) if isinstance(each, ast.expr)]
    nodes = list(dict.fromkeys([*nodes, *_users(file, guilty)]))
    for node in nodes:
        yield from _Matcher(file, node, activations).cross_entropies()
    for matcher in (_Matcher(file, node, activations) for node in nodes):
        if (text := matcher.stable_form()) is not None:
            yield matcher.edit(text)


def _users(file: SourceFile, guilty: ast.AST) -> Iterator[ast.expr]:
    for name in ast.walk(scope_of(file, guilty)):
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load) and definition(file, name) is guilty:
            yield from (each for each in file.around(name) if isinstance(each, ast.expr))


class _Term(NamedTuple):
    """Stands for `sign * factor * log(chance)`."""

    sign: int
    factor: ast.expr
    chance: ast.expr


class _Matcher:
    """Reads one expression, and the local variables in it."""

    def __init__(self, file: SourceFile, node: ast.expr, activations: Mapping[ast.AST, Activation]) -> None:
        self._file, self._node, self._activations = file, node, activations
        self._naming: Edit = ()
        """It gives the logits a variable, in an earlier statement."""

    def edit(self, text: str) -> Edit:
        return self._file.replace(self._node, text) + self._naming

    def stable_form(self) -> str | None:
        file = self._file
        match file.call(self._node):
            case WrittenCall("log", [operand], []):
                return self._log_of(operand)
            case WrittenCall("log1p", [operand], []):
                if (x := self._inside(operand, "exp")) is not None:
                    return self._functional("softplus", file.code(x))
                if logits := self._logits(self._inside(operand, "neg"), "sigmoid"):
                    return self._functional("logsigmoid", f"-{logits[1]}")
            case WrittenCall("div") as call if written := self._by_hand(call):
                op, code, atom, dim = written
                return f"{atom}.flatten().softmax(0).view_as({code})" if op == "flat" else f"{atom}.{op}({dim})"
            case WrittenCall("binary_cross_entropy", [guess, *rest], keywords):
                if logits := self._logits(guess, "sigmoid"):
                    arguments = ", ".join(filter(None, (logits[0], self._listed([*rest, *keywords]))))
                    return self._functional("binary_cross_entropy_with_logits", arguments)
        return None

    def cross_entropies(self) -> Iterator[Edit]:
        """For `y * log(p) + (1 - y) * log(1 - p)`, in any order and with the minus sign anywhere."""
        call = self._file.call(self._node)
        terms = [term for term in map(self._term, call.operands) if term is not None]
        if call.name not in ("add", "sub") or len(terms) != 2 or call.keywords:
            return
        if terms[0].sign != terms[1].sign * (1 if call.name == "add" else -1):
            return
        for yes, no in (terms, terms[::-1]):
            if _same(self._complement(no.factor), yes.factor) and _same(self._complement(no.chance), yes.chance):
                labels = self._file.code(yes.factor), f"{self._file.atom(yes.factor)}.float()"
                if logits := self._logits(yes.chance, "sigmoid"):
                    for y in labels:
                        yield self._loss("_with_logits", f"{logits[0]}, {y}", -terms[0].sign) + self._naming
                yield from (self._loss("", f"{self._file.code(yes.chance)}, {y}", -terms[0].sign) for y in labels)

    def _loss(self, variant: str, arguments: str, sign: int) -> Edit:
        """The loss takes in the minus signs and the reductions around the node."""
        file, (whole, *outer) = self._file, self._file.around(self._node)
        reduction, methods = "none", ""
        for node in (each for each in outer if not isinstance(each, ast.Attribute)):
            name, operands, keywords = file.call(node)
            if name not in ("neg", "mean", "sum") or operands[:1] != [whole]:
                break
            whole, dims = node, self._listed([*operands[1:], *keywords])
            if name == "neg":
                sign = -sign
            elif reduction == "none" and not (dims or methods):
                reduction = name
            else:
                methods += f".{name}({dims})"
        arguments += "" if reduction == "mean" else f', reduction="{reduction}"'
        text = self._functional(f"binary_cross_entropy{variant}", arguments) + methods
        needs_brackets = isinstance(whole, ast.Call) and isinstance([*file.around(whole)][1], ast.expr)
        return file.replace(whole, text if sign > 0 else f"(-{text})" if needs_brackets else f"-{text}")

    def _term(self, node: ast.expr) -> _Term | None:
        sign, product = self._unsigned(node)
        if (call := self._file.call(product)).name == "mul" and len(call.operands) == 2:
            factors = list(map(self._unsigned, call.operands))
            for (first, factor), (second, log) in (factors, factors[::-1]):
                if (inner := self._file.call(log)).name == "log" and len(inner.operands) == 1:
                    return _Term(sign * first * second, factor, inner.operands[0])
        return None

    def _unsigned(self, node: ast.expr, sign: int = 1) -> tuple[int, ast.expr]:
        call = self._file.call(node)
        return self._unsigned(call.operands[0], -sign) if call.name == "neg" and call.operands else (sign, node)

    def _complement(self, node: ast.expr) -> ast.expr | None:
        """The x of 1 - x."""
        match self._call(node):
            case WrittenCall("sub", [ast.Constant(1), x], []):
                return x
        return None

    def _logits(self, node: ast.expr | None, op: str) -> tuple[str, str, str] | None:
        """If the node is a sigmoid or a softmax, give its operand's code, that as an atom, and its other arguments.

        What an earlier statement computes gets a variable there, so that it is not computed twice.
        """
        if node is None:
            return None
        file, made = self._file, definition(self._file, node, self._node)
        call, layer = file.call(made), self._activations.get(made)
        if layer is not None and layer.op == op and isinstance(made, ast.Call) and len(made.args) == 1:
            x, own = made.args[0], file.code(made.func) + ("[-1]" if layer.is_in_sequence else "")
            arguments = f"{own}.dim" if op == "softmax" else ""
            if layer.is_in_sequence:
                text = f"{file.code(made.func)}[:-1]({file.code(x)})"
                text = self._named(node, text, made, f"{own}({{}})") or text
                return text, text, arguments
        elif call.name == op and call.operands:
            x, arguments = call.operands[0], self._listed([*call.operands[1:], *call.keywords])
        else:
            return written[1:] if (written := self._by_hand(call)) and written[0] == op else None
        text = f"({file.code(x)})" if "\n" in file.code(x) else file.code(x)
        name = "" if isinstance(x, ast.Name | ast.Attribute) else self._named(node, text, x, "{}")
        return name or file.code(x), name or file.atom(x), arguments

    def _named(self, variable: ast.expr, value: str, part: ast.expr, template: str) -> str:
        """Assign the value above the statement that makes the variable, and have that part of the statement use it."""
        if not isinstance(variable, ast.Name):
            return ""
        name = self._file.unused(f"{variable.id}_logits")
        if not (assignment := self._file.before(self._file.statement_of(part), f"{name} = {value}")):
            return ""
        self._naming = assignment + self._file.replace(part, template.replace("{}", name))
        return name

    def _log_of(self, operand: ast.expr) -> str | None:
        file = self._file
        if logits := self._logits(operand, "softmax"):
            code, atom, dim = logits
            return f"{atom}.log_softmax({dim})" if dim else self._functional("log_softmax", code)
        if logits := self._logits(operand, "sigmoid"):
            return self._functional("logsigmoid", logits[0])
        if logits := self._logits(self._complement(operand), "sigmoid"):
            return self._functional("logsigmoid", f"-{logits[1]}")
        if isinstance(operand, ast.Subscript) and (whole := self._log_of(operand.value)):
            return whole + file.code(operand)[len(file.code(operand.value)) :]
        match self._call(operand):
            case WrittenCall("gather", [table, *rest], keywords) if whole := self._log_of(table):
                return f"{whole}.gather({self._listed([*rest, *keywords])})"
            case WrittenCall("sum", [terms, *rest], keywords) if (x := self._inside(terms, "exp")) is not None:
                dims = self._listed([*rest, *keywords])
                return f"{file.atom(x)}.logsumexp({dims})" if dims else f"{file.atom(x)}.flatten().logsumexp(0)"
            case WrittenCall("add", [left, right], []):
                if (x := self._exponent_after_one(operand)) is not None:
                    return self._functional("softplus", file.code(x))
                if (x := self._inside(left, "exp")) is not None and (y := self._inside(right, "exp")) is not None:
                    return f"{file.atom(x)}.logaddexp({file.code(y)})"
        return None

    def _by_hand(self, call: WrittenCall) -> tuple[str, str, str, str] | None:
        """Read a quotient as a sigmoid or a softmax. Give which it is, and then what `_logits` gives."""
        if call.name != "div" or len(call.operands) != 2 or call.keywords:
            return None
        file, (top, bottom) = self._file, call.operands
        x, y, total = self._inside(top, "exp"), self._exponent_after_one(bottom), self._call(bottom)
        if y is not None and isinstance(top, ast.Constant) and top.value == 1:  # 1 / (1 + exp(-x))
            if (x := self._inside(y, "neg")) is None:
                return "sigmoid", f"-{file.atom(y)}", f"(-{file.atom(y)})", ""
            return "sigmoid", file.code(x), file.atom(x), ""
        if x is not None and _same(x, y):
            return "sigmoid", file.code(x), file.atom(x), ""
        if x is None or total.name != "sum" or not _same(x, self._inside(total.argument(0), "exp")):
            return None
        dim = total.argument(1, "dim", "axis")
        return ("flat" if dim is None else "softmax"), file.code(x), file.atom(x), file.code(dim) if dim else ""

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
