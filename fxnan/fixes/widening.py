"""Edits that give a narrow float more room."""

import ast
import re
from collections.abc import Iterator

import torch

from fxnan.fixes.source import Change, Edit, SourceFile
from fxnan.fixes.variables import scope_of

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
