"""After a fault, run a call's graph again op by op, to see where the value was born."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from fxnan._torch.autograd import without_autocast
from fxnan._torch.ops import changes_in_place, is_collective
from fxnan._torch.tensors import is_freed
from fxnan.graph.checks import run_past_check
from fxnan.graph.devices import raise_if_out_of_memory
from fxnan.graph.execute import MISSING, execute, on_copies
from fxnan.graph.generators import drawing_from, random_state
from fxnan.graph.joint import ORIGINAL
from fxnan.graph.step import Step, info
from fxnan.graph.walks import cone_of
from fxnan.runtime.compiled.calls import GraphCall
from fxnan.runtime.compiled.links import Half, Outline, ResultLink
from fxnan.trace.tracer import Tracer


def replay(step: Step, inputs: Mapping[str, Any], *, draws: int = 0) -> Tracer:
    """Run the nodes whose operands there are, so without incoming gradients only forward. It changes nothing.

    Replays that differ in `draws` get different random numbers. None waits for an accelerator until it is asked.
    """
    tracer = Tracer(waits=False)
    _evaluate(step, inputs, tracer, (), draws)
    return tracer


class Inputs:
    """Gives what the calls of a step were given. What was let go is made again, from the calls that it came from."""

    def __init__(self) -> None:
        self._results: dict[tuple[GraphCall, Half], dict[Any, torch.Tensor]] = {}

    def of(self, call: GraphCall) -> dict[str, Any]:
        """Give them by placeholder name. One that cannot be had is left out."""
        needed = dict.fromkeys(self._missing(call.inputs.values()))
        for source, half in (pending := list(needed)):
            new = [each for each in self._missing(source.inputs_of(half).values()) if each not in needed]
            needed.update(dict.fromkeys(new))
            pending += new
        for source, half in sorted(needed, key=lambda each: each[0].readings[each[1]].time):
            self._results[source, half] = self._run(source, half)
        return self._rebuilt(call.inputs)

    def _missing(self, values: Iterable[Any]) -> list[tuple[GraphCall, Half]]:
        sources = ((each.call, each.origin.half) for each in values if isinstance(each, ResultLink))
        return [(call, half) for call, half in sources if (call, half) not in self._results and half in call.readings]

    def _run(self, call: GraphCall, half: Half) -> dict[Any, torch.Tensor]:
        step, keys = call.plan.step, call.readings[half].layout.keys.values()
        assert step is not None
        sinks = {sink.key: sink.node for sink in step.sinks if sink.key in keys}
        values = _evaluate(step, self._rebuilt(call.inputs_of(half)), None, set(sinks.values()), 0)
        return {key: values[node] for key, node in sinks.items() if node in values}

    def _rebuilt(self, given: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, value in given.items():
            if not isinstance(value, ResultLink):
                found[name] = value.rebuilt() if isinstance(value, Outline) else value
            elif (result := self._results.get((value.call, value.origin.half), {}).get(value.origin.key)) is not None:
                found[name] = value.rebuilt(result)
        return found


def _evaluate(
    step: Step, inputs: Mapping[str, Any], tracer: Tracer | None, wanted: Collection[fx.Node], draws: int
) -> dict[fx.Node, Any]:
    """Run the whole step, unless only some nodes are `wanted`."""
    nodes, given = cone_of(wanted) if wanted else list(step.graph.nodes), {}
    for node in (node for node in nodes if node.op != "call_function"):
        value = node.meta.get("constant", inputs.get(node.meta[ORIGINAL], MISSING))
        if value is not MISSING and not (isinstance(value, torch.Tensor) and is_freed(value)):
            given[node] = value
        elif getattr(info(node).result, "shape", None) == (0,):  # a token, which the compiler makes itself
            given[node] = torch.empty(0)
    devices = {each.device for each in given.values() if isinstance(each, torch.Tensor)}
    with torch.no_grad(), without_autocast(), drawing_from(random_state()):
        for device in devices | {torch.device("cpu")} if draws else ():
            torch.rand(draws, device=device)
        for node, value in given.items():
            if tracer is not None and node in step.sources and value is not None:  # Inductor's token is None
                tracer.arrived(node, step.sources[node], value)
        return execute(nodes, given, wanted, partial(_run, tracer))


def _run(tracer: Tracer | None, node: fx.Node, args: Any, kwargs: Any) -> Any:
    """A write would change the user's buffers, and a collective would wait for ranks that are not replaying."""
    op: Any = node.target
    if changes_in_place(op) or is_collective(op):
        return MISSING
    try:
        result, refusals = run_past_check(op, *on_copies(op, args, kwargs)[:2], waits=False)
    except (RuntimeError, IndexError) as error:  # eager kernels refuse some bad values; what ran still explains them
        raise_if_out_of_memory(error)
        return MISSING
    if tracer is not None:
        tracer.ran(node, args, kwargs, result)
        if refusals:
            tracer.refused(node, args, refusals)
    return result
