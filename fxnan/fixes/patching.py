"""Run the user's model with edited source, without writing a file or importing anything again.

Each live function that an edit changes gets the edited code for the length of a block.
"""

import ast
import contextlib
import gc
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from fxnan.findings import Frame
from fxnan.fixes.source import Change, SourceFile, by_file


class Patcher:
    def __init__(self) -> None:
        self._functions: dict[SourceFile, list[tuple[FunctionType, int]]] = {}

    @contextlib.contextmanager
    def applied(self, changes: Iterable[Change]) -> Iterator[None]:
        """Raises SyntaxError or ValueError if the changes cannot be applied."""
        with contextlib.ExitStack() as undo:
            for file, own in by_file(changes).items():
                text, lines = file.edited(own)
                codes = _compiled(file.path, text, lines)
                for function, position in self._live(file):
                    if position >= len(codes) or codes[position].co_qualname != function.__code__.co_qualname:
                        raise ValueError("the edit adds or removes a function")
                    undo.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = codes[position]
            yield

    def reaches(self, file: SourceFile, frame: Frame) -> bool:
        """Whether an edit at the frame would take effect."""
        codes = (code for function, _ in self._live(file) for code in (function.__code__, *_nested(function.__code__)))
        return any(
            code.co_name == frame.function and frame.line in (line for _, _, line in code.co_lines()) for code in codes
        )

    def _live(self, file: SourceFile) -> list[tuple[FunctionType, int]]:
        """The functions that run just what the file says, each with its position in the file's code.

        One that was loaded from an older text is left as it is, so no edit to it passes its check.
        """
        if file not in self._functions:
            positions = {code: position for position, code in enumerate(_compiled(file.path, file.text))}
            everything = itertools.chain(gc.get_objects(), _members(file.path))
            own = {each for each in everything if type(each) is FunctionType and each.__code__.co_filename == file.path}
            self._functions[file] = [(each, positions[each.__code__]) for each in own if each.__code__ in positions]
        return self._functions[file]


def _members(path: str) -> Iterator[object]:
    """Of the file's module and its classes. The collector does not list what `gc.freeze()` has set aside."""
    tables = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    for member in [each for table in tables if table.get("__file__") == path for each in table.values()]:
        for each in vars(member).values() if isinstance(member, type) else [member]:
            yield from (each, *gc.get_referents(each))  # the function inside a static method or a property


def _compiled(path: str, text: str, lines: list[int] | None = None) -> list[CodeType]:
    """The code of every function. Its lines keep their old numbers, so that findings can be compared."""
    with warnings.catch_warnings(action="ignore"):  # Python has given them once, at the import
        tree = ast.parse(text.encode())
        if lines is not None:
            renumber(tree, lines)
        return list(_nested(compile(tree, path, "exec", dont_inherit=True)))


def renumber(tree: ast.AST, lines: list[int]) -> None:
    """Give each node of an edited text the numbers of the old lines that it comes from."""
    placed: list[Any] = [node for node in ast.walk(tree) if hasattr(node, "end_lineno")]
    for node in placed:
        node.lineno, node.end_lineno = lines[node.lineno - 1], lines[node.end_lineno - 1]
        if node.lineno == node.end_lineno:
            node.end_col_offset = max(node.col_offset, node.end_col_offset)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
