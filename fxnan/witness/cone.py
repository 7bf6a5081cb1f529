"""Compute a few nodes of a recorded step again, as a differentiable function of its inputs and weights.

This runs only the ops that lead to those nodes and none of the user's code, and it sees through `no_grad` and into
the backward pass. It stays on the recorded path, so what it finds is a candidate and never a proof.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxnan._torch import ops
from fxnan.graph.aliases import found_in, tensors_in
from fxnan.graph.checks import Refusal
from fxnan.graph.execute import execute, run_recorded
from fxnan.graph.raw import raw_kernel
from fxnan.graph.step import Source, Step
from fxnan.graph.walks import ancestors, cone_of, descendants
from fxnan.witness.space import Point, Space, Variable

ConeFunction = Callable[[Point], list[Any]]
"""It gives the outputs of a cone, from the values of its moving variables."""


class Keeper:
    """An observer that keeps what has to stay as it was for the path to hold: random draws, and what decided a size."""

    waits = True

    def __init__(self) -> None:
        self.kept: dict[fx.Node, Any] = {}

    def arrived(self, node: fx.Node, source: Source, tensor: torch.Tensor) -> None:
        pass

    def refused(self, node: fx.Node, args: Any, refusals: Sequence[Refusal]) -> None:
        pass

    def ran(self, node: fx.Node, args: Any, kwargs: Any, result: Any) -> None:
        if node.target is raw_kernel:
            self.kept[node] = _copied(result)
        if not isinstance(node.target, ops.Op):
            return
        results, selectors = list(tensors_in(result)), ops.sized_by(node.target, args)
        is_discrete = bool(results) and not any(each.is_floating_point() or each.is_complex() for each in results)
        is_draw = ops.is_random(node.target) and (is_discrete or len(results) == 1)
        if is_draw or (is_discrete and (selectors or node.target.namespace != "aten")):
            self.kept[node] = _copied(result)
        elif selectors:
            operands = zip(found_in(fx.Node, node.args), tensors_in(args), strict=False)
            self.kept |= {each: mask.clone() for each, mask in operands if any(mask is s for s in selectors)}


def _copied(result: Any) -> Any:
    return result.detach().clone() if isinstance(result, torch.Tensor) else [_copied(each) for each in result]


class Cone:
    """The part of a step that leads to `outputs`."""

    def __init__(self, step: Step, kept: Mapping[fx.Node, Any], outputs: Sequence[fx.Node], space: Space) -> None:
        self._outputs, self._kept, self._sources = outputs, kept, step.sources
        self._nodes = cone_of(outputs, stops=kept)
        needed = set(self._nodes)
        tables = {"input": space.inputs, "weight": space.weights}
        sources = ((node, step.sources[node]) for node in ancestors(outputs) if node in step.sources and node in needed)
        self._variables = {
            node: tables[source.role][source.name]
            for node, source in sources
            if source.name in tables.get(source.role, ()) and node not in kept
        }

    @property
    def variables(self) -> list[Variable]:
        """Those on which the outputs depend, the nearest first."""
        return list(dict.fromkeys(self._variables.values()))

    def around(self, point: Point, moving: Collection[Variable]) -> ConeFunction:
        """Compute once whatever does not depend on the `moving` variables."""
        starts = [node for node, variable in self._variables.items() if variable in moving]
        live = descendants(starts, among=set(self._nodes) - self._kept.keys())
        needed = {each for node in live for each in node.all_input_nodes} | set(self._outputs)
        leaves = {node: source.tensor for node, source in self._sources.items() if source.tensor is not None}
        given = {node: tensor.detach() for node, tensor in leaves.items()} | dict(self._kept)
        given |= {node: point.get(variable, variable.start) for node, variable in self._variables.items()}
        with torch.no_grad():
            fixed = execute([node for node in self._nodes if node not in live], given, needed - live, run_recorded)
        places = {node: variable for node, variable in self._variables.items() if node in live}
        nodes = [node for node in self._nodes if node in live]

        def outputs_at(point: Point) -> list[Any]:
            moved = {node: point[variable] for node, variable in places.items()}
            values = execute(nodes, fixed | moved, self._outputs, run_recorded)
            return [values[node] for node in self._outputs]

        return outputs_at
