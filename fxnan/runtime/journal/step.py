"""Turn what the journal has noted into a `Program`, which analysis and experiments can run like any other."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import nn

from fxnan._torch.distributed import is_distributed, is_split
from fxnan._torch.interception import is_transform
from fxnan._torch.modules import is_compiled_function, owner_of, unwrapped
from fxnan._torch.weak import Ref
from fxnan.findings import Frame
from fxnan.graph import sites
from fxnan.graph.devices import current_autocast
from fxnan.graph.generators import random_state
from fxnan.graph.program import Program, positional_names
from fxnan.runtime.journal.batches import Origin
from fxnan.runtime.journal.entries import Call, Nested, NotedTensor, Stretch, calls_behind, is_constant, name_of
from fxnan.runtime.journal.inputs import Preparation, Selection
from fxnan.runtime.journal.models import facts_of, is_trained, root_of, variable_for
from fxnan.runtime.journal.rerun import arguments_of, made_by, results_of
from fxnan.runtime.state.finite import FiniteCheck
from fxnan.runtime.state.snapshot import Snapshot, is_state
from fxnan.trace.samples import batch_size

Place = tuple[Any, ...]
SHARDED = "its weights are sharded"
_LARGEST_COPY = 2**27  # bytes


@dataclass
class ModelCall:
    """A capture keeps this call of a model. It refers to the tensors, and copies none."""

    model: Any = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    others: tuple[torch.Tensor, ...] = ()
    """The step also used these parts of the batch, such as the loss's target."""
    random: Mapping[str, Any] = field(default_factory=random_state)
    autocast: Mapping[str, torch.dtype] = field(default_factory=current_autocast)
    snapshots: Sequence[Snapshot] = ()
    gathered: Mapping[int, torch.Tensor] = field(default_factory=dict)
    """Each sharded weight, by id, stands here whole."""
    step: Mapping[str, Any] = field(default_factory=dict)
    models: Sequence[nn.Module] = ()
    optimizers: Sequence[Any] = ()
    """A replay also needs these three, which stand for the whole step."""

    @property
    def module(self) -> nn.Module | None:
        return owner_of(unwrapped(self.model))


