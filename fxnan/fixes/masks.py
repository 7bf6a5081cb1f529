"""Edits for masks and for averages over nothing."""

import ast
import math
import re
from collections.abc import Iterator

import torch
from torch import fx

from fxnan.fixes.source import Edit, SourceFile, Sources
from fxnan.graph.step import info
from fxnan.graph.walks import ancestors
from fxnan.hazards.faults import Fault
from fxnan.ranges.floats import format_of

_INFINITY = re.compile(r"""[-+]?(float\(["'][-+]?inf(inity)?["']\)|(\w+\.)*\w*inf(inity)?)""", re.IGNORECASE)
_FILLS = ("masked_fill", "fill", "full", "full_like", "new_full", "fill_diagonal")
_MOST_MASKS = 3


def finite_masks(fault: Fault, sources: Sources) -> Iterator[Edit]:
    """Write a finite number for each infinity, or constant that does not fit, from which the fault's operands come."""
    found: dict[ast.expr, tuple[SourceFile, ast.AST, float, torch.dtype]] = {}
    for node in ancestors([info(fault.node).forward or fault.node]):
        number = _unfit_constant(node)
        place = None if number is None else sources.expression(info(node).site.frame)
        if number is not None and place is not None and (written := _constant_in(*place)) is not None:
            found.setdefault(written, (*place, number, info(node).float_dtype))
    options = [_numbers_for(written, *rest) for written, rest in list(found.items())[:_MOST_MASKS]]
    yield from (edit for alternatives in options for edit in alternatives)
    if len(options) > 1:
        yield from (sum(together, ()) for together in zip(*options, strict=True))


def _unfit_constant(node: fx.Node) -> float | None:
    numbers = (arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, int | float))
    return next((number for number in numbers if abs(number) > format_of(info(node).float_dtype).largest), None)


def _constant_in(file: SourceFile, node: ast.AST) -> ast.expr | None:
    call = file.call(node)
    arguments = [*call.operands, *(each.value for each in call.keywords)]
    written = (each for each in arguments if _INFINITY.fullmatch(ast.unparse(each)) or _is_large(each))
    return next(written, call.operands[-1] if call.name in _FILLS and call.operands else None)


def _is_large(node: ast.expr) -> bool:
    number = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(number, ast.Constant) and isinstance(number.value, int | float) and number.value > 6e4


def _numbers_for(written: ast.expr, file: SourceFile, node: ast.AST, number: float, dtype: torch.dtype) -> list[Edit]:
    """The dtype's own end, and then a number that leaves room to add to it."""
    end, sign = ("min", "-") if math.copysign(1, number) < 0 else ("max", "")
    call = file.call(node)
    tensors = call.operands[1:] if call.name == "where" else call.operands[:1]
    tensor = next((each.id for each in tensors if isinstance(each, ast.Name) and each is not written), None)
    kind = f"{tensor}.dtype" if tensor else file.spell(str(dtype))
    roomy = sign + ("1e4" if dtype == torch.float16 else "1e9")
    return [file.replace(written, text) for text in (f"{file.spell('torch.finfo')}({kind}).{end}", roomy)]


def finite_factors(file: SourceFile, node: ast.AST, dtype: torch.dtype) -> Iterator[Edit]:
    """Clamp the operand that holds a mask's infinity."""
    for operand in reversed(file.call(node).operands):
        kind = f"{operand.id}.dtype" if isinstance(operand, ast.Name) else file.spell(str(dtype))
        yield file.then(operand, f".clamp_min({file.spell('torch.finfo')}({kind}).min)")


def counted_means(file: SourceFile, node: ast.AST) -> Iterator[Edit]:
    """An average over nothing becomes 0."""
    call = file.call(node)
    is_operand = isinstance([*file.around(node), None][1], ast.BinOp | ast.Attribute | ast.Subscript)
    opening, closing = "()" if is_operand else ("", "")
    if call.name in ("cross_entropy", "nll_loss") and isinstance(node, ast.Call) and not call.argument(2, "weight"):
        labels, ignored = call.argument(1, "target"), call.argument(4, "ignore_index")
        if labels is not None:
            count = f"({file.atom(labels)} != {file.code(ignored) if ignored else -100}).sum().clamp_min(1)"
            yield file.with_keyword(node, "reduction", '"sum"') + file.wrap(node, opening, f" / {count}{closing}")
    if call.name == "mean" and len(call.operands) == 1 and not call.keywords:
        (values,) = call.operands
        name = values.id if isinstance(values, ast.Name) else file.unused("values")
        named = name if isinstance(values, ast.Name) else f"({name} := {file.code(values)})"
        yield file.replace(node, f"{opening}{named}.sum() / max({name}.numel(), 1){closing}")
    if isinstance(node, ast.expr):
        yield file.then(node, ".nan_to_num()")
