"""All that is known of the step that is being watched, and what it says once something has escaped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch.autograd import version_of
from fxnan._torch.frames import Position, is_clipping
from fxnan._torch.ops import is_view
from fxnan._torch.tensors import local
from fxnan.findings import Event
from fxnan.graph.nested import named_tensors
from fxnan.graph.sites import caller_of
from fxnan.graph.step import SinkRole
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.eager.checks import Places
from fxnan.runtime.eager.evidence import SpoiledTensors
from fxnan.runtime.eager.modules import CalledModules, KnownNames, OldBuffers, Output, RootCall
from fxnan.runtime.eager.results import escaped_results
from fxnan.runtime.eager.suspects import extremes_of
from fxnan.runtime.eager.tape import LONGEST_TAPE, Tape, TapedOp, View, view_of
from fxnan.runtime.eager.trail import Escape, TapeTrail
from fxnan.runtime.finite import FiniteCheck
from fxnan.runtime.skips import weights_of

aten = torch.ops.aten


@dataclass
class CallToCapture:
    """A call, with where on the tape it was made and after how many `backward()` calls."""

    model_call: ModelCall
    start: int = 0
    backwards: int = 0

    def gives_way_to(self, module: nn.Module, backwards: int) -> bool:
        """The first module with weights to train since the last `backward()` is the one, if there is any."""
        model = self.model_call.model
        return model is None or (_is_trained(module) and (backwards > self.backwards or not _is_trained(model)))

    def completed(self, tape: Tape, names: KnownNames) -> ModelCall:
        """With what forward has read since, outside the model or as the argument of another call, and has not made."""
        module = self.model_call.module
        inside = set(module.modules()) if module is not None else set()
        arguments = map(view_of, named_tensors((self.model_call.args, self.model_call.kwargs)).values())
        passed = {memory for memory, (role, _) in names.tensors.items() if role != "input"}
        passed.update(view.memory for view in arguments if view is not None)
        found: list[View] = []
        for entry in tape.entries[self.start :]:
            is_outside = entry.module not in inside or entry.op is aten.alias.default
            if is_outside and entry.running is None and entry.op is not aten.lift_fresh.default:
                found += (view for view in entry.operands if view.memory not in passed and view.shape)
            passed.update(view.memory for view in (*entry.operands, *entry.outputs))
        tensors = (view.on(view.memory()) for view in dict.fromkeys(found))
        return replace(self.model_call, others=tuple(each for each in tensors if each is not None))


def _is_trained(model: nn.Module) -> bool:
    return any(weight.requires_grad for weight in model.parameters())


_ALIAS = torch.ops.aten.alias.default


class Record:
    def __init__(self, tape: Tape, modules: CalledModules, anchor: FrameType | None, *, captures: bool) -> None:
        self.tape, self.modules = tape, modules
        self.differentiated: set[int] = set()
        """The sequence numbers of the autograd nodes that a `backward()` has run through."""
        self.backwards = 0
        self.frame: FrameType | None = None
        """Of the `backward()` that is ending. On an accelerator it is another thread's."""
        self._given_call: ModelCall | None = None
        self._earlier, self._anchor, self._captures = Tape(), anchor, captures
        self._to_capture = CallToCapture(ModelCall()) if captures else None
        self._trail: TapeTrail | None = None

    def turn_over(self, *, is_sequel: bool = False) -> Tape:
        """Start a new tape, and let go of the batch. The old one is a sequel if it holds only the end of a step."""
        self.tape.forget_tensors()
        if is_sequel:
            self.tape.entries[:0] = self._earlier.entries[-LONGEST_TAPE:]
        self._earlier, self.tape, self._trail = self.tape, Tape(), None
        self.modules.turn_over()
        self.differentiated, self.backwards = set(), 0
        self._to_capture = CallToCapture(ModelCall()) if self._captures else None
        return self.tape

    def close(self) -> None:
        self.turn_over()
        self._earlier.entries.clear()
        self._anchor = self._to_capture = self._given_call = None

    def note_batch(self, model_call: ModelCall, batch: Mapping[str, Any]) -> None:
        """A trainer knows its batch, whichever modules it goes to."""
        assert self.modules.given is not None
        self._given_call = model_call
        self.modules.note_buffers(self.modules.given)
        self.note_call(self.modules.given, (), batch, [])

    def note_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], positions: list[Position]
    ) -> None:
        call = RootCall(module, {})
        if self._to_capture is not None and self._to_capture.gives_way_to(module, self.backwards):
            self._to_capture = CallToCapture(ModelCall(module, args, kwargs), len(self.tape.entries), self.backwards)
        for name, tensor in (named_tensors(args) | named_tensors(kwargs)).items():
            has_rows = not (nn.parameter.is_lazy(tensor) or tensor.is_nested)
            if has_rows and isinstance(view := self.tape.operand(local(tensor)), View):
                call.arguments[name] = TapedOp(_ALIAS, [view], {}, positions, module, results=[view])
        self.modules.roots.append(call)
        self.tape.entries += call.arguments.values()

    def note_output(self, module: nn.Module, output: Any) -> None:
        """Of a call without gradients. It may be gone by the time that it is judged."""
        for call in self.modules.roots[-1:]:
            tensors = {name: local(each) for name, each in named_tensors(output, "output").items()}
            for name, tensor in tensors.items() if call.module is module else ():
                if isinstance(view := self.tape.operand(tensor), View):
                    call.outputs.append(Output(name, view, extremes_of(tensor)))

    def note_backward(self, frame: FrameType | None) -> None:
        """What the outputs before it have spoiled shows in its loss and gradients."""
        self.backwards, self.frame = self.backwards + 1, frame
        for call in self.modules.roots:
            call.outputs.clear()

    def note_update(self, optimizer: Optimizer, positions: list[Position]) -> None:
        """Its ops are not on the tape, but a graph that is still to be differentiated may need the old weights."""
        if not (self.backwards or self.has_gradients()):
            return
        weights = [local(each) for each in weights_of(optimizer) if each.grad is not None]
        writes = tuple((view, version_of(each)) for each in weights if (view := view_of(each)) is not None)
        self.tape.entries.append(TapedOp(type(optimizer).__name__, [], {}, positions, None, writes=writes))

    def has_gradients(self) -> bool:
        return any(entry.numbers and entry.has_gradients for entry in self.tape.entries)

    def awaits_backward(self) -> bool:
        """Whether a result is still alive that has a gradient, and no `backward()` has run through it."""
        makers = (entry for entry in self.tape.entries if entry.numbers and entry.running is None)
        waiting = (each for each in makers if each.numbers[-1] not in self.differentiated and not is_view(each.op))
        return any(view.memory() is not None for entry in waiting for view in entry.outputs)

    def old_buffers(self) -> OldBuffers | None:
        changed = list(self.modules.changed_buffers(self.tape))
        return OldBuffers(self.modules, self.tape, changed) if changed else None

    def trail(self) -> TapeTrail:
        length = len(self._earlier.entries) + len(self.tape.entries)
        if self._trail is None or len(self._trail.places.entries) != length:
            entries, names = [*self._earlier.entries, *self.tape.entries], KnownNames(self.modules, self.tape)
            places = Places(entries, names, self._anchor, caller_of(self.frame))
            self._trail = TapeTrail(self.tape, self._earlier, self.modules.roots, places)
        return self._trail

    def explain(self, spoiled: SpoiledTensors, scale: float) -> Event | None:
        return self.event_of_refusal() or self.trail().event([self._escape(*each) for each in spoiled], scale=scale)

    def has_doubts(self) -> bool:
        """Whether the step has gone past a domain check that failed."""
        self.tape.refusals = [(entry, refusal) for entry, refusal in self.tape.refusals if refusal.holds()]
        return bool(self.tape.refusals)

    def event_of_refusal(self) -> Event | None:
        """For the first such check. It is given once."""
        if not self.has_doubts():
            return None
        (entry, refusal), self.tape.refusals = self.tape.refusals[0], []
        return self.trail().event_of_refusal(entry, refusal.complaint)

    def may_have_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether an op outside backward, and outside PyTorch's own clipping, has made or written a gradient."""
        views = (view_of(local(each.grad)) for each in weights if each.grad is not None)
        gradients = {view.memory for view in views if view is not None}
        own = (each for each in self.tape.entries if each.running is None and not is_view(each.op))
        writers = (each for each in own if any(view.memory in gradients for view in each.outputs))
        return not all(is_clipping(each.positions) for each in writers)

    def event_in_results(self, *, with_survivors: bool) -> Event | None:
        """For a stretch without a `backward()`: what modules gave, and what was written to buffers and weights."""
        if not any(entry.results for entry in self.tape.entries):
            return None
        if (event := self.event_of_refusal()) is not None:
            return event
        escapes = escaped_results(self.tape, self.modules.roots, self.trail().checks, with_survivors=with_survivors)
        written: list[tuple[SinkRole, torch.Tensor]] = []
        if not self.backwards:
            written += (("buffer", buffer) for _, _, buffer in self.modules.changed_buffers(self.tape))
        written += (("weight", each) for each in self.modules.overwritten_weights(self.tape))
        escapes += (self._escape(*written[at]) for at in FiniteCheck([each for _, each in written]).read())
        return self.trail().event(escapes) if escapes else None

    def name_of(self, tensor: torch.Tensor) -> str:
        return self.trail().places.names.of(local(tensor))

    def trial(self) -> None:
        """The journal has noted the step."""

    def model_call(self) -> ModelCall | None:
        if self._given_call is not None or self._to_capture is None:
            return self._given_call
        return self._to_capture.completed(self.tape, self.trail().places.names)

    def _escape(self, role: SinkRole, tensor: torch.Tensor) -> Escape:
        value = tensor.grad if role == "gradient" and tensor.grad is not None else tensor
        return Escape(role, self.name_of(tensor), self.tape.operand(value if value.is_sparse else local(value)))
