"""Follow what escaped from a watched step back to its birth: by a replay or, failing that, by the ops' checks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from fxnan import kinds
from fxnan._torch.modules import unwrapped
from fxnan._torch.ops import short_name
from fxnan.errors import INTERNAL_ERRORS
from fxnan.findings import Event, Phase
from fxnan.graph.step import Sink, SinkRole, Spec
from fxnan.hazards.faults import Fault
from fxnan.runtime import events
from fxnan.runtime.eager.checks import Checks, Places
from fxnan.runtime.eager.modules import RootCall
from fxnan.runtime.eager.replay import Replay
from fxnan.runtime.eager.tape import Tape, TapedOp, View
from fxnan.trace.samples import batch_size, samples_of

_FROM_AN_ARRIVAL = (kinds.ARRIVED, kinds.ZERO_TIMES_INF, kinds.INF_MINUS_INF, kinds.MASKED_SOFTMAX)
"""A replay takes what an earlier tape made for an input, and its -inf for a mask."""


class Escape(NamedTuple):
    role: SinkRole
    name: str
    value: View | torch.Tensor
    is_sure: bool = True
    """False for a value that is gone, so that only a replay can tell whether it was spoiled."""


class TapeTrail:
    def __init__(self, tape: Tape, earlier: Tape, roots: list[RootCall], places: Places) -> None:
        """`earlier` is the tape before this one."""
        self.places, self.checks = places, Checks(earlier, tape, places)
        self._tape, self._roots = tape, roots

    def event(self, escapes: Sequence[Escape], *, scale: float = 1.0) -> Event | None:
        """None if they are a mask's infinities, or if they go away without the loss scale."""
        event, excuse = None, ""
        try:
            replay = self._replay([each.value for each in escapes], scale=scale)
            origins = replay.tracer.origins
            nodes = [(replay.node_of(each.value), each) for each in escapes]
            nodes = [(node, each) for node, each in nodes if each.is_sure or node is None or node in origins]
            escapes = [each for _, each in nodes]
            sinks = [Sink(node, each.role, each.name) for node, each in nodes if node is not None]
            faults = self._faults(replay, sinks, is_scaled=scale > 1)
            if not faults and all(node in origins for node, _ in nodes):
                return None
            if (fault := next((each for each in faults if self._is_credible(each, replay)), None)) is not None:
                if fault.kind in _FROM_AN_ARRIVAL:
                    event = self.checks.event((each.value for each in escapes), only_earlier=True)
                event = event or self._event_of(fault, replay)
        except INTERNAL_ERRORS as error:  # the fault must still be reported
            excuse = events.failed_replay(error)
        if event is None and scale > 1:
            return None
        event = event or self.checks.event(each.value for each in escapes) or self._unexplained(escapes)
        event = replace(event, cause=event.cause + excuse)
        return events.with_damage(event, [(each.role, each.name or str(at)) for at, each in enumerate(escapes)])

    def event_behind_error(self) -> Event | None:
        """For the error that has ended the step, if one of PyTorch's domain checks raised it."""
        replay = self._replay([], refused=self._tape.entries[-1] if self._tape.entries else None)
        fault = replay.tracer.last_refusal
        return None if fault is None else self._event_of(fault, replay)

    def event_of_refusal(self, entry: TapedOp, complaint: str) -> Event:
        """For a domain check that the step went past."""
        try:
            replay, excuse = self._replay([], refused=entry), events.NOT_REPLAYED
            if (fault := replay.tracer.last_refusal) is not None:
                return self._event_of(fault, replay)
        except INTERNAL_ERRORS as error:  # the fault must still be reported
            excuse = events.failed_replay(error)
        site, kind = self.places.site_of(entry), kinds.FAILED_CHECK
        event = events.unexplained(site.stack, "forward", f"a check of PyTorch's failed: {complaint}{excuse}", kind.fix)
        return replace(event, kind=kind.name, op=short_name(entry.op), module=site.module)

    def _replay(
        self, wanted: list[View | torch.Tensor], *, scale: float = 1.0, refused: TapedOp | None = None
    ) -> Replay:
        replay = Replay(self._tape, self.places.site_of, self.places.names.tensors)
        replay.run(wanted, scale=scale, refused=refused)
        return replay

    def _faults(self, replay: Replay, sinks: list[Sink], *, is_scaled: bool) -> list[Fault]:
        """One that reaches nothing made a domain check fail, and the user has caught that error."""
        faults = [fault for fault in replay.tracer.faults(replay.step, sinks) if fault.reaches]
        # A gradient that the replay could not compute is still scaled.
        return [each for each in faults if not is_scaled or each.source is None or _is_read_by_forward(each, replay)]

    def _is_credible(self, fault: Fault, replay: Replay) -> bool:
        """Not if the op's own check passed in the real step: then the replay has gone another way."""
        entry = replay.entries.get(fault.node)
        if fault.source is not None:
            return not any(fault.source is each for each in replay.strays)
        is_moved = fault.sighting is not None and bool(fault.sighting.growth)
        return entry is None or is_moved or not entry.extremes or entry in self.checks.failed

    def _event_of(self, fault: Fault, replay: Replay) -> Event:
        return events.event_of(fault, rows_of(fault, replay, self._roots, self.places.names.model))

    def _unexplained(self, escapes: Sequence[Escape]) -> Event:
        phase: Phase = "backward" if all(each.role == "gradient" for each in escapes) else "forward"
        cause = "no op in the block was seen to make the value; it was there before, or came from outside PyTorch"
        fix = "put the whole step inside the block, from zero_grad() on"
        return events.unexplained(self.places.caller, phase, cause, fix)


def _is_read_by_forward(fault: Fault, replay: Replay) -> bool:
    entry = replay.entries.get(fault.node)
    return entry is not None and entry.has_gradients and entry.running is None


def rows_of(fault: Fault, replay: Replay, roots: list[RootCall], model: nn.Module | None) -> tuple[int, ...]:
    """The batch is what the model was last called with, and whatever else came from outside, such as a target."""
    calls = [call for call in roots if call.arguments]
    own = [call for call in calls if unwrapped(call.module) is model] or calls[:1]
    arguments = {entry: call for call in own for entry in call.arguments.values()}
    time_first = {entry for entry, call in arguments.items() if _has_time_first(call, entry)}
    inputs = [node for node, source in replay.step.sources.items() if source.role == "input"]
    given = [node for node, entry in replay.entries.items() if entry in arguments and node.op == "call_function"]
    batch = {node for node in (*inputs, *given) if replay.entries.get(node) not in time_first}
    last = [node for node in given if arguments[replay.entries[node]] is own[-1]] if roots else inputs
    size = batch_size(Spec(replay.tracer.shapes.get(node, ()), torch.bool) for node in last if node in batch)
    return samples_of(fault, replay.step, replay.tracer.shapes.get, size, batch)


def _has_time_first(call: RootCall, argument: TapedOp) -> bool:
    """As PyTorch's attention and recurrent layers take a sequence by default."""
    return getattr(call.module, "batch_first", True) is False and len(argument.operands[0].shape) == 3
