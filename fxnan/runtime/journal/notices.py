"""Tell the user what must not go unseen: a fault that the run outlives, or a part of the run that is not checked."""

import contextlib
import warnings
from collections.abc import Callable

from fxnan.errors import GuardWarning
from fxnan.graph.sites import caller

REPORTS: list[Callable[[str], None]] = []
"""Each open `run` block takes the notices here, for its report. It then tells them itself."""


def notify(text: str) -> None:
    for take in REPORTS[-1:] or [lambda text: warn(GuardWarning(text))]:
        with contextlib.suppress(GuardWarning):  # a filter may make an error of it
            take(text)


def warn(warning: Warning) -> None:
    """Warn at the user's line, however often the text repeats. Only a filter that names the warning hides it."""
    file, line = next(((frame.file, frame.line) for frame in caller()), ("fxnan", 0))
    if _is_hidden_by_chance(warning):
        warnings.showwarning(warning, type(warning), file, line)
    else:
        warnings.warn_explicit(warning, None, file, line)


def _is_hidden_by_chance(warning: Warning) -> bool:
    for action, message, category, module, _ in warnings.filters:
        if isinstance(warning, category) and not module and (not message or message.match(str(warning))):
            is_named = category is type(warning) or (message is not None and not message.match(""))
            return action == "ignore" and not is_named
    return False
