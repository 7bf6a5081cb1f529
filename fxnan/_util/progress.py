"""A progress bar on a terminal, and nothing anywhere else."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_PATIENCE = 0.5  # seconds before the bar appears, and between two looks at its clock
_TERMINAL = threading.Lock()


@contextlib.contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float, str], None]]:
    """Gives a function to call with how much is done, and a few words on where the work stands.

    Work that is part of other work has no bar of its own.
    """
    if sys.stderr is None or not sys.stderr.isatty() or not _TERMINAL.acquire(blocking=False):
        yield lambda done, words: None
        return
    from tqdm import tqdm

    layout, ended = "{desc} |{bar}| {elapsed}{postfix}", threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(_TERMINAL.release)
        pace: dict[str, Any] = {"delay": _PATIENCE, "mininterval": _PATIENCE / 5, "miniters": 0}
        bar = tqdm(desc=f"fxnan: {title}", total=total, bar_format=layout, leave=False, **pace)
        stack.enter_context(bar)

        def show(done: float, words: str) -> None:
            bar.set_postfix_str(words, refresh=False)
            bar.update(min(done, total) - bar.n)

        def tick() -> None:
            while not ended.wait(_PATIENCE):
                bar.update(0)

        (clock := threading.Thread(target=tick, daemon=True)).start()
        stack.callback(clock.join)
        stack.callback(ended.set)
        yield show
