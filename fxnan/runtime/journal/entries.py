"""The journal is made of calls, the values that pass between them, and the stretch of a run that holds them."""

import enum
import functools
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxnan._torch.frames import Position
from fxnan._torch.weak import Ref, still_alive
from fxnan.graph.generators import RandomState
from fxnan.runtime.journal.batches import Origin
from fxnan.runtime.state.snapshot import Snapshot, is_plain

LONGEST_STRETCH = 4096  # calls
MIXING = frozenset({"add", "__add__", "__radd__", "lerp"})
"""An average that takes the place of the old one is made by one of these."""
MOST_KEPT = 2**26  # bytes, past which a module that is called again begins a new stretch


class NotedTensor:
    """Stands for the result of a call, or for a source. It keeps the tensor only if a second run needs it."""

    __slots__ = ("call", "is_derived", "is_float", "is_weight", "kept", "origin", "position", "reference", "version")

    def __init__(self, tensor: torch.Tensor, call: "Call | None" = None, position: Any = 0) -> None:
        """A distribution that a call has made is noted in the same way."""
        self.reference, self.call, self.position = Ref(tensor), call, position
        self.is_derived: bool = tensor.requires_grad if call is None else call.is_derived
        """It depends on a model or has a gradient. All else is data."""
        self.is_float = self.is_weight = False
        self.kept: torch.Tensor | None = None
        self.origin: Origin | None = None
        self.version = 0


@dataclass(frozen=True)
class Nested:
    """Stands for an argument that is an object with tensors in it."""

    template: Any
    values: dict[str, NotedTensor]


@dataclass(slots=True, eq=False)
class Call:
    """A call of a tensor function or of a unit, which is a module, a compiled function or an autograd `Function`."""

    target: Any
    """This is the function, or a `Ref` to one that would keep a model alive."""
    args: Any
    kwargs: dict[str, Any]
    operands: list[NotedTensor]
    positions: list[Position]
    time: int
    oldest: int
    """So many `backward()` calls came before the first call that it depends on."""
    is_derived: bool
    has_gradients: bool
    is_unit: bool = False
    autocast: Mapping[str, torch.dtype] | None = None
    random: RandomState | None = None
    kernels: Any = None
    """A unit ran with this choice of attention kernels."""
    written: tuple[NotedTensor, ...] = ()
    """It overwrote the first of these, which is a view of the second."""
    numbers: range = range(0)
    """A unit or a distribution made the autograd nodes with these numbers."""
    owners: Sequence[Ref[nn.Module]] = ()
    was_training: bool | None = None
    """A unit that is a module was in this mode."""
    follows_fault: bool = False
    """It belongs to a step that has been reported, or is a function of that step's results."""
    carries_fault: bool = False
    """It is a unit, and takes in a spoiled result of its own from such a step."""
    snapshots: Sequence[Snapshot] = ()
    read: Any = None
    """A read gave Python this value."""
    has_ended: bool = False

    @property
    def function(self) -> Any:
        return self.target() if type(self.target) is Ref else self.target

    @property
    def models(self) -> list[nn.Module]:
        """A unit is one of these modules, or is a compiled function that uses them."""
        return still_alive(self.owners)

    @property
    def targets(self) -> list[NotedTensor]:
        """Give all that it overwrote, which is a list of tensors for a `foreach` function."""
        is_list = self.written and self.args and isinstance(self.args[0], list | tuple) and "out" not in self.kwargs
        return list(self.args[0] if is_list else self.written[:1])

    def results(self) -> NotedTensor:
        """Stand for the list of all its results, which may be gone or still to come."""
        return NotedTensor(torch.empty(0), self, slice(None))


@dataclass(slots=True, eq=False)
class OpNote:
    """Under `watch`, an op leaves this if it can fail or has an autograd node."""

    op: Any
    positions: list[Position]
    module: weakref.ref[nn.Module] | None
    call: Call | None
    nodes: Sequence[int]
    """It made the autograd nodes with these numbers or, if it `is_backward`, ran for that one."""
    is_backward: bool
    extremes: tuple[torch.Tensor, ...] = ()
    """The least and the greatest element of each result lie unread on their device."""
    memory: tuple[weakref.ref[torch.UntypedStorage], torch.dtype] | None = None
    """Its result lies here. That is noted only if the journal has no other way to the result."""
    is_write: bool = False

    def holds(self, tensor: torch.Tensor) -> bool:
        return self.memory is not None and self.memory[0]() is tensor.untyped_storage()


