"""Watch a real run, and follow each Inf or NaN that escapes back to the op where it was born."""

import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.graph.aliases import tensors_in
from fxnan.graph.checks import TOO_LARGE
from fxnan.graph.step import Sink, Source, Step, info
from fxnan.graph.tensors import dense, first_index, peak_of
from fxnan.hazards.birth import born_at, is_pointwise, operand_tensors, summarise
from fxnan.hazards.faults import Fault, Sighting, Spread, as_users_know_it, may_leave
from fxnan.hazards.growth import Growth
from fxnan.ranges.floats import CLOSE_TO_OVERFLOW, HALF_LIMIT
from fxnan.ranges.registry import RULES
from fxnan.ranges.rules.factories import UNINITIALISED

_LEFT_BEHIND = (kinds.UNEXPLAINED, kinds.SINGULAR_MATRIX)
_NEAR = 6  # how many ops may lie between a bad value and the test that stopped the step


class Origins(NamedTuple):
    """Who made the NaN in a tensor, and who made its infinities."""

    nan: Fault | None
    inf: Fault | None

    @property
    def worst(self) -> Fault | None:
        return self.nan or self.inf


class Tracer:
    """Keeps no tensors: only, for each spoiled node, the fault that it goes back to."""

    def __init__(self) -> None:
        self.origins: dict[fx.Node, Origins] = {}
        self.close_calls: list[Fault] = []
        """The float16 results that came near the limit, from operands that had not."""
        self.shapes: dict[fx.Node, tuple[int, ...]] = {}
        """Of each node that ran; of its first result, if it has several."""
        self._several: dict[fx.Node, list[Origins | None]] = {}
        self._refusals: list[Fault] = []
        self._growth = Growth()

    def arrived(self, node: fx.Node, source: Source, tensor: torch.Tensor) -> None:
        peak, self.shapes[node] = peak_of(tensor), tuple(tensor.shape)
        self._growth.note(node, peak, starts=source.role in ("gradient", "seed"))
        if math.isfinite(peak):
            return

        def arrival(bad: torch.Tensor, deliberate: bool) -> Fault | None:
            if not bool(bad.any()):
                return None
            index = first_index(bad)
            seen = Sighting(float(tensor[index].real), (summarise(tensor, index),), index, spread=Spread.of(node, bad))
            return Fault(node, kinds.ARRIVED, sighting=seen, source=source, deliberate=deliberate)

        tensor = dense(tensor)
        is_mask = source.role in ("buffer", "constant") or (source.role == "input" and not (tensor == math.inf).any())
        self.origins[node] = Origins(arrival(tensor.isnan(), False), arrival(tensor.isinf(), bool(is_mask)))

    def ran(self, node: fx.Node, args: Any, kwargs: Any, result: Any) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        peaks = [peak_of(each) for each in results]
        if results and isinstance(results[0], torch.Tensor) and not results[0].is_nested:
            self.shapes[node] = tuple(results[0].shape)
        self._growth.note(node, max(peaks, default=0.0))
        if peaks and CLOSE_TO_OVERFLOW < peaks[0] < HALF_LIMIT and results[0].dtype == torch.float16:
            operands_fit = all(peak_of(each) <= CLOSE_TO_OVERFLOW for each in tensors_in(args))
            if operands_fit and node.target is not operator.getitem:
                self.close_calls.append(Fault(node, kinds.OVERFLOW, sighting=Sighting(peaks[0], is_close_call=True)))
        if all(map(math.isfinite, peaks)) or qualified_name(node.target) in UNINITIALISED:
            return
        found: list[Origins | None]
        if node.target is operator.getitem:
            found = [self._several[node.all_input_nodes[0]][args[1]]]
        elif _only_moves(node):
            found = [self._moved(node, each) for each in results]
        else:
            operands = operand_tensors(node, args, kwargs)
            found = [
                None if math.isfinite(peak) else self._explain(node, operands, dense(each))
                for each, peak in zip(results, peaks, strict=True)
            ]
        if isinstance(result, list | tuple):
            self._several[node] = found
        elif found[0] is not None:
            self.origins[node] = found[0]

    def refused(self, node: fx.Node, args: Any, complaint: str) -> None:
        """A domain check failed. If it failed on a NaN, the blame lies further back."""
        fault = self._accident_near(node.all_input_nodes)
        if fault is None:
            operands = tuple(summarise(arg, None) for arg in args if isinstance(arg, torch.Tensor))
            fault = Fault(
                node, _kind_of_refusal(node, complaint), sighting=Sighting(math.nan, operands, complaint=complaint)
            )
        self._refusals.append(fault)

    @property
    def last_refusal(self) -> Fault | None:
        """The fault behind the last domain check that failed."""
        return self._refusals[-1] if self._refusals else None

    def faults(self, step: Step, sinks: list[Sink] | None = None) -> list[Fault]:
        """The faults that stopped the step or reached one of `sinks` (by default, any), the earliest first."""
        reached: dict[tuple[fx.Node, kinds.Kind], Fault] = {}
        stopped = self._accident_near(step.suspects) if step.error is not None else None
        for fault in (*self._refusals, *filter(None, [stopped])):
            reached.setdefault((fault.node, fault.kind), fault)
        refused = {info(fault.node).site.stack for fault in self._refusals}
        for sink in step.sinks if sinks is None else sinks:
            origin = self.origins[sink.node].worst if sink.node in self.origins else None
            if origin is not None and origin.kind in _LEFT_BEHIND and info(origin.node).site.stack in refused:
                continue  # what a failed factorisation leaves behind, had PyTorch not raised
            if origin is not None and not may_leave(sink, deliberate=origin.deliberate):
                known = reached.get((origin.node, origin.kind), origin)
                reached[origin.node, origin.kind] = replace(known, reaches=(*known.reaches, sink))
        faults = sorted(reached.values(), key=lambda fault: self._growth.position(fault.node))
        return [self._growth.blame_amplifier(fault) for fault in faults]

    def _accident_near(self, nodes: list[fx.Node]) -> Fault | None:
        """The fault behind the nodes, or behind the floats that the booleans among them test."""
        for _ in range(_NEAR):
            for node in nodes:
                if node in self.origins and (fault := self.origins[node].worst) and not fault.deliberate:
                    return fault
            tests = [node for node in nodes if getattr(info(node).result, "dtype", None) == torch.bool]
            nodes = [operand for node in tests for operand in node.all_input_nodes]
        return None

    def _moved(self, node: fx.Node, result: torch.Tensor) -> Origins | None:
        """A view or a copy makes nothing. What no operand explains is memory that has not been written yet."""
        known = [self.origins[operand] for operand in reversed(node.all_input_nodes) if operand in self.origins]
        nans, infs = [each.nan for each in known if each.nan], [each.inf for each in known if each.inf]
        origins = Origins(
            nans[0] if nans and result.isnan().any() else None,
            min(infs, key=lambda fault: fault.deliberate) if infs and result.isinf().any() else None,
        )
        return origins if origins.worst else None

    def _explain(self, node: fx.Node, operands: dict[fx.Node, Any], result: torch.Tensor) -> Origins:
        nan, inf = result.isnan(), result.isinf()
        return Origins(
            self._origin(node, operands, result, nan, is_nan=True) if nan.any() else None,
            self._origin(node, operands, result, inf, is_nan=False) if inf.any() else None,
        )

    def _origin(
        self, node: fx.Node, operands: dict[fx.Node, Any], result: torch.Tensor, bad: torch.Tensor, *, is_nan: bool
    ) -> Fault:
        """An operand's NaN comes first, then its accidental infinity, and only then this op."""
        spoiled = [(operand, self.origins[operand]) for operand in node.all_input_nodes if operand in self.origins]
        pointwise = is_pointwise(node)

        def where(operand: fx.Node, test: Any) -> torch.Tensor:
            return bad & test(operands[operand]) & _selects(node, operand, operands) if pointwise else bad

        for operand, origins in spoiled:
            if origins.nan and (is_nan or not pointwise) and where(operand, torch.isnan).any():
                return origins.nan
        for operand in info(node).whole if is_nan and not spoiled else ():
            if operand in self.origins and (passed := self.origins[operand].worst) and not passed.deliberate:
                return passed
        unexplained, mask = bad, None
        for operand, origins in spoiled:
            if origins.inf and (overlap := where(operand, torch.isinf)).any():
                if not origins.inf.deliberate:
                    return origins.inf
                unexplained, mask = unexplained & ~overlap, origins.inf
        if mask is not None and not is_nan and not unexplained.any():
            return mask
        fault = born_at(node, operands, result, bad if is_nan else unexplained)
        fault = replace(fault, kind=as_users_know_it(fault.kind, node))
        is_masking = fault.kind is kinds.MASKED_SOFTMAX or (fault.kind is kinds.ZERO_TIMES_INF and pointwise)
        if mask is not None and mask.source is not None and mask.source.role == "input" and not is_masking:
            return replace(mask, deliberate=False)  # the input's -inf was data after all
        return fault


def _kind_of_refusal(node: fx.Node, complaint: str) -> kinds.Kind:
    if TOO_LARGE in complaint:
        return kinds.CONSTANT_OVERFLOW
    if complaint.startswith(("linalg.", "torch.linalg.")):
        return kinds.SINGULAR_MATRIX
    return kinds.BCE_DOMAIN if info(node).op == "binary_cross_entropy" else kinds.FAILED_CHECK


def _only_moves(node: fx.Node) -> bool:
    """`copy` may also cast, and a pad has a value of its own."""
    name = qualified_name(node.target)
    return (
        name in RULES
        and RULES[name].moves
        and name != "aten::copy"
        and not any(isinstance(arg, float) for arg in node.args)
    )


def _selects(node: fx.Node, operand: fx.Node, operands: dict[fx.Node, Any]) -> Any:
    """Where the op uses the operand at all."""
    name = qualified_name(node.target)
    if name not in ("aten::where", "aten::masked_fill"):
        return True
    condition, if_false = (node.args[0], node.args[2]) if name == "aten::where" else (node.args[1], node.args[0])
    assert isinstance(condition, fx.Node)
    return ~operands[condition] if operand is if_false else operands[condition]
