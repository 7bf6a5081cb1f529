"""Gather the calls of a step, and have them judged once: as `backward()` ends, or the call if none will come."""

import functools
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
from fxnan._torch.interception import is_paused
from fxnan.findings import Event
from fxnan.graph.nested import named_tensors
from fxnan.runtime.compiled.calls import NOTE, FunctionCall, GraphCall
from fxnan.runtime.compiled.evidence import CompiledEvidence
from fxnan.runtime.history.history import HISTORIES
from fxnan.runtime.journal.journal import THIS_THREAD
from fxnan.runtime.monitor.follower import supervisor_of
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.respond.ranks import replica_of, replicas_among, replicated
from fxnan.runtime.respond.skips import SKIPS
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.respond.verdict import conclude, respond

_NO_BACKWARD = frames.BackwardStart([], False, None)


class ThreadState:
    """Knows the compiled function that one thread is in, and its calls that have not been judged yet."""

    def __init__(self) -> None:
        self.number, self.journal = threading.get_ident(), THIS_THREAD.journal
        self.kept: dict[object, list[GraphCall]] = {}
        """A call lives as long as its autograd node. But a value may come from a detached or frozen part, so the last
        call of each graph and module is kept here, and the first too if it has snapshots."""
        self.calls: list[weakref.ref[GraphCall]] = []
        self.backward: Callable[[], _BackwardPass | None] = lambda: None
        self.function: FunctionCall | None = None
        """Of compiled functions that call one another, this is the outermost."""
        self.call: GraphCall | None = None
        """The forward graph of this call is about to run."""

    def add(self, call: GraphCall) -> None:
        first = self.kept.get(call.key)
        self.kept[call.key] = [first[0], call] if first and first[0].snapshots else [call]
        if len(self.calls) % 256 == 255:
            self.calls = [reference for reference in self.calls if reference() is not None]
        self.calls.append(weakref.ref(call))

    def waiting(self) -> list[GraphCall]:
        return list(filter(None, map(operator.call, self.calls)))

    def take(self) -> list[GraphCall]:
        calls, self.calls, self.kept = self.waiting(), [], {}
        return calls


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


this_thread = _PerThread()


@dataclass(slots=True)
class _Note:
    """An autograd node carries this. On an accelerator, backward runs in another thread than forward."""

    call: GraphCall | None
    thread: ThreadState
    outer: "_BackwardPass | None" = None
    """A checkpoint ran the call again in this `backward()`."""


def after_forward(call: GraphCall, node: Node | None) -> None:
    """Keep a graph's call for the judgement of its step."""
    thread = this_thread.state
    if autograd.running_backward() >= 0 and (running := autograd.running_node()) is not None:
        thread = getattr(running, NOTE, _Note(None, thread)).thread  # a checkpoint runs the call again, or a hook does
        backward = _running_backward(thread, call.graph.policy)
        return backward.calls.append(call) if node is None else setattr(node, NOTE, _Note(call, thread, backward))
    if thread.journal.aftermath is not None:  # on several ranks the journal does not listen between two calls
        thread.journal.end_aftermath()
    if call.stack.is_distributed and (module := replicated(call.stack.modules)) is not None:
        call.replicas = module, reduces_next_backward(module)
        if (replica := replica_of(module)).guard is None:
            module.register_forward_hook(_after_replicated_forward)
        replica.guard = call.graph.policy
    if node is not None:
        call.node, call.awaits_gradient = weakref.ref(node), True
        setattr(node, NOTE, _Note(call, thread))
    elif call.stack.checkpoint is not None:
        setattr(call.stack.checkpoint, NOTE, _Note(None, thread))
    thread.add(call)
    return _judge_unless_backward_follows([call], thread) if call.function is None else None


@autograd.untraced
def after_function(function: FunctionCall, uncompiled: GraphCall | None, result: Any) -> None:
    """A compiled function has returned. Unless it was one graph, a further call stands for its `uncompiled` code."""
    thread, calls, function.calls = this_thread.state, function.calls, []
    if uncompiled is None and calls[0].graph.policy.capture_dir is None:
        function.args, function.kwargs = (), {}
    if uncompiled is not None:
        after_forward(uncompiled, None)
        function.note_result(calls, results := named_tensors(result, "output"))
        uncompiled.awaits_gradient = _hear_backward(results.values(), uncompiled.graph.policy, call=uncompiled)
        calls = [] if uncompiled.awaits_gradient else [uncompiled, *calls]
    if calls and not calls[-1].has_node:
        _judge_unless_backward_follows(calls, thread)


def _judge_unless_backward_follows(calls: Sequence[GraphCall], thread: ThreadState) -> None:
    waiting = thread.waiting()
    calls = [call for call in calls if call in waiting]
    # A frozen part of a replicated model must not raise on its own rank alone.
    is_part_of_a_step = any(c.has_node or c.stack.checkpoint or (c.replicas and c.replicas[0].training) for c in calls)
    if not calls or is_part_of_a_step or (torch.is_grad_enabled() and any(call.has_node for call in waiting)):
        return
    thread.calls = [weakref.ref(call) for call in waiting if call not in calls]
    for call in calls:
        thread.kept.pop(call.key, None)
    if sum(call.read() for call in calls) or (calls[0].function and any(calls[0].function.spoiled_results())):
        conclude(CompiledEvidence(thread.journal, calls[0].graph.policy, _NO_BACKWARD, calls))


