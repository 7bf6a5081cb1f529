"""One call of a compiled function that is not one graph: any number of graphs, with uncompiled code around them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from fxnan._torch import frames
from fxnan._torch.distributed import is_distributed
from fxnan._torch.modules import owner_of, unwrapped
from fxnan.findings import Event, Frame
from fxnan.graph.devices import current_autocast, under_autocast
from fxnan.graph.later import Later
from fxnan.graph.program import Program, argument_names
from fxnan.runtime.events import rerun
from fxnan.runtime.ranks import replicated


class Invocation:
    def __init__(self, frame: FrameType) -> None:
        function, self.args, self.kwargs = frames.compiled_call(frame)
        self.function = unwrapped(function)
        self.module = owner_of(self.function)
        self.calls: list[Any] = []
        """Until it ends: a call that stands for the uncompiled code, and then the calls of its graphs."""
        self.has_ended = False
        self.returned: set[tuple[int, str]] | None = None
        """The time of each call whose output is part of the result, with that output's name. None if unknown."""
        self.made: dict[str, tuple[Later, bool]] = {}
        """For each part of the result that uncompiled code made: its largest value, and whether it is a loss."""
        self._autocast: dict[str, torch.dtype] = {}
        self.trains = False

    def end(self) -> None:
        self.has_ended, self.trains, self._autocast = True, torch.is_grad_enabled(), current_autocast()

    @property
    def program(self) -> Program:
        names = argument_names(self.function, self.args)
        return Program(
            self.function, self.args, self.kwargs, names, forward_only=not self.trains, around=self._as_it_ran
        )

    def rerun(self, caller: tuple[Frame, ...]) -> Event | None:
        """Not from inside the function, as when it calls `backward()` itself; nor if it may run DDP or FSDP."""
        is_alone = not is_distributed() if self.module is None else replicated(list(self.module.modules())) is None
        return rerun(replace(self.program, caller=caller)) if self.has_ended and is_alone else None

    @contextlib.contextmanager
    def _as_it_ran(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.trains), under_autocast(self._autocast):
            yield
