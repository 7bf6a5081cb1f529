"""Run the model on a few structured inputs: blank ones, and the corners of the ranges."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from fxnan.findings import Witness
from fxnan.graph.program import Program
from fxnan.graph.record import record
from fxnan.graph.run import runs_clean
from fxnan.graph.step import Step
from fxnan.hazards.faults import Fault
from fxnan.hazards.trace import Tracer
from fxnan.ranges.floats import format_of
from fxnan.ranges.inputs import InputRange
from fxnan.ranges.promises import Extreme
from fxnan.ranges.registry import has_rule

QUICK, THOROUGH = 8, 64
"""How many probes run by default, and with `confirm=True`."""

EXAMPLE = "the example"

Fills = dict[str, Extreme]
"""What each changed input becomes."""


@dataclass(frozen=True)
class Evidence:
    """A fault that a real run showed, or came close to."""

    fault: Fault
    witness: Witness
    vouched: bool
    """Whether the run used only the example and declared ranges."""


def evidence_in(step: Step, tracer: Tracer, program: Program, words: str, *, vouched: bool) -> list[Evidence]:
    witness = Witness(description=words, args=program.args, kwargs=program.kwargs, target=program.target)
    return [Evidence(fault, witness, vouched) for fault in (*tracer.faults(step), *tracer.close_calls)]


def probe(program: Program, inputs: Mapping[str, InputRange], most: int, *, measure: bool) -> Iterator[Evidence]:
    """Each probe runs plainly first, and is recorded only if it fails, since it may take another path.

    To `measure` how close float16 comes to its limit, those inside declared ranges are always recorded.
    """
    tensors = program.inputs
    usable = {n: given for n, given in inputs.items() if tensors[n].layout == torch.strided and tensors[n].numel()}
    for fills in itertools.islice(_distinct(_candidates(usable, tensors), tensors), most):
        changed = _filled(program, fills)
        vouched = all(inputs[name].declared for name in fills)
        if (measure and vouched) or not runs_clean(changed):
            words = " and ".join(f"`{name}` is {how}" for name, (how, _) in fills.items())
            yield from evidence_in(*record(changed, has_rule, Tracer), changed, words, vouched=vouched)


def _filled(program: Program, fills: Fills) -> Program:
    def fill(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return fills[name][1].detach().requires_grad_(tensor.requires_grad) if name in fills else tensor

    return program.with_inputs(fill)


def _ends(given: InputRange) -> tuple[float, float]:
    """An integer may be an index, so an undeclared one stays inside the example's values."""
    x, example = given.range, given.example
    if not (given.declared or x.dtype.is_floating_point or example.is_empty):
        x = example
    edge = format_of(x.dtype).largest if x.dtype.itemsize > 1 else float("inf")
    low = x.low if x.low > -edge or example.is_empty else example.low
    high = x.high if x.high < edge or example.is_empty else example.high
    return low, high


def _levels(given: InputRange, tensor: torch.Tensor) -> tuple[Extreme, ...]:
    """Blank, low and high."""
    if given.promise is not None:
        return given.promise.extremes
    low, high = _ends(given)
    numbers = [n if tensor.is_floating_point() else int(n) for n in (min(max(0.0, low), high), low, high)]
    shown = [str(bool(n)) if tensor.dtype == torch.bool else f"{n:g}" for n in numbers]
    return tuple((f"all {text}", torch.full_like(tensor, n)) for text, n in zip(shown, numbers, strict=True))


def _scattered(given: InputRange, tensor: torch.Tensor, generator: torch.Generator) -> Extreme:
    """Equal elements cancel under weights of both signs, so sums and products grow larger on this."""
    low, high = _ends(given)
    is_high = (torch.rand(tensor.shape, generator=generator, device="cpu") < 0.5).to(tensor.device)
    return f"a random mix of {low:g} and {high:g}", torch.full_like(tensor, low).masked_fill(is_high, high)


def _candidates(inputs: Mapping[str, InputRange], tensors: Mapping[str, torch.Tensor]) -> Iterator[Fills]:
    """The most telling first: one input blank, then all at one level, then one at a corner, then every mix."""
    levels = {name: _levels(given, tensors[name]) for name, given in inputs.items()}
    by_kind = sorted(levels, key=lambda name: not tensors[name].is_floating_point())
    yield from ({name: levels[name][0]} for name in by_kind[: QUICK // 2])
    yield from ({name: each[level] for name, each in levels.items()} for level in range(3))
    generator = torch.Generator().manual_seed(0)
    free = [n for n, given in inputs.items() if given.declared and not given.promise and tensors[n].is_floating_point()]
    yield {name: _scattered(inputs[name], tensors[name], generator) for name in free}
    yield from ({name: levels[name][level]} for level in range(3) for name in by_kind)
    for mix in itertools.product(*((None, *dict(each).items()) for each in levels.values())):
        yield {name: level for name, level in zip(levels, mix, strict=True) if level is not None}


def _distinct(candidates: Iterator[Fills], tensors: Mapping[str, torch.Tensor]) -> Iterator[Fills]:
    seen: list[dict[str, str]] = [{}]
    for candidate in itertools.islice(candidates, 16 * THOROUGH):
        fills = {name: fill for name, fill in candidate.items() if not torch.equal(fill[1], tensors[name])}
        if (words := {name: how for name, (how, _) in fills.items()}) not in seen:
            seen.append(words)
            yield fills
