"""Gather the calls of a step, and have them judged once: as `backward()` ends, or the call if none will come."""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from fxnan._torch import autograd, frames
from fxnan._torch.distributed import is_distributed, reduces_next_backward
from fxnan._torch.interception import listener
from fxnan.errors import NonFiniteError
from fxnan.findings import Event
from fxnan.graph.nested import named_tensors
from fxnan.report.text import render_event
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.compiled.calls import GraphCall
from fxnan.runtime.compiled.evidence import CompiledEvidence, batch_of
from fxnan.runtime.compiled.invocation import Invocation
from fxnan.runtime.compiled.outside import Outside, is_all_guarded, note_result
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.holders import SavedModules
from fxnan.runtime.policy import Policy
from fxnan.runtime.ranks import replicated
from fxnan.runtime.state import STATE
from fxnan.runtime.verdict import conclude, stop

_KEY = "fxnan_note"  # the nodes of compiled graphs and checkpoints are Python objects
_NO_BACKWARD = frames.BackwardStart([], False, None)


class ThreadState:
    """The compiled function that one thread is in, and its calls that have not been judged yet."""

    def __init__(self) -> None:
        self.number = threading.get_ident()
        self.kept: dict[object, list[GraphCall]] = {}
        """The last call of each graph and module, for a value that comes from a detached or frozen part; and the
        first, if it wrote to buffers. Any other call lives as long as its autograd node."""
        self.calls: list[weakref.ref[GraphCall]] = []
        self.backward: Callable[[], _BackwardPass | None] = lambda: None
        """The one that is running through its calls."""
        self.supervisor: Callable[[Event], None] | None = None
        """During a step under a trainer's callback, which takes the guard's faults."""
        self.depth = 0
        """Of compiled functions that call one another. Only the outermost has an invocation."""
        self.open_invocation: Callable[[], Invocation | None] = lambda: None
        self.invocation: Invocation | None = None
        self.is_whole = False
        """One graph has been the whole of the running function."""
        self.call: GraphCall | None = None
        """The one whose forward graph is about to run."""
        self.models: Sequence[nn.Module] = ()
        self.state: Sequence[SavedModules] = ()
        """Of the running function's `models`, until its first call with weights takes them."""
        self.ending: Sequence[SavedModules] = ()
        """The same, until the function returns."""
        self.model_call: ModelCall | None = None
        """Only if faults are captured."""

    def hand_over(self, call: GraphCall) -> None:
        call.models, call.state, self.models, self.state = self.models, self.state, (), ()

    def add(self, call: GraphCall) -> None:
        first = self.kept.get(call.key)
        self.kept[call.key] = [first[0], call] if first and first[0].copies else [call]
        if len(self.calls) % 256 == 255:
            self.calls = [each for each in self.calls if each() is not None]
        self.calls.append(weakref.ref(call))

    def waiting(self) -> list[GraphCall]:
        return list(filter(None, map(operator.call, self.calls)))

    def take(self) -> list[GraphCall]:
        calls = self.waiting()
        self.calls, self.kept = [], {}
        return calls


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


this_thread = _PerThread()


@dataclass(slots=True)
class _Note:
    """What an autograd node carries. On an accelerator, backward runs in another thread than forward."""

    call: GraphCall | None
    thread: ThreadState
    outer: "_BackwardPass | None" = None
    """The `backward()` in which a checkpoint ran the call again."""


def after_forward(call: GraphCall, node: Node | None) -> None:
    """Judge the call now, unless more of its step is still to come."""
    thread = this_thread.state
    if autograd.running_backward() >= 0 and (running := autograd.running_node()) is not None:
        return _inside_backward(call, node, getattr(running, _KEY, _Note(None, thread)).thread)
    if call.stack.is_distributed and (module := replicated(call.stack.modules)) is not None:
        call.replicas = module, reduces_next_backward(module)
        _follow(module, call.graph.policy)
    if node is not None:
        call.node, call.awaits_gradient = weakref.ref(node), True
        setattr(node, _KEY, _Note(call, thread))
    elif call.stack.checkpoint is not None:
        setattr(call.stack.checkpoint, _KEY, _Note(None, thread))
    if call.invocation is not None:
        call.invocation.calls.append(call)
    if node is not None or call.invocation is not None or _backward_follows([call], thread):
        return thread.add(call)
    return _judge_now([call])


