"""The plain data that users see: where a fault is, what was found, and what happened."""

import linecache
import os
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

Severity = Literal["error", "warning", "note"]
Phase = Literal["forward", "backward", "update"]
Spoiled = Literal["loss", "outputs", "gradients", "buffers", "weights"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


@dataclass(frozen=True, slots=True)
class Frame:
    """One line of a Python stack."""

    file: str
    line: int
    function: str
    span: tuple[int, int, int, int] | None = field(default=None, repr=False)
    """The expression being run, where known: first line, last line, first and last UTF-8 column."""

    @property
    def source(self) -> str:
        """The text of the line, or "" if the file cannot be read."""
        return linecache.getline(self.file, self.line).strip()

    @property
    def in_torch(self) -> bool:
        return self.file.startswith(TORCH_FOLDER)

    @property
    def in_library(self) -> bool:
        """Whether the line belongs to an installed package rather than to the user."""
        return self.in_torch or self.file.startswith(_STANDARD_LIBRARY) or any(p in self.file for p in _INSTALLED)


@dataclass(frozen=True, kw_only=True)
class Site:
    """Where an op was called: the stack, outermost frame first, and the path of the module."""

    stack: tuple[Frame, ...] = field(default=(), repr=False)
    module: str = ""

    @property
    def frame(self) -> Frame | None:
        """The innermost frame outside torch and fxnan."""
        return next((frame for frame in reversed(self.stack) if not frame.in_torch), None)

    @property
    def file(self) -> str | None:
        return self.frame.file if self.frame else None

    @property
    def line(self) -> int | None:
        return self.frame.line if self.frame else None


@dataclass(frozen=True, kw_only=True)
class Link(Site):
    """One step in the chain of lines that allows a fault."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Unchecked(Site):
    """A place about which the analysis proves nothing."""

    op: str
    reason: Literal["no rule", "python value", "argument check"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Witness:
    """Arguments on which the model was seen to fail: `model(*args, **kwargs)`, then the loss against `target`."""

    description: str
    args: tuple[Any, ...] = field(repr=False)
    kwargs: Mapping[str, Any] = field(repr=False)
    target: Any = field(repr=False)
    state: Mapping[str, torch.Tensor] = field(default_factory=dict, repr=False)
    """The entries of the state dict that had to change."""
    seed: int | None = None
    """If the step draws random numbers: the seed under which it failed. None for the example itself."""


@dataclass(frozen=True, kw_only=True)
class Finding(Site):
    """One op on one line that can make Inf or NaN. `module` is the first of `modules`."""

    severity: Severity
    kind: str
    phase: Phase
    op: str
    cause: str
    fix: str
    modules: tuple[str, ...] = ()
    chain: tuple[Link, ...] = ()
    reaches: str = ""
    witness: Witness | None = None
    search: str = ""
    """If `confirm=True` found no witness: that, in words."""
    safe_if: str = ""
    """The widest range of an input for which the finding is proved gone."""
    edit: str = field(default="", repr=False)
    """With `confirm=True`: a checked edit that removes the finding, as a unified diff."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.severity}[{self.kind}] in {self.op}: {self.cause}"


@dataclass(frozen=True, kw_only=True)
class Operand:
    """An operand of the op that failed. `low` and `high` leave NaN out."""

    shape: tuple[int, ...]
    low: float
    high: float
    value: float | None
    """The operand at the failing element, if the op works element by element."""


@dataclass(frozen=True, kw_only=True)
class Event(Site):
    """A fault that a guard or `watch` caught, at the place where the value was born."""

    kind: str
    phase: Phase
    op: str
    cause: str
    fix: str
    reaches: str = ""
    operands: tuple[Operand, ...] = ()
    index: tuple[int, ...] | None = None
    """The first failing element of the op's result."""
    source: str | None = None
    """The name of the input, weight or buffer, if the value arrived in one."""
    replayed: bool = True
    """False if running the step again did not fail, so that the event rests on the flags alone."""
    spoiled: tuple[Spoiled, ...] = ()
    """What the value had reached when it was caught."""
    samples: tuple[int, ...] = ()
    """The rows of the batch in which the op failed. Empty if the fault is not one of single samples."""
    rank: int | None = None
    """Under DDP or FSDP, the rank on which it happened."""
    step: int | None = None
    """Under a trainer's callback, the trainer's global step: the number of optimizer steps before this one."""
    micro_batch: int | None = None
    """Under a callback that accumulates gradients, which batch of that step it was, from 0."""
    chain: tuple[Link, ...] = ()
    """For a write in place: the line whose gradient needed the old value."""
    capture: str | None = None
    """The directory that holds the evidence, if `capture_dir` was given."""


@dataclass(frozen=True, kw_only=True)
class Check(Site):
    """Something that a `Guard` tests at every step."""

    subject: str
    """An op, or what leaves a graph."""
    phase: Phase
    kind: str | None
    """The kind of fault that the op can make; None for what leaves a graph."""
    why: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}: " if self.frame else ""
        return f"{place}{self.subject} ({self.phase}): {self.why}"
