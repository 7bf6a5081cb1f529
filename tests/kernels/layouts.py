"""The shapes for which Inductor makes each kind of kernel, and the proof that a flag's kernel is of that kind."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch


def writing_flags(launches):
    return [launch for launch in launches if _flag_counts(launch)]


def _flag_counts(launch):
    return [
        tensor.numel() for name, tensor in launch.tensors.items() if "out_ptr" in name and tensor.dtype == torch.uint8
    ]


def has_tail(launch, axis):
    size, block = launch.sizes[f"{axis}numel"], launch.sizes[f"{axis.upper()}BLOCK"]
    return launch.has_masked and size % block != 0


def has_a_flag_for_each_element(launches, shape):
    return any(launch.has_masked and math.prod(shape) in _flag_counts(launch) for launch in writing_flags(launches))


def _along_rows(launches, shape, prefix):
    kernels = (launch for launch in writing_flags(launches) if launch.name.startswith(prefix))
    return [launch for launch in kernels if (launch.sizes["xnumel"], launch.sizes["r0_numel"]) == shape]


def holds_a_row_in_one_block(launches, shape):
    return any(
        launch.has_masked and "r0_mask" in launch.source for launch in _along_rows(launches, shape, "triton_per")
    )


def loops_over_a_row(launches, shape):
    kernels = _along_rows(launches, shape, "triton_red")
    return any(launch.sizes["R0_BLOCK"] < shape[1] and has_tail(launch, "r0_") for launch in kernels)


def splits_a_row(launches, shape):
    """One kernel reduces pieces that overhang the row, and a later one makes the flag from its results."""
    ends = {launch.sizes.get("r0_numel") for launch in writing_flags(launches)}
    pieces = (launch.sizes for launch in launches if "max2" in launch.source and launch.has_masked)
    return any(1 < sizes["xnumel"] in ends and sizes["xnumel"] * sizes["r0_numel"] > shape[0] for sizes in pieces)


def takes_its_sizes_as_arguments(launches, shape):
    kernels = _along_rows(launches, shape, "triton_")
    return any(not re.search(r"(x|r0_)numel = \d", launch.source) for launch in kernels)


@dataclass(frozen=True)
class Layout:
    shapes: list[tuple[int, ...]]
    """With several, one dynamic graph serves them all."""
    is_shown_by: Callable


LAYOUTS = {
    "elements": Layout([(5, 7)], has_a_flag_for_each_element),
    "rows": Layout([(17, 70)], holds_a_row_in_one_block),
    "long_rows": Layout([(3, 4500)], loops_over_a_row),
    "split": Layout([(20_011,)], splits_a_row),
    "dynamic": Layout([(5, 70), (2, 3), (7, 131)], takes_its_sizes_as_arguments),
}
