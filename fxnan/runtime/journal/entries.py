"""What the journal is made of: calls, the values that pass between them, and the stretch of a run that holds them."""

import enum
import functools
import re
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from fxnan._torch.frames import Position
from fxnan.graph.generators import RandomState
from fxnan.runtime.batches import Origin
from fxnan.runtime.holders import SavedModules

LONGEST_STRETCH = 4096  # calls
_MOST_KEPT = 2**26  # bytes, past which a module that is called again begins a new stretch


class NotedTensor:
    """A tensor: the result of a call or, without one, a source. It keeps the tensor only if a second run needs it."""

    __slots__ = ("call", "is_derived", "is_float", "kept", "origin", "position", "reference", "version")

    def __init__(self, tensor: torch.Tensor, call: "Call | None" = None, position: int = 0) -> None:
        self.reference, self.call, self.position = weakref.ref(tensor), call, position
        self.is_derived: bool = tensor.requires_grad if call is None else call.is_derived
        """Whether it depends on a model or has a gradient. All else is data."""
        self.is_float = False
        """Only noted for what is derived."""
        self.kept: torch.Tensor | None = None
        self.origin: Origin | None = None
        self.version = 0


class Nested(NamedTuple):
    """An argument that is an object with tensors in it."""

    template: Any
    values: dict[str, NotedTensor]


@dataclass(slots=True, eq=False)
class Call:
    """Of a tensor function or of a unit: a module, a compiled function or an autograd `Function`."""

    function: Any
    args: Any
    kwargs: dict[str, Any]
    operands: list[NotedTensor]
    positions: list[Position]
    time: int
    oldest: int
    """How many `backward()` calls came before the first call that it depends on."""
    is_derived: bool
    has_gradients: bool
    is_unit: bool = False
    autocast: Mapping[str, torch.dtype] | None = None
    random: RandomState | None = None
    written: tuple[NotedTensor, ...] = ()
    """What it overwrote, and the tensor of which that is a view."""
    numbers: range = range(0)
    """For a unit, those of the autograd nodes that it made."""
    saved: SavedModules | None = None
    """A module's buffers from before it."""
    read: Any = None
    """What it gave Python, if it is a read."""
    has_ended: bool = False


@dataclass(slots=True)
class Stretch:
    """The calls since the last `backward()` or the last batch."""

    calls: list[Call] = field(default_factory=list)
    results: list[NotedTensor] = field(default_factory=list)
    """The derived ones that hold floats."""
    modules: dict[nn.Module, None] = field(default_factory=dict)
    saved: list[SavedModules] = field(default_factory=list)
    has_gradients: bool = False
    is_spoiled: bool = False
    bytes: int = 0
    """Of the tensors that it keeps."""

    @property
    def is_full(self) -> bool:
        return self.bytes > _MOST_KEPT or len(self.calls) > LONGEST_STRETCH

    def awaits_backward(self) -> bool:
        """Whether a result with a gradient is still alive."""
        alive = (each.reference() for each in reversed(self.results)) if self.has_gradients else ()
        self.has_gradients = any(each is not None and each.requires_grad for each in alive)
        return self.has_gradients


class Trait(enum.Enum):
    PLAIN = enum.auto()
    IGNORED = enum.auto()
    """It gives no tensor, or one that a second run cannot make."""
    READS = enum.auto()
    MOVES = enum.auto()
    """Its result has its operand's rows."""
    WRITES = enum.auto()


_IGNORED = """backward size dim numel stride is_floating_point is_contiguous is_complex data_ptr element_size __len__
register_hook retain_grad untyped_storage storage __deepcopy__ __reduce_ex__ __setstate__ __hash__ _set_grad_enabled
tensor as_tensor asarray empty empty_like empty_strided new_empty device share_memory_"""
_READS = "item tolist numpy __array__ __bool__ __float__ __int__ __index__ __format__ __repr__"
_MOVES = "to cuda cpu pin_memory contiguous clone float half bfloat16 double long type type_as"
_WRITES = (
    "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __ipow__ __iand__ __ior__ __ixor__"
)
_TRAITS = {
    name: trait
    for names, trait in (
        (_IGNORED, Trait.IGNORED),
        (_READS, Trait.READS),
        (_MOVES, Trait.MOVES),
        (_WRITES, Trait.WRITES),
    )
    for name in names.split()
}
_VIEWS = {"T", "mT", "H", "mH", "real", "imag", "data"}


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "")


@functools.lru_cache(maxsize=4096)
def traits_of(function: Any) -> tuple[Trait, bool]:
    """Also whether it may draw random numbers, as a function from outside PyTorch may."""
    name = name_of(function)
    if name in ("__get__", "__set__"):
        attribute = name_of(function.__self__)
        is_noted = attribute in (_VIEWS if name == "__get__" else ("requires_grad", "data"))
        return (Trait.IGNORED if not is_noted else Trait.PLAIN if name == "__get__" else Trait.WRITES), False
    trait = _TRAITS.get(name, Trait.WRITES if name.endswith("_") and not name.endswith("__") else Trait.PLAIN)
    if name.startswith("_record_function"):
        return Trait.IGNORED, False
    if name.startswith("__"):
        return trait, False
    if getattr(function, "__module__", "") == "torch.nn.functional":
        return trait, re.search("dropout|gumbel|rrelu|fractional|attention", name) is not None
    op: Any = getattr(torch.ops.aten, name, None) if name and not hasattr(function, "__code__") else None
    overloads = [getattr(op, each) for each in op.overloads()] if hasattr(op, "overloads") else []
    return trait, not overloads or any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)


def calls_behind(values: Iterable[NotedTensor], stretch: Stretch, *, stop_at: Iterable[NotedTensor] = ()) -> list[Call]:
    """Those on which the values depend, in the order in which they ran. That includes writes through a view."""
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


def comes_from_floats(value: NotedTensor) -> bool:
    """Not a metric that is made of counts, such as the precision of a class that was never predicted."""
    pending, seen = [value], {value}
    for each in pending:
        if each.call is not None and (
            each.call.is_unit or any(operand.call is None and operand.is_derived for operand in each.call.operands)
        ):
            return True
        new = {operand for operand in (each.call.operands if each.call else ()) if operand.is_float} - seen
        pending += new
        seen |= new
    return False