def after_invocation(invocation: Invocation, result: dict[str, torch.Tensor] | None) -> None:
    """A compiled function that is not one graph has returned."""
    thread, (own, *parts) = this_thread.state, invocation.calls
    after_forward(own, None)
    if result is not None:
        note_result(invocation, result)
    waiting = set(thread.waiting())
    if own not in waiting:  # it ran inside a backward()
        return
    own.awaits_gradient = _hear_backward((result or {}).values(), thread, own.graph.policy, call=own)
    calls = [call for call in (own, *parts) if call in waiting]
    if not own.awaits_gradient and not _backward_follows(calls, thread):
        thread.calls = [
            each for each in thread.calls if (call := each()) is not None and call.invocation is not invocation
        ]
        for call in calls:
            thread.kept.pop(call.key, None)
        _judge_now(calls)


def _backward_follows(calls: Sequence[GraphCall], thread: ThreadState) -> bool:
    for call in calls:
        # A frozen part of a replicated model must not raise on its own rank alone.
        if call.has_node or call.stack.checkpoint is not None or (call.replicas and call.replicas[0].training):
            return True
    return torch.is_grad_enabled() and any(call.has_node for call in thread.waiting())


def _judge_now(calls: Sequence[GraphCall]) -> None:
    outside = Outside(calls, _NO_BACKWARD, _call_of)
    if sum(call.read() for call in calls) or outside.spoiled():
        evidence = CompiledEvidence(calls, calls, outside, calls[0].graph.policy)
        evidence.supervisor = this_thread.state.supervisor
        conclude(evidence)


def stop_at(event: Event, calls: Sequence[GraphCall]) -> None:
    """Raise for an op that PyTorch refused."""
    if (supervisor := this_thread.state.supervisor) is not None:
        supervisor(event)
        raise NonFiniteError(render_event(event), event)
    if listener() is None:
        event = diagnosed(event, lambda: Trial(inputs=batch_of(calls)))
    stop(event, calls[0].graph.policy, (each for call in calls for each in call.copies), calls[0].model_call)


def _inside_backward(call: GraphCall, node: Node | None, thread: ThreadState) -> None:
    """A checkpoint runs the call again, or a hook runs it. It belongs to the `backward()` that is running."""
    backward = _running_backward(thread, call.graph.policy)
    if node is None:
        backward.calls.append(call)
    else:
        setattr(node, _KEY, _Note(call, thread, backward))


def _follow(module: nn.Module, policy: Policy) -> None:
    """A rank on which Dynamo has given up, as at its recompile limit, must still answer the others."""
    if (replica := STATE.replica(module)).guard is None:
        module.register_forward_hook(_after_replicated_forward)
    replica.guard = policy


@autograd.untraced
def _after_replicated_forward(module: nn.Module, args: Any, output: Any) -> None:
    if (policy := STATE.replica(module).guard) is not None and autograd.running_backward() < 0:
        replicas = module, reduces_next_backward(module)
        _hear_backward(named_tensors(output).values(), this_thread.state, policy, replicas=replicas)


def _hear_backward(
    tensors: Iterable[torch.Tensor],
    thread: ThreadState,
    policy: Policy,
    *,
    call: GraphCall | None = None,
    replicas: tuple[nn.Module, bool] | None = None,
) -> bool:
    """Have a `backward()` through any of the tensors judged, and say whether there can be one."""
    module, reduces = (weakref.ref(replicas[0]), replicas[1]) if replicas else (None, False)

    def on_gradient(gradients: Any) -> None:
        backward = _running_backward(thread, policy)
        if call is not None and call not in backward.calls:
            backward.add(call)
        if module is not None and (alive := module()) is not None:
            backward.replicas.append((alive, reduces))

    nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    for node in nodes:
        node.register_prehook(autograd.untraced(on_gradient))
    return bool(nodes)


def _call_of(node: Node) -> GraphCall | None:
    note: _Note | None = getattr(node, _KEY, None)
    return None if note is None else note.call


