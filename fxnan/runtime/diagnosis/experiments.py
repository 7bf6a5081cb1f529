"""Run a failed step again with one thing changed. Each gives True if it still fails, and None if it cannot tell."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxnan._torch.autograd import leaves_behind, without_autocast
from fxnan._torch.distributed import is_distributed
from fxnan._torch.ops import tree_map
from fxnan.graph.generators import drawing_from, random_state
from fxnan.graph.nested import named_tensors
from fxnan.graph.run import NARROW
from fxnan.graph.tensors import peaks_of
from fxnan.runtime.diagnosis.trial import Trial


def fails_without(trial: Trial, rows: Sequence[int], size: int) -> bool | None:
    """The rows become copies of another, so that every shape stays."""
    other = next((row for row in range(size) if row not in rows), None)
    if trial.program is None or other is None or not trial.again.fails:
        return None
    chosen = [other if row in rows else row for row in range(size)]

    def replaced(name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_batch = tensor.shape[:1] == (size,) and tensor.layout is torch.strided
        return tensor.detach()[chosen].requires_grad_(tensor.requires_grad) if is_batch else tensor

    with trial.conditions():
        program = trial.program.with_inputs(replaced)
    return trial.run(program).fails


def fails_on_earlier_batch(trial: Trial) -> bool | None:
    """The weights are today's."""
    with trial.conditions():
        program = trial.earlier()
    return None if program is None else trial.run(program).fails


def fails_in_float32(trial: Trial) -> bool | None:
    if trial.program is None or not trial.again.fails or trial.noted.strays:
        return None
    return _fails_with_weights(trial, lambda weight: weight.float() if weight.dtype in NARROW else None, around=_Wide)


def fails_with_smaller_weights(trial: Trial, factor: float) -> bool | None:
    return _fails_with_weights(trial, lambda weight: weight / factor if weight.is_floating_point() else None)


def _fails_with_weights(trial: Trial, change: Callable[[torch.Tensor], Any], **changes: Any) -> bool | None:
    if (program := trial.program) is None:
        return None
    with trial.conditions():
        weights = {} if program.owner is None else dict(program.owner.named_parameters())
        state = {name: new for name, weight in weights.items() if (new := change(weight.detach())) is not None}
    return trial.run(replace(program, state=state, **changes)).fails


class _Wide(TorchFunctionMode):
    """Every function gets float32 where it was given a narrower float, as a tensor or as a dtype."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("half", "bfloat16"):
            return args[0].float()
        is_kept = name in ("__get__", "__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        kept = args[:1] if is_kept else ()
        rest, kwargs = tree_map(_widened, (args[len(kept) :], kwargs or {}))
        with without_autocast():
            return function(*kept, *rest, **kwargs)


def _widened(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return argument.float() if argument.dtype in NARROW else argument
    return torch.float32 if isinstance(argument, torch.dtype) and argument in NARROW else argument


def fails_compiled(trial: Trial, *, reseeds: bool = True) -> bool | None:
    """No mode may be active, or nothing would run compiled. So it puts back only buffers and random numbers."""
    if trial.program is None or is_distributed():
        return None
    trains = not trial.program.forward_only
    with trial.conditions(compiles=True), drawing_from(random_state()), torch.set_grad_enabled(trains):
        program = trial.noted.as_program(reseeds=reseeds)
        program = program.with_inputs(lambda _, weight: weight.detach().clone().requires_grad_(weight.requires_grad))
        try:
            results = list(named_tensors(program.forward()).values())
            if losses := [tensor for tensor in results if tensor.requires_grad and tensor.numel() == 1]:
                results += torch.autograd.grad(losses, leaves_behind(losses), allow_unused=True)
        except Exception:  # the user's code need not be fit to run twice
            return None
        return not all(map(math.isfinite, peaks_of(results))) if results else None
