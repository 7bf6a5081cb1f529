"""Follow the fact that each row has some elements of a kind: a kept position, a label that counts, a top weight.

A range speaks of every element, so it cannot say that a mask is never all False. These facts can, and they make
a sum positive, a softmax defined and an average non-empty.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import torch

from fxnan.ranges.evaluate import exact_result, finish
from fxnan.ranges.range import INF, NOBODY, ONE, ZERO, Range, between, join, meet
from fxnan.ranges.registry import RULES
from fxnan.ranges.relations import views
from fxnan.ranges.relations.elements import Element, position_in, reduced_dims
from fxnan.ranges.relations.forms import is_extreme, pairs
from fxnan.ranges.relations.order import ranked_in
from fxnan.ranges.relations.symbols import leaves, matching_dims, replaced
from fxnan.ranges.value import Some, Value

_MOST = 3
Derivation = Callable[[Value, Value, Some], Some | None]


def some_in_each(value: Value, dims: set[int]) -> list[Some]:
    """The facts that hold for every row along `dims`."""
    return [fact for fact in value.some if all(dim in dims or value.shape[dim] == 1 for dim in fact.dims)]


def derive(value: Value) -> tuple[Some, ...]:
    """The facts about an op's result."""
    if not value.numel or value.op not in RULES:
        return ()
    found: list[Some | None] = list(_SEEDS[value.op](value)) if value.op in _SEEDS else []
    operands = [operand for operand in value.operands() if operand.some]
    if operands and RULES[value.op].pointwise:
        found += (_pointwise(value, operand, fact) for operand in operands for fact in operand.some)
    elif operands and value.op in _STEPS and not (value.output and value.op in _FIRST_RESULT_ONLY):
        for operand in operands if value.op == "aten::cat" else [each for each in operands if each is value.args[0]]:
            moved = (_STEPS[value.op](value, operand, fact) for fact in operand.some)
            found += (fact._replace(key=_moved_key(value, operand, fact)) for fact in moved if fact)
    useful = [f for f in found if f is not None and f.count > 0 and all(case != value.range for case in f.cases)]
    return tuple(dict.fromkeys(useful))[:_MOST]


def _moved_key(value: Value, operand: Value, fact: Some) -> int:
    """Two masks that were rearranged alike still have their special elements in the same places."""
    how = repr([arg for arg in value.args[1:] if not isinstance(arg, Value)])
    is_one_of_several = value.op == "aten::cat" or value.op in _FIRST_RESULT_ONLY
    step = (value.number, operand.number) if is_one_of_several else (value.op, how, value.output, operand.shape)
    return hash((fact.key, step))


def _pointwise(value: Value, operand: Value, fact: Some) -> Some:
    """Run the op's rule again on the special elements alone."""

    def result(case: int) -> Range:
        def range_at(each: Value) -> Range:
            if each is operand:
                return fact.cases[case]
            alike = (f for f in each.some if f.key == fact.key and each.shape == operand.shape)
            return next((f.cases[case] for f in alike), each.range)

        return meet(value.range, finish(exact_result(value, range_at), value))

    spread = _broadcast(value, operand, fact)
    key = fact.key if operand.shape == value.shape else hash((fact.key, operand.shape, value.shape))
    return spread._replace(cases=tuple(map(result, range(len(fact.cases)))), key=key)


def _broadcast(value: Value, source: Value, fact: Some) -> Some:
    return fact._replace(dims=frozenset(dim + len(value.shape) - len(source.shape) for dim in fact.dims))


def _reshape(value: Value, source: Value, fact: Some) -> Some:
    groups = matching_dims(source.shape, value.shape)
    return fact._replace(dims=frozenset(dim for old, new in groups if not fact.dims.isdisjoint(old) for dim in new))


def _permutation(value: Value, source: Value, fact: Some) -> Some:
    return fact._replace(dims=frozenset(map(views.order_of(value).index, fact.dims)))


def _without(dims: Iterable[int], gone: set[int]) -> frozenset[int]:
    return frozenset(dim - sum(each < dim for each in gone) for dim in dims if dim not in gone)


def _part(value: Value, source: Value, fact: Some) -> Some:
    """Each element that a slice drops may have been a special one."""
    is_select = value.op in views.SELECTIONS
    dim = (views.selection_of if is_select else views.slice_of)(value)[0]
    dropped = source.shape[dim] - (1 if is_select else value.shape[dim]) if dim in fact.dims else 0
    count = fact.count - dropped * math.prod(source.shape[each] for each in fact.dims - {dim})
    return fact._replace(dims=_without(fact.dims, {dim}) if is_select else fact.dims, count=count)


def _pad(value: Value, source: Value, fact: Some) -> Some | None:
    grown = {dim for dim, size in enumerate(source.shape) if size != value.shape[dim]}
    return fact._replace(dims=fact.dims | grown) if min(value.args[1], default=0) >= 0 else None


def _cat(value: Value, source: Value, fact: Some) -> Some | None:
    dim, pieces = views.pieces_of(value)
    if any(piece.dtype != value.dtype for piece in pieces):
        return None
    theirs = [next((f for f in piece.some if f.dims == fact.dims), None) for piece in pieces]
    if dim in fact.dims or not all(theirs):
        return fact._replace(dims=fact.dims | {dim})
    cases = tuple(case for each in theirs if each for case in each.cases)
    return Some(fact.dims, min(each.count for each in theirs if each), (join(*cases),), fact.key)