@dataclass(slots=True)
class Stretch:
    """Holds the calls since the last `backward()` or the last batch."""

    calls: list[Call] = field(default_factory=list)
    results: list[NotedTensor] = field(default_factory=list)
    """These are derived, and hold floats."""
    data: list[NotedTensor] = field(default_factory=list)
    """These are the other results that hold floats."""
    notes: list[OpNote] = field(default_factory=list)
    known: dict[int, NotedTensor] = field(default_factory=dict)
    """Each tensor that may still be used stands here, by id."""
    owners: dict[int, Ref[nn.Module]] = field(default_factory=dict)
    holds: list[Any] = field(default_factory=list)
    """These are kept alive for a second run, since nothing else may."""
    firsts: dict[tuple[int, bool, bool], Snapshot | None] = field(default_factory=dict)
    """A model needs only one snapshot for all its calls in one mode."""
    snapshots: list[Snapshot] = field(default_factory=list)
    has_gradients: bool = False
    is_judged: bool = False
    is_spoiled: bool = False
    kept_bytes: int = 0
    follows_fault: bool = False
    """It has taken over results of a step that was reported."""
    has_loose_ends: bool = False
    """A second run would need something that is not kept alive."""

    @property
    def models(self) -> list[nn.Module]:
        return still_alive(self.owners.values())

    def hold_on(self) -> None:
        """Keep alive all that a second run needs, now that one is likely."""
        for call in self.calls:
            arguments = (*call.args, *call.kwargs.values())
            self.holds += (call.function, *(argument() for argument in arguments if type(argument) is Ref))
            self.holds += (value.reference() for value in call.operands if value.call is None or not value.is_derived)

    @property
    def is_full(self) -> bool:
        return self.kept_bytes > MOST_KEPT or len(self.calls) > LONGEST_STRETCH

    def awaits_backward(self) -> bool:
        """Tell whether a result with a gradient is still alive."""
        alive = (result.reference() for result in reversed(self.results)) if self.has_gradients else ()
        self.has_gradients = any(tensor is not None and tensor.requires_grad for tensor in alive)
        return self.has_gradients

    def buffers(self) -> list[torch.Tensor]:
        """Give the buffers of floats that the calls may have changed."""
        found = {id(buffer): buffer for snapshot in self.snapshots for buffer in snapshot.buffers()}
        return [buffer for buffer in found.values() if buffer.is_floating_point()]


class Trait(enum.Enum):
    PLAIN = enum.auto()
    IGNORED = enum.auto()
    """It gives no tensor, or one that a second run cannot make."""
    READS = enum.auto()
    MOVES = enum.auto()
    """Its result has its operand's rows."""
    WRITES = enum.auto()
    TESTS = enum.auto()
    """It looks for Inf or NaN."""


_NAMES = {
    Trait.IGNORED: """backward size dim numel stride is_floating_point is_contiguous is_complex data_ptr element_size
        __len__ retain_grad untyped_storage storage __deepcopy__ __reduce_ex__ __setstate__ __hash__
        tensor as_tensor asarray empty empty_like empty_strided new_empty device share_memory_""",
    Trait.READS: "item tolist numpy __array__ __bool__ __float__ __int__ __index__ __format__ __repr__",
    Trait.TESTS: "isnan isinf isfinite",
    Trait.MOVES: "to cuda cpu pin_memory contiguous clone float half bfloat16 double long type type_as",
    Trait.WRITES: """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __ipow__
        __iand__ __ior__ __ixor__ all_reduce register_hook""",
}
_TRAITS = {name: trait for trait, names in _NAMES.items() for name in names.split()}
_ALIASES = {"__get__", "__getitem__", "detach", "view", "view_as", "t", "flatten", "narrow", "select", "diagonal"}
_VIEWS = {"T", "mT", "H", "mH", "real", "imag", "data"}


