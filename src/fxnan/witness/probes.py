"""Run the model on a few structured inputs: blank ones, and the corners of the ranges."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from fxnan.findings import Witness
from fxnan.graph.program import Program
from fxnan.graph.record import record
from fxnan.graph.run import runs_clean
from fxnan.hazards.faults import Fault
from fxnan.hazards.trace import Tracer
from fxnan.ranges.floats import format_of
from fxnan.ranges.inputs import InputRange
from fxnan.ranges.registry import has_rule

QUICK, THOROUGH = 8, 64
"""How many probes run by default, and with `confirm=True`."""

Fills = dict[str, float]
"""The number with which each changed input is filled."""


@dataclass(frozen=True)
class Evidence:
    """A fault that a real run showed."""

    fault: Fault
    witness: Witness
    vouched: bool
    """Whether the run used only the example and declared ranges."""


def witness_of(program: Program, description: str) -> Witness:
    return Witness(description=description, args=program.args, kwargs=program.kwargs, target=program.target)


def probe(program: Program, inputs: Mapping[str, InputRange], most: int) -> Iterator[Evidence]:
    """Each probe runs plainly first, and is recorded only if it fails, since it may take another path."""
    tensors = program.inputs
    if any(tensor.is_meta for tensor in tensors.values()):
        return
    usable = {n: given for n, given in inputs.items() if tensors[n].layout == torch.strided and tensors[n].numel()}
    for fills in itertools.islice(_distinct(_candidates(usable), usable), most):
        changed = _filled(program, fills)
        if not runs_clean(changed):
            step, tracer = record(changed, has_rule, Tracer)
            words = " and ".join(f"`{name}` is all {_show(n, tensors[name].dtype)}" for name, n in fills.items())
            vouched = all(inputs[name].declared for name in fills)
            yield from (Evidence(fault, witness_of(changed, words), vouched) for fault in tracer.faults(step))


def _filled(program: Program, fills: Fills) -> Program:
    def fill(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in fills:
            return tensor
        number = fills[name] if tensor.is_floating_point() else int(fills[name])
        return torch.full_like(tensor, number, requires_grad=tensor.requires_grad)

    return program.with_inputs(fill)


def _levels(given: InputRange) -> tuple[float, float, float]:
    """Blank, low and high. An integer may be an index, so an undeclared one stays inside the example's values."""
    x, example = given.range, given.example
    if not (given.declared or x.dtype.is_floating_point or example.is_empty):
        x = example
    edge = format_of(x.dtype).largest if x.dtype.itemsize > 1 else float("inf")
    low = x.low if x.low > -edge or example.is_empty else example.low
    high = x.high if x.high < edge or example.is_empty else example.high
    return min(max(0.0, low), high), low, high


def _candidates(inputs: Mapping[str, InputRange]) -> Iterator[Fills]:
    """The most telling first: one input blank, then all at one level, then one at a corner, then every mix."""
    levels = {name: _levels(given) for name, given in inputs.items()}
    by_kind = sorted(levels, key=lambda name: not inputs[name].range.dtype.is_floating_point)
    yield from ({name: levels[name][0]} for name in by_kind[: QUICK // 2])
    yield from ({name: each[level] for name, each in levels.items()} for level in range(3))
    yield from ({name: levels[name][level]} for level in range(3) for name in by_kind)
    for mix in itertools.product(*((None, *dict.fromkeys(each)) for each in levels.values())):
        yield {name: number for name, number in zip(levels, mix, strict=True) if number is not None}


def _distinct(candidates: Iterator[Fills], inputs: Mapping[str, InputRange]) -> Iterator[Fills]:
    seen: list[Fills] = [{}]
    for candidate in itertools.islice(candidates, 16 * THOROUGH):
        fills = {name: number for name, number in candidate.items() if number != inputs[name].example.only}
        if fills not in seen:
            seen.append(fills)
            yield fills


def _show(number: float, dtype: torch.dtype) -> str:
    return str(bool(number)) if dtype == torch.bool else f"{number:g}"
