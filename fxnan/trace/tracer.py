"""Watch a real run, and follow each Inf or NaN that escapes back to the op where it was born."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.graph.checks import TOO_LARGE, Refusal
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.step import Sink, Source, Step, info
from fxnan.graph.tensors import Peak
from fxnan.hazards.faults import Fault, Sighting, as_users_know_it, may_leave
from fxnan.ranges.floats import CLOSE_TO_OVERFLOW, HALF_LIMIT
from fxnan.ranges.registry import RULES, scratch_of
from fxnan.ranges.relations.views import SAME_VALUES
from fxnan.trace.birth import Growth, born_at, operand_values
from fxnan.trace.scans import Extent, Kinds, Scan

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
    """Keeps no tensors: only, for each spoiled node, the fault that it goes back to.

    Unless it `waits`, it starts every reduction that a result on an accelerator may need, and judges them all when it
    is first asked. That is more work for the device, and one wait for the host.
    """

    def __init__(self, *, waits: bool = True) -> None:
        self.waits = waits
        self.shapes: dict[fx.Node, tuple[int, ...]] = {}
        """Of each node that ran; of its first result, if it has several."""
        self._origins: dict[fx.Node, Origins] = {}
        self._close_calls: list[Fault] = []
        self._several: dict[fx.Node, list[Origins | None]] = {}
        self._refusals: list[Fault] = []
        self._growth = Growth()
        self._peaks: dict[fx.Node, float] = {}
        self._extents: dict[fx.Node, Extent] = {}
        self._unjudged: list[Callable[[], None]] = []

    @property
    def origins(self) -> dict[fx.Node, Origins]:
        self._settle()
        return self._origins

    @property
    def close_calls(self) -> list[Fault]:
        """The float16 results that came near the limit, from operands that had not."""
        self._settle()
        return self._close_calls

    def arrived(self, node: fx.Node, source: Source, tensor: torch.Tensor) -> None:
        peak, self.shapes[node] = Peak(tensor), tuple(tensor.shape)
        scan = Scan(node, tensor, {node: tensor}, self._extent_of) if self._may_be_spoiled(peak) else None
        self._judge(partial(self._judge_arrival, node, source, peak, scan), [peak], [scan])

    def ran(self, node: fx.Node, args: Any, kwargs: Any, result: Any) -> None:
        is_several = isinstance(result, list | tuple)
        results = result if is_several else [result]
        if results and isinstance(results[0], torch.Tensor) and not results[0].is_nested:
            self.shapes[node] = tuple(results[0].shape)
        is_picked = node.target is operator.getitem
        if is_picked and args[1] in scratch_of(node.all_input_nodes[0].target):
            return None
        scratch = scratch_of(node.target)
        if (same := self._same_peak(node)) is not None:
            return self._judge_results(node, [same], [None], is_several=False, is_half=False)
        peaks = [Peak(None if at in scratch else each) for at, each in enumerate(results)]
        scans: list[Scan | Kinds | None] = [None] * len(results)
        if not (is_picked or qualified_name(node.target) in UNINITIALISED):
            for at in (at for at, peak in enumerate(peaks) if self._may_be_spoiled(peak)):
                operands = None if _only_moves(node) else operand_values(node, args, kwargs)
                scans[at] = (
                    Kinds(results[at]) if operands is None else Scan(node, results[at], operands, self._extent_of)
                )
        is_half = bool(results) and getattr(results[0], "dtype", None) == torch.float16 and not is_picked
        return self._judge(
            lambda: self._judge_results(node, [each.read() for each in peaks], scans, is_several, is_half), peaks, scans
        )

    def refused(self, node: fx.Node, args: Any, refusals: Sequence[Refusal]) -> None:
        extents = [Extent(arg) for arg in args if isinstance(arg, torch.Tensor)]
        self._judge(partial(self._judge_refusal, node, extents, refusals), [each.flag for each in refusals], [])

    def faults(self, step: Step, sinks: list[Sink] | None = None) -> list[Fault]:
        """The faults that stopped the step or reached one of `sinks` (by default, any), the earliest first."""
        self._settle()
        reached: dict[tuple[fx.Node, kinds.Kind], Fault] = {}
        stopped = self._accident_near(step.suspects) if step.error is not None else None
        for fault in (*self._refusals, *filter(None, [stopped])):
            reached.setdefault((fault.node, fault.kind), fault)
        refused = {info(fault.node).site.stack for fault in self._refusals}
        for sink in step.sinks if sinks is None else sinks:
            origin = self._origins[sink.node].worst if sink.node in self._origins else None
            if origin is not None and origin.kind in _LEFT_BEHIND and info(origin.node).site.stack in refused:
                continue  # what a failed factorisation leaves behind, had PyTorch not raised
            if origin is not None and not may_leave(sink, deliberate=origin.deliberate):
                known = reached.get((origin.node, origin.kind), origin)
                reached[origin.node, origin.kind] = replace(known, reaches=(*known.reaches, sink))
        faults = sorted(reached.values(), key=lambda fault: self._growth.position(fault.node))
        return [self._growth.blame_amplifier(fault) for fault in faults]

    def _same_peak(self, node: fx.Node) -> float | None:
        """A finite tensor in another shape or order need not be read again."""
        if self._unjudged or qualified_name(node.target) not in SAME_VALUES or torch.dtype in map(type, node.args):
            return None
        peak = self._peaks.get(node.all_input_nodes[0], math.nan)
        return peak if math.isfinite(peak) else None

    def _may_be_spoiled(self, peak: Peak) -> bool:
        return not (self.waits or peak.is_ready) or not math.isfinite(peak.read())

    def _extent_of(self, node: fx.Node, tensor: torch.Tensor) -> Extent:
        return self._extents.get(node) or self._extents.setdefault(node, Extent(tensor))

    def _judge(self, judgement: Callable[[], None], reads: Sequence[Any], scans: Sequence[object]) -> None:
        """Now, unless one of its `reads` or of an earlier judgement's would wait."""
        if self.waits or not (self._unjudged or any(each is not None and not each.is_ready for each in reads)):
            return judgement()
        for scan in scans:
            if isinstance(scan, Scan):
                scan.let_go()
        return self._unjudged.append(judgement)

    def _settle(self) -> None:
        unjudged, self._unjudged = self._unjudged, []
        for judgement in unjudged:
            judgement()

    def _judge_arrival(self, node: fx.Node, source: Source, peak: Peak, scan: Scan | None) -> None:
        self._peaks[node] = peak.read()
        self._growth.note(node, peak.read(), starts=source.role in ("gradient", "seed"))
        if scan is None or math.isfinite(peak.read()):
            return
        extent = scan.extents[node]
        is_mask = source.role in ("buffer", "constant") or (source.role == "input" and not extent.range.pos_inf)

        def arrival(*, is_nan: bool) -> Fault | None:
            if not scan.kinds.has(is_nan=is_nan):
                return None
            first = scan.first_nan if is_nan else scan.first_inf
            seen = Sighting(first.value, (extent.operand(first.value),), first.index, spread=first.spread)
            return Fault(node, kinds.ARRIVED, sighting=seen, source=source, deliberate=is_mask and not is_nan)

        self._origins[node] = Origins(arrival(is_nan=True), arrival(is_nan=False))

    def _judge_results(
        self, node: fx.Node, sizes: list[float], scans: list[Scan | Kinds | None], is_several: bool, is_half: bool
    ) -> None:
        self._peaks[node] = max(sizes, default=0.0)
        self._growth.note(node, self._peaks[node])
        is_close = is_half and CLOSE_TO_OVERFLOW < sizes[0] < HALF_LIMIT
        if is_close and all(self._peaks.get(each, 0.0) <= CLOSE_TO_OVERFLOW for each in node.all_input_nodes):
            self._close_calls.append(Fault(node, kinds.OVERFLOW, sighting=Sighting(sizes[0], is_close_call=True)))
        if all(map(math.isfinite, sizes)):
            return
        found: list[Origins | None]
        if node.target is operator.getitem:
            whole, at = node.args
            found = [self._several[whole][at]] if whole in self._several else [None]  # type: ignore[index]
        else:
            pairs = zip(sizes, scans, strict=True)
            found = [None if scan is None or math.isfinite(size) else self._explain(node, scan) for size, scan in pairs]
        if is_several:
            self._several[node] = found
        elif found[0] is not None:
            self._origins[node] = found[0]

    def _judge_refusal(self, node: fx.Node, operands: list[Extent], refusals: Sequence[Refusal]) -> None:
        """If the check failed on a NaN, the blame lies further back."""
        if (complaint := next((each.complaint for each in refusals if each.holds()), None)) is None:
            return
        if (fault := self._accident_near(node.all_input_nodes)) is None:
            seen = Sighting(math.nan, tuple(each.operand() for each in operands), complaint=complaint)
            fault = Fault(node, _kind_of_refusal(node, complaint), sighting=seen)
        self._refusals.append(fault)

    def _accident_near(self, nodes: list[fx.Node]) -> Fault | None:
        """The fault behind the nodes, or behind the floats that the booleans among them test."""
        for _ in range(_NEAR):
            for node in nodes:
                if node in self._origins and (fault := self._origins[node].worst) and not fault.deliberate:
                    return fault
            tests = [node for node in nodes if getattr(info(node).result, "dtype", None) == torch.bool]
            nodes = [operand for node in tests for operand in node.all_input_nodes]
        return None

    def _explain(self, node: fx.Node, scan: Scan | Kinds) -> Origins | None:
        if isinstance(scan, Kinds):
            return self._moved(node, scan)
        return Origins(
            *(self._origin(scan, is_nan=each) if scan.kinds.has(is_nan=each) else None for each in (True, False))
        )

    def _moved(self, node: fx.Node, seen: Kinds) -> Origins | None:
        """A view or a copy makes nothing. What no operand explains is memory that has not been written yet."""
        known = [self._origins[operand] for operand in reversed(node.all_input_nodes) if operand in self._origins]
        nans, infs = [each.nan for each in known if each.nan], [each.inf for each in known if each.inf]
        origins = Origins(
            nans[0] if nans and seen.has(is_nan=True) else None,
            min(infs, key=lambda fault: fault.deliberate) if infs and seen.has(is_nan=False) else None,
        )
        return origins if origins.worst else None

    def _origin(self, scan: Scan, *, is_nan: bool) -> Fault:
        """An operand's NaN comes first, then its accidental infinity, and only then this op."""
        node, pointwise = scan.node, scan.is_pointwise
        spoiled = [(operand, self._origins[operand]) for operand in node.all_input_nodes if operand in self._origins]
        for operand, origins in spoiled:
            if origins.nan and (is_nan or not pointwise) and scan.meeting(operand).nan_at_nan:
                return origins.nan
        for operand in info(node).whole if is_nan and not spoiled else ():
            if operand in self._origins and (passed := self._origins[operand].worst) and not passed.deliberate:
                return passed
        mask = None
        for operand, origins in spoiled:
            meeting = scan.meeting(operand)
            if origins.inf and (meeting.nan_at_inf if is_nan else meeting.inf_at_inf):
                if not origins.inf.deliberate:
                    return origins.inf
                mask = origins.inf
        if mask is not None and not is_nan and not scan.has_new_infinity():
            return mask
        fault = born_at(scan, scan.first_nan if is_nan else scan.first_inf)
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
