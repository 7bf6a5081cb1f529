"""The descents for one suspect: toward which operand, over which tensors, and from where."""

import contextlib
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import fx

from fxnan._torch.autograd import without_autocast
from fxnan.graph.devices import raise_if_out_of_memory
from fxnan.graph.generators import drawing_from, random_state, seed_everything
from fxnan.graph.program import Program
from fxnan.graph.record import record
from fxnan.graph.step import NodeNames, Step, info
from fxnan.graph.walks import ancestors
from fxnan.hazards.faults import Fault, distinct_faults
from fxnan.ranges.registry import has_rule
from fxnan.witness.cone import Cone, Keeper
from fxnan.witness.descent import Aim, Descent
from fxnan.witness.goals import Goal, goals_for
from fxnan.witness.patterns import in_turns, mixed_pattern, weight_patterns
from fxnan.witness.space import Point, Space, Variable, random_like

_AIMS: tuple[Aim, ...] = ("nearest", "all", "any")
_MOST_FAULTS, _MOST_LAYERS = 3, 4
_MOST_ELEMENTS = 2**23
"""Of the weights that move at once. A descent holds about eight copies of them."""
_INPUT_ROUNDS, _WEIGHT_ROUNDS, _STEPS_PER_PATTERN = 9, 36, 48


