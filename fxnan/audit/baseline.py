"""The findings that a project already had. An entry holds no line number, so it survives lines that move."""

import ast
import json
import linecache
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fxnan._util.files import read_document, short_path, write_atomically
from fxnan.errors import InputError
from fxnan.findings import Frame, Problem, Severity
from fxnan.kinds import ARRIVED
from fxnan.report.results import Result, Silencer

FORMAT, VERSION = "fxnan-baseline", 1


class BaselineEntry(NamedTuple):
    target: str
    file: str
    scope: str
    """The class and function."""
    kind: str
    op: str
    code: str
    """The statement, without its layout and comments."""
    note: bool
    """A note in the baseline does not hide a warning."""

    def __str__(self) -> str:
        place = " in ".join(filter(None, (self.file, self.scope)))
        return ": ".join(filter(None, (self.target, place, self.kind, self.code)))


class Baseline:
    def __init__(self, path: Path, root: Path, *, may_be_new: bool = False) -> None:
        """Files are named from `root`."""
        self._path, self._root = path, root
        self._entries: Counter[BaselineEntry] = Counter()
        if may_be_new and not (path.exists() and path.stat().st_size):
            return
        if not path.exists():
            raise InputError(f"the baseline {path} does not exist; --update-baseline writes it")
        with read_document(path, FORMAT, VERSION) as document:
            for each in document["entries"]:
                entry = BaselineEntry(*(each[name] for name in BaselineEntry._fields))
                if [*map(type, entry)] != [*BaselineEntry.__annotations__.values()]:
                    raise TypeError(f"an entry has a value of the wrong type: {each}")
                self._entries[_without_input(entry)] += 1

    def applied(self, result: Result) -> Result:
        """If a statement is in a function more often than in the baseline, nothing tells which is new, so all show."""
        entries = self._entries_of(result, result.problems)
        counts = Counter(entries.values())
        known: dict[Problem, Silencer] = {p: "baseline" for p, e in entries.items() if counts[e] <= self._entries[e]}
        return replace(result, silenced={**result.silenced, **known})

    def stale(self, results: Sequence[Result], *, is_whole: bool) -> list[BaselineEntry]:
        """Nothing is known of a target that broke, or that did not run. `is_whole` says that there are no others."""
        ran = {result.target: result.report is not None for result in results}
        now = Counter(entry for result in results for entry in self._entries_of(result, result.problems).values())
        return sorted(entry for entry in (self._entries - now).elements() if ran.get(entry.target, is_whole))

    def update(self, results: Sequence[Result], level: Severity, *, is_whole: bool) -> int:
        """Notes are added only if they fail the audit. Gives the number of entries."""
        level = "warning" if level == "error" else level
        now = Counter(entry for result in results for entry in self._entries_of(result, result.failing(level)).values())
        self._entries = (self._entries - Counter(self.stale(results, is_whole=is_whole))) | now
        entries = [entry._asdict() for entry in sorted(self._entries.elements())]
        text = json.dumps({"format": FORMAT, "version": VERSION, "entries": entries}, indent=2)
        write_atomically(self._path, f"{text}\n".encode())
        return len(entries)

    def _entries_of(self, result: Result, problems: Iterable[Problem]) -> dict[Problem, BaselineEntry]:
        def entry(problem: Problem) -> BaselineEntry:
            frame = problem.frame
            file = "" if frame is None else short_path(frame.file, self._root)
            scope, code = ("", "") if frame is None else _code_at(frame)
            return BaselineEntry(result.target, file, scope, problem.kind, problem.op, code, problem.severity == "note")

        return {problem: _without_input(entry(problem)) for problem in problems}


def _without_input(entry: BaselineEntry) -> BaselineEntry:
    """The op of a spoiled sample is the name of its input, which is no part of the statement and may change."""
    return entry._replace(op="") if entry.kind == ARRIVED.name else entry


def _code_at(frame: Frame) -> tuple[str, str]:
    """The scope, and the innermost statement. Of one that has a body, only the first line counts."""
    linecache.checkcache(frame.file)
    scope, statement = [], None
    node: ast.AST | None = _parsed("".join(linecache.getlines(frame.file)))
    while node is not None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            scope.append(node.name)
        statement = node if isinstance(node, ast.stmt) else statement
        node = next((child for child in ast.iter_child_nodes(node) if _holds(child, frame.line)), None)
    if statement is None:
        return frame.function, frame.source
    return ".".join(scope), ast.unparse(statement).partition("\n")[0]


def _holds(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.match_case):
        return any(_holds(each, line) for each in node.body)
    return isinstance(node, ast.stmt | ast.ExceptHandler) and node.lineno <= line <= (node.end_lineno or 0)


@lru_cache(maxsize=64)
def _parsed(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return None
