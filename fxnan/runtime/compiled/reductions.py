"""Build the nodes that turn a value of a compiled graph into flags, in the forms that Inductor fuses best."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import fx

from fxnan._torch.provenance import call_before, example_of, is_surely_positive, size_hint
from fxnan.ranges.floats import compute_dtype, format_of

aten = torch.ops.aten
_convert = torch.ops.prims.convert_element_type.default
Test = Literal["any", "NaN", "inf", "+inf", "-inf", "domain"]
"""With "domain", the value is a flag already."""
_SHORTEST_ROW = 64  # elements for one byte of flags, which bounds their memory and what the host has to fetch
_SMALL = 1024  # up to so many elements, each is a row, and no reduction is needed


def whole_flags(x: fx.Node, tests: Sequence[Test]) -> list[fx.Node]:
    """Give one bool for each test, which suits the CPU."""
    call, x, limit = _start(x)
    highest = lowest = x = _widened(call, x)
    # A maximum is a quicker reduction than `any` and passes NaN on, but an empty tensor has none.
    if len(tests) > 1 and all(is_surely_positive(size) for size in example_of(x).shape):
        highest, lowest = call(aten.amax.default, x), call(aten.amin.default, x)
    return [call(aten.any.default, _failing(call, test, highest, lowest, limit)) for test in tests]


def gathered(flags: Sequence[fx.Node]) -> fx.Node:
    call = call_before(flags[0].graph.output_node(), example_of(flags[0]))
    views = [call(aten.view.default, flag, [1]) for flag in flags]
    return views[0] if len(views) == 1 else call(aten.cat.default, views)


def row_flags(x: fx.Node, tests: Sequence[Test]) -> fx.Node:
    """Give a byte for each row of an accelerator's value, with a bit for each test. The host finishes the reduction.

    A reduction to one number takes two kernels of its own. One along the rows joins the kernel that makes them.
    """
    call, x, limit = _start(x)
    if example_of(x).itemsize == 1:  # no reduction reads float8
        x = _widened(call, x)
    highest = lowest = x
    if dims := _row_dims(example_of(x)):
        # Inductor may store the operand of a split reduction, so only an output, which is stored anyway, is one itself.
        highest = call(aten.amax.default, x if "-inf" in tests else call(aten.abs.default, x), dims)
        lowest = call(aten.amin.default, x, dims) if "-inf" in tests else highest
    highest, lowest = _widened(call, highest), _widened(call, lowest)
    bits = [call(_convert, _failing(call, test, highest, lowest, limit), torch.uint8) for test in tests]
    byte = functools.reduce(lambda high, bit: call(aten.add.Tensor, bit, high, alpha=2), reversed(bits))
    return call(aten.reshape.default, byte, [-1])


def _row_dims(example: torch.Tensor) -> list[int]:
    """Choose the innermost in memory. One that may be empty has no maximum."""
    sizes = list(map(size_hint, example.shape))
    dims: list[int] = []
    if all(isinstance(size, int) for size in example.shape) and math.prod(sizes) <= _SMALL:
        return []
    for dim in sorted(range(example.dim()), key=lambda dim: (size_hint(example.stride(dim)), -dim)):
        if math.prod(sizes[chosen] for chosen in dims) < _SHORTEST_ROW and is_surely_positive(example.shape[dim]):
            dims.append(dim)
    return sorted(dims)


def _start(x: fx.Node) -> tuple[Callable[..., fx.Node], fx.Node, float]:
    """Give a way to add nodes right behind the value, where they fuse, with the value's real form and its limit.

    A fused kernel holds a narrow value in float32, so the limit is the least that rounds to inf when it is stored.
    """
    place = x.next
    while place.op == "placeholder":
        place = place.next
    call = call_before(place, example_of(x))
    if example_of(x).is_complex():
        x = call(aten.view_as_real.default, x)
    if not _is_narrow(x):
        return call, x, math.inf
    limits = format_of(example_of(x).dtype)
    return call, x, limits.largest + math.ldexp(limits.ulp, math.frexp(limits.largest)[1] - 2)


def _is_narrow(x: fx.Node) -> bool:
    return bool((dtype := example_of(x).dtype).is_floating_point and dtype != compute_dtype(dtype))


def _widened(call: Callable[..., fx.Node], x: fx.Node) -> fx.Node:
    return call(_convert, x, torch.float32) if _is_narrow(x) else x


def _failing(call: Callable[..., fx.Node], test: Test, highest: fx.Node, lowest: fx.Node, limit: float) -> fx.Node:
    match test:
        case "domain":
            return highest
        case "any":
            return call(aten.logical_not.default, call(aten.lt.Scalar, call(aten.abs.default, highest), limit))
        case "NaN":
            return call(aten.isnan.default, highest)
        case "-inf":
            return call(aten.le.Scalar, lowest, -limit)
    return call(aten.ge.Scalar, highest, limit)
