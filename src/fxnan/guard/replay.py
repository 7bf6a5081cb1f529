"""After a fault, run a call's graph again op by op, to see where the value was born."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from fxnan._torch.autograd import without_autocast
from fxnan._torch.ops import changes_in_place, is_collective, written_tensors
from fxnan._torch.tensors import is_freed
from fxnan.graph.checks import run_past_check
from fxnan.graph.devices import generator_restorers, raise_if_out_of_memory
from fxnan.graph.joint import ORIGINAL
from fxnan.graph.step import Step, ancestors, info
from fxnan.guard.calls import Call
from fxnan.guard.links import Half, Link, Outline
from fxnan.hazards.trace import Tracer


def replay(step: Step, inputs: Mapping[str, Any], *, draws: int = 0) -> Tracer:
    """Runs the nodes whose operands there are, so without incoming gradients only forward. It changes nothing.

    Replays that differ in `draws` get different random numbers. None waits for an accelerator until it is asked.
    """
    tracer = Tracer(waits=False)
    _evaluate(step, list(step.graph.nodes), inputs, tracer, (), draws)
    return tracer


class Inputs:
    """What the calls of a step were given. What was let go is made again, from the calls that it came from."""

    def __init__(self) -> None:
        self._results: dict[tuple[Call, Half], dict[Any, torch.Tensor]] = {}

    def of(self, call: Call) -> dict[str, Any]:
        """By placeholder name. One that cannot be had is left out."""
        needed = dict.fromkeys(self._missing(call.inputs.values()))
        for source, half in (pending := list(needed)):
            new = [each for each in self._missing(source.inputs_of(half).values()) if each not in needed]
            needed.update(dict.fromkeys(new))
            pending += new
        for source, half in sorted(needed, key=lambda each: each[0].readings[each[1]].time):
            self._results[source, half] = self._run(source, half)
        return self._rebuilt(call.inputs)

    def _missing(self, values: Iterable[Any]) -> list[tuple[Call, Half]]:
        sources = ((each.call, each.origin.half) for each in values if isinstance(each, Link))
        return [(call, half) for call, half in sources if (call, half) not in self._results and half in call.readings]

    def _run(self, call: Call, half: Half) -> dict[Any, torch.Tensor]:
        step, keys = call.plan.step, call.readings[half].layout.keys.values()
        assert step is not None
        sinks = {sink.key: sink.node for sink in step.sinks if sink.key in keys}
        needed = set(ancestors(sinks.values()))
        nodes = [node for node in step.graph.nodes if node in needed]
        values = _evaluate(step, nodes, self._rebuilt(call.inputs_of(half)), None, set(sinks.values()), 0)
        return {key: values[node] for key, node in sinks.items() if node in values}

    def _rebuilt(self, given: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, value in given.items():
            if not isinstance(value, Link):
                found[name] = value.rebuilt() if isinstance(value, Outline) else value
            elif (result := self._results.get((value.call, value.origin.half), {}).get(value.origin.key)) is not None:
                found[name] = value.rebuilt(result)
        return found


def _evaluate(
    step: Step,
    nodes: Collection[fx.Node],
    inputs: Mapping[str, Any],
    tracer: Tracer | None,
    wanted: Collection[fx.Node],
    draws: int,
) -> dict[fx.Node, Any]:
    """Each value but the `wanted` is dropped after its last use."""
    values: dict[fx.Node, Any] = {}
    last_use = {operand: node for node in nodes for operand in (node, *node.all_input_nodes)}
    inputs = {name: each for name, each in inputs.items() if not (isinstance(each, torch.Tensor) and is_freed(each))}
    devices = {each.device for each in inputs.values() if isinstance(each, torch.Tensor)}
    with torch.no_grad(), without_autocast(), contextlib.ExitStack() as exits:
        for restore in generator_restorers():
            exits.callback(restore)
        for device in devices | {torch.device("cpu")} if draws else ():
            torch.rand(draws, device=device)
        for node in nodes:
            if node.op == "call_function":
                _run(node, values, tracer)
            elif node.op == "get_attr" or node.meta[ORIGINAL] in inputs:
                values[node] = node.meta["constant"] if node.op == "get_attr" else inputs[node.meta[ORIGINAL]]
                if tracer is not None and node in step.sources and values[node] is not None:  # Inductor's token is None
                    tracer.arrived(node, step.sources[node], values[node])
            elif getattr(info(node).result, "shape", None) == (0,):  # a token, which the compiler makes itself
                values[node] = torch.empty(0)
            for each in (node, *node.all_input_nodes):
                if last_use[each] is node and each not in wanted:
                    values.pop(each, None)
    return values


def _run(node: fx.Node, values: dict[fx.Node, Any], tracer: Tracer | None) -> None:
    """A write would change the user's buffers, and a collective would wait for ranks that are not replaying."""
    op: Any = node.target
    if changes_in_place(op) or is_collective(op) or not all(operand in values for operand in node.all_input_nodes):
        return
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    try:
        result, refusals = run_past_check(
            op, fx.node.map_aggregate(args, _copier(op, args, kwargs)), kwargs, waits=False
        )
    except (RuntimeError, IndexError) as error:  # eager kernels refuse some bad values; what ran still explains them
        raise_if_out_of_memory(error)
        return
    values[node] = result
    if tracer is not None:
        tracer.ran(node, args, kwargs, result)
        if refusals:
            tracer.refused(node, args, refusals)


def _copier(op: Any, args: Any, kwargs: Any) -> Callable[[Any], Any]:
    """Some norms write to their statistics although they claim not to."""
    written = set(map(id, written_tensors(op, args, kwargs)))
    return lambda each: each.clone() if id(each) in written else each
