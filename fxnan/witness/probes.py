"""Run the model on a few structured inputs: blank ones, the corners of the ranges, and a batch with padding."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import fx

from fxnan.graph.program import Program
from fxnan.graph.run import runs_clean
from fxnan.graph.step import Step, info
from fxnan.graph.walks import ancestors, breadth_first
from fxnan.ranges.inputs import InputRange
from fxnan.ranges.promises import Extreme
from fxnan.witness.evidence import Evidence, observe
from fxnan.witness.space import Point, Space, Variable, is_vouched, random_like

QUICK = 8
"""How many probes run by default."""
_MOST_MIXES = 1024

Fills = dict[Variable, Extreme]
"""What each changed input becomes."""


def probe(space: Space, *, measure: bool) -> Iterator[Evidence]:
    """Each probe runs plainly first, and is recorded only if it fails.

    To `measure` how close float16 comes to its limit, those inside declared ranges are always recorded.
    """
    for point, words in itertools.islice(corners(list(space.inputs.values())), QUICK):
        program, vouched = space.program_at(point), is_vouched(point)
        if (measure and vouched) or not runs_clean(program):
            yield from observe(program, words, vouched=vouched)


def survives_extremes(space: Space, step: Step) -> bool:
    """For a step in which no op can leave its domain: whether the few probes pass that can overflow it.

    Norm layers amplify most on blank data. Masks and targets stay, since blank ones could silence the gradient.
    """
    inputs = list(space.inputs.values())
    weights = [node for node, each in step.sources.items() if each.role == "weight"]
    copies = breadth_first(weights, lambda node: (each for each in node.users if len(each.all_input_nodes) == 1))
    layers = (user for node in copies for user in node.users if user.op != "output")
    fed = _inputs_behind(step, (each for each in layers if info(each).phase == "forward"))
    data = [each for each in inputs if each.name in fed and not _is_mask(each)]
    ends = ({each: each.levels[level] for each in _declared_floats(inputs)} for level in (1, 2))
    candidates = [{each: each.levels[0] for each in data}, *ends, _scattered(inputs)]
    return all(runs_clean(space.program_at(point)) for point, _ in _distinct(candidates))


def _is_mask(variable: Variable) -> bool:
    given = variable.given
    return given is not None and (given.range.low, given.range.high) == (0, 1) and given.example.tiny >= 1


def corners(inputs: Sequence[Variable]) -> Iterator[tuple[Point, str]]:
    """Each distinct mix of blank, low and high inputs, with its description."""
    return _distinct(itertools.islice(_candidates(inputs), _MOST_MIXES))


def _distinct(candidates: Iterable[Fills]) -> Iterator[tuple[Point, str]]:
    seen = {""}
    for candidate in candidates:
        fills = {each: fill for each, fill in candidate.items() if not torch.equal(fill[1], each.start)}
        parts = [f"`{each.name}` is {how}" for each, (how, _) in fills.items()]
        if (key := "".join(sorted(parts))) not in seen:
            seen.add(key)
            yield {each: value for each, (_, value) in fills.items()}, " and ".join(parts)


def _declared_floats(inputs: Sequence[Variable]) -> list[Variable]:
    return [
        each for each in inputs if each.given and each.given.declared and not each.given.promise and each.is_continuous
    ]


def _scattered(inputs: Sequence[Variable]) -> Fills:
    """Equal elements cancel under weights of both signs, so sums and products grow larger on this."""
    fills, generator = Fills(), torch.Generator().manual_seed(0)
    for each in _declared_floats(inputs):
        (low, high), is_high = each.ends, random_like(each.start, generator) < 0.5
        mix = torch.full_like(each.start, low).masked_fill(is_high, high)
        fills[each] = f"a random mix of {low:g} and {high:g}", mix
    return fills


def _candidates(inputs: Sequence[Variable]) -> Iterator[Fills]:
    """The most telling first: one input blank, then all at one level, then one at a corner, then every mix."""
    by_kind = sorted(inputs, key=lambda each: not each.start.is_floating_point())
    yield from ({each: each.levels[0]} for each in by_kind[: QUICK // 2])
    yield from ({each: each.levels[level] for each in inputs} for level in range(3))
    yield _scattered(inputs)
    yield from ({each: each.levels[level]} for level in range(3) for each in by_kind)
    for mix in itertools.product(*((None, *dict(each.levels).items()) for each in inputs)):
        yield {each: level for each, level in zip(inputs, mix, strict=True) if level is not None}


def padded(program: Program, step: Step, inputs: Mapping[str, InputRange]) -> tuple[Program, str] | None:
    """The example with the end of each uniform mask flipped, if Python looked at one; and that in words.

    The ranges of the masks stay as they are, so the analysis of this path covers every pattern of padding.
    """
    changes = {}
    for name in _inputs_behind(step, (node for node, _ in step.reads)):
        given, tensor = inputs[name], program.inputs[name]
        fill = given.example.only
        if fill in (0, 1) and (given.range.low, given.range.high) == (0, 1) and tensor.layout == torch.strided:
            flipped = tensor.detach().clone(memory_format=torch.contiguous_format)
            flipped.view(-1)[-1] = 1 - fill
            changes[name] = flipped.requires_grad_(tensor.requires_grad)
    if not changes:
        return None
    words = " and ".join(f"`{name}` has its last element flipped" for name in changes)
    return program.with_inputs(lambda name, tensor: changes.get(name, tensor)), words


def _inputs_behind(step: Step, nodes: Iterable[fx.Node]) -> list[str]:
    behind = set(ancestors(nodes))
    return [source.name for node, source in step.sources.items() if source.role == "input" and node in behind]
