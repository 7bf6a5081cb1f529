"""`headroom`: measure how close each module would come to the limit of float16.

The forward pass runs in bfloat16. That has float32's range, so nothing overflows, and every value that it holds in
bfloat16 is one that the same run would hold in float16. What the model computes in float32 on purpose stays so.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxnan._torch.interception import paused
from fxnan._torch.modules import uncompiled
from fxnan._torch.ops import DispatchMode, Op, qualified_name, short_name
from fxnan._util.progress import progress
from fxnan.errors import InputError
from fxnan.graph.aliases import tensors_in
from fxnan.graph.program import Program, first_batches, positional_names, program_of
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.run import Run
from fxnan.graph.sites import stack_inside
from fxnan.graph.tensors import dense
from fxnan.ranges.registry import RULES
from fxnan.report.headroom import Headroom, ModulePeak

_WIDE = torch.bfloat16
_MASKED = 1e30  # beyond this lie `finfo(dtype).min` and its kin, which float16 would replace with its own


@paused()
def headroom(model: Callable[..., Any], batches: Iterable[Any], *, autocast: bool = True) -> Headroom:
    """Whether the forward pass of `model` fits in float16, and which modules must stay in float32.

    The model runs in its current mode, and is left as it was.

    Args:
        model: A module, or with autocast any other callable.
        batches: A `DataLoader` or a list, of which the first 8 batches are used. A batch is a tensor, a dict of
            keyword arguments, or a sequence of positional ones; those beyond the arguments of `forward` are dropped.
        autocast: True asks about float16 autocast, and False about `model.half()`.

    Raises:
        InputError: An argument cannot be used, or the model cannot run on a batch in 16 bits.
    """
    if not isinstance(autocast, bool):
        raise InputError(f"autocast must be True or False, not {autocast!r}")
    programs = [program_of(model, _arguments(model, batch)) for batch in first_batches(batches)]
    if not (autocast or isinstance(programs[0].model, nn.Module)):
        raise InputError("autocast=False converts the model's weights, so model must be an nn.Module")
    peaks: dict[str, ModulePeak] = {}
    if any(program.is_meta for program in programs):
        raise InputError("headroom measures real values, and the model or the batch is on the meta device")
    with progress("measuring headroom", len(programs)) as show:
        for number, program in enumerate(programs):
            show(number, f"batch {number}")
            _measure(program, number, autocast, peaks)
    count = f"{len(programs)} batch{'es' * (len(programs) > 1)}"
    return Headroom(
        modules=sorted(peaks.values(), key=lambda row: -row.peak),
        subject=f"{programs[0].title} ({'autocast' if autocast else '.half()'}, {count})",
    )


def _measure(program: Program, number: int, autocast: bool, peaks: dict[str, ModulePeak]) -> None:
    run = Run(program if autocast else program.with_inputs(lambda _, tensor: _narrowed(tensor)))
    try:
        with run.isolated(), torch.no_grad(), _in_16_bits(run.program, autocast), _Peaks(run, peaks):
            run.program.forward()
    except InputError:
        raise
    except Exception as error:
        how = "under autocast" if autocast else "with 16-bit weights"
        raise InputError(f"{program.title} cannot run batch {number} {how}: {type(error).__name__}: {error}") from error


def _arguments(model: Any, batch: Any) -> Any:
    if isinstance(batch, list | tuple):
        return tuple(batch[: len(positional_names(uncompiled(model))) or None])
    return batch if isinstance(batch, Mapping) else (batch,)


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(_WIDE) if tensor.is_floating_point() else tensor


@contextlib.contextmanager
def _in_16_bits(program: Program, autocast: bool) -> Iterator[None]:
    """`Run.isolated` puts the model's own tensors back."""
    model = program.model
    held = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    device = next((tensor.device.type for tensor in (*held, *program.inputs.values())), "cpu")
    for tensor in held:
        if not autocast or tensor.dtype == torch.float16:
            tensor.data = _narrowed(tensor)
    with torch.autocast(device, _WIDE, enabled=autocast):
        yield


class _Peaks(DispatchMode):
    def __init__(self, run: Run, peaks: dict[str, ModulePeak]) -> None:
        super().__init__()
        self._run, self._peaks = run, peaks

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name, module = qualified_name(op), self._run.modules.current
        if name in UNINITIALISED or (name in RULES and RULES[name].moves and name != "aten::copy"):
            return result
        for tensor in tensors_in(result):
            if tensor.dtype in (_WIDE, torch.float16) and tensor.numel():
                peak = _peak(tensor, args)
                if module not in self._peaks or peak > self._peaks[module].peak:
                    stack = self._run.program.caller + stack_inside(Program.forward.__code__)
                    self._peaks[module] = ModulePeak(stack=stack, module=module, peak=peak, op=short_name(op))
        return result


def _peak(result: torch.Tensor, args: Any) -> float:
    """Huge values count only where they grew: a mask is written, and then passed on, as a negative number."""
    values = dense(result).float()
    is_mask, is_infinite = (values < -_MASKED) | values.isnan(), values == math.inf
    if is_infinite.any() and _is_given(math.inf, args):
        is_mask |= is_infinite
    return float(values.masked_fill(is_mask, 0).abs().max())


def _is_given(number: float, args: Any) -> bool:
    written = any(isinstance(arg, float) and arg == number for arg in args)
    return written or any(bool((dense(t) == number).any()) for t in tensors_in(args) if t.is_floating_point())
