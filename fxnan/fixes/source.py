"""A file of the user's, and changes to its text that leave everything else as it was typed."""

import ast
import bisect
import difflib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fxnan.findings import Frame
from fxnan.fixes.expressions import NAMESPACES, WrittenCall, call_of

_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)
_BOM = "\ufeff"


class Change(NamedTuple):
    """Put `text` in place of the characters from `start` to `end`."""

    file: "SourceFile"
    start: int
    end: int
    text: str
    nesting: int = 0
    """Orders the insertions at one place: what closes an inner expression comes first, and what opens one last."""


Edit = tuple[Change, ...]


class SourceFile:
    def __init__(self, path: str, text: str | None = None) -> None:
        """Without a text it reads the path, and raises OSError, SyntaxError or ValueError unless that is Python."""
        self.path = path
        self.text = Path(path).read_bytes().decode() if text is None else text
        if re.search("\r(?!\n)", self.text):
            raise ValueError("a lone carriage return ends a line for Python, and not for patch")
        self.tree = ast.parse(self.text.removeprefix(_BOM))
        self.newline = "\r\n" if "\r\n" in self.text else "\n"
        self._lines = _lines(self.text)
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]

    @cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @cached_property
    def _operations(self) -> dict[tuple[int | None, int | None], list[ast.expr | ast.AugAssign]]:
        """The calls and operators, by the line and the column at which they end."""
        found: dict[tuple[int | None, int | None], list[ast.expr | ast.AugAssign]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript | ast.AugAssign):
                found.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        return found

    @cached_property
    def _imports(self) -> list[tuple[str, str, int]]:
        """Each module of PyTorch's that the file imports, with the name that it gets and the line."""
        found = []
        for node in ast.walk(self.tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if isinstance(node, ast.ImportFrom):
                    found.append((f"{node.module}.{alias.name}", alias.asname or alias.name, alias.lineno))
                else:
                    bound = alias.name if alias.asname else alias.name.partition(".")[0]
                    found.append((bound, alias.asname or bound, alias.lineno))
        return [entry for entry in found if entry[0].partition(".")[0] == "torch"]

    @cached_property
    def _early_imports(self) -> dict[str, str]:
        """A script may import a module far down, where the lines above cannot use it."""
        names = {name for _, name, _ in self._imports}
        uses = (node.lineno for node in ast.walk(self.tree) if isinstance(node, ast.Name) and node.id in names)
        first_use = min(uses, default=len(self._lines))
        return {module: name for module, name, line in self._imports if line <= first_use}

    def spell(self, dotted: str) -> str:
        """Something of PyTorch's, by the shortest way that the file's imports give."""
        parts, imports = dotted.split("."), self._early_imports
        count = next((count for count in range(len(parts), 0, -1) if ".".join(parts[:count]) in imports), 0)
        return ".".join([imports[".".join(parts[:count])], *parts[count:]]) if count else dotted

    def call(self, node: ast.AST) -> WrittenCall:
        return call_of(node, NAMESPACES | {name for _, name, _ in self._imports})

    def nodes_on(self, line: int) -> list[ast.expr | ast.AugAssign]:
        every = itertools.chain.from_iterable(self._operations.values())
        return [node for node in every if node.lineno <= line <= (node.end_lineno or node.lineno)]

    def node_at(self, frame: Frame) -> ast.expr | ast.AugAssign | None:
        """The call or operator that the frame was running. A method call over several lines starts at its name."""
        if frame.span is None:
            return None
        line, last, start, end = frame.span
        ending = self._operations.get((last, end), [])
        exact = (node for node in ending if (node.lineno, node.col_offset) == (line, start))
        return next(exact, None) or next((node for node in ending if isinstance(node, ast.Call)), None)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node, and each that contains it, outward."""
        while node is not self.tree:
            yield node
            node = self._parents[node]

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.around(node) if isinstance(each, ast.stmt))

    def span(self, node: Any) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, column: int) -> int:
        text = self._lines[line - 1]
        mark = line == 1 and text.startswith(_BOM)
        return self._starts[line - 1] + mark + len(text[mark:].encode()[:column].decode())

    def code(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))]

    def atom(self, node: ast.AST) -> str:
        """The node's code, ready to take a method."""
        return self.code(node) if isinstance(node, _ATOMS) and "\n" not in self.code(node) else f"({self.code(node)})"

    def replace(self, node: ast.AST, text: str) -> Edit:
        return (Change(self, *self.span(node), text),)

    def wrap(self, node: ast.AST, before: str, after: str) -> Edit:
        start, end = self.span(node)
        opening = Change(self, start, start, before, len(self.text) - (end - start))
        return (opening,) * bool(before) + (Change(self, end, end, after, end - start - len(self.text)),)

    def then(self, node: ast.AST, method: str) -> Edit:
        """Call a method on the node's value, in as few new brackets as it takes."""
        if isinstance(node, _ATOMS):
            return self.wrap(node, "", method)
        start, end = self.span(node)
        is_bracketed = self.text[start - 1] + self.text[end : end + 1] == "()"
        if is_bracketed and not isinstance(self._parents[node], ast.Call):
            return (Change(self, end + 1, end + 1, method, end - start - len(self.text)),)
        return self.wrap(node, "(", ")" + method)

    def before(self, statement: ast.stmt, line: str) -> Edit:
        """Put a line above the statement. That gives no edit if the statement does not begin its own."""
        start = self.span(statement)[0]
        indent = self.text[self.text.rfind("\n", 0, start) + 1 : start]
        return () if indent.strip() else (Change(self, start, start, line + self.newline + indent),)

    def with_keyword(self, call: ast.Call, name: str, value: str) -> Edit:
        given = next((each for each in call.keywords if each.arg == name), None)
        if given is not None:
            return self.replace(given.value, value)
        closing = self.span(call)[1] - 1
        last = max((self.span(each)[1] for each in (*call.args, *call.keywords)), default=None)
        if last is None:
            return (Change(self, closing, closing, f"{name}={value}"),)
        own = re.match(r"[\s)]*\)", self.text[last:closing])  # the last argument may be in brackets
        at = last + (own.end() if own else 0)
        return (Change(self, at, at, f", {name}={value}"),)

    def unused(self, name: str) -> str:
        names = (f"{name}_{count}" if count > 1 else name for count in itertools.count(1))
        taken = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}
        return next(each for each in names if each not in taken)

    def edited(self, changes: Iterable[Change]) -> tuple[str, list[int]]:
        """The new text, and for each of its lines the old one that it comes from.

        Raises ValueError if two changes overlap, or if one would lose a comment.
        """
        pieces, lines, done = [], [1], 0
        ordered = sorted(dict.fromkeys(changes), key=lambda each: (each.start, each.end, each.nesting))
        for change in (*ordered, Change(self, len(self.text), len(self.text), "")):
            comments = re.findall(r"#[^\r\n]*", self.text[change.start : change.end])
            if change.start < done or not all(comment in change.text for comment in comments):
                raise ValueError("the changes do not fit together")
            first, last = (bisect.bisect_right(self._starts, at) for at in (done, change.start))
            kept = self.text[done : change.start]
            lines += [*range(first + 1, first + 1 + kept.count("\n")), *[last] * change.text.count("\n")]
            pieces += [kept, change.text]
            done = change.end
        return "".join(pieces), lines

    def diff(self, changes: Iterable[Change], folder: str = "") -> str:
        """For `patch -p0` in the folder, which by default is the working directory."""
        name = os.path.abspath(self.path).removeprefix(os.path.join(folder or os.getcwd(), ""))
        name = _quoted(name.replace(os.sep, "/"))
        lines = difflib.unified_diff(self._lines, _lines(self.edited(changes)[0]), name, name)
        return "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)


