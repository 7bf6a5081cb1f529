"""Replace one of PyTorch's functions for a while, and for one thread."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.Lock()
_installed: dict[tuple[int, str], "_Patch"] = {}


class _Patch:
    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.replacements: list[tuple[int, Callable[..., Any]]] = []
        """Each with its thread, the newest first."""

    def stand_in(self) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            own = next((each for its_thread, each in self.replacements if its_thread == thread), None)
            return self.original(*args, **kwargs) if own is None else own(self.original, *args, **kwargs)

        return functools.update_wrapper(call, self.original, updated=())


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """The replacement is given the original, and then the arguments. Other threads still get the original."""
    key, entry = (id(owner), name), (threading.get_ident(), replacement)
    with _lock:
        if (patch := _installed.get(key)) is None:
            patch = _installed[key] = _Patch(getattr(owner, name))
            setattr(owner, name, patch.stand_in())
        patch.replacements = [entry, *patch.replacements]
    try:
        yield
    finally:
        with _lock:
            patch.replacements = [each for each in patch.replacements if each is not entry]
            if not patch.replacements:
                setattr(owner, name, _installed.pop(key).original)
