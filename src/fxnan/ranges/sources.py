"""What is assumed about the tensors that a recorded step reads, and the analysis of the step under it."""

import math
from collections.abc import Mapping

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import changes_in_place, qualified_name, short_name
from fxnan.graph.step import Source, Spec, Step
from fxnan.graph.tensors import peak_of
from fxnan.ranges.elementwise import MOST_ELEMENTS
from fxnan.ranges.inputs import InputRange
from fxnan.ranges.interpreter import Ranges, interpret
from fxnan.ranges.range import ON_PURPOSE, REALS, Range, between, fault, range_of, stored
from fxnan.ranges.rules.factories import UNINITIALISED
from fxnan.ranges.value import Basis, Value

_FLOOR, _GROWTH = 10.0, 4.0
_RUNNING_MEAN, _RUNNING_VARIANCE = 3, 4  # their places among the arguments of a batch norm


def analyse_step(step: Step, inputs: Mapping[str, InputRange]) -> Ranges:
    """A buffer that the step updates is taken to stay non-negative only if the update then proves it."""
    signed = {node for node in step.sources if _RUNNING_MEAN in _places_in_batch_norms(node)}
    updates = {sink.name: sink.node for sink in step.sinks if sink.role == "buffer"}
    while True:
        sources = {node: _value(node, source, inputs, node in signed) for node, source in step.sources.items()}
        ranges = interpret(step.graph, sources)
        broken = {
            node
            for node, source in step.sources.items()
            if source.name in updates and source.moves and sources[node].range.low >= 0
            if ranges.values[updates[source.name]].range.low < 0
        }
        if broken <= signed:
            return ranges
        signed |= broken


def any_finite(spec: Spec) -> Value:
    return Value(*spec, stored(REALS, spec.dtype, assume_finite=True), Basis.ASSUMED)


def known(tensor: torch.Tensor, basis: Basis) -> Value:
    constant = tensor.detach().cpu() if tensor.numel() <= MOST_ELEMENTS and tensor.layout == torch.strided else None
    return Value(*Spec.of(tensor), _present(tensor, is_weight=False), basis, constant=constant)


def _present(tensor: torch.Tensor, *, is_weight: bool) -> Range:
    """The tensor's values now. An infinity is a mask, unless it is in a weight."""
    values = range_of(tensor, fault(kinds.ARRIVED))
    if is_weight:
        return values
    return values._replace(pos_inf=values.pos_inf and ON_PURPOSE, neg_inf=values.neg_inf and ON_PURPOSE)


def _value(node: fx.Node, source: Source, inputs: Mapping[str, InputRange], signed: bool) -> Value:
    tensor = source.tensor
    assert tensor is not None
    spec = Spec.of(tensor)
    if source.role == "input":
        given = inputs[source.name]
        is_bounded = given.declared and given.range.magnitude < any_finite(spec).range.magnitude
        return Value(*spec, given.range, Basis.DECLARED if is_bounded or spec.dtype == torch.bool else Basis.ASSUMED)
    if source.role == "seed":
        return Value(*spec, stored(between(1.0, 1.0), spec.dtype), Basis.ASSUMED)  # bounds on gradients are loose
    if source.role == "gradient":
        return any_finite(spec)
    places = _places_in_batch_norms(node)
    trains = source.role == "weight" and tensor.requires_grad
    if not (trains or source.moves or places or tensor.is_meta):
        return known(tensor, {"weight": Basis.ASSUMED, "buffer": Basis.SATURATED}.get(source.role, Basis.DECLARED))
    peak = peak_of(tensor)
    is_plain = tensor.is_meta or (trains and math.isfinite(peak))
    now = between(-peak, peak) if is_plain else _present(tensor, is_weight=trains)
    size = max(_FLOOR, _GROWTH * now.magnitude)
    keeps_sign = _RUNNING_VARIANCE in places or not (trains or signed or tensor.is_meta or now.low < 0)
    reach = between(0.0 if keeps_sign else -size, size).plus(now.nan, now.pos_inf, now.neg_inf)
    return Value(*spec, stored(reach, spec.dtype, assume_finite=True), Basis.ASSUMED)


def _places_in_batch_norms(node: fx.Node) -> set[int]:
    users = [user for user in node.users if short_name(user.target) == "batch_norm"]
    users = [user for user in users if "backward" not in qualified_name(user.target)]
    return {place for user in users for place in (_RUNNING_MEAN, _RUNNING_VARIANCE) if user.args[place] is node}


def _is_filled_in_parts(node: fx.Node) -> bool:
    """Whether the node is uninitialised memory that no single op fills."""
    is_empty = node.op == "call_function" and qualified_name(node.target) in UNINITIALISED
    return is_empty and not all(changes_in_place(user.target) for user in node.users)


def assumptions(step: Step, inputs: Mapping[str, InputRange]) -> list[str]:
    """Everything that `analyse_step` took for granted, in words."""
    lines = []
    for name, given in inputs.items():
        if given.range.dtype == torch.bool:
            lines.append(
                f"`{name}` can be any pattern of True and False" if given.range.only is None else f"`{name}` is fixed"
            )
        else:
            how = "declared" if given.declared else "widened from the example; declare it with ranges="
            lines.append(f"`{name}` is in {given.range} ({how})")
    sources = step.sources.values()
    weights = [source for source in sources if source.role == "weight" and source.tensor is not None]
    if any(source.tensor is not None and source.tensor.requires_grad for source in weights):
        lines.append(f"each trainable weight stays within +-max({_FLOOR:g}, {_GROWTH:g} * its largest magnitude now)")
    if any(
        (source.moves and source.role == "buffer") or _places_in_batch_norms(node)
        for node, source in step.sources.items()
    ):
        lines.append(
            f"each running statistic stays within max({_FLOOR:g}, {_GROWTH:g} * its largest magnitude now) of 0"
        )
    if any(s.role in ("weight", "buffer") and s.tensor is not None and not s.tensor.requires_grad for s in sources):
        lines.append("frozen weights and other buffers keep their values")
    if any(source.role == "gradient" for source in sources):
        lines.append("the gradients that arrive at the outputs are finite (pass loss_fn= to analyse the loss too)")
    if not any(source.role in ("gradient", "seed") for source in sources) and step.error is None:
        lines.append("no output needs a gradient, so there is no backward pass")
    if any(map(_is_filled_in_parts, step.graph.nodes)):
        lines.append("memory from torch.empty is written before it is read")
    if step.error is not None:
        lines.append(f"the step ends where the example raised {type(step.error).__name__}; the rest was not analysed")
    lines.append("every batch has the example's shapes and dtypes")
    lines.append(
        "where a bound grows with the weights or an undeclared input, sums, products, and quotients by a non-zero "
        "value stay finite"
    )
    return lines
