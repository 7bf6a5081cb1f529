"""Prove a step at every size of its selections by a mask, so that they need not be listed as unchecked.

Each mask keeps nothing, one element, or many, and every mix of those is recorded. For many, the step is recorded with
two and with all, and bounded for each size between. Some mixes may be impossible, as for a mask and its opposite. So a
hazard that shows only here is no finding: the selections then stay unchecked.
"""

from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx

from fxnan._torch.autograd import Storage, storage_of
from fxnan._util.progress import progress
from fxnan.findings import Unchecked
from fxnan.graph.record import record
from fxnan.graph.step import NodeNames, Source, Step, info
from fxnan.hazards.escapes import escaping_faults
from fxnan.hazards.faults import OpLine
from fxnan.ranges.evaluate import CASTS
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.registry import has_rule
from fxnan.ranges.relations.views import SAME_VALUES
from fxnan.ranges.sources import analyse_step
from fxnan.ranges.spans import spanned
from fxnan.ranges.value import Value
from fxnan.report.collect import key_of, unchecked_in
from fxnan.witness.selections import fewest, keep_first, selections_in, with_room_to_grow
from fxnan.witness.survey import Job, Survey

EVERY_SIZE = (
    "a selection by a mask can have any size; from 2 elements up, Python takes the path that it takes for 2 and for "
    "all, and a number that it works out from a size lies between those two results"
)
_SELECTING = ("nonzero", "index", "masked_select", "index_put")
_MANY = 2


def settled_selections(job: Job, found: Survey, cost: int) -> list[Unchecked]:
    """The selections, if no size of theirs can fail anywhere but at the findings. `cost` limits the recordings."""
    path = found.paths[0]
    if job.program.is_meta or path.step.error or any(each.program is not path.program for each in found.paths):
        return []
    others = _other_places(path.step, path.ranges)
    if not (places := [place for place, _ in _masks(path.step, path.ranges) if key_of(place) not in others]):
        return []
    try:
        with progress("trying every size of a selection", cost) as show:
            _Proof(job, path.step, path.ranges, found.suspects, cost).run(lambda left: show(cost - left, ""))
    except _UnprovedError:
        return []
    return places


class _UnprovedError(Exception):
    pass


def _masks(step: Step, ranges: Ranges) -> Iterator[tuple[Unchecked, Value]]:
    """Each selection whose mask can change."""
    masks = selections_in(step, ranges)
    return ((place, mask) for place, mask in masks if place.op in _SELECTING and mask.constant is None)


def _other_places(step: Step, ranges: Ranges) -> set[Hashable]:
    """What is unchecked for another reason, which one line may have as well."""
    selections = {id(place) for place, _ in _masks(step, ranges)}
    return {key_of(place) for place in unchecked_in(step, ranges) if id(place) not in selections}


@dataclass(eq=False)
class _Selector:
    """Nodes that hold the same mask."""

    least: int
    """How many elements it is sure to keep."""
    names: set[Hashable] = field(default_factory=set)

    def few(self, elements: int) -> list[int]:
        """The sizes below many that it can have without keeping all its `elements`."""
        return [size for size in (1, 0) if self.least <= size < elements]


