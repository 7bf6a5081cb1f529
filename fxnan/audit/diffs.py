"""One diff from the checked edits of several targets, which may share files."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fxnan._util.files import repository_root
from fxnan.fixes.source import Change, Edit, SourceFile, diff_of, lines_of

PlainEdit = tuple[tuple[str, int, int, str, int], ...]
"""An edit with paths for files, to pass between processes."""


def plain_edit(edit: Edit) -> PlainEdit:
    return tuple((each.file.path, each.start, each.end, each.text, each.nesting) for each in edit)


def merged_diff(edits: Iterable[PlainEdit]) -> tuple[str, int, str]:
    """The diff; how many edits wait because an earlier one changes the same lines; and its folder.

    Its paths start from that folder, which is "" for the working directory.
    """
    read = cache(SourceFile)
    taken: list[Edit] = []
    waiting = 0
    for plain in dict.fromkeys(edits):
        edit = tuple(Change(read(path), *rest) for path, *rest in plain)  # type: ignore[arg-type]
        if any(lines_of(edit) & lines_of(other) for other in taken):
            waiting += 1
        else:
            taken.append(edit)
    changes, here = [change for edit in taken for change in edit], os.getcwd()
    folder = os.path.commonpath([here, *(os.path.abspath(change.file.path) for change in changes)])
    if folder == here:
        return diff_of(changes), waiting, ""
    folder = min(folder, str(repository_root(Path(here)) or folder), key=len)  # `patch` refuses a path with `..`
    return diff_of(changes, folder), waiting, os.path.relpath(folder)
