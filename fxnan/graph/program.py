"""The user's model, example, batches and loss, checked and named."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fxnan._torch.modules import owner_of, uncompiled
from fxnan.errors import InputError
from fxnan.findings import Frame
from fxnan.graph.generators import drawing_from, random_state
from fxnan.graph.nested import map_tensors, named_tensors
from fxnan.graph.sites import caller


@dataclass(frozen=True)
class Program:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arg_names: tuple[str, ...] = ()
    caller: tuple[Frame, ...] = ()
    loss_fn: Callable[..., Any] | None = None
    target: Any = None
    optimizer: torch.optim.Optimizer | None = None
    update_caller: tuple[Frame, ...] = ()
    """The line that steps the optimizer, if that is not the caller."""
    forward_only: bool = False
    spares_gradients: bool = False
    """The gradient of a large weight need not be computed if it is sure to be finite."""
    most_elements: int | None = None
    """A recorded run ends with an error at an op that would make a larger tensor."""
    takes_other_branches: bool = False
    """Each `torch.cond` takes the branch that its predicate rules out, so only the graph of such a run is of use."""
    around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """The context in which the model is called."""
    loose_weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The step also trains these, which are no parameters of the model."""
    state: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Values that the weights of these names have for the length of a run."""
    patcher: Any = None
    """This `Patcher` applies source edits to the step, if it takes more than new code for functions."""
    seed: int | None = None
    """Of the random numbers in a run. None draws them from where the caller's generators stand."""
    as_cuda: bool = False
    """Its tensors are not on CUDA, and it runs as if they were."""

    @property
    def device(self) -> torch.device:
        """Where most of its work is done."""
        devices = (each.device for each in (*self.inputs.values(), *self.weights.values()))
        return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))

    @property
    def owner(self) -> nn.Module | None:
        return owner_of(self.model)

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        return {**dict(() if self.owner is None else self.owner.named_parameters()), **self.loose_weights}

    @property
    def is_meta(self) -> bool:
        """Whether the step has shapes but no values."""
        weights = self.weights.values()
        return any(tensor.is_meta for tensor in self.inputs.values()) or (
            bool(weights) and all(w.is_meta for w in weights)
        )

    @property
    def title(self) -> str:
        return _title(self.model)

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        """Every tensor of the example, under the name that `ranges` uses."""
        named = dict(zip(self.arg_names, self.args, strict=True)) | self.kwargs | {self.target_name: self.target}
        return named_tensors(named)

    @property
    def target_name(self) -> str:
        return "loss_fn.target" if "target" in (*self.arg_names, *self.kwargs) else "target"

    def with_inputs(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> "Program":
        args = tuple(map_tensors(change, arg, name) for name, arg in zip(self.arg_names, self.args, strict=True))
        target = map_tensors(change, self.target, self.target_name)
        return replace(self, args=args, kwargs=map_tensors(change, self.kwargs), target=target)

    def forward(self) -> Any:
        with self.around():
            output = self.model(*self.args, **self.kwargs)
        if self.loss_fn is None:
            return output
        return self.loss_fn(output) if self.target is None else self.loss_fn(output, self.target)


def program_of(model: Any, example: Any, loss_fn: Any = None, target: Any = None, optimizer: Any = None) -> Program:
    """Check what the user gave `analyze`, and name its tensors after the arguments of `forward`."""
    if isinstance(model, type):
        raise InputError(f"model is the class {model.__name__}; pass an instance, {model.__name__}(...)")
    if not callable(model):
        raise InputError(f"model must be an nn.Module or another callable, not {type(model).__name__}")
    if isinstance(loss_fn, type):
        raise InputError(f"loss_fn is the class {loss_fn.__name__}; pass an instance, {loss_fn.__name__}()")
    if loss_fn is not None and not callable(loss_fn):
        raise InputError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
    if target is not None and loss_fn is None:
        raise InputError("target was given without a loss_fn to pass it to")
    if optimizer is not None:
        _check_optimizer(optimizer)
    model = uncompiled(model)
    _check_initialised(model)

    args, kwargs = _split(example)
    _check_fit(model, args, kwargs)
    program = Program(model, args, kwargs, argument_names(model, args), caller(), loss_fn, target, optimizer)
    for name, tensor in program.inputs.items():
        if not tensor.is_meta and tensor.layout == torch.strided and (count := int(tensor.isnan().sum())):
            raise InputError(
                f"the example's `{name}` is already NaN in {count} of {tensor.numel()} elements; "
                "the fault is in the code that made this batch"
            )
    return program


def _check_optimizer(optimizer: Any) -> None:
    if isinstance(optimizer, type):
        raise InputError(f"optimizer is the class {optimizer.__name__}; pass {optimizer.__name__}(model.parameters())")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if needs_closure(optimizer):
        raise InputError(f"{type(optimizer).__name__} runs the model itself through a closure, which is not analysed")


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _split(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), dict(example)
    if type(example) is tuple:
        return example, {}
    if named_tensors(example):
        return (example,), {}
    raise InputError(
        "example_input must be a tensor, a tuple of positional arguments or a dict of keyword arguments, "
        f"not {type(example).__name__}"
    )


def _title(model: Any) -> str:
    return str(getattr(model, "__name__", type(model).__name__))


def _check_initialised(model: Any) -> None:
    if isinstance(model, nn.Module):
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                raise InputError(f"`{name}` is not initialised yet; run the model once before analysing it")


def _signature(model: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):  # a built-in, such as torch.log
        return None


def positional_names(model: Any) -> list[str]:
    signature = _signature(model)
    parameters = signature.parameters.values() if signature is not None else ()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _check_fit(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (signature := _signature(model)) is not None:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            hint = "a dict is passed as keyword arguments, and (batch,) as one argument"
            raise InputError(
                f"example_input does not fit {_title(model)}({', '.join(signature.parameters)}): {error}; "
                + (hint if kwargs else "a tuple is passed as positional arguments")
            ) from None


def argument_names(model: Any, args: tuple[Any, ...]) -> tuple[str, ...]:
    names = positional_names(model)
    return (*names[: len(args)], *(f"args.{i}" for i in range(len(args) - len(names))))


MOST_BATCHES = 8


def first_batches(batches: Any) -> list[Any]:
    """Shuffling draws random numbers, so the generators are put back."""
    is_one = isinstance(batches, torch.Tensor | Mapping | str) or type(batches) is tuple
    if is_one or not isinstance(batches, Iterable):
        raise InputError(
            f"batches must be a DataLoader or a list of batches, not {type(batches).__name__}; write [batch] for one"
        )
    own = [each for each in [getattr(batches, "generator", None)] if isinstance(each, torch.Generator)]
    with drawing_from(random_state()), drawing_from(random_state(*own)):
        taken = list(itertools.islice(batches, MOST_BATCHES))
    if not taken:
        raise InputError("batches is empty")
    return taken


def tensors_by_name(batch: Any, program: Program) -> dict[str, torch.Tensor]:
    """A batch holds the arguments by name, or in order with the target last, or is itself the first argument."""
    names = [*program.arg_names, *program.kwargs, program.target_name]
    readings = [named_tensors(batch, names[0]), named_tensors(batch)]
    if isinstance(batch, list | tuple):
        readings.append(named_tensors(dict(zip(names, batch, strict=False))))
    inputs = program.inputs
    best = max(({name: t for name, t in reading.items() if name in inputs} for reading in readings), key=len)
    if not best:
        found = ", ".join(named_tensors(batch, "batch")) or f"no tensor, only a {type(batch).__name__}"
        raise InputError(f"a batch holds {found}, which matches none of the example's tensors: {', '.join(inputs)}")
    return best