def _lines(text: str) -> list[str]:
    """`splitlines` would also break at a form feed."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _quoted(name: str) -> str:
    """A tab ends a name that has spaces, and C's quotes hold any other."""
    if name.isprintable() and not re.search(r'["\\]', name):
        return name + "\t" * (" " in name)
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in os.fsencode(name)
    )
    return f'"{"".join(plain)}"'


def by_file(changes: Iterable[Change]) -> dict[SourceFile, list[Change]]:
    files: dict[SourceFile, list[Change]] = {}
    for change in sorted(changes, key=lambda each: each.file.path):
        files.setdefault(change.file, []).append(change)
    return files


def lines_of(edit: Edit) -> set[tuple[str, int]]:
    return {
        (file.path, line)
        for file, start, end, *_ in edit
        for line in range(file.text.count("\n", 0, start), file.text.count("\n", 0, end) + 1)
    }


def diff_of(changes: Iterable[Change], folder: str = "") -> str:
    return "".join(file.diff(own, folder) for file, own in by_file(changes).items())


class Sources:
    """The files that the user can edit, each read once."""

    def __init__(self) -> None:
        self._files: dict[str, SourceFile | None] = {}

    def expression(self, frame: Frame | None) -> tuple[SourceFile, ast.expr | ast.AugAssign] | None:
        if frame is None or frame.in_library:
            return None
        if frame.file not in self._files:
            try:
                self._files[frame.file] = SourceFile(frame.file)
            except (OSError, SyntaxError, ValueError):  # a notebook's cell, or a file that has changed
                self._files[frame.file] = None
        file = self._files[frame.file]
        node = None if file is None else file.node_at(frame)
        return None if file is None or node is None else (file, node)
