"""Name files the same way on every machine, and write one whole or not at all."""

import os
import re
import secrets
from pathlib import Path


def repository_root(start: Path) -> Path | None:
    return next((folder for folder in (start, *start.parents) if (folder / ".git").exists()), None)


def short_path(file: str, root: Path) -> str:
    """An installed file as it is imported, one under `root` relative to that, and any other as it is."""
    installed = re.split(r"(?:site|dist)-packages[/\\]", file)[-1]
    return installed.removeprefix(os.path.join(root, "")).replace(os.sep, "/")


def write_atomically(path: Path, content: bytes) -> None:
    """A link is followed, and a file that is replaced keeps its permissions."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe or a device cannot be replaced
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
