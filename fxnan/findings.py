"""The plain data that users see: where a fault is, what was found, and what happened."""

import linecache
import os
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch

Severity = Literal["error", "warning", "note"]
Phase = Literal["forward", "backward", "update"]
Spoiled = Literal["loss", "outputs", "gradients", "buffers", "weights", "optimizer"]
Carrier = Literal["input", "weight", "buffer", "constant", "gradient", "optimizer"]
Cause = Literal["code", "data", "divergence", "precision", "optimizer", "weights", "transient", "compiler", "unknown"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

TORCH_FOLDER = os.path.dirname(getattr(find_spec("torch"), "origin", "torch/")) + os.sep
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_UNCHECKED = {
    "no rule": "has no rule; its result was taken to be any finite value",
    "python value": "turns a tensor's values into a branch, a size or a number; only the example's was analysed",
    "argument check": "is a check of PyTorch's that ranges cannot decide",
}


@dataclass(frozen=True, slots=True)
class Frame:
    """One line of a Python stack."""

    file: str
    line: int
    function: str
    span: tuple[int, int, int, int] | None = field(default=None, repr=False)
    """The expression being run, where known: first line, last line, first and last UTF-8 column."""

    @property
    def text(self) -> str:
        """The line with its indentation, or "" if the file cannot be read."""
        return linecache.getline(self.file, self.line).rstrip()

    @property
    def source(self) -> str:
        return self.text.strip()

    @property
    def columns(self) -> tuple[int, int] | None:
        """The characters of `text` at which the expression starts, and at which it or the line ends."""
        if self.span is None or not self.text:
            return None
        raw = self.text.encode(errors="replace")
        start, end = self.span[2], self.span[3] if self.span[0] == self.span[1] else len(raw)
        return len(raw[:start].decode(errors="ignore")), len(raw[:end].decode(errors="ignore"))

    @property
    def in_torch(self) -> bool:
        return self.file.startswith(TORCH_FOLDER)

    @property
    def in_library(self) -> bool:
        """Whether the line belongs to an installed package rather than to the user."""
        return self.in_torch or self.file.startswith(_STANDARD_LIBRARY) or any(p in self.file for p in _INSTALLED)


@dataclass(frozen=True, slots=True)
class StoredFrame(Frame):
    """A frame of a report that was loaded. It reads no file, since the files may have changed or be elsewhere."""

    stored_text: str = field(default="", repr=False)
    owner: str = field(default="user", repr=False)

    @property
    def text(self) -> str:
        return self.stored_text

    @property
    def in_torch(self) -> bool:
        return self.owner == "torch"

    @property
    def in_library(self) -> bool:
        return self.owner != "user"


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
    def users_frame(self) -> Frame | None:
        """The innermost frame that the user wrote: the line itself, or the call into its library."""
        return next((frame for frame in reversed(self.stack) if not frame.in_library), None)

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
class Hop(Site):
    """One node on the way from an input, through a hazard, to what the hazard spoils."""

    role: Literal["source", "op", "hazard", "gap", "sink"]
    text: str
    range: str = ""
    """Of the value that leaves it."""


@dataclass(frozen=True, kw_only=True)
class Band:
    """The finite floating-point values that one pass can hold from depth `first` to depth `last`."""

    phase: Phase
    first: int
    last: int
    low: float
    high: float
    dtypes: tuple[str, ...]
    non_finite: bool
    """Whether an Inf or NaN that nobody wrote on purpose can be there too."""
    widest: str
    """The op, and the module, with the widest range."""


@dataclass(frozen=True, kw_only=True)
class Unchecked(Site):
    """A place about which the analysis proves nothing."""

    op: str
    reason: Literal["no rule", "python value", "argument check"]

    @property
    def kind(self) -> str:
        return "unchecked-op" if self.reason == "no rule" else "unchecked-value"

    @property
    def severity(self) -> Severity:
        """What it counts as in an audit."""
        return "warning" if self.reason == "no rule" else "note"

    @property
    def cause(self) -> str:
        subject = (
            "a kernel outside PyTorch, which writes to a tensor of this line," if self.op == "raw_kernel" else self.op
        )
        return f"{subject} {_UNCHECKED[self.reason]}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Witness:
    """Arguments on which the model was seen to fail: `model(*args, **kwargs)`, then the loss against `target`."""

    description: str
    args: tuple[Any, ...] = field(repr=False)
    kwargs: Mapping[str, Any] = field(repr=False)
    target: Any = field(repr=False)
    state: Mapping[str, "torch.Tensor"] = field(default_factory=dict, repr=False)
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
    also: tuple[Link, ...] = ()
    """The line's other expressions in which the same op can fail, each with its cause."""
    reaches: str = ""
    witness: Witness | None = None
    search: str = ""
    """If `confirm=True` found no witness: that, in words."""
    safe_if: str = ""
    """The widest range of an input for which the finding is proved gone."""
    edit: str = field(default="", repr=False)
    """With `confirm=True`: a checked edit that removes the finding, as a unified diff."""
    path: tuple[Hop, ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.severity}[{self.kind}] in {self.op}: {self.cause}"


Problem = Finding | Unchecked


@dataclass(frozen=True, kw_only=True)
class Operand:
    """An operand of the op that failed. `low` and `high` leave NaN out."""

    shape: tuple[int, ...]
    low: float
    high: float
    value: float | None
    """The operand at the failing element, if the op works element by element."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """A remedy was tried on the failed run itself."""

    remedy: str
    helped: bool
    first_step: int | None = None
    """The trial began at the snapshot of this step. If it is None, only the failed step was run."""
    steps: int = 1
    further_steps: int = 0
    """It ran so many of the run's own steps, and then so many more on their batches."""
    loss: float | None = None
    control_loss: float | None = None
    """The weights that it left have the former on ordinary batches. Without the remedy they have the latter."""
    curve: tuple[tuple[int, float], ...] = field(default=(), repr=False)
    """These steps had these losses."""


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Why a fault happened. The event's `fix` is the advice for this cause."""

    cause: Cause
    summary: str
    evidence: tuple[str, ...] = ()
    ruled_out: tuple[str, ...] = ()
    """Each is a cause, a colon, and what speaks against it."""
    dataset_indices: tuple[int, ...] = ()
    """Of the samples that fail, in the data set under any `Subset`. Empty if they are not known."""
    field: str | None = None
    columns: tuple[int, ...] = ()
    """The part of the batch that holds the bad values and, if it is a table, its columns that do."""
    onset: int | None = None
    module: str = ""
    """For a divergence, the step and the module at which the growth began."""
    tried: tuple[Attempt, ...] = ()
    """If the first has helped, it is the advice. Otherwise the advice is untried."""
    untried: str = ""
    """For this reason no remedy could be tried."""


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """A warning that a run is heading for a fault, or has been ruined without one."""

    step: int
    subject: str
    """It is "weights", "gradients", "activations" or "float16" for growth, "loss" for a ruin, or "clipping"."""
    module: str = ""
    steps_left: int | None = None
    """Until the first overflow, if the growth keeps its pace."""
    text: str
    diagnosis: Diagnosis | None = None
    fix: str = ""
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Rewind:
    """At `step`, the run was given the state of `to_step` back."""

    step: int
    to_step: int
    cause: Cause
    why: str
    remedy: str
    """fxnan has imposed this from then on. It is empty if going back was enough."""
    fix: str
    """This makes the remedy permanent."""
    lifted_at: int | None = None
    passed_over: int = 0
    """So many more batches of the bad data came, and were left out."""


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
    arrived_in: Carrier | None = None
    """What held the value when the step began. None if it was born in the step."""
    replayed: bool = True
    """False if running the step again did not fail, so that the event rests on the flags alone."""
    spoiled: tuple[Spoiled, ...] = ()
    """What the value had reached when it was caught."""
    samples: tuple[int, ...] = ()
    """The rows of the batch in which the op failed. Empty if the fault is not one of single samples."""
    rank: int | None = None
    """Under DDP or FSDP, the rank on which it happened."""
    step: int | None = None
    """The number of optimizer steps before this one, under `fxnan run` or a trainer's callback."""
    micro_batch: int | None = None
    """Under a callback that accumulates gradients, which batch of that step it was, from 0."""
    chain: tuple[Link, ...] = ()
    """For a write in place: the line whose gradient needed the old value."""
    capture: str | None = None
    """The directory that holds the evidence, if `capture_dir` was given."""
    diagnosis: Diagnosis | None = None
    """None only for a write in place, and in a capture from before there were diagnoses."""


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