@autograd.untraced
def stop_at(event: Event | None, call: GraphCall) -> None:
    """Raise for an op that PyTorch refused. Without the graph's own event, a second run has to find the fault."""
    evidence = CompiledEvidence(this_thread.state.journal, call.graph.policy, _NO_BACKWARD, [call])
    if event := event or evidence.trial.birth:
        respond(event, evidence.trial, evidence.policy, "raise")


@autograd.untraced
def _after_replicated_forward(module: nn.Module, args: Any, output: Any) -> None:
    """A rank on which no guarded graph has run, as when Dynamo has given up, must still answer the others."""
    if (policy := replica_of(module).guard) is not None and autograd.running_backward() < 0 and not is_paused():
        _hear_backward(named_tensors(output).values(), policy, replica=module)


def _hear_backward(
    tensors: Iterable[torch.Tensor], policy: Policy, *, call: GraphCall | None = None, replica: nn.Module | None = None
) -> bool:
    """Have a `backward()` through any of the tensors judged, and say whether there can be one."""
    module, reduces = (None, False) if replica is None else (weakref.ref(replica), reduces_next_backward(replica))
    thread = this_thread.state

    def on_gradient(gradients: Any) -> None:
        backward = _running_backward(thread, policy)
        if call is not None and call not in backward.calls:
            backward.add(call)
        if module is not None and (alive := module()) is not None:
            backward.replicas.append((alive, reduces))

    nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None and autograd.running_backward() < 0}
    for node in nodes:
        node.register_prehook(autograd.untraced(on_gradient))
    return bool(nodes)


def call_of_running_backward() -> GraphCall | None:
    """Give the call whose backward graph is about to run. The end of this `backward()` will judge it."""
    note: _Note | None = getattr(autograd.running_node(), NOTE, None)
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
        self.is_retained, self.has_ended = autograd.graph_is_retained(), False
        self.calls: list[GraphCall] = []
        self.replicas: list[tuple[nn.Module, bool]] = []

    def add(self, call: GraphCall) -> None:
        """Hear that gradients are about to flow into the call."""
        self.calls.append(call)
        if (weight := call.first_weight) is not None and weight.is_leaf:
            call.history, call.is_fresh = HISTORIES.find([weight]), weight.grad is None
            if call.history is not None:
                call.history.note_gradient(weight)

    @autograd.untraced
    def finish(self) -> None:
        self.has_ended, journal = True, self.thread.journal
        is_sketched = journal.sketched is not None
        calls = waiting = self.thread.take()
        if waiting != self.calls:
            calls = sorted({*self.calls, *(call for call in waiting if not call.awaits_gradient)}, key=lambda c: c.time)
        try:
            self._judge(calls, waiting)
        finally:
            for call in calls if not self.is_retained else ():
                call.release()
            self.calls, journal.sketched = [], None
            if is_sketched and journal.stretch.calls:  # it has caught up for a fault, and is not listening
                journal.forget() if journal.aftermath is None else journal.turn_over()
            if journal.reader is None and not self.is_retained:  # it need not have heard of this `backward()`
                journal.stretch.has_gradients = False

    def _judge(self, calls: Sequence[GraphCall], waiting: Sequence[GraphCall]) -> None:
        journal = self.thread.journal
        # If `backward()` has followed a sketched call at once, its one graph is the whole step.
        is_whole = journal.sketched and not journal.hears_functions and len(calls) == 1 and not calls[0].is_part
        is_due = not is_whole or SKIPS.has_pending_fault()
        for call in calls:
            if (snapshots := call.snapshots) and (weight := call.first_weight) is not None:
                is_first = next(other for other in calls if other.first_weight is weight) is call
                SKIPS.note_start(weight, snapshots, is_fresh=is_first and call.is_fresh)
            if call.replicas is not None and (call.awaits_gradient or call.stack.checkpoint is not None):
                self.replicas.append(call.replicas)
            is_due |= call.read()
        if not (is_due or self.replicas):
            return self._vouch(calls, ())
        evidence = CompiledEvidence(journal, self.policy, start := frames.backward_start(self.thread.number), calls)
        evidence.dropped = [call for call in waiting if call not in calls] if evidence.is_suspect() else ()
        if supervisor_of(journal) is not None:
            self.replicas += replicas_among(journal.replicas, evidence.weights)
        evidence.replicas, journal.stretch.is_judged = self.replicas if start.accumulates else (), True
        sharded = (weight for module, _ in evidence.replicas for weight in module.parameters() if weight.requires_grad)
        return self._vouch(calls, [*evidence.weights, *sharded]) if conclude(evidence) and start.roots else None

    def _vouch(self, calls: Sequence[GraphCall], others: Sequence[torch.Tensor]) -> None:
        supervisor = supervisor_of(self.thread.journal)
        for call in calls:
            if call.history is None and call.first_weight is not None:
                weights = dict.fromkeys((*(weight for part in calls for weight in part.weights), *others))
                call.history = HISTORIES.find([call.first_weight]) or HISTORIES.take_in(list(weights))[0]
            if call.history is not None:
                UPDATES.vouch(call.history, supervisor or call.graph.policy, checks_each=True)
        for history in {call.history for call in calls if call.history and call.is_on_cpu}:
            history.mark_gradients([w for call in calls if call.history is history for w in call.weights if w.is_leaf])
