"""Act once a module has been imported, without importing it."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def once_imported(name: str, action: Callable[[], None]) -> Iterator[None]:
    """The action runs at once if the module is there, and otherwise if it comes during the block."""

    class Finder:
        def find_spec(self, wanted: str, *_: object) -> Any:
            if wanted != name:
                return None
            with _without(self):
                spec: Any = importlib.util.find_spec(name)
            if spec is not None:
                execute = spec.loader.exec_module
                spec.loader.exec_module = functools.partial(self._execute, execute)
            return spec

        def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                action()

    if name in sys.modules:
        action()
        yield
        return
    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]


@contextlib.contextmanager
def _without(finder: Any) -> Iterator[None]:
    sys.meta_path.remove(finder)
    try:
        yield
    finally:
        sys.meta_path.insert(0, finder)
