"""What one call of a guarded graph keeps until its step has been checked."""

import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.autograd.graph import Node

from fxnan._torch.frames import Stack
from fxnan._torch.modules import unwrapped, users_path
from fxnan._torch.tensors import are_surely_finite, local
from fxnan.capture.scene import Scene
from fxnan.findings import Frame
from fxnan.graph.joint import Names
from fxnan.graph.sites import caller_among
from fxnan.guard.buffers import Saved
from fxnan.guard.entry import Entry
from fxnan.guard.flags import FlagLayout, Sentinel
from fxnan.guard.plan import Plan, Suspect
from fxnan.guard.policy import Policy
from fxnan.guard.screen import Screen

Half = Literal["forward", "backward"]
_clock = itertools.count()
_NO_STACK = Stack()


@dataclass(eq=False)
class Subject:
    """What all the calls of one graph have in common."""

    policy: Policy
    names: Names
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
    flags: list[torch.Tensor]
    storages: dict[int, weakref.ref[torch.UntypedStorage]]
    """Of the outputs that were handed on, to recognise them among another call's inputs."""
    screen: Screen | None = None


class Call:
    def __init__(
        self, subject: Subject, key: object, args: Sequence[Any], stack: Stack, entry: Entry | None, scene: Scene | None
    ) -> None:
        self.subject, self.args, self.stack, self.scene = subject, args, stack, scene
        self.entry = entry
        """None if the graph is the whole of the compiled function."""
        self.upstream = {at: args[at].grad_fn for at in subject.differentiated} if subject.differentiated else {}
        """The autograd node behind each argument that needs a gradient and is no weight; None for a leaf."""
        self.time = next(_clock)
        self.key = key
        """The same for the calls of one graph by one module."""
        self.given: dict[Half, tuple[Sequence[str], Sequence[Any]]] = {}
        """The inputs and the incoming gradients, with their placeholders' names."""
        self.saved: Saved | None = None
        self.readings: dict[Half, Readings] = {}
        self.outputs: list[weakref.ref[torch.Tensor] | None] = []
        self.raised: list[Sentinel] = []
        """The flags that the host found set."""
        self.node: weakref.ref[Node] | None = None
        """None if the call has no gradients."""
        self.awaits_gradient = False
        """If so, only a `backward()` that runs through it can raise its alarms."""
        self.replicas: tuple[nn.Module, bool] | None = None
        """The DDP or FSDP module around the call, and whether its next `backward()` reduces the gradients."""

    @property
    def plan(self) -> Plan:
        return self.subject.plan

    @property
    def has_node(self) -> bool:
        """Whether a `backward()` can still run through the call's graph."""
        return self.node is not None and self.node() is not None

    @property
    def weights(self) -> list[torch.Tensor]:
        return [self.args[position] for position in self.subject.trained] if self.args else []

    @property
    def caller(self) -> tuple[Frame, ...]:
        return caller_among(self.stack.positions)

    @property
    def inputs(self) -> dict[str, Any]:
        """The inputs and incoming gradients by placeholder name, as they were before the graph ran."""
        old = {id(buffer): value for buffer, value in self.saved.pairs()} if self.saved else {}
        pairs = (pair for names, values in self.given.values() for pair in zip(names, values, strict=True))
        return {name: old.get(id(value), value) for name, value in pairs}

    @property
    def alarms(self) -> list[Sentinel]:
        return [each for each in self.raised if self.is_alarm(each)]

    def is_alarm(self, sentinel: Sentinel) -> bool:
        return sentinel.role == "gradient" or (sentinel.name, sentinel.test) not in self.plan.masks

    @property
    def prefix(self) -> str:
        """After a graph break inside a submodule, names in the graph are relative to that submodule."""
        modules = self.stack.modules
        paths = (path for root in modules[-1:] for path, each in unwrapped(root).named_modules() if each is modules[0])
        return users_path(next(paths, ""))

    @property
    def weight_names(self) -> dict[int, str]:
        """By id: those of the graph, and the others of the outermost module that was running."""
        names = {id(self.args[at]): self.subject.names[at][1] for at in self.subject.trained if self.args}
        named = (pair for root in self.stack.modules[-1:] for pair in unwrapped(root).named_parameters())
        return names | {id(weight): users_path(name) for name, weight in named}

    def note(self, half: Half, layout: FlagLayout, inputs: Any, outputs: Sequence[Any]) -> Sequence[Any]:
        """Keep what a half has to show, and give its outputs without the flags."""
        readings = self.readings[half] = Readings(layout, next(_clock), list(outputs[layout.count :]), {})
        for at in layout.handed_on if self.entry is None else layout.handed_on + layout.scalars:
            readings.storages[at] = _storage_reference(outputs[at])
        for at in range(len(layout.sentinels)):
            if not readings.flags[at].is_cpu:  # a CUDA graph reuses its memory
                readings.flags[at] = readings.flags[at].clone()
        if layout.written or layout.gradients:
            tensors = [*map(inputs.__getitem__, layout.written), *map(outputs.__getitem__, layout.gradients)]
            if not (layout.is_plain and are_surely_finite(tensors)):
                readings.screen = Screen(tensors)
        return outputs[: layout.count]

    def takes(self, other: "Call", alarm: Sentinel) -> bool:
        """Whether the value on which `other` raised the alarm is one of this call's inputs or incoming gradients."""
        half = half_of(alarm)
        storage = None if alarm.position is None else other.readings[half].storages.get(alarm.position)
        if other is self or storage is None or half not in self.given:
            return False
        given = (_storage_reference(each) if isinstance(each, torch.Tensor) else each for each in self.given[half][1])
        return (half == "backward" or self.time > other.time) and any(each is storage for each in given)

    def let_go(self) -> None:
        """Free the inputs and incoming gradients while backward goes on, if it is known already that all is well."""
        is_known = all(each.is_cpu for half in self.readings.values() for each in half.flags)
        if is_known and not self.read():
            self.args = [
                None if role == "input" else each for (role, _), each in zip(self.subject.names, self.args, strict=True)
            ]
            for half, (names, values) in self.given.items():
                self.given[half] = (
                    names,
                    [_storage_reference(each) if torch.is_tensor(each) else each for each in values],
                )

    def read(self) -> bool:
        """Say whether there is an alarm. Only the first read of a step has an accelerator to wait for."""
        self.raised = []
        for readings in self.readings.values():
            layout = readings.layout
            for sentinels, flags in zip(layout.sentinels, readings.flags):  # noqa: B905 (the suspects' flags follow)
                bits = [flags.item()] if len(sentinels) == 1 else flags.tolist()
                if True in bits:
                    self.raised += itertools.compress(sentinels, bits)
            if readings.screen is not None and (spoiled := readings.screen.read()):
                tests = [*layout.written.values(), *layout.gradients.values()]
                self.raised += (tests[at]["NaN" if math.isnan(spoiled[at]) else "inf"] for at in sorted(spoiled))
        return bool(self.raised and self.alarms)

    @property
    def fired(self) -> list[Suspect]:
        """The suspects that made or passed on Inf or NaN, in the order in which they ran."""
        halves = ((each.layout.suspects, each.flags[len(each.layout.sentinels) :]) for each in self.readings.values())
        return [suspect for half in halves for suspect, flag in zip(*half, strict=True) if flag.item()]

    def release(self) -> None:
        """A user who keeps the loss keeps this call, and must not keep the batch with it."""
        self.args, self.given, self.saved, self.readings, self.entry = (), {}, None, {}, None
        self.stack, self.replicas, self.upstream, self.scene = _NO_STACK, None, {}, None


def _storage_reference(tensor: torch.Tensor) -> weakref.ref[torch.UntypedStorage]:
    """Python gives the same object for the same memory, so it still tells two tensors apart when both are gone."""
    return weakref.ref(local(tensor).untyped_storage())


def half_of(alarm: Sentinel) -> Half:
    return "backward" if alarm.role == "gradient" else "forward"
