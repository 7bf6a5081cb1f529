"""Where each op on a tape was called: its stack and its module."""

import itertools
from functools import cached_property
from types import FrameType

from fxnan._torch.frames import outward
from fxnan.findings import Frame, Site
from fxnan.graph.sites import caller_among, stack_of
from fxnan.runtime.eager.modules import KnownNames
from fxnan.runtime.eager.tape import TapedOp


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
