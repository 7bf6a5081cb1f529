"""Ask the rules of the analysis which ops can make Inf or NaN of finite operands. The others need no check."""

from collections.abc import Container
from typing import Any

import torch
from torch import fx

from fxnan._torch.ops import is_view, outside_modes, qualified_name
from fxnan.errors import INTERNAL_ERRORS
from fxnan.findings import Site
from fxnan.graph.aliases import tensors_in
from fxnan.graph.later import Later
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.step import Info, Spec, set_info
from fxnan.graph.tensors import dense
from fxnan.ranges.interpreter import interpret
from fxnan.ranges.registry import RULES
from fxnan.ranges.sources import any_finite
from fxnan.ranges.value import Value


def can_fail(op: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """The answer holds for every call of the op with results of this dtype.

    Only float16 is taken to overflow, as in the analysis. An op without a rule can always fail.
    """
    name, results = qualified_name(op), list(tensors_in(result))
    if (
        is_view(op)
        or name in UNINITIALISED
        or not any(each.is_floating_point() or each.is_complex() for each in results)
    ):
        return False
    if (rule := RULES.get(name)) is None or rule.unbounded:
        return True
    if rule.moves:
        return name == "aten::copy" and results[0].dtype == torch.float16
    if results[0].dtype == torch.float16 and not rule.saturates:
        return True
    try:
        with outside_modes():
            return _has_hazard(op, args, kwargs, result, numbers_vary=rule.pointwise)
    except INTERNAL_ERRORS:  # the rule cannot say
        return True


def _has_hazard(op: Any, args: Any, kwargs: Any, result: Any, *, numbers_vary: bool) -> bool:
    graph = fx.Graph()
    sources: dict[fx.Node, Value] = {}

    def described(node: fx.Node, spec: Any) -> fx.Node:
        set_info(node, Info(Site(), "", "forward", spec))
        return node

    def operand(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(operand, value))
        if isinstance(value, torch.Tensor):
            spec = Spec.of(value)
        elif numbers_vary and type(value) in (int, float):
            spec = Spec((), torch.float64)
        else:
            return value
        node = described(graph.placeholder(f"operand_{len(sources)}"), spec)
        sources[node] = any_finite(spec)
        return node

    several = isinstance(result, list | tuple)
    specs = tuple(Spec.of(each) if torch.is_tensor(each) else None for each in (result if several else [result]))
    described(graph.call_function(op, tuple(operand(args)), kwargs), specs if several else specs[0])
    return any(not (hazard.deliberate or hazard.kind.magnitude) for hazard in interpret(graph, sources).hazards)


def extremes_of(result: Any, scratch: Container[int] = ()) -> tuple[torch.Tensor, ...]:
    """The least and the greatest element of each dense result but the `scratch`, which are NaN if any element is."""
    found: list[torch.Tensor] = []
    for each in tensors_in([each for at, each in enumerate(result) if at not in scratch] if scratch else result):
        if each.layout is torch.strided and not (each.is_nested or each.is_meta) and each.numel():
            if each.is_complex():
                found += each.abs().aminmax()
            elif each.is_floating_point() and (values := each if each.itemsize > 1 else dense(each)).itemsize > 1:
                found += values.aminmax() if values.is_contiguous() else (values.amin(), values.amax())
    return tuple(found)


def read_extremes(groups: list[tuple[torch.Tensor, ...]]) -> list[list[float]]:
    """With one wait for them all."""
    pending = [list(map(Later, group)) for group in groups]
    return [[each.read()[0] for each in group] for group in pending]
