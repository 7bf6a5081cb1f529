"""Run a failed step again with one thing changed. Each gives True if it still fails, and None if it cannot tell."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxnan._torch.autograd import Storage, leaves_behind, packs_saved_tensors, storage_of, without_autocast
from fxnan._torch.distributed import is_distributed
from fxnan._torch.ops import tree_map
from fxnan.graph.generators import drawing_from, random_state
from fxnan.graph.nested import named_tensors
from fxnan.graph.run import NARROW
from fxnan.graph.tensors import peaks_of
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.state.snapshot import is_plain

_GIVEN_BACK = 2**23 + 1  # floats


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
    if trial.program is None or not trial.inputs or trial.earlier_inputs.keys() != trial.inputs.keys():
        return None
    return trial.run(trial.program.with_inputs(lambda name, _: trial.earlier_inputs[name])).fails


def fails_in_float32(trial: Trial) -> bool | None:
    if trial.program is None or not trial.again.fails or trial.noted.strays:
        return None
    return trial.run(replace(trial.program, around=_in_float32)).fails


def fails_with_smaller_weights(trial: Trial, factor: float) -> bool | None:
    if (program := trial.program) is None or program.owner is None:
        return None
    with trial.conditions():
        weights = program.owner.named_parameters()
        state = {name: weight.detach() / factor for name, weight in weights if weight.is_floating_point()}
    return trial.run(replace(program, state=state)).fails


@contextlib.contextmanager
def _in_float32() -> Iterator[None]:
    with _Wide() as wide, contextlib.ExitStack() as hooks:
        if not packs_saved_tensors():
            hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(wide.pack, wide.unpack))
        yield


class _Wide(TorchFunctionMode):
    """Every function gets float32 where it was given a narrower float, as a tensor or as a dtype.

    A weight is widened for each use, and again for backward, so that no wide copy of the model is ever held.
    """

    def __init__(self) -> None:
        super().__init__()
        self._weights: dict[Storage, torch.Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("half", "bfloat16"):
            return args[0].float()
        is_kept = name in ("__get__", "__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        kept = args[:1] if is_kept else ()
        rest, kwargs = tree_map(self._widened, (args[len(kept) :], kwargs or {}))
        with without_autocast():
            return function(*kept, *rest, **kwargs)

    def _widened(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor) or argument.dtype not in NARROW:
            return torch.float32 if isinstance(argument, torch.dtype) and argument in NARROW else argument
        if not (isinstance(argument, torch.nn.Parameter) and is_plain(argument)):
            return argument.float()
        self._weights[storage_of(wide := _wide_copy(argument))] = argument
        if wide.requires_grad:  # a gradient that is finite must stay so in the weight's own dtype
            wide.register_hook(lambda gradient: gradient * 0)
        return wide

    def pack(self, saved: torch.Tensor) -> Any:
        weight = self._weights.get(storage_of(saved)) if is_plain(saved) else None
        return saved.detach() if weight is None else (weight, saved.shape, saved.stride(), saved.storage_offset())

    @staticmethod
    def unpack(packed: Any) -> torch.Tensor:
        wide: torch.Tensor = _wide_copy(packed[0].detach()).as_strided(*packed[1:]) if type(packed) is tuple else packed
        return wide


def _wide_copy(weight: torch.Tensor) -> torch.Tensor:
    """C's allocator gives a block back at once only if it is large. The part that is never touched takes no memory."""
    if not weight.is_cpu or weight.numel() < _GIVEN_BACK // 64:
        return weight.float()
    block = torch.empty(max(weight.numel(), _GIVEN_BACK), dtype=torch.float32, device="cpu")
    return block.resize_(weight.shape).copy_(weight)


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
