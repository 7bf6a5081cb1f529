"""Replace an attribute for a while. Every patch that fxnan makes goes through `replacing`."""

import contextlib
import functools
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from fxnan._torch.autograd import passed_through

_lock = threading.Lock()
_installed: dict[tuple[int, str], "_Patch"] = {}
_awaited: dict[str, list[Callable[[], object]]] = {}
Wrapper = Callable[..., Any]
"""It is given the original function, and then the arguments."""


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


@contextlib.contextmanager
def once_imported(module: str, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Enter the context as soon as the user has imported the module, which may be now or never."""
    with contextlib.ExitStack() as exits:
        if module in sys.modules:
            exits.enter_context(context())
        else:
            if module not in _awaited:
                waiting = _awaited[module] = list[Callable[[], object]]()
                wrapt.register_post_import_hook(lambda _: [enter() for enter in waiting], module)
            _awaited[module].append(enter := lambda: exits.enter_context(context()))
            exits.callback(_awaited[module].remove, enter)
        yield


@contextlib.contextmanager
def wrapping(wrappers: Mapping[str, Wrapper], *, everywhere: bool = False) -> Iterator[None]:
    """Wrap each function that exists under a name such as `os:remove`, and import nothing for it.

    With `everywhere`, the modules that have imported a function by its name get the wrapper too, which takes longer.
    """

    @contextlib.contextmanager
    def wrapped(module: str) -> Iterator[None]:
        with contextlib.ExitStack() as exits:
            new: dict[int, Any] = {}
            root: Any = sys.modules[module]
            for name in (name for name in wrappers if name.startswith(f"{module}:")):
                path, _, last = name.partition(":")[2].rpartition(".")
                owner = functools.reduce(lambda at, key: getattr(at, key, None), path.split(".") if path else (), root)
                if (original := getattr(owner, last, None)) is not None:
                    new[id(original)] = _stand_in(original, wrappers[name], name)
                    exits.enter_context(replacing(owner, last, new[id(original)]))
            for other in list(sys.modules.values()) if everywhere else ():
                is_python = (
                    type(other) is ModuleType and "__file__" in vars(other) and "importlib" not in other.__name__
                )
                for key in [key for key, value in vars(other).items() if id(value) in new] if is_python else ():
                    exits.enter_context(replacing(other, key, new[id(vars(other)[key])]))
            yield

    with contextlib.ExitStack() as exits:
        for module in dict.fromkeys(name.partition(":")[0] for name in wrappers):
            exits.enter_context(once_imported(module, functools.partial(wrapped, module)))
        yield


def _stand_in(original: Any, wrapper: Wrapper, name: str) -> Any:
    if not isinstance(original, FunctionType):
        return _Builtin(original, wrapper, name)

    @passed_through
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call


class _Builtin(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Unlike a function, it does not become a method in a class. It equals the original, and is pickled by name."""

    def __init__(self, original: Any, wrapper: Wrapper, name: str) -> None:
        super().__init__(original)
        self._self_wrapper, self._self_name, self._self_is_ending = wrapper, name, sys.is_finalizing

    @passed_through
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._self_is_ending():  # the wrapper's module may be gone
            return self.__wrapped__(*args, **kwargs)
        return self._self_wrapper(self.__wrapped__, *args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> Any:
        return pkgutil.resolve_name, (self._self_name,)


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
