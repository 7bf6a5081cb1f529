"""One call of a compiled function that Dynamo split: several graphs, with uncompiled code around them."""

import contextlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from fxnan._torch import frames
from fxnan._torch.modules import unwrapped
from fxnan.graph.nested import named_tensors
from fxnan.graph.program import argument_names

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Entry:
    """Dynamo calls it as the compiled call ends."""

    def __init__(self, frame: FrameType, on_exit: Callable[["Entry", dict[str, torch.Tensor] | None], None]) -> None:
        function, self.args, self.kwargs = frames.compiled_call(frame)
        self.function = unwrapped(function)
        self.calls: list[Any] = []
        """The calls of its graphs, until it ends."""
        self.has_ended = False
        self.returned: set[tuple[int, str]] | None = None
        """The time of each call whose output is part of the result, with that output's name. None if unknown."""
        self.made: dict[str, tuple[torch.Tensor, bool]] = {}
        """For each part of the result that uncompiled code made: its largest value, and whether it is a loss."""
        self._on_exit = on_exit
        self._autocast: list[tuple[str, torch.dtype]] = []
        self._grad_enabled = False

    @classmethod
    def of(cls, frame: FrameType | None, on_exit: Callable[["Entry", Any], None]) -> "Entry | None":
        hooks = None if frame is None else frames.exit_hooks(frame)
        if frame is None or hooks is None:
            return None
        if not hooks or not isinstance(entry := hooks[-1], cls):
            hooks.append(entry := cls(frame, on_exit))
        return entry

    def __call__(self) -> None:
        has_succeeded, result = frames.outcome_for_exit_hook()
        self.has_ended, self._grad_enabled = True, torch.is_grad_enabled()
        devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        self._autocast = [(device, torch.get_autocast_dtype(device)) for device in devices]
        try:
            if has_succeeded:
                self._on_exit(self, named_tensors(result, "output") or None)
        finally:
            self.calls = []

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        """The user's arguments, by name."""
        names = argument_names(self.function, self.args, self.kwargs)
        return named_tensors(dict(zip(names, self.args, strict=True)) | self.kwargs)

    @property
    def trains(self) -> bool:
        return self._grad_enabled

    @contextlib.contextmanager
    def as_it_ran(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(self._grad_enabled))
            for device, dtype in self._autocast:
                modes.enter_context(torch.autocast(device, dtype))
            yield
