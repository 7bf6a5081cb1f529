"""Find, for each finding, the first edit that passes every check, on top of those found before it."""

import contextlib
import itertools
import math
import time
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from fxnan import kinds
from fxnan._torch.ops import short_name
from fxnan._util.progress import progress
from fxnan.fixes.candidates import candidates
from fxnan.fixes.patching import Patcher
from fxnan.fixes.source import Edit, Sources, diff_of, lines_of
from fxnan.graph.run import outputs_of, runs_clean
from fxnan.graph.step import info
from fxnan.hazards.faults import OpLine
from fxnan.witness.evidence import failures_of
from fxnan.witness.survey import Job, Survey, survey

_MOST_ANALYSES = 12
"""For one finding. The checks that need no analysis come first, and refuse most of the wrong edits."""
_RUNS_OF_AN_ANALYSIS = 12
_TOLERANCE = {torch.float16: 5e-3, torch.bfloat16: 1e-2}
_USUAL_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Mending:
    edits: Mapping[OpLine, str]
    """For each finding that is gone, the diff of the edit that removed it."""
    accepted: tuple[Edit, ...]
    is_complete: bool
    """False if the time or the allowed cost ran out."""
    refused: frozenset[OpLine] = frozenset()
    """The findings on lines that can be edited, for which no edit passed."""

    @property
    def diff(self) -> str:
        """Of all the edits together."""
        return diff_of(change for edit in self.accepted for change in edit)


def mend(
    job: Job,
    found: Survey,
    seconds: float = math.inf,
    leave: Container[tuple[object, ...]] = (),
    cost: float = math.inf,
) -> Mending:
    """An edit that fails at first gets a second try, since another finding may have stood in its way.

    `leave` holds the file, line and op of each finding that wants no edit. The checks end after `seconds`, or once
    their runs have reached `cost`, in the unit of `Step.cost`.
    """
    deadline, mender = time.monotonic() + seconds, _Mender(job, found)
    edits: dict[OpLine, Edit] = {}
    tried_with: dict[OpLine, int] = {}
    refused: set[OpLine] = set()
    is_complete = True
    with progress("checking fixes", len(mender.spots)) as show:
        for count, spot in enumerate(mender.spots * 2):
            if spot in edits or spot[:3] in leave or tried_with.get(spot) == len(edits) or not is_complete:
                continue
            tried_with[spot], mender.analyses = len(edits), 0
            refused |= {spot} if mender.can_edit(spot) else set()
            for edit in mender.candidates_for(spot):
                show(count, f"{len(edits)} of {len(mender.spots)} mended")
                is_complete = time.monotonic() < deadline and mender.cost < cost
                if not is_complete or mender.analyses >= _MOST_ANALYSES:
                    break
                if gone := mender.accept(spot, edit):
                    edits |= dict.fromkeys(gone, edit)
                    break
            if not is_complete:
                refused.discard(spot)
    for edit, later in itertools.combinations(dict.fromkeys(edits.values()), 2):
        if (
            lines_of(edit) & lines_of(later)
            and later in edits.values()
            and is_complete
            and mender.is_needless(edit, edits)
        ):
            edits = {spot: later if its == edit else its for spot, its in edits.items()}
    whole = _joined_by_line(edits.values())
    diffs = {spot: diff_of(next(one for one in whole if edit[0] in one)) for spot, edit in edits.items()}
    return Mending(diffs, tuple(whole), is_complete, frozenset(refused - edits.keys()))


def _joined_by_line(edits: Iterable[Edit]) -> list[Edit]:
    """Edits that share a line become one, so that each finding there shows the line as it is to be."""
    joined: list[Edit] = []
    for edit in edits:
        near = [other for other in joined if lines_of(other) & lines_of(edit)]
        joined = [*(other for other in joined if other not in near), tuple(dict.fromkeys(sum(near, ()) + edit))]
    return joined


