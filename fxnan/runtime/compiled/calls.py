"""What one call of a guarded graph keeps until its step has been checked."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from fxnan._torch.distributed import is_sharded
from fxnan._torch.frames import Stack
from fxnan._torch.modules import unwrapped, users_path
from fxnan._torch.tensors import are_surely_finite, local
from fxnan.findings import Frame
from fxnan.graph.aliases import Layout
from fxnan.graph.joint import InputNames
from fxnan.graph.sites import caller_among
from fxnan.runtime.buffers import CLOCK, Saved
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.compiled.flags import ExitCheck, FlagLayout, Flags
from fxnan.runtime.compiled.invocation import Invocation
from fxnan.runtime.compiled.links import Half, Outline, ResultLink, can_let_go, link_to, note_origin
from fxnan.runtime.compiled.plan import GuardedOp, Plan
from fxnan.runtime.finite import FiniteCheck
from fxnan.runtime.policy import Policy

_NO_STACK = Stack()


@dataclass(eq=False)
class GraphInfo:
    """What all the calls of one graph have in common."""

    policy: Policy
    names: InputNames
    trained: list[int]
    """The positions of the weights that need a gradient, among the graph's arguments."""
    differentiated: list[int]
    """The positions of the other arguments that need one."""
    anchor: int | None
    """The position of a weight or a buffer, which tells apart the modules that share the graph."""
    plan: Plan = field(default_factory=Plan)


@dataclass(slots=True)
class Readings:
    """What one half of a call left behind."""

    layout: FlagLayout
    time: int
    flags: Flags
    storages: dict[int, weakref.ref[torch.UntypedStorage]]
    """Of the outputs that were handed on, to recognise them among another call's inputs."""
    check: FiniteCheck | None = None

    @property
    def is_ready(self) -> bool:
        """Whether reading does not wait."""
        return self.flags.is_ready and (self.check is None or self.check.is_ready)