class Recording:
    """A seeded recording of one path, made when a descent first needs it."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def _recorded(self) -> tuple[Step, Keeper]:
        return record(replace(self.program, optimizer=None), has_rule, Keeper)

    @cached_property
    def _nodes(self) -> dict[object, fx.Node]:
        return {name: node for node, name in NodeNames(self._recorded[0].graph).of.items()}

    def twins(self, faults: Sequence[Fault]) -> Iterator[Fault]:
        """The faults, which come from other recordings, at the nodes of this one."""
        names = {graph: NodeNames(graph) for graph in {fault.node.graph for fault in faults}}
        for fault in faults:
            if (node := self._nodes.get(names[fault.node.graph].of[fault.node])) is not None:
                yield replace(fault, node=node)

    def cone(self, goal: Goal, space: Space) -> Cone:
        step, keeper = self._recorded
        return Cone(step, keeper.kept, goal.nodes, space)

    def weights_before(self, faults: Sequence[Fault], space: Space) -> list[Variable]:
        """The nearest first."""
        nodes = ancestors(info(fault.node).forward or fault.node for fault in faults)
        sources = filter(None, map(self._recorded[0].sources.get, nodes))
        names = dict.fromkeys(source.name for source in sources if source.role == "weight")
        return [space.weights[name] for name in names if name in space.weights]


class Guide:
    """Both of its streams give a point that is worth a real run, or None after other work."""

    def __init__(self, faults: Sequence[Fault], recording: Recording, space: Space, seed: int) -> None:
        self._given, self._recording, self._space, self._seed = faults, recording, space, seed
        self._base = space.point_of(recording.program)
        self._chance, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)

    @cached_property
    def _faults(self) -> list[Fault]:
        return list(self._recording.twins(_varied(self._given)))

    @cached_property
    def _targets(self) -> list[tuple[Goal, Cone]]:
        goals = in_turns(*(goals_for(fault.node, fault.kind) for fault in self._faults))
        distinct = {(goal.nodes, goal.distance): goal for goal in goals}
        return [(goal, self._recording.cone(goal, self._space)) for goal in distinct.values()]

    def over_inputs(self) -> Iterator[Point | None]:
        for count in range(_INPUT_ROUNDS):
            for goal, cone in self._targets_in(count):
                yield from self._descend(goal, cone, _free_inputs(cone), count)

    def over_weights(self) -> Iterator[Point | None]:
        layers = _layers(self._recording.weights_before(self._faults, self._space))
        patterns = (self._base | point for layer in layers[:_MOST_LAYERS] for point in weight_patterns(layer))
        descents = self._weight_descents()
        for pattern in patterns:  # a pattern costs a real run, which is as much as many steps of a descent
            yield from itertools.islice(descents, _STEPS_PER_PATTERN)
            yield pattern
        yield from descents

    def _weight_descents(self) -> Iterator[Point | None]:
        for count in range(_WEIGHT_ROUNDS):
            for goal, cone in self._targets_in(count):
                if layers := _layers([each for each in cone.variables if each.is_weight]):
                    one = layers[count // 2 % min(len(layers), _MOST_LAYERS)]
                    if count % 2 == 0:
                        yield from self._descend(goal, cone, one, count // 2)
                    moving = [each for layer in layers for each in layer] if count % 2 else one
                    yield from self._descend(goal, cone, _affordable(moving) + _free_inputs(cone), count // 2)

    def _targets_in(self, count: int) -> list[tuple[Goal, Cone]]:
        """The first goal is the likeliest, so it has a turn in every round, and the others share one."""
        first, rest = self._targets[:1], self._targets[1:]
        return first + ([rest[count % len(rest)]] if rest else [])

    def _descend(self, goal: Goal, cone: Cone, moving: Sequence[Variable], count: int) -> Iterator[Point | None]:
        if not moving:
            return
        start = self._base | (self._restart(moving) if count >= 2 else {})

        def candidates() -> Iterator[Point | None]:
            descent = Descent(cone.around(start, moving), goal, start, moving, _AIMS[count % len(_AIMS)])
            yield from descent.candidates(self._generator)

        stream = candidates()
        while True:
            try:
                with self._as_recorded():
                    candidate = next(stream)
            except (StopIteration, RuntimeError, IndexError) as error:  # no gradient, or a start off the path
                raise_if_out_of_memory(error)
                yield None
                return
            yield candidate

    @contextlib.contextmanager
    def _as_recorded(self) -> Iterator[None]:
        """The graph holds its own casts, and a few of its kernels draw random numbers."""
        with drawing_from(random_state()), without_autocast(), torch.autograd.set_detect_anomaly(False):
            seed_everything(self._seed)
            yield

    def _restart(self, moving: Sequence[Variable]) -> Point:
        """Gradients cannot move labels and masks, nor leave a plateau, so later descents start elsewhere."""
        inputs = [each for each in self._space.inputs.values() if not each.start.is_complex()]
        match self._chance.choice(("pattern", "pattern", "noise", "example")):
            case "pattern":
                return {each: v for each, v in mixed_pattern(inputs, self._chance).items() if each.admits(v)}
            case "noise":
                return {each: self._noisy(each) for each in moving}
        return {}

    def _noisy(self, variable: Variable) -> torch.Tensor:
        low, high = (-1.0, 1.0) if variable.is_weight else variable.ends
        part = random_like(variable.start, self._generator)
        return variable.clipped((1 - part) * low + part * high)


def _varied(faults: Sequence[Fault]) -> list[Fault]:
    """One for each expression and kind; then the last block's, where values are largest."""
    chosen = distinct_faults(faults)
    alike = [fault for fault in faults if fault.kind is chosen[0].kind]
    return list({fault.node: fault for fault in (*chosen[:_MOST_FAULTS], alike[-1])}.values())


def _free_inputs(cone: Cone) -> list[Variable]:
    return [each for each in cone.variables if each.is_continuous and not each.is_weight]


def _layers(weights: Sequence[Variable]) -> list[list[Variable]]:
    layers: dict[str, list[Variable]] = {}
    for each in weights:
        layers.setdefault(each.name.rpartition(".")[0], []).append(each)
    return list(filter(None, map(_affordable, layers.values())))


def _affordable(weights: Sequence[Variable]) -> list[Variable]:
    chosen, room = [], _MOST_ELEMENTS
    for each in weights:
        if each.start.numel() <= room:
            chosen.append(each)
            room -= each.start.numel()
    return chosen
