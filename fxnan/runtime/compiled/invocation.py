"""One call of a compiled function that is not one graph: any number of graphs, with uncompiled code around them."""

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from fxnan._torch import frames
from fxnan._torch.distributed import is_distributed
from fxnan._torch.modules import unwrapped
from fxnan.findings import Event, Frame
from fxnan.graph.devices import current_autocast, under_autocast
from fxnan.graph.later import Later
from fxnan.graph.nested import named_tensors
from fxnan.graph.program import Program, argument_names
from fxnan.runtime.ranks import replicated
from fxnan.runtime.rerun import NoCollectives, first_event


class Invocation:
    def __init__(self, frame: FrameType) -> None:
        function, self.args, self.kwargs = frames.compiled_call(frame)
        self.function = unwrapped(function)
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
    def module(self) -> nn.Module | None:
        owner = getattr(self.function, "__self__", self.function)
        return owner if isinstance(owner, nn.Module) else None

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        """The user's arguments, by name."""
        names = argument_names(self.function, self.args)
        return named_tensors(dict(zip(names, self.args, strict=True)) | self.kwargs)

    @contextlib.contextmanager
    def as_it_ran(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.trains), under_autocast(self._autocast):
            yield


def can_rerun(invocation: Invocation) -> bool:
    """Not from inside the function, as when it calls `backward()` itself; nor if it may run DDP or FSDP."""
    is_alone = (
        not is_distributed() if invocation.module is None else replicated(list(invocation.module.modules())) is None
    )
    return invocation.has_ended and is_alone


def rerun(invocation: Invocation, caller: tuple[Frame, ...]) -> Event | None:
    """It leaves the modules, the gradients and the random numbers as they were."""
    function = invocation.function
    names = argument_names(function, invocation.args)
    program = Program(
        function,
        invocation.args,
        invocation.kwargs,
        None,
        None,
        names,
        caller,
        forward_only=not invocation.trains,
        around=invocation.as_it_ran,
    )
    with NoCollectives():
        return first_event(program)
