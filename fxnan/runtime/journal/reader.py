"""This is all that the journal knows of the monitor, which lies above it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch


class Reader(Protocol):
    """Acts on what the journal notes. The journal does not see what these methods do."""

    wants_measures: Callable[..., bool]
    """It says whether to measure the modules inside a unit that is about to run."""
    measure: Callable[..., None]
    before_unit: Callable[[], None]
    after_unit: Callable[..., None]
    after_read: Callable[..., None]
    after_test: Callable[..., None]
    after_write: Callable[..., None]
    after_mixing: Callable[..., None]
    read: Callable[..., Any]
    """It makes a call that gives Python the values of a tensor on a device."""
    has_met_nan: Callable[[], bool]

    def after_gradients(self, roots: Sequence[Any], inputs: Sequence[Any], gradients: Sequence[Any]) -> bool:
        """Hear that `autograd.grad` has returned, and say whether it has ended a step."""

    def settle(self) -> None:
        """Judge what has been left over."""

    def after_pass(self) -> None:
        """Hear that the stretch is ending without a `backward()`."""

    def before_backward(self, roots: list[torch.Tensor], *, is_nested: bool = False) -> None:
        """A reentrant checkpoint runs a nested `backward()` of its own."""

    def before_routine(self, root: torch.Tensor, positions: list[Any]) -> bool:
        """Say whether a `backward()` of a step that has only been jotted down is like the one before."""

    def after_routine(self, root: torch.Tensor) -> None:
        """It stands for `after_backward`, and has the journal catch up if it needs to."""

    def after_backward(self, roots: list[torch.Tensor]) -> None:
        """This is called even after the journal has stepped aside, since other ranks may be waiting."""
