"""Send Python's writes and deletions to a scratch folder, so that the code under audit changes no file."""

import contextlib
import getpass
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fxnan._torch.patches import Wrapper, replacing, wrapping
from fxnan.audit.overlay import Overlay

_CACHES = """XDG_CACHE_HOME TORCH_HOME TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR HF_HOME
    HF_HUB_CACHE HF_DATASETS_CACHE""".split()
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PATHS = (str, bytes, os.PathLike)
Use = Literal["read", "look", "change", "replace", "make"]
"""To look at a path or to make it does not follow a link at its end."""


class _PathArgument(NamedTuple):
    position: int
    keyword: str
    use: Use | Callable[..., Use]
    """A function decides from the arguments of the call."""


def _by_mode(file: Any, mode: str = "r", *_: Any, **__: Any) -> Use:
    return "replace" if "w" in mode else "change" if set(mode) & set("ax+") else "read"


def _by_flags(path: Any, flags: int, *_: Any, **__: Any) -> Use:
    is_emptied = flags & os.O_TRUNC and flags & os.O_CREAT and not flags & os.O_EXCL
    return "replace" if is_emptied else "change" if flags & _WRITING else "read"


def _by_database(database: Any, *_: Any, **__: Any) -> Use:
    return "read" if str(database).startswith((":memory:", "file:")) else "change"


_FUNCTIONS = {
    "builtins:open io:open": [_PathArgument(0, "file", _by_mode)],
    "os:stat os:access os:chdir os:statvfs os:listxattr os:getxattr": [_PathArgument(0, "path", "read")],
    "os:lstat os:readlink": [_PathArgument(0, "path", "look")],
    "os:truncate os:chmod os:chown os:utime os:setxattr os:removexattr": [_PathArgument(0, "path", "change")],
    "os:mkdir os:mkfifo": [_PathArgument(0, "path", "make")],
    "os:symlink": [_PathArgument(1, "dst", "make")],
    "os:link": [_PathArgument(0, "src", "change"), _PathArgument(1, "dst", "make")],
    "sqlite3:connect": [_PathArgument(0, "database", _by_database)],
    "torch:load torch:jit.load": [_PathArgument(0, "f", "read")],
    "torch:save torch:jit.save torch:jit.RecursiveScriptModule.save": [_PathArgument(1, "f", "replace")],
    "safetensors:serialize_file": [_PathArgument(1, "filename", "replace")],
    "safetensors:safe_open": [_PathArgument(0, "filename", "read")],
}


class _Entry(os.PathLike[str]):
    """Stands for an `os.DirEntry`, which cannot be made in Python."""

    def __init__(self, folder: str, name: str, located: str) -> None:
        self.name, self.path, self._file = name, os.path.join(folder, name), Path(located, name)

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in ("is_dir", "is_file", "is_symlink", "is_junction", "stat"):
            raise AttributeError(method)

        def ask(*, follow_symlinks: bool = True) -> Any:
            if follow_symlinks or not self._file.is_symlink():
                return getattr(self._file, method)()
            return self._file.lstat() if method == "stat" else False

        return ask


class _Entries(contextlib.AbstractContextManager[Any], Iterator[_Entry]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter([])

    __exit__ = close


class _Redirection(threading.local):
    """Each method takes one of Python's functions and the arguments of its call."""

    def __init__(self, overlay: Overlay, folders: dict[int, str]) -> None:
        self._overlay, self._is_busy, self._folders = overlay, False, folders
        """Each open descriptor stands with its path."""

    def by(self, method: Wrapper, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The overlay itself calls the same functions, and must get the real ones."""
        if self._is_busy:
            return function(*args, **kwargs)
        self._is_busy = True
        try:
            return method(function, *args, **kwargs)
        finally:
            self._is_busy = False

    def with_paths(self, paths: list[_PathArgument], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        values: dict[Any, Any] = dict(enumerate(args)) | kwargs
        given = {}
        for position, keyword, use in paths:
            if isinstance(path := values.get(key := position if position in values else keyword), _PATHS):
                values[key] = self._real(path, use(*args, **kwargs) if callable(use) else use, kwargs)
                given[os.fspath(values[key])] = os.fspath(path)
        try:
            self._is_busy = False  # it may be Python code that opens further files
            return function(*(values.pop(position) for position in range(len(args))), **{k: values[k] for k in kwargs})
        except OSError as error:
            if error.filename in given:
                error.filename = given[error.filename]
            raise

    def _real(self, path: Any, use: Use, kwargs: dict[str, Any]) -> Any:
        if not os.fspath(path) or (self._overlay.is_empty and use in ("read", "look")):
            return path
        follows = use not in ("look", "make") and kwargs.get("follow_symlinks", True)
        located = self._located(path, kwargs.get("dir_fd"), follows=follows)
        if use in ("read", "look"):
            real = self._overlay.to_read(located)
        else:
            real = self._overlay.to_write(located, keeps=use != "replace")
        return path if real == os.path.abspath(os.fsdecode(path)) and kwargs.get("dir_fd") is None else real

    def _located(self, path: Any, folder: int | None, *, follows: bool = False) -> str:
        start = "" if folder is None else self._folders.get(folder) or os.readlink(f"/dev/fd/{folder}")
        return self._overlay.located(os.path.join(start, os.fsdecode(path)), follows=follows)

    def open(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        located = self._located(path, kwargs.get("dir_fd"))
        descriptor = self.with_paths([_PathArgument(0, "path", _by_flags)], function, path, *args, **kwargs)
        self._folders[descriptor] = located
        return descriptor

    def delete(self, function: Any, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.delete(self._located(path, dir_fd), is_folder=function.__name__ == "rmdir")

    def move(self, function: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        self._overlay.move(self._located(src, src_dir_fd), self._located(dst, dst_dir_fd))

    def getcwd(self, function: Any) -> str:
        return self._overlay.users(function())

    def listing(self, function: Any, path: Any = None) -> Any:
        if self._overlay.is_empty or isinstance(path, bytes) or (isinstance(path, int) and path not in self._folders):
            return function(path)
        folder = "" if isinstance(path, int) else os.fspath(path or os.curdir)
        located = self._located(folder, path if isinstance(path, int) else None, follows=True)
        names = self._overlay.names_in(located)
        return names if function.__name__ == "listdir" else _Entries([_Entry(folder, name, located) for name in names])


@contextlib.contextmanager
def writing_to(scratch: Path) -> Iterator[None]:
    """The caches of downloads and compilers are written as ever, and temporary files go to the scratch folder."""
    (temporary := scratch / "tmp").mkdir()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}")
    caches = [*filter(None, map(os.environ.get, _CACHES)), "~/.cache", "~/.triton", "/dev"]
    spared = (os.path.realpath(os.path.expanduser(folder)) for folder in caches)
    overlay = Overlay(
        str(scratch / "files"), [*(f for f in spared if not Path.cwd().is_relative_to(f)), str(temporary)]
    )
    redirection = _Redirection(overlay, {})
    methods: dict[str, Wrapper] = {
        **{names: partial(redirection.with_paths, paths) for names, paths in _FUNCTIONS.items()},
        "os:open": redirection.open,
        "os:remove os:unlink os:rmdir": redirection.delete,
        "os:rename os:replace": redirection.move,
        "os:listdir os:scandir": redirection.listing,
        "os:getcwd": redirection.getcwd,
    }
    wrappers = {name: partial(redirection.by, method) for names, method in methods.items() for name in names.split()}
    with wrapping(wrappers, everywhere=True), replacing(tempfile, "tempdir", str(temporary)):
        yield
