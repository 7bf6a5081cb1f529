"""The device for which a step is analysed, and what a report says about it."""

from dataclasses import replace
from typing import Any

import torch

from fxnan._torch.cuda_autocast import is_inside_idle_cuda_autocast
from fxnan.errors import InputError
from fxnan.graph.autocast import current_autocast
from fxnan.graph.cuda import allows_tf32
from fxnan.graph.program import Program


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
