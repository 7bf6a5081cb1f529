"""Read and write the files that users keep, and name them the same way on every machine."""

import contextlib
import difflib
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fxnan.errors import InputError


def repository_root(start: Path) -> Path | None:
    return next((folder for folder in (start, *start.parents) if (folder / ".git").exists()), None)


def short_path(file: str, root: Path) -> str:
    """An installed file as it is imported, one under `root` relative to that, and any other as it is."""
    installed = re.split(r"(?:site|dist)-packages[/\\]", file)[-1]
    return installed.removeprefix(os.path.join(root, "")).replace(os.sep, "/")


def check_writable(path: Path) -> None:
    try:
        folder, is_folder = next(each for each in path.absolute().parents if each.exists()), path.is_dir()
    except OSError as error:  # such as a name that is too long
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    if is_folder or not folder.is_dir():
        raise InputError(f"cannot write {path}: {'it is a folder' if is_folder else f'{folder} is no folder'}")
    if not os.access(path if path.exists() else folder, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def check_directory(given: object) -> Path:
    """For captures. It need not exist yet."""
    if not isinstance(given, str | os.PathLike) or not given:
        raise InputError(f"capture_dir must be the path of a directory, not {given!r}")
    path = Path(given).expanduser().absolute()
    if not os.path.isdir(nearest := next(filter(os.path.exists, (path, *path.parents)))):
        raise InputError(f"capture_dir cannot be {path}, because {nearest} is not a directory")
    return path


def write_atomically(path: Path, content: bytes) -> None:
    """A link is followed, and a file that is replaced keeps its permissions."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe or a device cannot be replaced
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".fxnan-{secrets.token_hex(8)}.part")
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


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte order mark, and with any line ends."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8; save it in that encoding")
    return text


@contextlib.contextmanager
def read_document(path: Path, format: str, newest: int) -> Iterator[dict[str, Any]]:
    """A JSON file of fxnan's. A key or a type that the block finds wrong is reported as damage."""
    try:
        document = json.loads(read_text(path))
        if not isinstance(document, dict) or document.get("format") != format:
            raise InputError(f"{path} is no {format.replace('-', ' ')}")
        if document["version"] > newest:
            raise InputError(f"{path} has version {document['version']}, and this fxnan reads up to {newest}; upgrade")
        yield document
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {'it lacks ' * isinstance(error, KeyError)}{error}") from None


def nearest_hint(word: str, known: Iterable[str]) -> str:
    """To follow "... is not known; "."""
    names = list(known)
    close = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5)
    return f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(names)}"