def call_of_running_backward() -> GraphCall | None:
    """The call whose backward graph is about to run. The end of this `backward()` will judge it."""
    note: _Note | None = getattr(autograd.running_node(), _KEY, None)
    if note is None or (call := note.call) is None:
        return None
    is_nested = note.outer is not None and not note.outer.has_ended
    backward = note.outer if note.outer and is_nested else _running_backward(note.thread, call.graph.policy)
    backward.add(call)
    return call


def _running_backward(thread: ThreadState, policy: Policy) -> "_BackwardPass":
    backward, number = thread.backward(), autograd.running_backward()
    if backward is None or backward.number != number:
        backward = _BackwardPass(thread, policy, number)
        thread.backward = weakref.ref(backward)
        if is_distributed():  # DDP and FSDP finish in callbacks of their own, and this must come after those
            autograd.after_backward(functools.partial(autograd.after_backward, backward.finish))
        else:
            autograd.after_backward(backward.finish)
    return backward


class _BackwardPass:
    def __init__(self, thread: ThreadState, policy: Policy, number: int) -> None:
        self.thread, self.policy, self.number = thread, policy, number
        self.is_retained = autograd.graph_is_retained()
        self.calls: list[GraphCall] = []
        self.replicas: list[tuple[nn.Module, bool]] = []
        """The replicated modules that it runs through, each with whether its gradients are reduced."""
        self.fresh: set[int] = set()
        """The ids of weights that had no gradient yet, so that no step is being accumulated."""
        self.has_ended = False

    def add(self, call: GraphCall) -> None:
        """Gradients are about to flow into the call."""
        self.calls.append(call)
        first = [call.args[at] for at in call.graph.trained[:1] if call.args]
        if (history := STATE.histories.find(first)) is not None:
            history.note_gradient(first[0])
        if call.copies and any(each.is_leaf and each.grad is None for each in call.weights[:1]):
            self.fresh.add(id(call.weights[0]))

    @autograd.untraced
    def finish(self) -> None:
        self.has_ended = True
        calls = counted = self.thread.take()
        if calls != self.calls:
            reached = set(self.calls)
            calls = sorted(reached.union(calls), key=lambda call: call.time)
            counted = [call for call in calls if call in reached or not call.awaits_gradient]
        try:
            start = frames.backward_start(self.thread.number)
            outside = None if is_all_guarded(counted, start) else Outside(counted, start, _call_of)
            needs_judging = outside is not None or STATE.skips.has_pending_fault()
            for call in counted:
                if call.copies or call.replicas is not None:
                    self._take_in(call)
                needs_judging |= call.read()
            if not (needs_judging or self.replicas):
                self._vouch(counted, ())
                return
            evidence = CompiledEvidence(calls, counted, outside or Outside(counted, start, _call_of), self.policy)
            evidence.replicas, evidence.supervisor = self.replicas * start.accumulates, self.thread.supervisor
            if conclude(evidence) and start.roots:
                sharded = (
                    each for module, _ in evidence.replicas for each in module.parameters() if each.requires_grad
                )
                self._vouch(counted, itertools.chain(evidence.weights, sharded))
        finally:
            for call in counted if not self.is_retained else ():
                call.release()
            self.calls = []

    def _vouch(self, calls: Sequence[GraphCall], others: Iterable[torch.Tensor]) -> None:
        """The gradients are finite, so a weight that is spoiled next is the optimizer's doing."""
        updates = STATE.updates
        updates.healthy_backwards += 1
        for call in calls if self.thread.supervisor is None else ():
            if call.graph.trained and call.args:
                known = updates.guarded.get(id(call.args[call.graph.trained[0]]))
                if known is None or known.policy is not call.graph.policy:
                    updates.claim([*call.weights, *others], call.weight_names, call.graph.policy)

    def _take_in(self, call: GraphCall) -> None:
        if call.copies and call.weights:
            weight = call.weights[0]
            for saved in call.copies:
                STATE.skips.note_start(weight, saved, is_fresh=id(weight) in self.fresh)
                self.fresh.discard(id(weight))
        if call.replicas is not None and (call.awaits_gradient or call.stack.checkpoint is not None):
            self.replicas.append(call.replicas)
