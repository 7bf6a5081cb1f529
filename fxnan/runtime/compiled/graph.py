"""Guard one Dynamo graph, with the hooks that the compiler calls and the wrappers that run at each step."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from fxnan._torch import autograd, frames, provenance
from fxnan._torch.interception import is_paused
from fxnan._torch.ops import is_random
from fxnan._torch.provenance import Boxed
from fxnan._torch.tensors import fake_mode
from fxnan._torch.weak import Ref
from fxnan.errors import INTERNAL_ERRORS, GuardWarning
from fxnan.graph.checks import bce_or_nan, has_check
from fxnan.graph.generators import torch_random_state
from fxnan.graph.joint import overwritten_inputs, step_of
from fxnan.runtime.compiled import steps
from fxnan.runtime.compiled.calls import GraphCall, GraphInfo
from fxnan.runtime.compiled.flags import FlagLayout, add_flags
from fxnan.runtime.compiled.notes import Notes
from fxnan.runtime.compiled.plan import Plan, plan_guards
from fxnan.runtime.compiled.stand_ins import Outline, is_too_large
from fxnan.runtime.compiled.steps import this_thread
from fxnan.runtime.compiled.trail import explain_error
from fxnan.runtime.monitor import hooks
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.state.snapshot import Snapshot

_MOST_COPIED = 2**20  # without gradients, a larger tensor that the graph writes to (a key-value cache) is not copied


@dataclass(frozen=True)
class GuardedHalf:
    """Holds what the wrapper around the forward or the backward graph has to know."""

    is_backward: bool
    layout: FlagLayout
    names: list[str]
    """Its inputs have these names."""
    tangents: list[int]
    overwritten: list[int]
    can_refuse: bool


class GuardedGraph:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], policy: Policy) -> None:
        names = provenance.input_names(module, inputs)
        learning = [at for at, value in enumerate(inputs) if getattr(value, "requires_grad", False)]
        trained = [at for at in learning if names[at][0] == "weight"]
        anchor = next((at for at, (role, _) in enumerate(names) if role != "input"), None)
        self.info = GraphInfo(policy, names, trained, [at for at in learning if names[at][0] != "weight"], anchor)
        self._stacks = frames.StackReader(more_may_follow=provenance.ends_in_graph_break(module))
        self._trains = torch.is_grad_enabled()
        self._guarded: set[str] = set()
        self._failure: Exception | None = None
        self._notes = Notes(module, names)
        self.cache_key = self._notes.key

    def see_joint(self, graph: fx.Graph) -> None:
        self.info.plan, self._failure = Plan(), None
        try:
            self.info.plan.step = step = step_of(graph, self.info.names)  # a replay needs only this
            self.info.plan = plan_guards(step)
        except INTERNAL_ERRORS as error:  # a fault of fxnan's must not stop the user's training
            self._failure = error

    def instrument(self, module: fx.GraphModule, *, is_backward: bool) -> GuardedHalf:
        if self._failure is not None and not is_backward:
            message = f"fxnan could not analyse a graph, and checks only its outputs and gradients: {self._failure!r}"
            warnings.warn(message, GuardWarning, stacklevel=1)
        placeholders = module.graph.find_nodes(op="placeholder")
        names = [node.name for node in placeholders]
        overwritten = overwritten_inputs(module.graph)
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.binary_cross_entropy.default):
            node.target = bce_or_nan
        can_refuse = any(has_check(node.target, node.args) for node in module.graph.nodes if node.op == "call_function")
        layout = add_flags(module, self.info.plan, self.info.names, self._guarded)
        tangents = [i for i, node in enumerate(placeholders) if provenance.describe_placeholder(node)[0]]
        return GuardedHalf(is_backward, layout, names, tangents, overwritten, can_refuse)

    def wrapper_for(self, half: GuardedHalf) -> Callable[[Boxed], Boxed]:
        return partial(_backward if half.is_backward else self._forward, half)

    def note_of(self, half: GuardedHalf) -> bytes | None:
        if self._failure is not None or (step := self.info.plan.step) is None:
            return None
        plan, graph = (None, None) if half.is_backward else (self.info.plan, step.graph)
        return self._notes.written((half, plan), graph)

    def recall(self, note: bytes) -> GuardedHalf:
        content: tuple[GuardedHalf, Plan | None] = self._notes.read(note)
        self.info.plan = content[1] or self.info.plan
        return content[0]

    def monitored(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the whole compiled function, outside autograd, where the call's autograd node can be seen."""
        info, step = self.info, self.info.plan.step
        draws = step is None or any(is_random(node.target) for node in step.graph.nodes)
        if this_thread.state.function is None and not is_paused():  # no `Boundary` keeps the hooks for this graph
            hooks.attach(info)

        def run(*args: Any) -> Any:
            if fake_mode() is not None or is_paused():
                return compiled(*args)
            key = id(info), (0 if info.anchor is None else id(args[info.anchor]))
            thread, (stack, is_whole) = this_thread.state, self._stacks.read(key)
            function = thread.function
            call = thread.call = GraphCall(info, key, args, stack, function, is_part=bool(function) and not is_whole)
            if function is not None:
                function.calls.append(call)
            if function is not None and function.is_light and (unit := function.unit) is not None:
                unit.random = unit.random or (torch_random_state() if draws or call.is_part else None)
                if call.is_part:
                    function.is_light = False
                    unit.snapshots = [*unit.snapshots, *filter(None, map(thread.journal.keep_state, unit.models))]
            first_number = autograd.next_sequence_number()
            try:
                outputs = compiled(*args)
            finally:
                thread.call = None
            if call.upstream:
                call.let_go_of_results()
            if call.is_part:
                call.outputs = {at: Ref(output) for at, output in enumerate(outputs) if torch.is_tensor(output)}
            steps.after_forward(call, autograd.compiled_node(outputs, args, since=first_number))
            return outputs

        return run

    def _forward(self, half: GuardedHalf, compiled: Boxed) -> Boxed:
        names, overwritten, layout, can_refuse = half.names, half.overwritten, half.layout, half.can_refuse

        def run(args: list[Any]) -> Sequence[Any]:
            if (call := this_thread.state.call) is None:
                return compiled(args)[: layout.count]
            call.given["forward"] = names, (inputs := list(args))
            if overwritten:
                written = map(inputs.__getitem__, overwritten)
                call.saved = Snapshot([tensor for tensor in written if self._trains or tensor.numel() <= _MOST_COPIED])
            try:
                outputs = compiled(args)
            except RuntimeError:
                if can_refuse and (event := explain_error(call)) is not None:
                    steps.stop_at(event, call)
                raise
            return call.note("forward", layout, inputs, outputs)

        return run


def _backward(half: GuardedHalf, compiled: Boxed) -> Boxed:
    tangents, names, layout = half.tangents, [half.names[at] for at in half.tangents], half.layout

    def run(args: list[Any]) -> Sequence[Any]:
        if (call := steps.call_of_running_backward()) is None:
            return compiled(args)[: layout.count]
        call.given["backward"] = names, [Outline(args[at]) if is_too_large(args[at]) else args[at] for at in tangents]
        written = {at: args[at] for at in layout.written} if layout.written else ()
        gradients = call.note("backward", layout, written, compiled(args))
        if call.upstream and not autograd.graph_is_retained():
            call.let_go()
        return gradients

    return run
