"""Keep Python's garbage collector from walking a large graph again and again while it is built."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 1_000_000


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, _ALLOCATIONS), *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)