class GraphCall:
    def __init__(
        self,
        graph: GraphInfo,
        key: object,
        args: Sequence[Any],
        stack: Stack,
        invocation: Invocation | None,
        model_call: ModelCall | None,
    ) -> None:
        self.graph, self.args, self.stack, self.model_call = graph, args, stack, model_call
        self.invocation = invocation
        """None if the graph is the whole of the compiled function."""
        self.upstream = {at: args[at].grad_fn for at in graph.differentiated} if graph.differentiated else {}
        """The autograd node behind each argument that needs a gradient and is no weight; None for a leaf."""
        self.time = next(CLOCK)
        self.key = key
        """The same for the calls of one graph by one module."""
        self.given: dict[Half, tuple[Sequence[str], Sequence[Any]]] = {}
        """The inputs and the incoming gradients, or what stands for them, with their placeholders' names."""
        self.saved: Saved | None = None
        self.models: Sequence[nn.Module] = ()
        self.state: Sequence[Saved] = ()
        """Of the `models` that the compiled function was given, as it began. Only one of its calls has them."""
        self.readings: dict[Half, Readings] = {}
        self.outputs: list[weakref.ref[torch.Tensor] | None] = []
        self.raised: list[ExitCheck] = []
        """The flags that the host found set."""
        self.node: weakref.ref[Node] | None = None
        """None if the call has no gradients."""
        self.awaits_gradient = False
        """If so, only a `backward()` that runs through it can raise its alarms."""
        self.replicas: tuple[nn.Module, bool] | None = None
        """The DDP or FSDP module around the call, and whether its next `backward()` reduces the gradients."""

    @property
    def plan(self) -> Plan:
        return self.graph.plan

    @property
    def copies(self) -> Sequence[Saved]:
        return self.state if self.saved is None else (*self.state, self.saved)

    @property
    def has_node(self) -> bool:
        """Whether a `backward()` can still run through the call's graph."""
        return self.node is not None and self.node() is not None

    @property
    def weights(self) -> list[torch.Tensor]:
        return [self.args[position] for position in self.graph.trained] if self.args else []

    @property
    def caller(self) -> tuple[Frame, ...]:
        return caller_among(self.stack.positions)

    @property
    def inputs(self) -> dict[str, Any]:
        """The inputs and incoming gradients by placeholder name, as they were before the graph ran."""
        return self.inputs_of("backward")

    def inputs_of(self, half: Half) -> dict[str, Any]:
        """As `inputs`, without the gradients for the forward half."""
        old = {id(buffer): value for buffer, value in self.saved.pairs()} if self.saved else {}
        halves = (given for its_half, given in self.given.items() if its_half in ("forward", half))
        return {name: old.get(id(value), value) for given in halves for name, value in zip(*given, strict=True)}

    @property
    def is_on_cpu(self) -> bool:
        return all(each.flags.is_on_cpu for each in self.readings.values())

    @property
    def has_outline(self) -> bool:
        """Whether a replay knows only the size of some incoming gradient's rows."""
        return any(isinstance(each, Outline) for each in self.inputs.values())

    @property
    def alarms(self) -> list[ExitCheck]:
        return [each for each in self.raised if self.is_alarm(each)]

    def is_alarm(self, exit_check: ExitCheck) -> bool:
        return exit_check.role == "gradient" or (exit_check.name, exit_check.test) not in self.plan.masks

    @property
    def prefix(self) -> str:
        """After a graph break inside a submodule, names in the graph are relative to that submodule."""
        modules = self.stack.modules
        paths = (path for root in modules[-1:] for path, each in unwrapped(root).named_modules() if each is modules[0])
        return users_path(next(paths, ""))

    @property
    def weight_names(self) -> dict[int, str]:
        """By id: those of the graph, and the others of the outermost module that was running."""
        names = {id(self.args[at]): self.graph.names[at][1] for at in self.graph.trained if self.args}
        named = (pair for root in self.stack.modules[-1:] for pair in unwrapped(root).named_parameters())
        return names | {id(weight): users_path(name) for name, weight in named}

    def note(self, half: Half, layout: FlagLayout, inputs: Any, outputs: Sequence[Any]) -> Sequence[Any]:
        """Keep what a half has to show, and give its outputs without the flags."""
        readings = self.readings[half] = Readings(layout, next(CLOCK), Flags(layout, outputs[layout.count :]), {})
        for at in layout.handed_on if self.invocation is None else layout.handed_on + layout.scalars:
            readings.storages[at] = _storage_reference(outputs[at])
            if can_let_go(outputs[at]) and self._can_be_run_again():
                note_origin(outputs[at], self, half, layout.keys[at])
        if layout.written or layout.gradients:
            tensors = [*map(inputs.__getitem__, layout.written), *map(outputs.__getitem__, layout.gradients)]
            if not (layout.is_plain and are_surely_finite(tensors)):
                readings.check = FiniteCheck(tensors)
        return outputs[: layout.count]

    def _can_be_run_again(self) -> bool:
        """FSDP takes the weights away."""
        is_whole = self.plan.step is not None and self.plan.is_self_contained
        return is_whole and not (self.stack.is_distributed and any(map(is_sharded, self.stack.modules)))

    def link_inputs(self) -> None:
        """After forward, let go of the inputs that other graphs made. Backward will pass through those too."""
        links = {}
        for at, node in self.upstream.items():
            link = link_to(self.args[at], "forward") if node is not None and can_let_go(self.args[at]) else None
            if link is not None and link.call is not self and link.call.has_node:
                links[link.storage, link.layout] = link
        if links and "forward" in self.given:

            def linked(value: Any) -> Any:
                return links.get((_storage_reference(value), Layout.of(value)), value) if can_let_go(value) else value

            names, values = self.given["forward"]
            self.args, self.given["forward"] = list(map(linked, self.args)), (names, list(map(linked, values)))

    def receive(self, names: Sequence[str], gradients: Iterable[Any]) -> None:
        """Before backward, note the incoming gradients."""

        def stand_in(gradient: torch.Tensor) -> Any:
            link = link_to(gradient, "backward")
            if link is not None and link.call.time > self.time:
                return link
            return Outline(gradient) if Outline.suits(gradient) else gradient

        self.given["backward"] = names, [stand_in(each) if can_let_go(each) else each for each in gradients]

    def takes(self, other: "GraphCall", alarm: ExitCheck) -> bool:
        """Whether the value on which `other` raised the alarm is one of this call's inputs or incoming gradients."""
        half = half_of(alarm)
        storage = None if alarm.position is None else other.readings[half].storages.get(alarm.position)
        if other is self or storage is None or half not in self.given:
            return False
        given = map(_named_by_storage, self.given[half][1])
        return (half == "backward" or self.time > other.time) and any(each is storage for each in given)

    def let_go(self) -> None:
        """Free the inputs and incoming gradients while backward goes on, if it is known already that all is well."""
        is_known = all(each.is_ready for each in self.readings.values())
        if is_known and not self.read():
            self.args = [
                None if role == "input" else each for (role, _), each in zip(self.graph.names, self.args, strict=True)
            ]
            for half, (names, values) in self.given.items():
                self.given[half] = names, list(map(_named_by_storage, values))

    def read(self) -> bool:
        """Say whether there is an alarm. Only the first read of a step has an accelerator to wait for."""
        self.raised = []
        for readings in self.readings.values():
            layout = readings.layout
            self.raised += readings.flags.raised()
            if readings.check is not None and (spoiled := readings.check.read()):
                tests = [*layout.written.values(), *layout.gradients.values()]
                self.raised += (tests[at]["NaN" if math.isnan(spoiled[at]) else "inf"] for at in sorted(spoiled))
        return bool(self.raised and self.alarms)

    @property
    def fired(self) -> list[GuardedOp]:
        """The suspects that made or passed on Inf or NaN, in the order in which they ran."""
        return [suspect for each in self.readings.values() for suspect in each.flags.fired()]

    def release(self) -> None:
        """A user who keeps the loss keeps this call, and must not keep the batch with it."""
        self.args, self.given, self.saved, self.readings, self.invocation = (), {}, None, {}, None
        self.models = self.state = ()
        self.stack, self.replicas, self.upstream, self.model_call = _NO_STACK, None, {}, None


def _storage_reference(tensor: torch.Tensor) -> weakref.ref[torch.UntypedStorage]:
    """Python gives the same object for the same memory, so it still tells two tensors apart when both are gone."""
    return weakref.ref(local(tensor).untyped_storage())


def _named_by_storage(value: Any) -> Any:
    if isinstance(value, ResultLink | Outline):
        return value.storage
    return _storage_reference(value) if isinstance(value, torch.Tensor) else value


def half_of(alarm: ExitCheck) -> Half:
    return "backward" if alarm.role == "gradient" else "forward"
