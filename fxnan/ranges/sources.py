"""What is assumed about the tensors that a recorded step reads, and the analysis of the step under it."""

import math
from collections.abc import Mapping

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import parameter_names, qualified_name, short_name
from fxnan.graph.step import Source, Spec, Step
from fxnan.graph.tensors import peak_of
from fxnan.ranges.inputs import InputRange
from fxnan.ranges.interpreter import Ranges, interpret
from fxnan.ranges.range import ON_PURPOSE, REALS, Range, between, fault, range_of, stored
from fxnan.ranges.relations.elementwise import MOST_ELEMENTS
from fxnan.ranges.value import Basis, Value

FLOOR, GROWTH = 10.0, 4.0
_RUNNING_MEAN, _RUNNING_VARIANCE = "running_mean", "running_var"


def analyse_step(step: Step, inputs: Mapping[str, InputRange], *, trains: bool = True) -> Ranges:
    """Unless it `trains`, the model has its current values.

    A buffer that the step updates is taken to stay non-negative only if the update then proves it.
    """
    signed = {node for node in step.sources if _RUNNING_MEAN in places_in_batch_norms(node)}
    updates = {sink.name: sink.node for sink in step.sinks if sink.role == "buffer"}
    while True:
        sources = {node: _value(node, source, inputs, trains, node in signed) for node, source in step.sources.items()}
        ranges = interpret(step.graph, sources)
        broken = {
            node
            for node, source in step.sources.items()
            if trains and source.name in updates and source.moves and sources[node].range.low >= 0
            if ranges.values[updates[source.name]].range.low < 0
        }
        if broken <= signed:
            return ranges
        signed |= broken


def reach_of(magnitude: float) -> float:
    """How far from 0 training is assumed to take a tensor whose largest magnitude is this now."""
    return max(FLOOR, GROWTH * magnitude)


def any_finite(spec: Spec) -> Value:
    return Value(*spec, stored(REALS, spec.dtype, assume_finite=True), Basis.ASSUMED)


def known(tensor: torch.Tensor, basis: Basis, *, is_weight: bool = False) -> Value:
    constant = tensor.detach().cpu() if tensor.numel() <= MOST_ELEMENTS and tensor.layout == torch.strided else None
    return Value(*Spec.of(tensor), _present(tensor, is_weight=is_weight), basis, constant=constant)


def _present(tensor: torch.Tensor, *, is_weight: bool) -> Range:
    """The tensor's values now. An infinity is a mask, unless it is in a weight."""
    values = range_of(tensor, fault(kinds.ARRIVED))
    if is_weight:
        return values
    return values._replace(pos_inf=values.pos_inf and ON_PURPOSE, neg_inf=values.neg_inf and ON_PURPOSE)


def _value(node: fx.Node, source: Source, inputs: Mapping[str, InputRange], may_move: bool, signed: bool) -> Value:
    tensor = source.tensor
    assert tensor is not None
    spec = Spec.of(tensor)
    if source.role == "input":
        return _input(spec, inputs[source.name])
    if source.role == "seed":
        return Value(*spec, stored(between(1.0, 1.0), spec.dtype), Basis.ASSUMED)  # bounds on gradients are loose
    if source.role == "gradient":
        return any_finite(spec)
    places = places_in_batch_norms(node)
    trains = source.role == "weight" and tensor.requires_grad
    if not tensor.is_meta and not (may_move and (trains or source.moves or places)):
        basis = {"weight": Basis.ASSUMED, "buffer": Basis.SATURATED}.get(source.role, Basis.DECLARED)
        return known(tensor, Basis.ASSUMED if source.moves or places else basis, is_weight=trains)
    peak = peak_of(tensor)
    is_plain = tensor.is_meta or (trains and math.isfinite(peak))
    now = between(-peak, peak) if is_plain else _present(tensor, is_weight=trains)
    size = reach_of(now.magnitude)
    keeps_sign = _RUNNING_VARIANCE in places or not (trains or signed or tensor.is_meta or now.low < 0)
    reach = between(0.0 if keeps_sign else -size, size).plus(now.nan, now.pos_inf, now.neg_inf)
    return Value(*spec, stored(reach, spec.dtype, assume_finite=True), Basis.ASSUMED)


def _input(spec: Spec, given: InputRange) -> Value:
    is_bounded = given.declared and given.range.magnitude < any_finite(spec).range.magnitude
    is_mask = given.range.magnitude == 1 and given.example.tiny >= 1
    basis = Basis.DECLARED if is_bounded or spec.dtype == torch.bool else Basis.SATURATED if is_mask else Basis.ASSUMED
    if (promise := given.promise) is None:
        return Value(*spec, given.range, basis)
    return Value(*spec, given.range, basis, bounds=promise.bounds, some=promise.some, gaps=promise.gaps)


def places_in_batch_norms(node: fx.Node) -> set[str]:
    """The names of the running statistics for which it is given."""
    users = [user for user in node.users if short_name(user.target) == "batch_norm"]
    users = [user for user in users if "backward" not in qualified_name(user.target)]
    given = (pair for user in users for pair in zip(parameter_names(user.target), user.args, strict=False))
    return {name for name, value in given if value is node} & {_RUNNING_MEAN, _RUNNING_VARIANCE}
