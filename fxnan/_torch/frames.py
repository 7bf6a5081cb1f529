"""What the running Python frames tell about a compiled call, a `backward()` and an optimizer's step."""

import os
import sys
import traceback
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import _engine_run_backward
from torch.utils.checkpoint import CheckpointFunction

from fxnan._torch.distributed import is_distributed
from fxnan.findings import TORCH_FOLDER

Position = tuple[CodeType, int]
"""A frame's code and its instruction, which keep none of its variables alive."""

_MODULE_CALL = nn.Module._call_impl.__code__
_CHECKPOINT = CheckpointFunction.forward.__code__
ENGINE = _engine_run_backward.__code__
DYNAMO_FOLDER = os.path.join(TORCH_FOLDER, "_dynamo", "")
FXNAN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FORWARDERS = (DYNAMO_FOLDER, _MODULE_CALL.co_filename, FXNAN_FOLDER)
_CLIPPING = torch.nn.utils.clip_grad.__file__
_OPTIMIZER = os.path.join(TORCH_FOLDER, "optim", "optimizer.py")


@dataclass(frozen=True, slots=True)
class Stack:
    """The frames around a compiled graph, innermost first."""

    positions: Sequence[Position] = ()
    module_references: Sequence[weakref.ref[nn.Module]] = ()
    depth: int = 0
    """How many of the frames lie inside the function that `torch.compile` returned."""
    checkpoint: Any = None
    """The autograd node of a reentrant checkpoint that will run the graph again."""
    is_distributed: bool = False

    @property
    def modules(self) -> list[nn.Module]:
        """Those that were being called."""
        return [module for reference in self.module_references if (module := reference()) is not None]


class StackReader:
    """Reads the stack at the calls of one graph. That is slow, so one module's calls from one line share a stack."""

    def __init__(self, *, more_may_follow: bool) -> None:
        self._more_may_follow = more_may_follow
        self._last: tuple[object, int, Position, Stack] | None = None

    def read(self, module_key: object) -> tuple[Stack, bool]:
        """The stack of the caller's caller, and whether the graph is the whole of the compiled function."""
        if self._last is not None and self._last[0] == module_key:
            _, distance, (code, instruction), stack = self._last
            try:
                if (site := sys._getframe(distance + 2)).f_code is code and site.f_lasti == instruction:
                    return stack, True
            except ValueError:  # the stack is not that deep
                pass
        stack, outermost = _walk(sys._getframe(2))
        inside = (code.co_filename for code, _ in stack.positions[: stack.depth])
        if self._more_may_follow or sum(not file.startswith(_FORWARDERS) for file in inside) > 1:
            return stack, False
        users = (at for at, (code, _) in enumerate(stack.positions) if at > stack.depth and not _is_torch(code))
        # Modules and checkpoints further out, and DDP's wrapper, can change while the call site stays.
        if (distance := next(users, -1)) > outermost and not stack.is_distributed:
            self._last = module_key, distance, stack.positions[distance], stack
        return stack, True


def running_stack() -> Stack:
    """Read the stack of the caller."""
    return _walk(sys._getframe(1))[0]


def _walk(first: FrameType) -> tuple[Stack, int]:
    """Also gives the position of the last frame that had something to tell."""
    positions: list[Position] = []
    modules, depth, checkpoint, outermost = [], 0, None, 0
    for frame in outward(first):
        code = frame.f_code
        if code is _MODULE_CALL:
            outermost = max(outermost, len(positions))
            modules.append(weakref.ref(frame.f_locals["self"]))
        elif code is _CHECKPOINT:
            outermost, checkpoint = sys.maxsize, node if (node := frame.f_locals["ctx"]).next_functions else None
        elif _is_entry(code):
            depth = len(positions)
        positions.append((code, frame.f_lasti))
    return Stack(positions, modules, depth, checkpoint, is_distributed()), outermost


def _is_entry(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper" and code.co_filename.startswith(DYNAMO_FOLDER)


def _is_torch(code: CodeType) -> bool:
    """Or one of fxnan's wrappers around it."""
    return code.co_filename.startswith((TORCH_FOLDER, FXNAN_FOLDER))


@dataclass(slots=True)
class BackwardStart:
    roots: list[torch.Tensor]
    accumulates: bool
    """False under `autograd.grad`, which leaves `.grad` alone."""
    frame: FrameType | None


def backward_start(thread: int) -> BackwardStart:
    """For a callback: how the running `backward()` was called. On an accelerator its caller waits in `thread`."""
    frame = _engine_frame(sys._getframe(1)) or _engine_frame(sys._current_frames().get(thread))
    if frame is None:
        return BackwardStart([], True, None)
    variables = frame.f_locals
    roots = [root for root in variables["t_outputs"] if isinstance(root, torch.Tensor)]
    return BackwardStart(roots, variables["kwargs"].get("accumulate_grad", True), frame)


def _engine_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code is not ENGINE:
        frame = frame.f_back
    return frame


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def positions_to_user(frame: FrameType | None) -> list[Position]:
    """From the frame outward, as far as the first that is not an installed package's."""
    positions = []
    while frame is not None:
        positions.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back if "-packages" in frame.f_code.co_filename or _is_torch(frame.f_code) else None
    return positions


def is_clipping(name: str, positions: Sequence[Position]) -> bool:
    """Tell whether the call is one of those with which PyTorch clips gradients, or takes the loss scale off them."""
    return name.startswith("_amp_") or any(code.co_filename == _CLIPPING for code, _ in positions)


def failed_roots(error: BaseException) -> list[torch.Tensor]:
    """Those of the `backward()` that raised the error."""
    engines = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is ENGINE]
    return [root for frame in engines for root in frame.f_locals["t_outputs"] if isinstance(root, torch.Tensor)]


def step_around(frame: FrameType | None) -> FrameType | None:
    """Find the frame of the optimizer's step in whose closure or hook this frame runs."""
    wrappers = (outer for outer in outward(frame) if outer.f_code.co_name == "wrapper")
    return next((wrapper for wrapper in wrappers if wrapper.f_code.co_filename == _OPTIMIZER), None)
