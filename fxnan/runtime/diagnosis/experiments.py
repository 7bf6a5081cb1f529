"""Run a failed step again with one thing changed. Each gives True if it still fails, and None if it cannot tell."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxnan._torch.autograd import Storage, leaves_behind, packs_saved_tensors, storage_of, version_of, without_autocast
from fxnan._torch.distributed import is_distributed
from fxnan._torch.ops import Op, outside_modes, qualified_name, tree_map
from fxnan.graph.devices import current_autocast, under_autocast
from fxnan.graph.generators import drawing_from, random_state
from fxnan.graph.later import Later
from fxnan.graph.nested import named_tensors
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.run import NARROW, outputs_of
from fxnan.graph.tensors import peaks_of
from fxnan.graph.undo import launch_plainly
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.step import NotedStep
from fxnan.runtime.state.finite import FiniteCheck
from fxnan.runtime.state.snapshot import is_plain

_GIVEN_BACK = 2**23 + 1  # floats


def fails_without(trial: Trial, rows: Sequence[int], size: int) -> bool | None:
    """The rows become copies of another, so that every shape stays. A loss over pairs may need them to differ."""
    other = next((row for row in range(size) if row not in rows), None)
    if trial.program is None or other is None or not trial.again.fails:
        return None
    chosen = [other if row in rows else row for row in range(size)]

    def replaced(name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_batch = tensor.shape[:1] == (size,) and tensor.layout is torch.strided
        return tensor.detach()[chosen].requires_grad_(tensor.requires_grad) if is_batch else tensor

    def from_earlier(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if (old := trial.earlier_inputs.get(name)) is None or old.shape != tensor.shape or tensor.shape[:1] != (size,):
            return tensor
        return tensor.detach().index_copy(0, index.to(old.device), old[list(rows)]).requires_grad_(tensor.requires_grad)

    fails, index = None, torch.tensor(list(rows), device="cpu")
    for change in (replaced, from_earlier) if trial.earlier_inputs else (replaced,):
        with trial.conditions():
            program = trial.program.with_inputs(change)
        if not (fails := trial.run(program).fails):
            break
    return fails


def fails_on_earlier_batch(trial: Trial) -> bool | None:
    """The weights are today's."""
    if trial.program is None or not trial.inputs or trial.earlier_inputs.keys() != trial.inputs.keys():
        return None
    return trial.run(trial.program.with_inputs(lambda name, _: trial.earlier_inputs[name])).fails


def fails_in_float32(trial: Trial) -> bool | None:
    """A run that fails first in a narrow float, as inside a kernel of its own, was not really in float32."""
    if trial.program is None or not trial.again.fails or trial.noted.strays:
        return None
    checks: list[FiniteCheck] = []

    def launch(op: Op, args: Any, kwargs: Any) -> Any:
        result = launch_plainly(op, args, kwargs)
        if getattr(result, "dtype", None) in NARROW and not op.is_view and qualified_name(op) not in UNINITIALISED:
            with outside_modes():
                checks.append(FiniteCheck([result, *args]))
        return result

    fails = trial.run(replace(trial.program, around=_in_float32), launch).fails
    return None if fails and any(check.read().keys() == {0} for check in checks) else fails


def fails_in_bfloat16(trial: Trial) -> bool | None:
    return None if trial.program is None else trial.run(replace(trial.program, around=_InBfloat16)).fails


def fails_with_weights(trial: Trial, state: Mapping[str, torch.Tensor]) -> bool | None:
    return None if trial.program is None else trial.run(replace(trial.program, state=state)).fails


def targets_out_of_range(trial: Trial) -> tuple[str, float] | None:
    """Find a loss that takes probabilities as its target and does not check them, with a target that is none."""
    if trial.program is None:
        return None
    targets = _SoftTargets()
    trial.run(replace(trial.program, around=lambda: targets, forward_only=True))
    extremes = ((name, later.read()) for name, later in targets.seen)
    return next(
        ((name, high if high > 1 else low) for name, (low, high) in extremes if low < -0.01 or high > 1.01), None
    )


def differs_from_the_first_run(trial: Trial) -> bool:
    """Compare what is finite and still alive of the first run with a second one. Most of it must agree."""
    calls = set(trial.noted.calls)
    alive = ((value, value.reference()) for value in trial.journal.stretch.results if value.call in calls)
    firsts = {value: old for value, old in alive if old is not None and is_plain(old) and not version_of(old)}
    roots = {value: old for value, old in firsts.items() if trial.journal.scaler is None or old.dim()}
    program = NotedStep(list(roots), trial.journal.stretch, trial.noted.calls).program
    with trial.conditions():
        seconds = (outputs_of(program) if roots and not trial.noted.is_compiled else None) or {}
    for old, new in zip(roots.values(), seconds.values(), strict=False):
        old, is_finite = old.detach(), old.isfinite()
        if old.shape == new.shape and is_finite.any():
            slack = 100 * torch.finfo(old.dtype).eps ** 0.75
            if old.isclose(new.to(old), slack, slack / 100)[is_finite].float().mean() < 1 / 2:
                return True
    return False


class _SoftTargets(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, Later]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        target = args[1] if name in ("binary_cross_entropy_with_logits", "cross_entropy") and len(args) > 1 else None
        if target is not None and target.is_floating_point() and target.numel() and not target.requires_grad:
            self.seen.append((name, Later(torch.stack(target.aminmax()))))
        return function(*args, **kwargs)


class _InBfloat16(TorchFunctionMode):
    """Every function gets bfloat16 where it was given float16, or where autocast would choose that."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) == "half":
            return args[0].bfloat16()
        kept = args[:1] if _keeps_its_first(name) else ()
        rest, kwargs = tree_map(self._swapped, (args[len(kept) :], kwargs or {}))
        with under_autocast(dict.fromkeys(current_autocast(), torch.bfloat16)):
            return function(*kept, *rest, **kwargs)

    @staticmethod
    def _swapped(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor) and argument.dtype is torch.float16:
            return argument.bfloat16()
        return torch.bfloat16 if argument is torch.float16 else argument


def _keeps_its_first(name: str) -> bool:
    return name in ("__get__", "__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))


def fails_with_smaller_weights(trial: Trial, factor: float) -> bool | None:
    if (program := trial.program) is None or program.owner is None:
        return None
    with trial.conditions():
        weights = program.owner.named_parameters()
        state = {name: weight.detach() / factor for name, weight in weights if weight.is_floating_point()}
    return fails_with_weights(trial, state)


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
        kept = args[:1] if _keeps_its_first(name) else ()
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
