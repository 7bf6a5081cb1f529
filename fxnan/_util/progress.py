"""A progress bar on a terminal, and nothing anywhere else."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

_PATIENCE = 0.5  # seconds before the bar appears


@contextlib.contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float, str], None]]:
    """Gives a function to call with how much is done, and a few words on where the work stands."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done, words: None
        return
    layout = "{desc} |{bar}| {elapsed}{postfix}"
    with tqdm(desc=f"fxnan: {title}", total=total, bar_format=layout, leave=False, delay=_PATIENCE, miniters=0) as bar:

        def show(done: float, words: str) -> None:
            bar.set_postfix_str(words, refresh=False)
            bar.update(min(done, total) - bar.n)

        yield show
