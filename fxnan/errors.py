"""Every exception and warning that fxnan raises."""

from typing import Any

from fxnan.findings import Event


class FxnanError(Exception):
    """The base of fxnan's exceptions."""


class InputError(FxnanError, ValueError):
    """An argument given to fxnan cannot be used."""


class NonFiniteError(FxnanError, RuntimeError):
    """A guarded step made Inf or NaN. `event` says where."""

    def __init__(self, message: str, event: Event) -> None:
        super().__init__(message)
        self.event = event

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.event)


class GuardWarning(UserWarning):
    """fxnan could not analyse a compiled graph, and checks only what leaves it."""


class GrowthWarning(UserWarning):
    """A run's weights, gradients or activations are growing towards an overflow."""


class NonFiniteWarning(UserWarning):
    """A guarded step made Inf or NaN, and `on_fault` said to warn or to skip. `event` says where."""

    def __init__(self, message: str, event: Event | None = None) -> None:
        super().__init__(message)
        self.event = event


INTERNAL_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What a kernel or a rule raises on operands that it does not expect."""


USERS_OWN = "fxnan_users_own"
"""An error with this attribute is not fxnan's, though it came up in fxnan's code, and is passed on."""