class _Proof:
    def __init__(self, job: Job, step: Step, ranges: Ranges, reported: Container[OpLine], cost: int) -> None:
        self._job, self._reported, self._left = job, reported, cost
        self._masks: list[_Selector] = []
        self._learn(step, ranges)
        if 3 * 2 ** len(self._masks) * step.cost > cost:
            raise _UnprovedError
        self._program, self._step_cost = with_room_to_grow(job.program, step), step.cost
        self._listed = _other_places(step, ranges)
        names = NodeNames(step.graph, step.sources).of
        tests = (node for node in step.graph.nodes if node.op == "call_function" and info(node).branch is not None)
        undecided = {node.all_input_nodes[0]: info(node).branch for node in tests}
        self._branches = {
            names[node]: bool(holds) for node, holds in undecided.items() if _is_open(ranges.values[node])
        }
        """Python's tests on tensors are listed as unchecked in any case, and keep the example's results."""

    def run(self, show: Callable[[int], None]) -> None:
        waiting: list[dict[_Selector, int]] = [{}]
        while waiting:
            show(self._left)
            sizes = waiting.pop()
            large, ranges, met = self._record(sizes, as_many=True)
            if self._learn(large, ranges):  # this path has a mask that the others had not
                waiting = [{}]
                continue
            if any(elements > _MANY and sizes.get(mask, _MANY) == _MANY for mask, elements in met.items()):
                small, alone, _ = self._record(sizes, as_many=False)
                if self._learn(small, alone) or (spans := spanned((small, alone), (large, ranges))) is None:
                    raise _UnprovedError
                self._check(small, spans[0])
                ranges = spans[1]
            self._check(large, ranges)
            for mask in (each for each in met if each not in sizes):
                waiting += (sizes | {mask: size} for size in mask.few(met[mask]))
                sizes = sizes | {mask: _MANY}

    def _record(self, sizes: dict[_Selector, int], *, as_many: bool) -> tuple[Step, Ranges, dict[_Selector, int]]:
        self._left -= self._step_cost
        if self._left < 0:
            raise _UnprovedError
        masks = {name: mask for mask in self._masks for name in mask.names}
        step, forcing = record(self._program, has_rule, partial(_Sizing, masks, sizes, as_many, self._branches))
        if step.error is not None or step.conflicts or forcing.is_entangled:
            raise _UnprovedError
        self._left -= max(0, step.cost - self._step_cost)
        return step, analyse_step(step, self._job.inputs, trains=self._job.trains), forcing.met

    def _learn(self, step: Step, ranges: Ranges) -> bool:
        """Whether the step selects by a mask that was not known, or can keep less than was known."""
        names, is_new = NodeNames(step.graph, step.sources).of, False
        for _, read in _masks(step, ranges):
            mask = read
            while mask.op in (*CASTS, *SAME_VALUES):
                mask = mask.args[0]
            assert mask.node is not None
            least = min(fewest(read), _MANY)
            if known := next((each for each in self._masks if names[mask.node] in each.names), None):
                is_new, known.least = is_new or least < known.least, min(least, known.least)
                continue
            values = (each for each in ranges.values.values() if isinstance(each, Value) and each.node is not None)
            same = {names[each.node] for each in values if each.number == mask.number and each.node in names}
            self._masks.append(_Selector(least, same))
            is_new = True
        return is_new

    def _check(self, step: Step, ranges: Ranges) -> None:
        is_clear = all(OpLine.of(fault) in self._reported for fault in escaping_faults(step, ranges))
        if not (is_clear and _other_places(step, ranges) <= self._listed):
            raise _UnprovedError


def _is_open(test: Value) -> bool:
    return test.constant is None and test.range.only is None


class _Sizing:
    """Gives each mask its size as it is made. The values mean nothing afterwards, and only the graph is of use."""

    def __init__(
        self,
        masks: dict[Hashable, _Selector],
        sizes: dict[_Selector, int],
        as_many: bool,
        branches: dict[Hashable, bool],
    ) -> None:
        self.waits = True
        self.met: dict[_Selector, int] = {}
        """In order, each with its number of elements."""
        self.is_entangled = False
        """Whether a mask shares its memory with another, or with the model."""
        self._masks, self._sizes, self._as_many, self._branches = masks, sizes, as_many, branches
        self._names, self._owners = NodeNames(), dict[Storage, object]()

    def arrived(self, node: fx.Node, source: Source, tensor: torch.Tensor) -> None:
        if source.role != "input":
            self._owners[storage_of(tensor)] = source
        self._force(self._names.add(node, source), tensor)

    def ran(self, node: fx.Node, args: Any, kwargs: Any, result: Any) -> None:
        self._force(self._names.add(node), result)

    def refused(self, node: fx.Node, args: Any, refusals: Any) -> None:
        pass

    def _force(self, name: Hashable, tensor: Any) -> None:
        if (mask := self._masks.get(name)) is None and name not in self._branches:
            return
        owner = mask or name
        if not isinstance(tensor, torch.Tensor) or self._owners.setdefault(storage_of(tensor), owner) != owner:
            self.is_entangled = True
        elif mask is None:
            keep_first(tensor, int(self._branches[name]))
        else:
            self.met.setdefault(mask, tensor.numel())
            size = self._sizes.get(mask, _MANY)
            keep_first(tensor, tensor.numel() if self._as_many and size == _MANY else size)
