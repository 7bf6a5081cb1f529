"""Lay a scratch folder over the file system. What is written goes there, and is found there when it is read."""

import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from fxnan.errors import InputError

_MOST_COPIED = 2**30  # bytes
_MOST_LINKS = 40


class Overlay:
    """Gives the real path that is to stand for a user's. Call its methods with the plain functions of `os` in place."""

    def __init__(self, root: str, spared: Iterable[str]) -> None:
        """The `spared` folders are read and written as they are."""
        self._root, self._spared = os.path.realpath(root), tuple(os.path.join(folder, "") for folder in spared)
        self._deleted: set[str] = set()
        self.is_empty = True

    def users(self, path: str) -> str:
        """Give the absolute path that the user knows, for one that may lie in the scratch folder."""
        path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        return path.removeprefix(self._root) if path.startswith(self._root + os.sep) else path

    def located(self, path: str, *, follows: bool = True, links: int = 0) -> str:
        """Resolve the links on the way, of which some may exist only in the scratch folder."""
        parent, name = os.path.split((path := self.users(path)).rstrip(os.sep) or os.sep)
        if not name or path.startswith(("/dev/", "/proc/")):
            return path
        if links > _MOST_LINKS:
            raise _error(errno.ELOOP, path)
        path = os.path.normpath(os.path.join(self.located(parent, links=links), name))
        if follows and os.path.islink(link := self.to_read(path)):
            return self.located(os.path.join(os.path.dirname(path), os.readlink(link)), links=links + 1)
        return path

    def to_read(self, path: str) -> str:
        """This method and those below take a located path."""
        twin = self._root + path
        is_written = os.path.lexists(twin) and not (os.path.isdir(twin) and os.path.isdir(path))
        return twin if is_written or self._is_deleted(path) else path

    def to_write(self, path: str, *, keeps: bool = True) -> str:
        """If it `keeps` the contents, a file is copied to the scratch folder first."""
        twin, now = self._root + path, self.to_read(path)
        is_special = os.path.exists(now) and not (os.path.isfile(now) or os.path.isdir(now))
        if self._is_spared(path) or is_special:
            return path
        if os.path.isdir(self.to_read(os.path.dirname(path))):
            self.is_empty = False
            os.makedirs(os.path.dirname(twin), exist_ok=True)
            if os.path.isdir(now) and not os.path.islink(now):
                os.makedirs(twin, exist_ok=True)
            elif keeps and now == path and os.path.lexists(path):
                if os.lstat(path).st_size > _MOST_COPIED:
                    raise InputError(f"an audit would have to copy {path} to change it, and it is larger than 1 GiB")
                shutil.copy2(path, twin, follow_symlinks=False)
        return twin

    def names_in(self, folder: str) -> list[str]:
        names = os.listdir(self.to_read(folder))
        names += os.listdir(self._root + folder) if os.path.isdir(self._root + folder) else []
        return [name for name in dict.fromkeys(names) if os.path.lexists(self.to_read(os.path.join(folder, name)))]

    def delete(self, path: str, *, is_folder: bool) -> None:
        if self._is_spared(path):
            return os.rmdir(path) if is_folder else os.unlink(path)
        if not os.path.lexists(now := self.to_read(path)):
            raise _error(errno.ENOENT, path)
        if is_folder != _is_folder(now):
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.names_in(path):
            raise _error(errno.ENOTEMPTY, path)
        if os.path.lexists(twin := self._root + path):
            shutil.rmtree(twin) if is_folder else os.unlink(twin)
        self.is_empty = False
        return self._deleted.add(path)

    def move(self, source: str, target: str) -> None:
        if not os.path.lexists(now := self.to_read(source)):
            raise _error(errno.ENOENT, source)
        if _is_folder(now) and _is_folder(self.to_read(target)) and self.names_in(target):
            raise _error(errno.ENOTEMPTY, target)
        os.replace(self._take_in(source), self.to_write(target, keeps=False))
        self._deleted.update(path for path in (source, target) if not self._is_spared(path))

    def _take_in(self, path: str) -> str:
        for name in self.names_in(path) if _is_folder(self.to_read(path)) and not self._is_spared(path) else ():
            self._take_in(os.path.join(path, name))
        return self.to_write(path)

    def _is_deleted(self, path: str) -> bool:
        return bool(self._deleted) and not self._deleted.isdisjoint((path, *map(str, Path(path).parents)))

    def _is_spared(self, path: str) -> bool:
        return os.path.join(path, "").startswith(self._spared)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
