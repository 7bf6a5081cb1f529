"""Run a step as CUDA would, on tensors that lie elsewhere, and say in a report what that assumes."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxnan._torch.cuda_autocast import cuda_autocast, cuda_autocast_allowed, is_inside_idle_cuda_autocast
from fxnan._torch.ops import DispatchMode, Op, changes_in_place, qualified_name, tree_map_only
from fxnan.errors import InputError
from fxnan.graph.aliases import tensors_in
from fxnan.graph.devices import current_autocast
from fxnan.graph.program import Program

_PRODUCTS = {f"aten::{name}" for name in ("mm", "bmm", "addmm", "baddbmm", "addbmm")}
_CONVOLUTIONS = {"aten::convolution", "aten::_convolution", "aten::convolution_backward"}
_NARROW_ON_CUDA = re.compile("pool|upsample|_pad|grid_sampler|conv|rrelu")
"""The families in which CUDA has 16-bit kernels that the CPU lacks."""
_HALVES = (torch.float16, torch.bfloat16)


def allows_tf32() -> tuple[bool, bool]:
    """In matrix products and in convolutions, by PyTorch's flags as they stand."""
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision == "tf32", backends.cudnn.conv.fp32_precision == "tf32"


def may_use_tf32(op: Any, operands: Iterable[Any], *, as_cuda: bool = False) -> bool:
    if (name := qualified_name(op)) not in _PRODUCTS and name not in _CONVOLUTIONS:
        return False
    is_single = any(each.dtype == torch.float32 and (as_cuda or each.is_cuda) for each in tensors_in(list(operands)))
    return is_single and allows_tf32()[name in _CONVOLUTIONS]


@contextlib.contextmanager
def as_on_cuda(home: torch.device) -> Iterator[None]:
    """The caller's autocast, for whichever device, becomes CUDA's. `home` is where the tensors really are."""
    with cuda_autocast(next(iter(current_autocast().values()), None)), _Home(home), _WideWhereMissing():
        yield


@contextlib.contextmanager
def built_as_for_cuda() -> Iterator[None]:
    """For code that makes a model for CUDA on a machine that has none. The model stays on the CPU."""
    with cuda_autocast_allowed(), _Home(torch.device("cpu")):
        yield


class _Home(TorchFunctionMode):
    """What the code sends to CUDA by name goes to where the other tensors are."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0].to(self._device)
        if _is_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": self._device}
        if function is torch.Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            args = args[0], self._device, *args[2:]
        return function(*args, **kwargs)


def _is_cuda(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class _WideWhereMissing(DispatchMode):
    """Such a kernel on CUDA computes in float32 too, and rounds its result."""

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return op(*args, **kwargs or {})
        except RuntimeError as error:
            dtype = next((each.dtype for each in tensors_in(args) if each.dtype in _HALVES), None)
            is_missing = "not implemented for" in str(error) and _NARROW_ON_CUDA.search(qualified_name(op))
            if dtype is None or not is_missing or changes_in_place(op):
                raise
        return _converted(op(*_converted(args, dtype, torch.float32), **kwargs or {}), torch.float32, dtype)


def _converted(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, values)


def for_device(program: Program, device: Any) -> Program:
    """Check the `device` that the user gave `analyze`."""
    if device is None:
        return program
    kind = str(device).strip().lower().partition(":")[0] if isinstance(device, str | torch.device) else None
    own = "cpu" if program.device.type == "meta" else program.device.type
    if kind not in ("cuda", own):
        raise InputError(f'device must be "cuda" or the one that the model is on, which is "{own}", not {device!r}')
    return replace(program, as_cuda=kind != own)


def autocast_of(program: Program) -> dict[str, torch.dtype]:
    """The caller's. Without a GPU, `torch.autocast("cuda")` has turned itself off, and the CPU's carries its dtype."""
    return {"cpu": torch.get_autocast_dtype("cuda")} if _has_idle_autocast(program) else current_autocast()


def _has_idle_autocast(program: Program) -> bool:
    is_narrow = torch.get_autocast_dtype("cuda").itemsize == 2
    return program.as_cuda and is_narrow and not current_autocast() and is_inside_idle_cuda_autocast()


def about_device(program: Program) -> list[str]:
    """For a report's assumptions."""
    if not (program.as_cuda or program.device.type == "cuda"):
        return []
    dtypes = [each for key, each in autocast_of(program).items() if program.as_cuda or key == "cuda"]
    autocast = (
        f"under CUDA's {str(dtypes[0]).removeprefix('torch.')} autocast" if dtypes else "with no autocast around it"
    )
    products, convolutions = ("on" if each else "off" for each in allows_tf32())
    lines = [
        f"the step runs on CUDA, {autocast}",
        f"TF32, which rounds float32 factors to 10 bits, is {products} in matrix products and {convolutions} in "
        "convolutions, as the flags in torch.backends stand now",
    ]
    if _has_idle_autocast(program):
        lines[0] += ' (without a GPU, a torch.autocast("cuda") cannot say whether it is enabled)'
    if program.as_cuda:
        lines.append(f"code that asks for a tensor's device takes the same path on CUDA as on {program.device.type}")
    return lines
