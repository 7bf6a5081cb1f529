"""What happens when a mask selects nothing, or too little for a variance, or everything.

The size of `x[mask]` is a constant of the graph, and Python code can test it without an op to show for it. So the
forward pass runs again with the mask changed as it is made: a guard such as `if len(picked):` then takes effect.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import Op
from fxnan.findings import Site, Unchecked
from fxnan.graph.program import Program
from fxnan.graph.record import record
from fxnan.graph.run import Run, outcome_of
from fxnan.graph.sites import stack_inside
from fxnan.graph.step import NodeNames, Source, Spec, Step, info
from fxnan.hazards.faults import Fault
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.range import join
from fxnan.ranges.registry import RULES, has_rule
from fxnan.ranges.relations import elementwise
from fxnan.ranges.relations.elements import element
from fxnan.ranges.value import Value
from fxnan.trace.tracer import Tracer

_FROM_TOO_FEW = (kinds.EMPTY_MEAN, kinds.ZERO_DENOMINATOR, kinds.LOG_DOMAIN)
_SPREADS = {"std", "var", "std_mean", "var_mean"}
aten = torch.ops.aten
_PRODUCTS = {aten.convolution.default, aten.addmm.default, aten.mm.default}
_ROOM = 2**25
_BUILT_BY_POSITION = ("aten::index_put", "aten::scatter", "aten::index_fill")


def starved_faults(paths: Iterable[tuple[Program, Step, Ranges]]) -> Iterator[Fault]:
    """One more forward pass for each line that selects by a mask; two if the step takes a variance."""
    tried: set[Hashable] = set()
    for program, step, ranges in paths:
        names = NodeNames(step.graph, step.sources)
        products: dict[Hashable, torch.Tensor] = {}
        for site, origin, count in _trials(step, ranges):
            same = frozenset(names.of[node] for node, value in ranges.values.items() if _holds(value, origin))
            keys: list[Hashable] = [(site.stack, count), (same, count)]
            if tried.isdisjoint(keys):
                tried.update(keys)
                forward = replace(program, forward_only=True)
                if _survives(forward, same, count, products):
                    continue
                forced, tracer = record(forward, has_rule, partial(_Forcing, same, count))
                faults = (fault for fault in tracer.faults(forced) if fault.kind in _FROM_TOO_FEW)
                yield from (replace(fault, selection=(site, count)) for fault in faults)


def _survives(program: Program, masks: frozenset[Any], count: int, products: dict[Hashable, torch.Tensor]) -> bool:
    """Whether a run that is not recorded, which is much quicker, meets each of the masks and ends well.

    Up to its first mask it computes what the other trials do, so they share the costly `products` of that part.
    """
    ops, seen, missing = {op for (_, op), _ in masks}, Counter[Hashable](), set(masks)

    def launch(op: Op, args: Any, kwargs: Any) -> Any:
        if op in _PRODUCTS and len(missing) == len(masks):
            seen[kind := (op, args[0].shape, args[1].shape)] += 1
            if (key := (kind, seen[kind])) not in products:
                products[key] = op(*args, **kwargs)
            return products[key].clone()
        result = op(*args, **kwargs)
        if op in ops:
            seen[place := (program.caller + stack_inside(Run.step.__code__), op)] += 1
            if (place, seen[place]) in missing:
                missing.remove((place, seen[place]))
                keep_first(result, count)
        return result

    is_findable = all(isinstance(op, Op) for op in ops) and not program.is_meta
    return is_findable and outcome_of(program, launch).fails is False and not missing


def keep_first(mask: torch.Tensor, count: int) -> None:
    mask.data.copy_(torch.arange(mask.numel(), device=mask.device).view(mask.shape) < count)


def at_full_size(program: Program, step: Step, ranges: Ranges) -> Step | None:
    """The step with every mask keeping all that it can, if that may show more than the example's sizes do.

    It may where the example selects too little to run the code for it, and where a longer sum can overflow float16.
    """
    origins = [origin for _, mask in selections_in(step, ranges) if (origin := _origin(mask, step)) is not None]
    values = [each for each in ranges.values.values() if isinstance(each, Value)]
    is_narrow = any(each.dtype == torch.float16 for each in values)
    if not origins or not (is_narrow or any(map(_selects_little, values))):
        return None
    names, numbers = NodeNames(step.graph, step.sources), {origin.number for origin in origins}
    masks = frozenset(names.of[each.node] for each in values if each.number in numbers and each.node in names.of)
    forcing = partial(_Forcing, masks, max(origin.numel for origin in origins))
    forced, _ = record(with_room_to_grow(program, step), has_rule, forcing)
    forced.notes.append("a selection by a mask is also analysed with the mask keeping everything")
    return forced if forced.error is None else None


def with_room_to_grow(program: Program, step: Step) -> Program:
    """For a run with larger selections: no tensor may pass both `_ROOM` and the largest of the step."""
    specs = (info(node).result for node in step.graph.nodes if node.op != "output")
    return replace(program, most_elements=max([_ROOM, *(math.prod(x.shape) for x in specs if isinstance(x, Spec))]))


def _selects_little(value: Value) -> bool:
    if value.op == "aten::index":
        masks = [each for each in value.args[1] if each is not None and each.dtype == torch.bool]
        return bool(masks) and value.numel * masks[0].numel < 2 * value.args[0].numel
    return value.op in ("aten::nonzero", "aten::masked_select") and value.shape[0] < 2


def _trials(step: Step, ranges: Ranges) -> Iterator[tuple[Site, Value, int]]:
    """The line that selects, the mask to starve, and how many elements to leave it."""
    has_spread = any(info(node).op in _SPREADS for node in step.graph.nodes if node.op == "call_function")
    for site, mask in selections_in(step, ranges):
        if (origin := _origin(mask, step)) is not None:
            yield from ((site, origin, count) for count in range(fewest(mask), 1 + has_spread))


def _holds(value: Any, origin: Value) -> bool:
    return isinstance(value, Value) and value.number == origin.number


def selections_in(step: Step, ranges: Ranges) -> Iterator[tuple[Unchecked, Value]]:
    """Each mask that decided a size or a count, as the path up to there knows it."""
    for node, place in step.reads:
        read = ranges.values[node]
        if (count := element(read)).op == "aten::sum" and place.op == "item" and info(node).phase == "forward":
            is_branch = any(info(user).branch is not None for user in node.users if user.op != "output")
            mask = None if is_branch else ranges.path.narrowed(count.value.args[0])
        else:
            mask = None if place.op == "item" else ranges.path.narrowed(read)
        if mask is not None and mask.numel and (mask.range.low, mask.range.high, mask.range.tiny) == (0, 1, 1):
            yield place, mask


def fewest(mask: Value) -> int:
    """How many elements the mask is sure to keep."""
    counts = [0]
    for fact in mask.some:
        if not join(*fact.cases).zero:
            counts.append(
                fact.count * torch.Size(n for dim, n in enumerate(mask.shape) if dim not in fact.dims).numel()
            )
    if mask.patterned:
        counts.append(int((elementwise.bounds(mask)[0] > 0).expand(mask.shape).sum()))
    return max(counts)


def _origin(mask: Value, step: Step) -> Value | None:
    """The tensor to empty: an input or the result of a test. Of other masks, nothing says that they can be empty."""
    while mask.op in CASTS or (mask.op in RULES and RULES[mask.op].moves and len(mask.operands()) == 1):
        if mask.numel < (whole := mask.operands()[0]).numel and fewest(whole) > 1 and whole.node in step.sources:
            return mask  # what is promised of an input's rows does not hold for a part of it
        mask = whole
    if mask.range.tiny < 1 or fewest(mask) > 1 or mask.constant is not None or _is_built_by_position(mask):
        return None
    if mask.node in step.sources:
        return mask if step.sources[mask.node].role == "input" else None
    is_test = mask.op in ("aten::any", "aten::all") or (mask.op in RULES and RULES[mask.op].pointwise)
    return mask if is_test else None


def _is_built_by_position(mask: Value, depth: int = 3) -> bool:
    """As a sampler's mask is. It keeps as many as an earlier selection did, and that one is tried."""
    if mask.op in _BUILT_BY_POSITION:
        return True
    is_logic = depth > 0 and mask.op in RULES and (RULES[mask.op].pointwise or RULES[mask.op].moves)
    flags = (each for each in mask.operands() if each.dtype in (torch.bool, torch.uint8))
    return is_logic and any(_is_built_by_position(each, depth - 1) for each in flags)


class _Forcing(Tracer):
    """Leaves only the first `count` elements true in each of the named masks."""

    def __init__(self, masks: frozenset[Hashable], count: int) -> None:
        super().__init__()
        self._masks, self._count, self._names = masks, count, NodeNames()

    def arrived(self, node: fx.Node, source: Source, tensor: torch.Tensor) -> None:
        self._force(self._names.add(node, source), tensor)
        super().arrived(node, source, tensor)

    def ran(self, node: fx.Node, args: Any, kwargs: Any, result: Any) -> None:
        self._force(self._names.add(node), result)
        super().ran(node, args, kwargs, result)

    def _force(self, name: Hashable, mask: Any) -> None:
        if name in self._masks and not mask.is_meta:
            keep_first(mask, self._count)