def _at_least(value: Value, fact: Some) -> tuple[Range, ...]:
    return (value.range.within(low=min(case.low for case in fact.cases)),)


def _reduction(value: Value, source: Value, fact: Some) -> Some | None:
    """A sum of terms that are not negative, and a maximum, are at least each special element."""
    if (value.op == "aten::sum" and source.range.least < 0) or any(case.neg_inf for case in fact.cases):
        return None
    if value.op == "aten::any" and source.dtype != value.dtype:
        return None
    gone = reduced_dims(source, value.argument(1, "dim"))
    dims = fact.dims - gone if len(value.shape) == len(source.shape) else _without(fact.dims, gone)
    return Some(dims, 1, _at_least(value, fact), fact.key) if value.dtype.itemsize >= source.dtype.itemsize else None


def _top(value: Value, source: Value, fact: Some) -> Some | None:
    is_largest = value.op == "aten::sort" or value.argument(3, "largest", True)
    if not is_largest or any(case.neg_inf for case in fact.cases) or not source.shape:
        return None
    dim = value.argument(2, "dim", -1) if value.op == "aten::topk" else value.argument(1, "dim", -1)
    cases = tuple(case._replace(neg_inf=NOBODY) for case in _at_least(value, fact))
    return Some(fact.dims | {dim % len(source.shape)}, 1, cases, fact.key)


def _biased(value: Value, bias: Value, fact: Some) -> Some | None:
    """`baddbmm` with a mask for its bias, as in multi-head attention: where that is finite, so is the result."""
    is_mask = all(hazard.deliberate for hazard in value.range.neg_inf) and not any(x.range.inf for x in value.args[1:3])
    if not is_mask or any(case.inf for case in fact.cases):
        return None
    return _broadcast(value, bias, fact)._replace(cases=(value.range._replace(neg_inf=NOBODY),) * len(fact.cases))


_FIRST_RESULT_ONLY = {"aten::topk", "aten::sort", "aten::max", "aten::amax", "aten::sum", "aten::any"}
_STEPS: dict[str, Derivation] = {
    **dict.fromkeys((*views.COPIES, "aten::repeat"), _broadcast),
    **dict.fromkeys(views.RESHAPES, _reshape),
    **dict.fromkeys(views.PERMUTATIONS, _permutation),
    **dict.fromkeys((*views.SELECTIONS, *views.SLICES), _part),
    **dict.fromkeys(("aten::sum", "aten::amax", "aten::max", "aten::any"), _reduction),
    **dict.fromkeys(("aten::topk", "aten::sort"), _top),
    "aten::constant_pad_nd": _pad,
    "aten::cat": _cat,
    **dict.fromkeys(("aten::baddbmm", "aten::addmm"), _biased),
}


def _top_share(value: Value) -> Iterator[Some]:
    """The largest of n softmax weights is at least 1/n."""
    if value.shape:
        dim = value.args[1] % len(value.shape)
        floor = 0.9 / value.shape[dim]
        top = value.range.within(low=floor if value.op == "aten::_softmax" else math.log(floor) * 1.02)
        if floor > 1e-7:  # float16 would round less than that to 0
            yield Some(frozenset({dim}), 1, (top._replace(neg_inf=NOBODY),), value.number)


def _scattered(value: Value) -> Iterator[Some]:
    """A scatter with an index for every row writes into each."""
    _, dim, index, source = value.args[:4]
    if value.shape and index.numel and not value.argument(4, "reduce"):
        dim %= len(value.shape)
        if replaced(index.shape, dim) == replaced(value.shape, dim):
            written = source.range if isinstance(source, Value) else finish(between(source, source), value)
            if isinstance(source, Value) or abs(source) < INF:
                yield Some(frozenset({dim}), 1, (meet(value.range, written),), value.number)


def _tie(value: Value) -> Iterator[Some]:
    """A row meets one of its own elements, such as its k-th largest, somewhere: in a tie, or a difference of 0."""
    here = position_in(value)
    if value.dtype == torch.bool:
        sides = [(here.operand(0), here.operand(1))] if here.is_plain(value.op) else []
        holds = ONE if value.op in ("aten::eq", "aten::ge", "aten::le") else ZERO
    else:
        sides, holds = list(pairs(here, "sub")), ZERO.plus(nan=value.range.nan)
    for x, pick in (*sides, *(side[::-1] for side in sides)):
        if not (pick.range.nan and value.dtype == torch.bool) and (row := _picked_from(pick)):
            along = x.along(row)
            dims = [dim for dim, size in along if isinstance(dim, int) and value.shape[dim] == size]
            is_whole = len(dims) == len(along) and set(dims).isdisjoint(leaves(pick.at))  # and not slices
            if (along or x.key == row.key) and is_whole:
                yield Some(frozenset(dims), 1, (meet(value.range, holds),), value.number)


def _picked_from(pick: Element) -> Element | None:
    if pick.op in ("aten::topk", "aten::sort", "aten::kthvalue"):
        return (ranked_in(pick) or [None])[0]
    return pick.row() if any(is_extreme(pick, which) for which in ("max", "min", "median")) else None


_SEEDS: dict[str, Callable[[Value], Iterator[Some]]] = {
    **dict.fromkeys(("aten::_softmax", "aten::_log_softmax"), _top_share),
    **dict.fromkeys((f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge", "sub", "add")), _tie),
    "aten::scatter": _scattered,
}
