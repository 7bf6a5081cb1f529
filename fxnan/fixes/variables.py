"""See through a local variable to the expression that it was given."""

import ast

from fxnan.fixes.source import SourceFile

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def scope_of(file: SourceFile, node: ast.AST) -> ast.AST:
    return next((each for each in file.around(node) if isinstance(each, _SCOPES)), file.tree)


def definition(file: SourceFile, node: ast.expr, use: ast.AST | None = None) -> ast.expr:
    """For a name, the expression last assigned to it, if that would still give the same at `use`. Otherwise the node.

    That takes an assignment in the block of `use` or one around it, and no write to any of its names since.
    """
    if not isinstance(node, ast.Name):
        return node
    use = use or node
    for inner in file.around(node):
        if isinstance(inner, (*_SCOPES, ast.For, ast.While)):
            break
        for earlier in _before(file, inner):
            match earlier:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    if name == node.id:
                        return value if is_unchanged(file, [value, node], earlier, use) else node
    return node


def after_assignment(file: SourceFile, name: ast.Name) -> ast.stmt | None:
    """The statement that follows the last assignment to the name. For an argument, the first one that reads it."""
    first_reader = None
    for inner in file.around(name):
        if isinstance(inner, (*_SCOPES, ast.For, ast.While)):
            break
        if isinstance(inner, ast.stmt):
            following = first_reader = inner
            for earlier in _before(file, inner):
                if _is_written(earlier, {name.id}):
                    return following
                following = earlier
                first_reader = earlier if name.id in _names_in(earlier) else first_reader
    return first_reader


def is_unchanged(file: SourceFile, expressions: list[ast.expr], since: ast.AST, until: ast.AST) -> bool:
    """Whether no name in the expressions is assigned or written in place between the two nodes."""
    names = {name for expression in expressions for name in _names_in(expression)}
    statement = file.statement_of(until)
    start, end = file.span(since)[1], file.span(statement)[0]
    if isinstance(since, ast.Assign | ast.AnnAssign) and _is_written(since, _names_in(since.value)):
        return False  # as in `x = x.softmax(-1)`
    between = (each for each in ast.walk(scope_of(file, until)) if isinstance(each, ast.expr))
    return not any(_writes(each, names) for each in between if start <= file.span(each)[0] < end)


def _names_in(node: ast.AST | None) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} if node else set()


def _is_written(node: ast.AST, names: set[str]) -> bool:
    return any(_writes(each, names) for each in ast.walk(node))


def _writes(node: ast.AST, names: set[str]) -> bool:
    match node:
        case ast.Name(name, ast.Store()) | ast.Subscript(ast.Name(name), _, ast.Store()):
            return name in names
        case ast.Call(ast.Attribute(ast.Name(name), method)):
            return name in names and method.endswith("_")
    return False


def _before(file: SourceFile, node: ast.AST) -> list[ast.stmt]:
    """The statements before the node in its block, the nearest first."""
    parent = [*file.around(node), file.tree][1]
    blocks = (block for _, block in ast.iter_fields(parent) if isinstance(block, list) and node in block)
    return [each for block in blocks for each in reversed(block[: block.index(node)]) if isinstance(each, ast.stmt)]
