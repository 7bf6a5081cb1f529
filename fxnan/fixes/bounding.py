"""Bound a variable once, where it is made, so that all its uses agree.

A bound on one use does harm. In `logvar.exp() - logvar` it turns the gradient round, and in `snr.clamp(max=5) / snr`
it gives 0 where the limit is 1.
"""

import ast
import itertools
from collections.abc import Callable, Iterator

from fxnan.fixes.source import Edit, SourceFile
from fxnan.fixes.variables import after_assignment, scope_of


def variable_in(operand: ast.expr) -> ast.Name | None:
    """The variable that the operand is, or is a multiple of."""
    match operand:
        case ast.Name():
            return operand
        case ast.UnaryOp(ast.USub(), inner) | ast.BinOp(inner, ast.Mult() | ast.Div(), ast.Constant()):
            return variable_in(inner)
        case ast.BinOp(ast.Constant() | ast.UnaryOp(_, ast.Constant()), ast.Mult(), inner):
            return variable_in(inner)
    return None


def other_uses(file: SourceFile, name: ast.Name) -> list[ast.Name]:
    """In the same statement. There are none if the function tests the variable, since a bound would defeat that."""
    reads = [
        each
        for each in ast.walk(scope_of(file, name))
        if isinstance(each, ast.Name) and each.id == name.id and isinstance(each.ctx, ast.Load) and each is not name
    ]
    if any(isinstance([*file.around(each)][1], ast.Compare | ast.If | ast.IfExp) for each in reads):
        return []
    statement = file.statement_of(name)
    return [each for each in reads if file.statement_of(each) is statement]


def is_in_its_own_quotient(file: SourceFile, name: ast.Name) -> bool:
    """Whether the product or quotient around a denominator reads it again, so that the limit at 0 may be finite."""
    _, quotient, *outer = file.around(name)
    products = itertools.takewhile(lambda each: file.call(each).name in ("mul", "div"), outer)
    whole = [quotient, *products][-1]
    return any(whole in file.around(each) for each in other_uses(file, name))


def bounded_once(file: SourceFile, name: ast.Name, bound: Callable[[str], str]) -> Iterator[Edit]:
    """`bound` gives the code of the bounded value from the variable's name."""
    line, statement = f"{name.id} = {bound(name.id)}", file.statement_of(name)
    if not isinstance(scope_of(file, name), ast.Lambda):
        for follower in dict.fromkeys((after_assignment(file, name) or statement, statement)):
            yield file.before(follower, line)
    yield tuple(change for each in (name, *other_uses(file, name)) for change in file.replace(each, bound(name.id)))