def holder_of(value: NotedTensor) -> NotedTensor:
    """Go back through views, `.data` and writes, to the tensor whose memory this is."""
    while (call := value.call) is not None and call.operands and (call.written or name_of(call.function) in _ALIASES):
        value = (call.written or call.operands)[0]
    return value


def hooks_among(calls: Iterable[Call]) -> list[Any]:
    """Give the hooks that the calls put on tensors. Each counts as a write, since it changes the gradient."""
    hooks = (call.args[-1] for call in calls if name_of(call.function) == "register_hook")
    return [hook() if type(hook) is Ref else hook for hook in hooks]


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "")


@functools.lru_cache(maxsize=4096)
def traits_of(function: Any) -> tuple[Trait, bool]:
    """Give the function's trait, and whether it may draw random numbers, as any from outside PyTorch may."""
    name = name_of(function)
    if name in ("__get__", "__set__"):
        attribute = name_of(function.__self__)
        is_noted = attribute in (_VIEWS if name == "__get__" else ("requires_grad", "data"))
        return (Trait.IGNORED if not is_noted else Trait.PLAIN if name == "__get__" else Trait.WRITES), False
    trait = _TRAITS.get(name, Trait.WRITES if name.endswith("_") and not name.endswith("__") else Trait.PLAIN)
    if name.startswith(("_record_function", "_set_")):
        return Trait.IGNORED, False
    if name.startswith("__") or trait is Trait.MOVES:
        return trait, False
    if getattr(function, "__module__", "") == "torch.nn.functional":
        return trait, re.search("dropout|gumbel|rrelu|fractional|attention", name) is not None
    op: Any = getattr(torch.ops.aten, name, None) if name and not hasattr(function, "__code__") else None
    overloads = [getattr(op, overload) for overload in op.overloads()] if hasattr(op, "overloads") else []
    return trait, not overloads or any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def calls_behind(values: Iterable[NotedTensor], stretch: Stretch, *, stop_at: Iterable[NotedTensor] = ()) -> list[Call]:
    """Give the calls on which the values depend, in the order in which they ran. Writes through a view count."""
    pending, seen, found = list(values), set(stop_at), set[Call]()
    writers: dict[NotedTensor, list[Call]] = {}
    for call in stretch.calls:
        for value in call.written[1:]:
            writers.setdefault(value, []).append(call)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            for call in {*filter(None, [value.call]), *writers.get(value, ())} - found:
                found.add(call)
                pending += call.operands
    return sorted(found, key=lambda call: call.time)


def is_constant(value: NotedTensor, stretch: Stretch) -> bool:
    """Tell whether it was made from nothing but numbers, as a causal mask is. The stretch's writes to it count."""
    calls = calls_behind([value], stretch)
    has_source = any(call.random or not all(operand.call for operand in call.operands) for call in calls)
    return bool(calls) and not has_source


def sources_behind(values: Sequence[NotedTensor], stretch: Stretch) -> list[torch.Tensor]:
    """Give the tensors from before the stretch on which the values depend, as far as they are at hand."""
    every = (*values, *(value for call in calls_behind(values, stretch) for value in call.operands))
    sources = (value.reference() if value.kept is None else value.kept for value in every if value.call is None)
    return [source for source in sources if source is not None and is_plain(source)]


def sources_shaped_like(result: torch.Tensor, call: Call, stretch: Stretch) -> list[torch.Tensor]:
    """Give the tensors from before the stretch of which the call's result may be an average."""
    return [source for source in sources_behind(call.operands, stretch) if source.shape == result.shape]


def comes_from_floats(value: NotedTensor) -> bool:
    """Tell a model's number from a metric of counts, such as the precision of a class that was never predicted."""
    pending, seen = [value], {value}
    for call in filter(None, (result.call for result in pending)):
        if call.is_unit or any(operand.call is None and operand.is_derived for operand in call.operands):
            return True
        pending += (new := {operand for operand in call.operands if operand.is_float and operand.is_derived} - seen)
        seen |= new
    return False
