"""Rebuild a guarded step from the lines that led to its `backward()`, with the loss that no graph holds.

To note that code as it runs would cost every healthy step. So after a fault, the assignments on which the loss depends
are compiled again. Whatever has no gradient is taken from the variables as they stand, so no batch is drawn twice.
"""

import ast
import linecache
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from fxnan._torch.frames import outward
from fxnan._torch.modules import unwrapped
from fxnan.findings import Frame
from fxnan.graph.nested import map_tensors, named_tensors
from fxnan.graph.program import Program
from fxnan.graph.sites import is_plumbing

_RESULT = "fxnan_loss"
_PURE = frozenset({"len", "sum", "range", "zip", "float", "int", "min", "max", "abs", "tuple", "list", "enumerate"})


def program_behind(start: FrameType | None, model: nn.Module | None) -> Program | None:
    """None if the lines cannot be read, or may do more than compute."""
    frame = next((each for each in outward(start) if _is_users(each.f_code.co_filename)), None)
    if frame is None:
        return None
    file, variables = frame.f_code.co_filename, {**frame.f_globals, **frame.f_locals}
    try:
        tree = ast.parse("".join(linecache.getlines(file, frame.f_globals)))
    except (SyntaxError, ValueError):
        return None
    if (body := _statements_for(_up_to(tree.body, frame.f_lineno), variables)) is None:
        return None
    code = compile(ast.fix_missing_locations(ast.Module(body, [])), file, "exec").replace(co_name=frame.f_code.co_name)
    made = {name for each in body for name in _names(each, ast.Store)}
    read = dict.fromkeys(name for each in body for name in _names(each, ast.Load) if name not in made)
    data = {name: variables[name] for name in read if _is_data(variables.get(name))}

    def step(_: nn.Module, /, **batch: Any) -> Any:
        exec(code, namespace := variables | map_tensors(lambda _, each: each, batch))
        return namespace[_RESULT]

    return Program(MethodType(step, nn.Module() if model is None else unwrapped(model)), (), data)


def _is_users(file: str) -> bool:
    return not (is_plumbing(file) or Frame(file, 0, "").in_library)


def _up_to(block: Sequence[ast.stmt], line: int) -> list[ast.stmt]:
    """The statements of the innermost loop or function, as far as the one on the line."""
    at = next((at for at, each in enumerate(block) if each.lineno <= line <= (each.end_lineno or 0)), None)
    if at is None:
        return []
    before, own = [each for statement in block[:at] for each in _flattened(statement)], block[at]
    parts = [getattr(own, name, []) for name in ("body", "orelse", "finalbody")]
    if not (inner := next(filter(None, (_up_to(part, line) for part in parts)), None)):
        return [*before, own]
    if isinstance(own, ast.With):
        return [*before, *(_under(own, each) for each in inner)]
    return [*before, *inner] if isinstance(own, ast.If | ast.Try) else inner


def _flattened(statement: ast.stmt) -> Iterator[ast.stmt]:
    if isinstance(statement, ast.With):
        yield from (_under(statement, each) for inner in statement.body for each in _flattened(inner))
    else:
        yield statement


def _under(block: ast.With, statement: ast.stmt) -> ast.stmt:
    """Only autocast changes what is computed."""
    items = [ast.withitem(each.context_expr) for each in block.items if "autocast" in ast.unparse(each.context_expr)]
    return ast.copy_location(ast.With(items, [statement]), statement) if items else statement


def _statements_for(lines: list[ast.stmt], variables: Mapping[str, Any]) -> list[ast.stmt] | None:
    calls = (each for line in lines[-1:] for each in ast.walk(line) if isinstance(each, ast.Call))
    if (call := next((each for each in calls if _method_of(each) == "backward"), None)) is None:
        return None
    loss = call.args[0] if call.args else getattr(call.func, "value", call)
    loss = loss.args[0] if isinstance(loss, ast.Call) and _method_of(loss) == "scale" and loss.args else loss
    body: list[ast.stmt] = [ast.copy_location(ast.Assign([ast.Name(_RESULT, ast.Store())], loss), loss)]
    wanted = _with_gradients(loss, variables)
    for line in reversed(lines[:-1]):
        if made := wanted.intersection(_names(line, ast.Store)):
            inner = next(each for each in ast.walk(line) if not isinstance(each, ast.With | ast.withitem | ast.expr))
            if not isinstance(inner, ast.Assign | ast.AugAssign | ast.AnnAssign):
                return None
            wanted = (wanted if isinstance(inner, ast.AugAssign) else wanted - made) | _with_gradients(line, variables)
            body.insert(0, line)
    calls = (each for line in body for each in ast.walk(line) if isinstance(each, ast.Call))
    return None if wanted or not all(_only_computes(each, variables) for each in calls) else body


def _method_of(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _names(tree: ast.AST, use: type[ast.expr_context]) -> Iterator[str]:
    return (each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and isinstance(each.ctx, use))


def _with_gradients(tree: ast.AST, variables: Mapping[str, Any]) -> set[str]:
    """The variables that it reads and that hold a result of the model's."""
    values = {name: variables.get(name) for name in _names(tree, ast.Load)}
    tensors = {name: named_tensors(each) for name, each in values.items() if not isinstance(each, ModuleType)}
    return {name for name, found in tensors.items() if any(each.grad_fn is not None for each in found.values())}


def _is_data(value: Any) -> bool:
    tensors = named_tensors(value).values() if isinstance(value, torch.Tensor | Mapping | list | tuple) else ()
    return bool(tensors) and not any(each.requires_grad for each in tensors)


def _only_computes(call: ast.Call, variables: Mapping[str, Any]) -> bool:
    """A model, a function of torch's, a tensor's method, or a function that is given a tensor or a model."""
    head, path = call.func, list[str]()
    while isinstance(head, ast.Attribute):
        path.insert(0, head.attr)
        head = head.value
    if not isinstance(head, ast.Name) or (head.id in _PURE and head.id not in variables):
        return True
    chain = [variables.get(head.id)]
    for name in path:
        chain.append(getattr(chain[-1], name, None))
    if isinstance(chain[0], ModuleType) and chain[0].__name__.startswith("torch"):
        return not path[-1:] or not path[-1].startswith(("rand", "normal", "bernoulli", "multinomial"))
    given = [variables.get(name) for each in (*call.args, *call.keywords) for name in _names(each, ast.Load)]
    is_model = any(isinstance(each, nn.Module) or hasattr(each, "_torchdynamo_orig_callable") for each in chain + given)
    return is_model or any(isinstance(each, torch.Tensor) for each in chain + given)
