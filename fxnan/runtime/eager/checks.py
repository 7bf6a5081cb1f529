"""Where each op on a tape was called, and what the ops' own checks say about a value that no replay can explain."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from types import FrameType

import torch

from fxnan import kinds
from fxnan._torch.frames import outward
from fxnan._torch.ops import is_view, qualified_name, short_name
from fxnan.findings import Event, Frame, Phase, Site
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.sites import caller_among, stack_of
from fxnan.graph.tensors import peaks_of
from fxnan.hazards.causes import number_text
from fxnan.runtime import events
from fxnan.runtime.eager.modules import KnownNames
from fxnan.runtime.eager.suspects import read_extremes
from fxnan.runtime.eager.tape import Memory, Tape, TapedOp, View


class Places:
    def __init__(
        self, entries: list[TapedOp], names: KnownNames, anchor: FrameType | None, caller: tuple[Frame, ...]
    ) -> None:
        """`anchor` is the frame that holds the block, and `caller` the place that has the fault explained."""
        self.entries, self.names, self.caller = entries, names, caller
        self._anchor = anchor
        self._sites: dict[TapedOp, Site] = {}

    def site_of(self, entry: TapedOp) -> Site:
        """A backward op has the place of its forward op, if that is known and it was not called from Python."""
        if entry not in self._sites:
            stack, module = stack_of(entry.positions), entry.module
            if entry.running is not None and not stack:
                maker = self.makers.get(entry.running)
                return Site(stack=self.caller) if maker is None or maker is entry else self.site_of(maker)
            if self._anchor is not None and entry.positions and entry.positions[-1][0] is self._anchor.f_code:
                stack = self._around + stack
            self._sites[entry] = Site(stack=stack, module="" if module is None else self.names.paths.get(module, ""))
        return self._sites[entry]

    @cached_property
    def makers(self) -> dict[int, TapedOp]:
        """The forward op of each autograd node. A write to a view gets its nodes only after it has run."""
        makers: dict[int, TapedOp] = {}
        for before, entry in itertools.pairwise([None, *self.entries]):
            assert entry is not None
            makers.update(dict.fromkeys(entry.numbers, entry))
            if before is not None and before.writes and before.has_gradients:
                makers.update(dict.fromkeys(entry.numbers[:-1] if entry.is_differentiated else entry.numbers, before))
        return makers

    @cached_property
    def _around(self) -> tuple[Frame, ...]:
        """If the block is in a library, the frames from the user's call to it."""
        assert self._anchor is not None
        stack = caller_among((each.f_code, each.f_lasti) for each in outward(self._anchor))
        return stack[:-1] if stack_of([(self._anchor.f_code, 0)]) else stack


_BY_CHECKS = "; a replay could not show it, so this is the first op on its way whose check failed"


class Checks:
    def __init__(self, earlier: Tape, tape: Tape, places: Places) -> None:
        self._earlier, self._tape, self._places = earlier, tape, places

    @cached_property
    def failed(self) -> dict[TapedOp, float]:
        """Each op whose check saw Inf or NaN, with the worst that it saw."""
        checked = [entry for entry in self._places.entries if entry.extremes]
        seen = zip(checked, read_extremes([entry.extremes for entry in checked]), strict=True)
        bad = ((entry, [value for value in values if not math.isfinite(value)]) for entry, values in seen)
        return {entry: max(values, key=math.isnan) for entry, values in bad if values}

    def event(self, values: Iterable[View | torch.Tensor], *, only_earlier: bool = False) -> Event | None:
        """At the first failed check on the way to the values that has no passed one after it."""
        left = list(self._follow(self._earlier, {}).values())
        peaks = peaks_of([self._as_it_arrived(view) for view, _ in left])
        carried = {view: entry for (view, entry), peak in zip(left, peaks, strict=True) if not math.isfinite(peak)}
        origins = self._follow(self._tape, {view.memory: (view, entry) for view, entry in carried.items()})
        found = {origins[each.memory][1] for each in values if isinstance(each, View) and each.memory in origins}
        first = next((entry for entry in self.failed if entry in found), None)
        return None if first is None or (only_earlier and first not in carried.values()) else self._event_at(first)

    def _follow(self, tape: Tape, origins: dict[Memory, tuple[View, TapedOp]]) -> dict[Memory, tuple[View, TapedOp]]:
        """For each result that may be spoiled, the op that failed first on its way."""
        order = {entry: position for position, entry in enumerate(self.failed)}
        for entry in tape.entries:
            passed = [origins[view.memory][1] for view in entry.operands if view.memory in origins]
            origin = min(passed, key=order.__getitem__, default=entry if entry in order else None)
            for view in () if is_view(entry.op) else entry.outputs:
                if origin is None or not view.is_float or (entry.extremes and entry not in order):
                    origins.pop(view.memory, None)
                else:
                    origins[view.memory] = view, origin
        return origins

    def _as_it_arrived(self, view: View) -> torch.Tensor | None:
        """A value that was masked on the earlier tape must not take the blame through a buffer."""
        old = self._tape.overwritten.get(view.memory)
        return view.on(view.memory() if old is None else old)

    def _event_at(self, entry: TapedOp) -> Event:
        site, value = self._places.site_of(entry), number_text(self.failed[entry])
        phase: Phase = "forward" if entry.running is None else "backward"
        forward = entry if entry.running is None else self._places.makers.get(entry.running, entry)
        cause, fix = f"{short_name(entry.op)} gave {value}{_BY_CHECKS}", kinds.UNEXPLAINED.fix
        if qualified_name(entry.op) in UNINITIALISED:
            cause = f"the tensor that is allocated here holds {value} when first read, and no op has written to it"
            fix = "look at the kernel outside PyTorch that fills it; if there is none, use zeros instead of empty"
        return replace(events.unexplained(site.stack, phase, cause, fix), op=short_name(forward.op), module=site.module)
