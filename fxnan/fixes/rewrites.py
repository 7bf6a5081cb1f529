"""Edits that rewrite one call: swapped arguments, a norm at zero, and a term whose coefficient is zero."""

import ast
from collections.abc import Iterator

import torch
from torch import fx

from fxnan.fixes.operands import beside_zero
from fxnan.fixes.source import Edit, SourceFile


def swapped_arguments(file: SourceFile, node: ast.AST) -> Iterator[Edit]:
    """The prediction goes first, and through a sigmoid if it is a raw score."""
    if isinstance(node, ast.Call) and len(node.args) >= 2:
        label, guess = node.args[:2]
        for text in (file.code(guess), f"{file.atom(guess)}.sigmoid()"):
            yield file.replace(label, text) + file.replace(guess, file.code(label))


def smooth_norms(file: SourceFile, node: ast.AST, dtype: torch.dtype) -> Iterator[Edit]:
    """The Euclidean norm has no second derivative at the zero vector. With an eps under the root, it has."""
    call = file.call(node)
    order = call.argument(1, "p", "ord")
    is_euclidean = order is None or (isinstance(order, ast.Constant) and order.value == 2)
    if call.name not in ("norm", "vector_norm") or not call.operands or not is_euclidean:
        return
    settings = {"dim": call.argument(2, "dim", "axis"), "keepdim": call.argument(3, "keepdim")}
    arguments = ", ".join(f"{name}={file.code(given)}" for name, given in settings.items() if given is not None)
    for eps in reversed(beside_zero(dtype)[:2]):
        yield file.replace(node, f"({file.atom(call.operands[0])}.square().sum({arguments}) + {eps}).sqrt()")


def has_zero_coefficient(node: fx.Node) -> bool:
    return any(isinstance(arg, int | float) and arg == 0 for arg in node.args)


def skipped_term(file: SourceFile, node: ast.AST) -> Iterator[Edit]:
    """A term with a coefficient of 0 is left out, so that neither its value nor its gradient is multiplied by 0."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for coefficient in (node.left, node.right):
            if isinstance(coefficient, ast.Name | ast.Attribute | ast.Subscript):
                yield file.wrap(node, "(", f" if {file.code(coefficient)} else 0.0)")
