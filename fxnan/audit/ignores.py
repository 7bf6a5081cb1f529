"""The findings that the user has chosen not to see: by a comment on their line, or by their module or file."""

import contextlib
import io
import linecache
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath

from fxnan._util.files import nearest_hint, short_path
from fxnan.errors import InputError
from fxnan.findings import Finding, Frame, Problem
from fxnan.kinds.kind import KINDS
from fxnan.report.results import Result, Silencer
from fxnan.report.text import where

_COMMENT = re.compile(r"#\s*fxnan\s*:\s*ignore\s*(?:\[([^\]]*)\]|$|(?=#))", re.IGNORECASE)


@dataclass(frozen=True)
class Ignore:
    """Covers what fits all of its parts. A pattern also covers whatever lies inside what it names."""

    folder: Path
    module: str | None = None
    file: str | None = None
    kinds: tuple[str, ...] = ()

    def covers(self, problem: Problem, module: str) -> bool:
        return (
            (not self.kinds or problem.kind in self.kinds)
            and (self.module is None or fnmatchcase(module, self.module) or fnmatchcase(module, f"{self.module}.*"))
            and (self.file is None or (problem.file is not None and self._has_file(problem.file, self.file)))
        )

    def _has_file(self, file: str, pattern: str) -> bool:
        pattern = str(PurePosixPath(pattern.replace("\\", "/")))
        paths = (short_path(file, self.folder), Path(file).as_posix())
        return any(fnmatchcase(path, each) for path in paths for each in (pattern, f"{pattern}/*"))


def kind_named(word: str) -> str:
    if (name := _spelled(word)) not in KINDS:
        raise InputError(f"no kind is called `{word}`; {nearest_hint(name, KINDS)}")
    return name


def _spelled(word: str) -> str:
    return word.strip(" '\"").lower().replace("_", "-")


def with_ignores(result: Result, ignores: Sequence[Ignore]) -> Result:
    """A line that several modules run is ignored only if each of them is."""
    silenced: dict[Problem, Silencer] = {}
    for problem in result.problems:
        modules = (problem.modules if isinstance(problem, Finding) else ()) or (problem.module,)
        if any(kinds is None or problem.kind in kinds for _, kinds in _comments_at(problem)):
            silenced[problem] = "comment"
        elif all(any(each.covers(problem, module) for each in ignores) for module in modules):
            silenced[problem] = "config"
    return replace(result, silenced={**result.silenced, **silenced})


def mistyped_comments(problems: Iterable[Problem]) -> list[str]:
    """Why a comment beside a finding did not silence it."""
    notices = (
        f"{where(frame)}: this line has {problem.kind}, and its comment ignores only [{', '.join(kinds)}]"
        for problem in problems
        for frame, kinds in _comments_at(problem)
        if kinds is not None and not (kinds and set(kinds) <= KINDS.keys())
    )
    return list(dict.fromkeys(notices))


def _comments_at(problem: Problem) -> Iterator[tuple[Frame, list[str] | None]]:
    """On the guilty line or on the user's call of it. None stands for every kind."""
    for frame in filter(None, dict.fromkeys((problem.frame, problem.users_frame))):
        linecache.checkcache(frame.file)
        first, last = frame.span[:2] if frame.span else (frame.line, frame.line)
        for line, (start, end), listed in _comments("".join(linecache.getlines(frame.file))):
            if first <= line <= last or (start <= first <= end and line in (start, end)):
                yield frame, None if listed is None else [_spelled(each) for each in re.findall(r"[^,\s]+", listed)]


@lru_cache(maxsize=64)
def _comments(text: str) -> list[tuple[int, tuple[int, int], str | None]]:
    """For each: its line, the lines of its statement, and what its brackets hold."""
    found: list[tuple[int, tuple[int, int], str | None]] = []
    pending: list[tuple[int, str | None]] = []
    start = None
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                if start is not None and (match := _COMMENT.search(token.string.rstrip())):
                    pending.append((token.start[0], match[1]))
            elif token.type == tokenize.NEWLINE:
                found += [(line, (start or line, token.start[0]), listed) for line, listed in pending]
                pending, start = [], None
            elif start is None and token.string.strip():
                start = token.start[0]
    return found
