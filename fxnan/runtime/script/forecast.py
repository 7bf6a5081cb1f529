"""Warn of steady growth before it overflows. A spike that recovers moves the loss, but hardly the weights."""

from collections.abc import Callable

from fxnan.findings import Forecast
from fxnan.runtime.history.history import History

_LIMIT = 1e19  # its square overflows float32


def forecast_for(history: History, name_of: Callable[[object], str]) -> Forecast | None:
    return _of_float16(history, name_of) or _of_growth(history, name_of)


def _of_growth(history: History, name_of: Callable[[object], str]) -> Forecast | None:
    return None


def _of_float16(history: History, name_of: Callable[[object], str]) -> Forecast | None:
    return None