class NotedStep:
    def __init__(
        self, roots: Sequence[NotedTensor], stretch: Stretch, also: Sequence[Call] = (), *, from_batches: bool = False
    ) -> None:
        """It has the calls behind the `roots` and, with theirs, those in `also`.

        It starts where data meets the model, or further back for data that is not finite there. `from_batches`
        has it start at the loader or the table throughout.
        """
        self.roots, self._stretch, self._preparation = roots, stretch, Preparation(stretch)
        derived = {call for call in self._calls_for(roots, also) if call.is_derived or call in also}
        operands = (value for call in sorted(derived, key=lambda call: call.time) for value in call.operands)
        met = [value for value in dict.fromkeys(operands) if value.call not in derived]
        data = [value for value in met if not value.is_derived]
        for value in (value for call in derived if call.is_unit and from_batches for value in call.operands):
            self._preparation.note_argument(value)
        self.prepared: set[Call] = set()
        """These calls touch only data, and are run again."""
        for value in data if from_batches else [data[at] for at in FiniteCheck([value.kept for value in data]).read()]:
            if (start := self._preparation.start_of(value, only_batches=from_batches)) is not None:
                self.prepared.update(start[0])
                met = [noted for noted in dict.fromkeys((*met, *start[1])) if noted is not value]
        self.calls = sorted(derived | self.prepared, key=lambda call: call.time)
        self.units = [call for call in self.calls if call.is_unit]
        self.models = [model for call in self.units for model in call.models]
        self._given = {value: self._preparation.tensor_of(value) if value.kept is None else value.kept for value in met}

    def _calls_for(self, roots: Sequence[NotedTensor], also: Sequence[Call]) -> list[Call]:
        """The units that made a tensor without returning it count too."""
        calls = calls_behind([*roots, *(value for call in also for value in call.operands)], self._stretch)
        operands = (operand for call in (*calls, *also) for operand in call.operands)
        strays = [operand.kept for operand in operands if operand.call is None and operand.kept is not None]
        strays = [stray for stray in strays if stray.grad_fn is not None]
        makers = [call for call in self._stretch.calls if call.numbers and any(made_by(call, one) for one in strays)]
        new = [call for call in makers if call not in also]
        return self._calls_for(roots, [*also, *new]) if new else sorted({*calls, *also}, key=lambda call: call.time)

    @cached_property
    def obstacle(self) -> str:
        """Say why the step cannot be run again, if it cannot."""
        if not self.calls:
            return "fxnan did not see its forward pass"
        if any(tensor is None for tensor in self._given.values()):
            return "one of its tensors is gone"
        held = (thing for call in self.calls for thing in (call.target, *call.args, *call.kwargs.values()))
        if any(type(thing) is Ref and thing() is None for thing in held):
            return "its model, or one of its arguments, is gone"
        if any(map(is_split, self.models)):
            return SHARDED
        functions = (call for call in self.units if is_compiled_function(call.function))
        if is_distributed() and not all(map(_is_alone, functions)):
            return "its compiled function may wait for other ranks"
        return ""

    @cached_property
    def doubts(self) -> list[str]:
        """Say why a second run may differ from the first."""
        if any(map(self._preparation.has_changed, self._given)):
            return ["its batch has been overwritten since"]
        if not all(any(made_by(call, stray) for call in self.calls) for stray in self.strays):
            return ["part of it ran where fxnan does not see"]
        return []

    @property
    def strays(self) -> list[torch.Tensor]:
        """These tensors have a gradient, and no noted call returned them."""
        return [tensor for tensor in self._given.values() if tensor is not None and tensor.grad_fn is not None]

    @property
    def is_compiled(self) -> bool:
        has_function = any(is_compiled_function(call.function) for call in self.units)
        return has_function or any(facts_of(model).is_compiled for model in self.models)

    @cached_property
    def root(self) -> nn.Module:
        return root_of(self.models)

    @cached_property
    def sources(self) -> dict[NotedTensor, Origin | Selection | None]:
        """Define the batch, and say where each of its tensors has its rows from. All else is a weight or a constant."""
        given = {value: tensor for value, tensor in self._given.items() if tensor is not None}
        data = {value: tensor for value, tensor in given.items() if not _is_learned(value, tensor, self.units)}
        found = {value: self._preparation.source_of(value) for value in data}
        behind = calls_behind(self.roots, self._stretch) or self.calls  # the others may only have chosen an action
        used = dict.fromkeys(value for call in behind for value in call.operands if value in data)
        unit = next((call for call in (*behind, *self.units) if call in self.units), None)
        first = [value for value in (unit.operands if unit else ()) if value in data]
        size = batch_size([data[noted] for noted in [value for value in used if found[value]] or first or data])
        fitting = (value for value in data if value in first or data[value].shape[:1] == (size,))
        batch = {*(value for value in fitting if not is_constant(value, self._stretch)), *filter(found.get, data)}
        return {value: found[value] for value in data if value in batch}

    @cached_property
    def names(self) -> dict[NotedTensor, str]:
        names: dict[NotedTensor, str] = {}
        for number, (value, source) in enumerate(self.sources.items()):
            name = source.field if isinstance(source, Origin) and not re.fullmatch(r"[\d.]*", source.field) else ""
            name = name or self._variable_for(value) or self._argument_for(value)
            name = name or (f"batch.{source.field}".rstrip(".") if isinstance(source, Origin) else f"input.{number}")
            names[value] = f"{name}.{number}" if name in names.values() else name
        return names

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        return {name: tensor for value, name in self.names.items() if (tensor := self._given[value]) is not None}

    def give(self, batch: Mapping[str, torch.Tensor]) -> None:
        """Have other tensors stand for the inputs. Their rows come from no table of this run."""
        self._given |= {value: batch[name] for value, name in self.names.items()}
        self.sources = dict.fromkeys(self.sources)

    def for_replay(self) -> dict[str, Any]:
        """Give the batch from before its preparation, which may be what the user mends."""
        whole = NotedStep(self.roots, self._stretch, from_batches=True)
        behind = (value for call in calls_behind(self.roots, self._stretch) for value in call.operands)
        loaded = {value.origin.field: value.kept for value in behind if value.origin and value.call is None}
        step = {"trains": any(call.has_gradients for call in self.calls)}
        parts = {"batch": whole.inputs, "loaded": loaded if all(map(torch.is_tensor, loaded.values())) else {}}
        return step | parts | {"was_training": next((call.was_training for call in self.units), None)}

    @cached_property
    def time_first(self) -> set[str]:
        """Name the sequences that go to one of PyTorch's attention or recurrent layers with their batch second."""
        layers = (call for call in self.units if getattr(call.function, "batch_first", True) is False)
        names = (self.names[value] for call in layers for value in call.operands if value in self.names)
        return {name for name in names if self.program.inputs[name].dim() == 3}

    @cached_property
    def places(self) -> dict[str, Place]:
        """Give the place at which each input is first used, by which it is found again in another step."""
        found = dict(_data_by_place(self.calls))
        return {name: found[value] for value, name in self.names.items() if value in found}

    def value_named(self, name: str | None) -> NotedTensor | None:
        return next((value for value, its in self.names.items() if its == name), None)

    def rows_in_source(self, name: str, rows: Sequence[int]) -> Sequence[int] | None:
        return rows if (value := self.value_named(name)) is None else self._preparation.unshuffled(value, rows)

    def first_use_of(self, name: str | None) -> tuple[Frame, ...]:
        """Find the line that first hands an input, or what is prepared from it, to the model's side."""
        value = self.value_named(name)
        uses = (call for call in self.calls if call.is_derived and value in call.operands)
        return next((sites.caller_among(call.positions) for call in uses if not call.is_unit), ())

    def more_of(self, value: NotedTensor) -> Origin | Selection | None:
        """Find where an input has more of its kind, unless it has been changed on its way from there."""
        return value.origin or self._preparation.selection_of(value)

    def _variable_for(self, value: NotedTensor) -> str:
        """Find the value's variable or, failing that, the variable of what it was made from."""
        if (tensor := value.reference()) is not None and (name := variable_for(tensor)):
            return name
        is_plain = value.call is not None and value.call.operands and self._preparation.is_short(value)
        return self._variable_for(value.call.operands[0]) if is_plain and value.call else ""

    def _argument_for(self, value: NotedTensor) -> str:
        for call in self.units:
            named = dict(zip(positional_names(unwrapped(call.function)), call.args, strict=False)) | call.kwargs
            if name := next((name for name, item in named.items() if item is value), ""):
                return name
        return ""

    @cached_property
    def program(self) -> Program:
        return self.as_program(reseeds=True)

    def as_program(self, *, reseeds: bool) -> Program:
        """If it `reseeds`, each call draws the random numbers that it drew at first."""
        calls, roots = self.calls, self.roots
        given = {key: tensor for key, tensor in self._given.items() if tensor is not None}
        constants = {key: tensor if tensor.is_leaf else tensor.detach() for key, tensor in given.items()}
        names, trains = self.names, any(call.has_gradients for call in self.calls)

        def step(root: nn.Module, /, **batch: torch.Tensor) -> Any:
            values = constants | {value: batch[name] for value, name in names.items()}
            results = results_of(calls, values, roots, reseeds=reseeds)
            return results[0] if len(results) == 1 else results

        step.__name__ = type(self.root).__name__ if type(self.root) is not nn.Module else "the step"
        batch = {name: constants[value] for value, name in names.items()}
        return Program(MethodType(step, self.root), (), batch, forward_only=not trains)

    def is_preparation(self, frame: Frame | None) -> bool:
        """Tell whether the line is one that touches only data."""
        return any(frame in sites.caller_among(call.positions)[-1:] for call in self.prepared)

    def leak_of(self, name: str | None) -> tuple[Frame, ...] | None:
        """Find where the script hands an input to the model's side, although it expects NaN there and tests for it."""
        value = self.value_named(name)
        tests = (call for call in self._stretch.calls if name_of(call.function) in ("isnan", "isfinite"))
        if not any(value in call.operands for call in tests):
            return None
        tainted = {value and value.call, *self.prepared} - {None}
        reads = (call for call in self.calls if call.is_derived)
        leaks = (call for call in reads if any(used is value or used.call in tainted for used in call.operands))
        first = next(leaks, None)
        is_masked = any(name_of(call.function) in ("isnan", "isfinite") for call in self._calls_for(self.roots, ()))
        return sites.caller_among(first.positions) if first is not None and is_masked and not first.is_unit else None

    def model_call(self) -> ModelCall:
        """Choose for a capture the first unit that has weights to train and whose arguments are at hand."""
        known = [call for call in self.units if all(self._given.get(value) is not None for value in call.operands)]
        call = next((call for call in known if any(map(is_trained, call.models))), known[0] if known else None)
        used = () if call is None else call.operands
        others = tuple(self.program.inputs[name] for value, name in self.names.items() if value not in used)
        if call is None:
            return ModelCall(others=others, random=next((c.random for c in self.calls if c.random), random_state()))
        args, kwargs = arguments_of(call, self._given.get)
        return ModelCall(call.function, args, kwargs, others, call.random or {}, call.autocast or {})