class _Mender:
    def __init__(self, job: Job, found: Survey) -> None:
        self._job, self._found = job, found
        self._sources, self._patcher = Sources(), job.program.patcher or Patcher()
        self._suspects = found.wanted()
        self._witnesses = {spot: suspect.seen[0] for spot, suspect in found.suspects.items() if suspect.seen}
        self._troubles = _troubles(found)
        self.spots = [] if job.program.is_meta else list(self._suspects)
        """Without values, nothing shows that the outputs are unchanged."""
        self.accepted: Edit = ()
        self.analyses = self.cost = 0

    @cached_property
    def _outputs(self) -> dict[str, torch.Tensor] | None:
        return outputs_of(self._job.space.program)

    @cached_property
    def _tolerance(self) -> float:
        nodes = (node for node in self._found.paths[0].step.graph.nodes if node.op == "call_function")
        dtypes = {info(node).float_dtype for node in nodes}
        return max((_TOLERANCE.get(dtype, _USUAL_TOLERANCE) for dtype in dtypes), default=_USUAL_TOLERANCE)

    def can_edit(self, spot: OpLine) -> bool:
        places = (info(fault.node) for fault in self._suspects[spot].faults)
        frames = {each.site.frame for each in places if each.phase != "update"}
        found = ((frame, self._sources.expression(frame)) for frame in frames if frame is not None)
        return any(place is not None and self._patcher.reaches(place[0], frame) for frame, place in found)

    def candidates_for(self, spot: OpLine) -> list[Edit]:
        suspect = self._suspects[spot]
        return candidates(
            suspect.faults, suspect.path.ranges, self._sources, example_fails=bool(self._on_example(spot))
        )

    def _on_example(self, spot: OpLine) -> list[kinds.Kind]:
        return [each.fault.kind for each in self._suspects[spot].seen if each.program is self._job.program]

    def accept(self, spot: OpLine, edit: Edit) -> list[OpLine]:
        """If the edit passes, keep it and give the spots that it clears."""
        is_swap = any(fault.kind.edit == "swap" for fault in self._suspects[spot].faults)
        before, cost = self._outputs, self._found.paths[0].step.cost
        self.cost += cost
        try:
            with self._patcher.applied(self.accepted + edit):
                if not ((is_swap or self._keeps(before)) and self._passes_witness(spot)):
                    return []
                self.analyses += 1
                self.cost += _RUNS_OF_AN_ANALYSIS * cost
                troubles = self._troubles_now()
        except (SyntaxError, ValueError):  # also an InputError, if the example no longer runs
            return []
        if spot in troubles or not troubles <= self._troubles:
            return []
        gone = [each for each in self.spots if each in self._troubles - troubles]
        if any(kinds.CONSTANT in self._on_example(each) for each in gone if each != spot):
            return []  # the example reads a masked position, which a finite mask would only hide
        self.accepted, self._troubles = self.accepted + edit, troubles
        if is_swap:  # the loss was wrong, and later edits must keep the right one
            with self._patcher.applied(self.accepted):
                self._outputs = outputs_of(self._job.space.program)
        return gone

    def is_needless(self, edit: Edit, edits: Mapping[OpLine, Edit]) -> bool:
        """Tell whether the other edits do all that this one does."""
        rest = tuple(change for other in edits.values() if other != edit for change in other)
        with contextlib.suppress(SyntaxError, ValueError), self._patcher.applied(rest):
            return edit in edits.values() and self._keeps(self._outputs) and self._troubles_now() <= self._troubles
        return False

    def _troubles_now(self) -> set[Hashable]:
        after = survey(self._job)
        after.add(each for witness in self._witnesses.values() for each in failures_of(witness.program))
        return _troubles(after)

    def _keeps(self, before: Mapping[str, torch.Tensor] | None) -> bool:
        """Whether the example's outputs are unchanged, as far as they were finite."""
        after = outputs_of(self._job.space.program)
        if before is None or after is None:
            return before is None
        return before.keys() == after.keys() and all(_is_close(before[k], after[k], self._tolerance) for k in before)

    def _passes_witness(self, spot: OpLine) -> bool:
        """It may still fail at another finding, which is then not this edit's to mend."""
        if spot not in self._witnesses or runs_clean(program := self._witnesses[spot].program):
            return True
        spots = {OpLine.of(each.fault) for each in failures_of(program)}
        return bool(spots) and spots <= self._troubles - {spot}


def _troubles(found: Survey) -> set[Hashable]:
    """Whatever keeps a report from being clean."""
    troubles: set[Hashable] = {*found.suspects, *found.close_calls}
    for path in found.paths:
        troubles |= {short_name(node.target) for node in path.ranges.without_rule}
        troubles |= {OpLine.at(conflict.writer) for conflict in path.step.conflicts}
        if path.step.error is not None:
            troubles.add(type(path.step.error).__name__)
    return troubles


def _is_close(before: torch.Tensor, after: torch.Tensor, tolerance: float) -> bool:
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        return False
    if not (before.is_floating_point() or before.is_complex()):
        return torch.equal(before, after)
    is_finite, wide = before.isfinite(), torch.promote_types(before.dtype, torch.float32)
    old, new = before[is_finite].to(wide), after[is_finite].to(wide)
    scale = float(old.abs().median()) if old.numel() else 0.0
    return torch.allclose(new, old, rtol=tolerance, atol=tolerance * scale / 10)
