"""One Dynamo graph with its guards: the hooks that the compiler calls, and the wrappers that run at each step."""

import contextvars
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxnan._torch import autograd, provenance
from fxnan.errors import GuardWarning
from fxnan.graph.checks import has_check
from fxnan.graph.joint import mutations, step_of
from fxnan.graph.step import SinkRole
from fxnan.guard import monitor
from fxnan.guard.calls import Call
from fxnan.guard.events import explain_error
from fxnan.guard.flags import Meaning, add_flags
from fxnan.guard.plan import Plan, plan_guards

Boxed = Callable[[list[Any]], Sequence[Any]]
_MOST_COPIED = 2**20  # without gradients, a larger tensor that the graph writes to (a key-value cache) is not copied
_running: contextvars.ContextVar[Call] = contextvars.ContextVar("fxnan_call")


class GuardedGraph:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.plan = Plan()
        self._names = provenance.input_names(module, inputs)
        self._more_may_follow = provenance.ends_in_graph_break(module)
        self._trains = torch.is_grad_enabled()
        self._guarded: set[str] = set()
        self._failure: Exception | None = None

    def see_joint(self, graph: fx.Graph) -> None:
        self.plan, self._failure = Plan(), None
        try:
            self.plan.step = step = step_of(graph, self._names)  # a replay needs only this
            self.plan = plan_guards(step)
        except Exception as error:  # a fault of fxnan's must not stop the user's training
            self._failure = error

    def instrument(self, module: fx.GraphModule, *, is_backward: bool) -> Callable[[Boxed], Boxed]:
        if self._failure is not None and not is_backward:
            message = f"fxnan could not analyse a graph, and checks only its outputs and gradients: {self._failure!r}"
            warnings.warn(message, GuardWarning, stacklevel=1)
        placeholders = module.graph.find_nodes(op="placeholder")
        names = [node.name for node in placeholders]
        overwritten = [placeholders.index(old) for old, _ in mutations(module.graph)]
        can_refuse = any(has_check(node.target, node.args) for node in module.graph.nodes if node.op == "call_function")
        meanings = add_flags(module, self.plan, self._names, self._guarded)
        if is_backward:
            tangents = [i for i, node in enumerate(placeholders) if provenance.describe_placeholder(node)[0]]
            return lambda compiled: _backward(compiled, {i: names[i] for i in tangents}, meanings)
        return lambda compiled: self._forward(compiled, names, overwritten, meanings, can_refuse)

    def monitored(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the whole compiled function, outside autograd, where the call's autograd node can be seen."""

        def run(*args: Any) -> Any:
            call = Call.starting(self.plan)
            first_number = autograd.next_sequence_number()
            token = _running.set(call)
            try:
                outputs = compiled(*args)
            finally:
                _running.reset(token)
            tensors = [each for each in (*outputs, *args) if isinstance(each, torch.Tensor)]
            node = autograd.compiled_node(tensors, since=first_number)
            monitor.after_forward(
                call, node, more_may_follow=self._more_may_follow, grad_enabled=torch.is_grad_enabled()
            )
            return outputs

        return run

    def _forward(
        self, compiled: Boxed, names: list[str], overwritten: list[int], meanings: list[list[Meaning]], can_refuse: bool
    ) -> Boxed:
        def run(args: list[Any]) -> Sequence[Any]:
            call = _running.get()
            call.inputs = dict(zip(names, args, strict=True))
            for position in overwritten:
                if self._trains or args[position].numel() <= _MOST_COPIED:
                    call.inputs[names[position]] = old = args[position].detach().clone()
                    call.overwritten.append((args[position], old))
            try:
                return _without_flags(compiled(args), "output", meanings, call)
            except RuntimeError:
                if can_refuse and (event := explain_error(call)) is not None:
                    monitor.fail(event, [call])
                raise

        return run


def _backward(compiled: Boxed, tangents: dict[int, str], meanings: list[list[Meaning]]) -> Boxed:
    def run(args: list[Any]) -> Sequence[Any]:
        call = monitor.call_of_running_backward()
        if call is not None:
            call.inputs.update((name, args[position]) for position, name in tangents.items())
        return _without_flags(compiled(args), "gradient", meanings, call)

    return run


def _without_flags(
    outputs: Sequence[Any], role: SinkRole, meanings: list[list[Meaning]], call: Call | None
) -> Sequence[Any]:
    count = len(outputs) - len(meanings)
    if call is not None:
        call.flags[role] = list(zip(outputs[count:], meanings, strict=True))
        call.addresses[role] = [each.data_ptr() if isinstance(each, torch.Tensor) else None for each in outputs]
    return outputs[:count]