def copy_of_batch(stretch: Stretch) -> dict[Place, torch.Tensor]:
    """Copy the data that meets the model, so that a later fault can be tried on it."""
    batch: dict[Place, torch.Tensor] = {}
    room = _LARGEST_COPY
    for value, place in _data_by_place(stretch.calls):
        if place not in batch and value.kept is not None and is_state(value.kept) and value.kept.nbytes <= room:
            batch[place], room = value.kept.clone(), room - value.kept.nbytes
    return batch


def _data_by_place(calls: Sequence[Call]) -> Iterator[tuple[NotedTensor, Place]]:
    seen = set[NotedTensor]()
    for call in calls:
        for number, value in enumerate(call.operands if call.is_derived else ()):
            if not (value.is_derived or value.is_weight or value in seen):
                seen.add(value)
                yield value, (*call.positions[:1], number)


def _is_alone(call: Call) -> bool:
    """Tell whether a compiled function is known to run no DDP or FSDP module."""
    owner = owner_of(unwrapped(call.function))
    return owner is not None and not facts_of(owner).replicas


def _is_learned(value: NotedTensor, tensor: torch.Tensor, units: Sequence[Call]) -> bool:
    """An input may want a gradient too, as for a gradient penalty."""
    for call in (call for call in units if is_transform(call.function)):  # its first dict holds the weights
        given = (part for argument in call.args for part in (argument if type(argument) is tuple else [argument]))
        if value in next((part.values.values() for part in given if isinstance(part, Nested)), ()):
            return value.origin is None
    is_argument = tensor.is_leaf and any(value in call.operands for call in units)
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and not is_argument)
