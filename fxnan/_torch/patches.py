"""Replace an attribute for a while. Every patch that fxnan makes goes through `replacing`."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.Lock()
_installed: dict[tuple[int, str], "_Patch"] = {}


@contextlib.contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give a class, a module or an object another value under the name, for every thread."""
    was_own, old = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, old)
        else:
            delattr(owner, name)


class Shared:
    """Keeps a context open from its first user to its last, in any thread. A user that is collected counts no more."""

    def __init__(self, install: Callable[[], Iterator[Any]]) -> None:
        self._context, self._lock = contextlib.contextmanager(install), threading.RLock()
        self._open: contextlib.ExitStack | None = None
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.handle: Any = None
        """The context gave this as it was entered."""

    def attach(self, user: object) -> None:
        with self._lock:
            self.users.add(user)
            if self._open is None:
                self._open = contextlib.ExitStack()
                self.handle = self._open.enter_context(self._context())

    def detach(self, user: object, *, lingers: bool = False) -> None:
        with self._lock:
            self.users.discard(user)
            if self._open is not None and not (self.users or lingers):
                self._open.close()
                self._open = None


class _Patch:
    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.replacements: list[tuple[int, Callable[..., Any]]] = []
        """Each stands with its thread, and the newest comes first."""
        self.exits = contextlib.ExitStack()

    def stand_in(self) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            own = next((each for its_thread, each in self.replacements if its_thread == thread), None)
            return self.original(*args, **kwargs) if own is None else own(self.original, *args, **kwargs)

        return functools.update_wrapper(call, self.original, updated=())


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a function for this thread alone. The replacement is given the original, and then the arguments."""
    key, entry = (id(owner), name), (threading.get_ident(), replacement)
    with _lock:
        if (patch := _installed.get(key)) is None:
            patch = _installed[key] = _Patch(getattr(owner, name))
            patch.exits.enter_context(replacing(owner, name, patch.stand_in()))
        patch.replacements = [entry, *patch.replacements]
    try:
        yield
    finally:
        with _lock:
            patch.replacements = [each for each in patch.replacements if each is not entry]
            if not patch.replacements:
                _installed.pop(key).exits.close()
