"""Follow what escaped from a watched step back to its birth: by a replay or, failing that, by the ops' checks."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from types import FrameType
from typing import NamedTuple

import torch

from fxnan import kinds
from fxnan._torch.frames import outward
from fxnan._torch.modules import unwrapped
from fxnan._torch.ops import is_view, qualified_name, short_name
from fxnan.errors import GuardWarning
from fxnan.findings import Event, Frame, Phase, Site
from fxnan.graph.sites import caller_among, stack_of
from fxnan.graph.step import Sink, SinkRole, Spec
from fxnan.guard import events
from fxnan.hazards.causes import number_text
from fxnan.hazards.faults import Fault
from fxnan.hazards.samples import batch_size, samples_of
from fxnan.ranges.rules.factories import UNINITIALISED
from fxnan.watching.modules import Modules, Names, RootCall
from fxnan.watching.replay import Replay
from fxnan.watching.suspects import read_extremes
from fxnan.watching.tape import Entry, Memory, Tape, View

_BY_CHECKS = "; a replay could not show it, so this is the first op on its way whose check failed"
_FROM_AN_ARRIVAL = (kinds.ARRIVED, kinds.ZERO_TIMES_INF, kinds.INF_MINUS_INF, kinds.MASKED_SOFTMAX)
"""A replay takes what an earlier tape made for an input, and its -inf for a mask."""


class Escape(NamedTuple):
    role: SinkRole
    name: str
    value: View | torch.Tensor
    is_sure: bool = True
    """False for a value that is gone, so that only a replay can tell whether it was spoiled."""


class Trail:
    def __init__(
        self, tape: Tape, earlier: Tape, modules: Modules, anchor: FrameType | None, caller: tuple[Frame, ...]
    ) -> None:
        """`earlier` is the tape before this one, and `caller` the place that has the fault explained."""
        self.names = Names(modules, tape)
        self.entries = [*earlier.entries, *tape.entries]
        self._tape, self._modules, self._anchor, self._caller = tape, modules, anchor, caller
        self._sites: dict[Entry, Site] = {}

    def event(self, escapes: Sequence[Escape], *, scale: float = 1.0) -> Event | None:
        """None if they are a mask's infinities, or if they go away without the loss scale."""
        event = None
        try:
            replay = self._replay([each.value for each in escapes], scale=scale)
            nodes = [(replay.node_of(each.value), each) for each in escapes]
            origins = replay.tracer.origins
            nodes = [(node, each) for node, each in nodes if each.is_sure or node is None or node in origins]
            escapes = [each for _, each in nodes]
            faults = self._faults(
                replay, [Sink(node, each.role, each.name) for node, each in nodes if node is not None]
            )
            if scale > 1:  # a gradient that the replay could not compute is still scaled
                faults = [each for each in faults if each.source is None or _is_read_by_forward(each, replay)]
            if (fault := next((each for each in faults if self._is_credible(each, replay)), None)) is not None:
                is_older = fault.kind in _FROM_AN_ARRIVAL
                event = (self._from_checks(escapes, before=True) if is_older else None) or self._event_of(fault, replay)
            elif not faults and all(node in origins for node, _ in nodes):
                return None
        except Exception as error:  # whatever went wrong, the fault must still be reported
            warnings.warn(f"fxnan could not replay the step: {error!r}", GuardWarning, stacklevel=1)
        if event is None and scale > 1:
            return None
        event = event or self._from_checks(escapes) or self._unexplained(escapes)
        return events.with_damage(event, [(each.role, each.name or str(at)) for at, each in enumerate(escapes)])

    def event_behind_error(self) -> Event | None:
        """For the error that has ended the step, if one of PyTorch's domain checks raised it."""
        last = self._tape.entries[-1] if self._tape.entries else None
        replay = self._replay([], refused=last)
        fault = replay.tracer.last_refusal
        return None if fault is None else self._event_of(fault, replay)

    def site_of(self, entry: Entry) -> Site:
        """A backward op has the place of its forward op, if that is known and it was not called from Python."""
        if entry not in self._sites:
            stack, module = stack_of(entry.positions), entry.module
            if entry.running is not None and not stack:
                maker = self.makers.get(entry.running)
                return Site(stack=self._caller) if maker is None or maker is entry else self.site_of(maker)
            if self._anchor is not None and entry.positions and entry.positions[-1][0] is self._anchor.f_code:
                stack = self._around + stack
            self._sites[entry] = Site(stack=stack, module="" if module is None else self.names.paths.get(module, ""))
        return self._sites[entry]

    @cached_property
    def makers(self) -> dict[int, Entry]:
        """The forward op of each autograd node. A write to a view gets its nodes only after it has run."""
        makers: dict[int, Entry] = {}
        for before, entry in itertools.pairwise([None, *self.entries]):
            assert entry is not None
            makers.update(dict.fromkeys(entry.numbers, entry))
            if before is not None and before.writes and before.has_gradients:
                makers.update(dict.fromkeys(entry.numbers[:-1] if entry.is_differentiated else entry.numbers, before))
        return makers

    @cached_property
    def failed(self) -> dict[Entry, float]:
        """Each op whose check saw Inf or NaN, with the worst that it saw."""
        checked = [entry for entry in self.entries if entry.extremes]
        seen = zip(checked, read_extremes([entry.extremes for entry in checked]), strict=True)
        bad = ((entry, [value for value in values if not math.isfinite(value)]) for entry, values in seen)
        return {entry: max(values, key=math.isnan) for entry, values in bad if values}

    @cached_property
    def _around(self) -> tuple[Frame, ...]:
        """If the block is in a library, the frames from the user's call to it."""
        assert self._anchor is not None
        stack = caller_among((each.f_code, each.f_lasti) for each in outward(self._anchor))
        return stack[:-1] if stack_of([(self._anchor.f_code, 0)]) else stack

    def _replay(self, wanted: list[View | torch.Tensor], *, scale: float = 1.0, refused: Entry | None = None) -> Replay:
        replay = Replay(self._tape, self.site_of, self.names.tensors)
        replay.run(wanted, scale=scale, refused=refused)
        return replay

    def _faults(self, replay: Replay, sinks: list[Sink]) -> list[Fault]:
        """One that reaches nothing made a domain check fail. The user has caught that error, unless it was a BCE's."""
        faults = replay.tracer.faults(replay.step, sinks)
        has_failed_bce = any(short_name(entry.op) == "binary_cross_entropy" for entry in self.failed)
        return [fault for fault in faults if fault.reaches or has_failed_bce]

    def _is_credible(self, fault: Fault, replay: Replay) -> bool:
        """Not if the op's own check passed in the real step: then the replay has gone another way."""
        entry = replay.entries.get(fault.node)
        if fault.source is not None:
            return not any(fault.source is each for each in replay.strays)
        is_moved = fault.sighting is not None and bool(fault.sighting.growth)
        return entry is None or is_moved or not entry.extremes or entry in self.failed

    def _event_of(self, fault: Fault, replay: Replay) -> Event:
        """The batch is what the model was last called with, and whatever else came from outside, such as a target."""
        calls = [call for call in self._modules.roots if call.arguments]
        own = [call for call in calls if unwrapped(call.module) is self.names.model] or calls[:1]
        arguments = {entry: call for call in own for entry in call.arguments.values()}
        time_first = {entry for entry, call in arguments.items() if _has_time_first(call, entry)}
        inputs = [node for node, source in replay.step.sources.items() if source.role == "input"]
        given = [node for node, entry in replay.entries.items() if entry in arguments and node.op == "call_function"]
        batch = {node for node in (*inputs, *given) if replay.entries.get(node) not in time_first}
        last = [node for node in given if arguments[replay.entries[node]] is own[-1]] if self._modules.roots else inputs
        size = batch_size(Spec(replay.tracer.shapes.get(node, ()), torch.bool) for node in last if node in batch)
        return events.event_of(fault, samples_of(fault, replay.step, replay.tracer.shapes.get, size, batch))

    def _from_checks(self, escapes: Sequence[Escape], *, before: bool = False) -> Event | None:
        """The first failed check with no passed one after it. With `before`, only one on the earlier tape."""
        origins: dict[Memory, int] = {}
        for position, entry in enumerate(self.entries):
            if is_view(entry.op):
                continue
            passed = [origins[view.memory] for view in entry.operands if view.memory in origins]
            origin = min(passed, default=position if entry in self.failed else None)
            for view in entry.outputs:
                if origin is None or not view.is_float or (entry.extremes and entry not in self.failed):
                    origins.pop(view.memory, None)
                else:
                    origins[view.memory] = origin
        memories = (each.value.memory for each in escapes if isinstance(each.value, View))
        first = min((origins[memory] for memory in memories if memory in origins), default=None)
        if first is None or (before and first >= len(self.entries) - len(self._tape.entries)):
            return None
        return self._event_at(self.entries[first])

    def _event_at(self, entry: Entry) -> Event:
        site, value = self.site_of(entry), number_text(self.failed[entry])
        phase: Phase = "forward" if entry.running is None else "backward"
        op = short_name(self.makers.get(entry.running, entry).op if entry.running is not None else entry.op)
        cause, fix = f"{short_name(entry.op)} gave {value}{_BY_CHECKS}", kinds.UNEXPLAINED.fix
        if qualified_name(entry.op) in UNINITIALISED:
            cause = (
                f"the tensor that is allocated here holds {value} when it is first read, and no op has written to it"
            )
            fix = "look at the kernel outside PyTorch that fills it; if there is none, use zeros instead of empty"
        return replace(events.unexplained(site.stack, phase, cause, fix), op=op, module=site.module)

    def _unexplained(self, escapes: Sequence[Escape]) -> Event:
        phase: Phase = "backward" if all(each.role == "gradient" for each in escapes) else "forward"
        cause = "no op in the block was seen to make the value; it was there before, or came from outside PyTorch"
        return events.unexplained(
            self._caller, phase, cause, "put the whole step inside the block, from zero_grad() on"
        )


def _is_read_by_forward(fault: Fault, replay: Replay) -> bool:
    entry = replay.entries.get(fault.node)
    return entry is not None and entry.has_gradients and entry.running is None


def _has_time_first(call: RootCall, argument: Entry) -> bool:
    """As PyTorch's attention and recurrent layers take a sequence by default."""
    return getattr(call.module, "batch_first", True) is False and len(argument.operands[0].shape) == 3
