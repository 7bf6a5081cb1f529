"""Turn what the journal has noted into a `Program`, which analysis and experiments can run like any other."""

import re
from collections.abc import Sequence
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import nn

from fxnan._torch.distributed import is_distributed, is_sharded
from fxnan._torch.modules import unwrapped
from fxnan.findings import Frame
from fxnan.graph import sites
from fxnan.graph.nested import map_tensors
from fxnan.graph.program import Program, positional_names
from fxnan.runtime.batches import Origin
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.finite import FiniteCheck
from fxnan.runtime.journal.entries import Call, Nested, NotedTensor, Stretch, calls_behind, name_of
from fxnan.runtime.journal.inputs import Preparation, Selection
from fxnan.runtime.journal.models import facts_of, holder_of, variable_for
from fxnan.runtime.journal.rerun import made_by, results_of
from fxnan.trace.samples import batch_size


class NotedStep:
    def __init__(
        self, roots: Sequence[NotedTensor], stretch: Stretch, also: Sequence[Call] = (), *, from_batches: bool = False
    ) -> None:
        """It has the calls behind the `roots` and, with theirs, those in `also`.

        It starts where data meets the model, or further back for data that is not finite there. `from_batches`
        has it start at the loader or the table throughout.
        """
        self._roots, self._stretch, self._preparation = roots, stretch, Preparation(stretch)
        derived = {call for call in self._calls_for(roots, also) if call.is_derived or call in also}
        operands = (each for call in sorted(derived, key=lambda call: call.time) for each in call.operands)
        met = [each for each in dict.fromkeys(operands) if each.call not in derived]
        data = [each for each in met if not each.is_derived]
        self.prepared: set[Call] = set()
        """The calls that touch only data, and are run again."""
        for value in data if from_batches else [data[at] for at in FiniteCheck([each.kept for each in data]).read()]:
            if (start := self._preparation.start_of(value, only_batches=from_batches)) is not None:
                self.prepared.update(start[0])
                met = [each for each in dict.fromkeys((*met, *start[1])) if each is not value]
        self.calls = sorted(derived | self.prepared, key=lambda call: call.time)
        self.units = [call for call in self.calls if call.is_unit]
        self.modules = [call.function for call in self.units if isinstance(call.function, nn.Module)]
        self._given = {each: self._preparation.tensor_of(each) if each.kept is None else each.kept for each in met}

    def _calls_for(self, roots: Sequence[NotedTensor], also: Sequence[Call]) -> list[Call]:
        """With the units that made a tensor without returning it."""
        calls = calls_behind([*roots, *(each for call in also for each in call.operands)], self._stretch)
        strays = [each.kept for call in (*calls, *also) for each in call.operands if each.call is None]
        makers = [
            call for call in self._stretch.calls if any(made_by(call, each) for each in strays if each is not None)
        ]
        new = [call for call in makers if call not in also]
        return self._calls_for(roots, [*also, *new]) if new else sorted({*calls, *also}, key=lambda call: call.time)

    @cached_property
    def obstacle(self) -> str:
        """Why it cannot be run again, or ""."""
        if not self.calls:
            return "fxnan did not see its forward pass"
        if any(each is None for each in self._given.values()):
            return "one of its tensors is gone"
        if any(map(is_sharded, (each for module in self.modules for each in module.modules()))):
            return "its weights are sharded"
        if is_distributed() and any(map(_is_compiled_function, self.units)):
            return "its compiled function may wait for other ranks"
        return ""

    @cached_property
    def doubts(self) -> list[str]:
        """Why a second run may differ from the first."""
        doubts = ["its batch has been overwritten since"] * any(map(self._preparation.has_changed, self._given))
        strays = (each for each in self._given.values() if each is not None and each.grad_fn is not None)
        is_lost = not all(any(made_by(call, each) for call in self.units) for each in strays)
        return doubts + ["part of it ran where fxnan does not see"] * is_lost

    @property
    def has_strays(self) -> bool:
        return any(each is not None and each.grad_fn is not None for each in self._given.values())

    @property
    def is_compiled(self) -> bool:
        return any(map(_is_compiled_function, self.units)) or any(facts_of(each).is_compiled for each in self.modules)

    @cached_property
    def holder(self) -> nn.Module:
        owners = (
            getattr(getattr(call.function, "_torchdynamo_orig_callable", None), "__self__", None) for call in self.units
        )
        return holder_of([*self.modules, *(each for each in owners if isinstance(each, nn.Module))])

    @cached_property
    def sources(self) -> dict[NotedTensor, Origin | Selection | None]:
        """Of each value that is part of the batch. Any other is a weight or a constant."""
        data = {
            key: each
            for key, each in self._given.items()
            if each is not None and not _is_learned(key, each, self.units)
        }
        found = {value: self._preparation.source_of(value) for value in data}
        first = [each for call in self.units[:1] for each in call.operands if each in data]
        size = batch_size([data[each] for each in [each for each in data if found[each]] or first or data])
        fitting = (value for value in data if value in first or data[value].shape[:1] == (size,))
        batch = {*(each for each in fitting if not _is_constant(each, self._stretch)), *filter(found.get, data)}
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

    def more_of(self, value: NotedTensor) -> Origin | Selection | None:
        """Where an input has more of its kind, unless it has been changed on its way from there."""
        return value.origin or self._preparation.selection_of(value)

    def _variable_for(self, value: NotedTensor) -> str:
        """Its own or, failing that, that of what it was made from."""
        if (tensor := value.reference()) is not None and (name := variable_for(tensor)):
            return name
        is_plain = value.call is not None and value.call.operands and self._preparation.is_short(value)
        return self._variable_for(value.call.operands[0]) if is_plain and value.call else ""

    def _argument_for(self, value: NotedTensor) -> str:
        for call in self.units:
            named = dict(zip(positional_names(unwrapped(call.function)), call.args, strict=False)) | call.kwargs
            if name := next((name for name, each in named.items() if each is value), ""):
                return name
        return ""

    @cached_property
    def program(self) -> Program:
        return self.as_program(reseeds=True)

    def as_program(self, *, reseeds: bool) -> Program:
        """If it `reseeds`, each call draws the random numbers that it drew at first."""
        calls, roots = self.calls, self._roots
        given = {key: each for key, each in self._given.items() if each is not None}
        constants = {key: each if each.is_leaf else each.detach() for key, each in given.items()}
        names, trains = self.names, any(call.has_gradients for call in self.calls)

        def step(holder: nn.Module, /, **batch: torch.Tensor) -> Any:
            values = constants | {value: batch[name] for value, name in names.items()}
            results = results_of(calls, values, roots, reseeds=reseeds)
            return results[0] if len(results) == 1 else results

        step.__name__ = type(self.holder).__name__ if type(self.holder) is not nn.Module else "the step"
        batch = {name: constants[value] for value, name in names.items()}
        return Program(MethodType(step, self.holder), (), batch, forward_only=not trains)

    def is_preparation(self, frame: Frame | None) -> bool:
        """Whether the line is one that touches only data."""
        return any(frame in sites.caller_among(call.positions)[-1:] for call in self.prepared)

    def leak_of(self, name: str | None) -> tuple[Frame, ...] | None:
        """If the script tests this input for NaN, and so expects some: where it hands the input to the model's side."""
        value = next((value for value, its in self.names.items() if its == name), None)
        tests = (call for call in self._stretch.calls if name_of(call.function) in ("isnan", "isfinite"))
        if not any(value in call.operands for call in tests):
            return None
        tainted = {each.call for each in [value] if each} | self.prepared
        reads = (call for call in self.calls if call.is_derived)
        first = next(
            (call for call in reads if any(each is value or each.call in tainted - {None} for each in call.operands)),
            None,
        )
        is_masked = any(name_of(call.function) in ("isnan", "isfinite") for call in self._calls_for(self._roots, ()))
        return sites.caller_among(first.positions) if first is not None and is_masked and not first.is_unit else None

    def model_call(self) -> ModelCall | None:
        """For a capture: the first unit that has weights to train and whose arguments are at hand."""
        known = (call for call in self.units if all(each.kept is not None for each in call.operands))
        calls = sorted(known, key=lambda call: isinstance(call.function, nn.Module) and not _is_trained(call.function))
        if not calls:
            return None
        call = calls[0]
        args, kwargs = _kept(call.args), {key: _kept(each) for key, each in call.kwargs.items()}
        others = tuple(each.kept for each in self.sources if each not in call.operands and each.kept is not None)
        return ModelCall(call.function, args, kwargs, others, call.random or {}, call.autocast or {})


def _kept(argument: Any) -> Any:
    if isinstance(argument, Nested):
        return map_tensors(lambda _, tensor: tensor, argument.template)
    if type(argument) in (tuple, list):
        return type(argument)(map(_kept, argument))
    return argument.kept if isinstance(argument, NotedTensor) else argument


def _is_trained(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _is_compiled_function(call: Call) -> bool:
    return not isinstance(call.function, nn.Module) and hasattr(call.function, "_torchdynamo_orig_callable")


def _is_learned(value: NotedTensor, tensor: torch.Tensor, units: Sequence[Call]) -> bool:
    """An input may want a gradient too, as for a gradient penalty."""
    is_argument = tensor.is_leaf and any(value in call.operands for call in units)
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and not is_argument)


def _is_constant(value: NotedTensor, stretch: Stretch) -> bool:
    """Whether it was made from nothing but numbers, as a causal mask is."""
    calls = calls_behind([value], stretch)
    return (
        bool(calls) and all(each.call for call in calls for each in call.operands) and not any(c.random for c in calls)
    )
