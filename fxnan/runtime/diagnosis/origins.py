"""Find where a spoiled part of a model was made: the line that registers a buffer, or an embedding's empty rows."""

import ast
import contextlib
import inspect
from collections.abc import Iterator

import torch
from torch import nn

from fxnan._torch.autograd import version_of
from fxnan.findings import Frame
from fxnan.graph.holdings import is_users
from fxnan.runtime.state.snapshot import is_plain


def maker_of(root: nn.Module, path: str) -> tuple[Frame, bool] | None:
    """Give the user's line that made a buffer which nothing has written to, and whether a checkpoint holds it."""
    with contextlib.suppress(AttributeError, OSError, TypeError, SyntaxError):
        owner, name = root.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]
        for kind in filter(is_users, type(owner).__mro__) if not version_of(getattr(owner, name)) else ():
            for method in (method for method in vars(kind).values() if inspect.isfunction(method)):
                lines, first = inspect.getsourcelines(method)
                tree = ast.parse("if True:\n" + "".join(lines))
                if (line := next(_lines_that_bind(tree, name), None)) is not None and method.__name__ != "forward":
                    frame = Frame(method.__code__.co_filename, first + line - 2, method.__name__)
                    return frame, name in owner.state_dict()
    return None


def _lines_that_bind(tree: ast.AST, name: str) -> Iterator[int]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and "register" in ast.unparse(node.func):
            yield from (node.lineno for first in node.args[:1] if getattr(first, "value", None) == name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr == name:
            yield node.lineno


def empty_rows(root: nn.Module) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Give each embedding that has rows of nothing but 0: its weight's name, the weight, and which rows those are."""
    for path, module in root.named_modules():
        is_table = isinstance(module, nn.Embedding) and is_plain(weight := module.weight.detach())
        if is_table and 0 < (is_empty := ~weight.any(1)).sum() < len(weight):
            yield f"{path}.weight".lstrip("."), weight, is_empty
