"""Edits that move an operand into its op's domain, and leave it as it is wherever it was well inside."""

import ast
from collections.abc import Iterator

import torch

from fxnan import kinds
from fxnan.fixes.bounding import bounded_once, is_in_its_own_quotient, other_uses, variable_in
from fxnan.fixes.operands import beside_one, beside_zero, exponent_limits
from fxnan.fixes.source import Edit, SourceFile
from fxnan.fixes.variables import definition, is_unchanged, scope_of
from fxnan.kinds.kind import Domain
from fxnan.ranges.range import Range
from fxnan.ranges.registry import domain_of

_WITH_EPS = ("normalize", "cosine_similarity", "pairwise_distance", "layer_norm", "group_norm", "rms_norm")


def clamps(
    file: SourceFile, node: ast.AST, kind: kinds.Kind, dtype: torch.dtype, operand_range: Range | None
) -> Iterator[Edit]:
    call = file.call(node)
    if call.name == "atan2":
        for eps in beside_zero(dtype):
            yield tuple(c for i, x in enumerate(call.operands) for c in _off_zero(file, x, eps, "yx"[i % 2] + "_part"))
    elif call.name in _WITH_EPS and isinstance(node, ast.Call):
        yield from (file.with_keyword(node, "eps", eps) for eps in beside_zero(dtype))
    elif (domain := domain_of(call.name)) is None:
        yield from _of_arguments(file, node, kind, dtype, operand_range)
    elif call.name == "pow" and kind is kinds.EXP_OVERFLOW:
        yield from (file.then(x, f".clamp_max({n})") for x in call.operands[1:] for n in exponent_limits(dtype))
    elif (operand := _operand(file, node)) is not None:
        yield from _of_operand(file, operand, call.name, domain, kind, dtype, operand_range)


def _operand(file: SourceFile, node: ast.AST) -> ast.expr | None:
    call = file.call(node)
    domain = domain_of(call.name)
    operand = None if domain is None else call.argument(domain.operand, "other" if domain.operand else "input")
    return None if isinstance(operand, ast.Constant | ast.Starred) else operand


def _of_operand(
    file: SourceFile, x: ast.expr, op: str, domain: Domain, kind: kinds.Kind, dtype: torch.dtype, values: Range | None
) -> Iterator[Edit]:
    if domain.is_near_one:
        yield file.then(x, domain.clamp(beside_one(dtype)))
        yield file.then(x, ".float()" + domain.clamp(beside_one(torch.float32)))
        return
    if domain.is_exponent:
        limits = exponent_limits(dtype)
        # The analysis assumes that products stay finite, so it would accept a limit that leaves them no room.
        methods = [domain.clamp(limit) for limit in (limits[1], limits[0], limits[2])]
        if (name := variable_in(x)) is not None and other_uses(file, name):
            for method in (*methods, *(f".clamp_min(-{limit})" for limit in limits[1:])):
                yield from bounded_once(file, name, f"{{}}{method}".format)
        else:
            yield from (file.then(x, method) for method in methods)
        return
    margins = beside_zero(dtype)
    if domain.kind is kinds.NEGATIVE_ROOT and dtype != torch.float16:  # the root of the usual margin is not small
        margins = (*margins[1:], margins[0])
    is_division = domain.is_divisor or (op == "pow" and kind is kinds.ZERO_DENOMINATOR)
    if values is not None and values.tiny >= 1 and (is_division or op == "rsqrt"):  # a count
        margins = ("1", *margins)
    is_signed = domain.is_divisor and (values is None or values.low < 0)
    for eps in margins:
        if is_division and isinstance(x, ast.Name) and is_in_its_own_quotient(file, x):
            signed = f"{file.spell('torch.where')}({{0}}.abs() < {eps}, {eps}, {{0}})"
            yield from bounded_once(file, x, (signed if is_signed else f"{{0}}{domain.clamp(eps)}").format)
        else:
            yield _off_zero(file, x, eps, "denominator") if is_signed else file.then(x, domain.clamp(eps))


def _off_zero(file: SourceFile, x: ast.expr, eps: str, name: str) -> Edit:
    """For a value that may have either sign."""
    where = file.spell("torch.where")
    if isinstance(x, ast.Name):
        return file.wrap(x, f"{where}(", f".abs() < {eps}, {eps}, {x.id})")
    name = file.unused(name)
    return file.wrap(x, f"{where}(({name} := ", f").abs() < {eps}, {eps}, {name})")


def _of_arguments(
    file: SourceFile, node: ast.AST, kind: kinds.Kind, dtype: torch.dtype, values: Range | None
) -> Iterator[Edit]:
    """The op lies inside the function that is called, so any argument may be the one, or one of the receiver's."""
    call = file.call(node)
    arguments = [*call.operands, *(each.value for each in call.keywords)]
    for made in (definition(file, each) for each in arguments[:1]):
        if isinstance(made, ast.Call) and file.call(made).name[:1].isupper():  # a distribution
            arguments = [*made.args, *(each.value for each in made.keywords), *arguments[1:]]
    arguments = [each for each in reversed(arguments) if not isinstance(each, ast.Constant | ast.Starred)]
    for method in _bounds_for(kind, dtype, values):
        yield from (file.then(each, method) for each in arguments)
        if len(arguments) > 1:
            yield tuple(change for each in arguments[:2] for change in file.then(each, method))


def _bounds_for(kind: kinds.Kind, dtype: torch.dtype, values: Range | None) -> list[str]:
    """A clamp to the unit range would also pass on an example that happens to be small, so it needs a reason."""
    if kind is kinds.BCE_DOMAIN:
        return [".clamp(0, 1)"]
    if kind is kinds.EXP_OVERFLOW:
        return [".clamp(-{0}, {0})".format(exponent_limits(dtype)[1])]
    is_unit = kind is kinds.INVERSE_DOMAIN or (values is not None and values.magnitude <= 1)
    units = [Domain(kind, low, 1.0).clamp(beside_one(dtype)) for low in (0.0, -1.0) if is_unit]
    if values is not None and values.low < 0 and kind is kinds.INFINITE_GRADIENT:  # a floor would lose the sign
        return units
    usual, *smaller = (f".clamp_min({eps})" for eps in beside_zero(dtype))
    return [usual, *units, *smaller]


def masked_operands(file: SourceFile, node: ast.AST) -> Iterator[Edit]:
    """`where` drops the bad result and not its gradient, so give the op a harmless operand where it is dropped."""
    if (operand := _operand(file, node)) is None or (domain := domain_of(file.call(node).name)) is None:
        return
    harmless = domain.harmless
    for condition, is_kept in _conditions(file, node):
        yield file.then(operand, f".{'where' if is_kept else 'masked_fill'}({file.code(condition)}, {harmless})")


def _conditions(file: SourceFile, node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """Each condition that selects on the node's result, and whether the result is kept where it holds."""
    statement = file.statement_of(node)
    uses = [node]
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
        later = (each for each in ast.walk(scope_of(file, node)) if isinstance(each, ast.Name) and each.id == target.id)
        uses += [each for each in later if file.span(each)[0] >= file.span(statement)[1]]
    for use in uses:
        path = list(file.around(use))
        for outer in path[1:]:
            call = file.call(outer)
            if call.name in ("where", "masked_fill") and len(call.operands) == 3 and isinstance(outer, ast.Call):
                is_function = call.name == "where" and len(outer.args) == 3
                condition, first, second = call.operands if is_function else (call.operands[i] for i in (1, 0, 2))
                is_current = use is node or is_unchanged(file, [condition], statement, use)
                if is_current and (first in path or second in path):
                    yield condition, (first in path) == (call.name == "where")
