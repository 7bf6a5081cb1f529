"""Find the user's stack and module behind the op that is running."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

from fxnan._torch.frames import FXNAN_FOLDER, Position, outward
from fxnan.findings import TORCH_FOLDER, Frame

# Frames that only pass a call on, and tell a reader nothing.
_PLUMBING = (
    FXNAN_FOLDER,
    "<eval_with_key>",
    contextlib.contextmanager.__code__.co_filename,
    *(TORCH_FOLDER + os.path.normpath(part) for part in ("_", "utils", "autograd", "amp", "overrides.py", "fx")),
    *(TORCH_FOLDER + os.path.normpath(f"nn/modules/{name}.py") for name in ("module", "container")),
)
_BACKWARD = os.path.join(TORCH_FOLDER, "autograd", "graph.py")
ON_BEHALF_OF: ContextVar[tuple[Frame, ...] | None] = ContextVar("on_behalf_of", default=None)
"""Stands in for the caller where no line of the user's is running, as in an audit."""


def is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING)


def frames() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    return outward(sys._getframe(1))


def caller() -> tuple[Frame, ...]:
    """The frames that called into fxnan or torch, as far out as the first that the user wrote."""
    if (stack := ON_BEHALF_OF.get()) is not None:
        return stack
    return caller_among((running.f_code, running.f_lasti) for running in frames())


def caller_of(frame: FrameType | None) -> tuple[Frame, ...]:
    """As `caller`, from a frame that may be another thread's."""
    return caller() if frame is None else caller_among((each.f_code, each.f_lasti) for each in outward(frame))


def caller_among(positions: Iterable[Position]) -> tuple[Frame, ...]:
    """As `caller`, from the positions of frames that may have ended, innermost first."""
    stack: list[Frame] = []
    for code, instruction in positions:
        if not is_plumbing(code.co_filename):
            stack.append(_frame(code, instruction))
            if not stack[-1].in_library:
                return tuple(reversed(stack))
    return tuple(stack[:1])


def users(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Without torch's own frames, which around an optimizer's step are only wrappers."""
    return tuple(frame for frame in stack if not frame.in_torch)


def stack_inside(boundary: CodeType) -> tuple[Frame, ...]:
    """The frames inside the function `boundary`, or inside the autograd engine if that is nearer."""
    stack = []
    for running in frames():
        code = running.f_code
        if code is boundary or (code.co_filename == _BACKWARD and code.co_name == "_engine_run_backward"):
            break
        if code is called_from.__code__:
            stack += reversed(running.f_locals["stack"])
        elif not is_plumbing(code.co_filename):
            stack.append(_frame(code, running.f_lasti))
    return tuple(reversed(stack))


def called_from(stack: tuple[Frame, ...], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make a call again, so that its ops have the stack that it had at first."""
    return function(*args, **kwargs)


def positions_to_caller(frame: FrameType | None) -> list[Position]:
    """What `caller_among` needs. A function of torch's that has handed its call to a mode is left out."""
    positions = []
    while frame is not None:
        if (owner := _owner_of((code := frame.f_code).co_filename)) != "plumbing":
            positions.append((code, frame.f_lasti))
        frame = None if owner == "user" else frame.f_back
    return positions


@functools.lru_cache(maxsize=4096)
def _owner_of(file: str) -> str:
    frame = Frame(file, 0, "")
    if is_plumbing(file) or (frame.in_torch and file.endswith("functional.py")):
        return "plumbing"
    return "library" if frame.in_library else "user"


def _frame(code: CodeType, instruction: int) -> Frame:
    return _cached_frame(code.co_filename, code, instruction)  # code objects compare equal across files


@functools.lru_cache(maxsize=8192)
def _cached_frame(file: str, code: CodeType, instruction: int) -> Frame:
    line, last, start, end = next(itertools.islice(code.co_positions(), max(instruction, 0) // 2, None))
    span = None if line is None or last is None or start is None or end is None else (line, last, start, end)
    return Frame(file, line or code.co_firstlineno, code.co_name, span)
