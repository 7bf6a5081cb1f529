"""The lines with which a test reaches the user's code from where it lies."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from fxnan.errors import InputError
from fxnan.findings import Frame


def import_lines(names: Mapping[str, set[str]], folder: Path) -> list[str]:
    """Statements for a pytest fixture in `folder`. Paths are relative, so that the test runs in any checkout."""
    roots: dict[str, None] = {}
    scripts = []
    for name, wanted in sorted(names.items()):
        file = getattr(sys.modules.get(name), "__file__", None)
        if name == "__main__" and not (file and os.path.isfile(file)):
            raise InputError(
                f"a test cannot import `{min(wanted)}`, which comes from a notebook or a prompt; move it to a file"
            )
        if not file or Frame(file, 0, "").in_library:
            continue
        root = _root_of(name, Path(file))
        roots[f"monkeypatch.syspath_prepend({_from(folder, root or Path(file).parent)})"] = None
        if root is None:
            scripts += [
                f"monkeypatch.setitem(sys.modules, {name!r}, types.ModuleType({name!r}))",
                f"run_definitions({_from(folder, Path(file))}, set({sorted(wanted)!r}), sys.modules[{name!r}])",
            ]
    return [*roots, *scripts]


def _root_of(module: str, file: Path) -> Path | None:
    """The folder from which `import` finds the file under that name. A script has none."""
    parts, stem = module.split("."), file.parent if file.name == "__init__.py" else file.with_suffix("")
    return stem.parents[len(parts) - 1] if module != "__main__" and list(stem.parts[-len(parts) :]) == parts else None


def _from(folder: Path, path: Path) -> str:
    relative = Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    return "HERE" if relative == "." else f"HERE / {relative!r}"
