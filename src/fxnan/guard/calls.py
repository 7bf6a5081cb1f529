"""What one call of a guarded graph keeps until its step has been checked."""

import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node

from fxnan._torch.autograd import Storage, storage_of
from fxnan._torch.frames import Stack
from fxnan._torch.modules import unwrapped, users_path
from fxnan.findings import Frame
from fxnan.graph.joint import Names
from fxnan.graph.sites import caller_among
from fxnan.guard.buffers import Saved
from fxnan.guard.entry import Entry
from fxnan.guard.flags import Layout, Meaning, Sentinel
from fxnan.guard.plan import Plan
from fxnan.guard.policy import Policy
from fxnan.guard.screen import Screen

Half = Literal["forward", "backward"]
_clock = itertools.count()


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


class Readings(NamedTuple):
    """What one half of a call left behind."""

    layout: Layout
    flags: Sequence[torch.Tensor]
    screen: Screen
    storages: dict[int, Storage]
    """Of the outputs that were handed on, to recognise them among another call's inputs."""
    time: int


class Call:
    def __init__(self, subject: Subject, args: Sequence[Any], stack: Stack, entry: Entry | None) -> None:
        self.subject, self.args, self.stack = subject, args, stack
        self.entry = entry
        """None if the graph is the whole of the compiled function."""
        self.time = next(_clock)
        self.key = id(subject), (0 if subject.anchor is None else id(args[subject.anchor]))
        self.given: dict[Half, tuple[Sequence[str], Sequence[Any]]] = {}
        """The inputs and the incoming gradients, with their placeholders' names."""
        self.saved: Saved | None = None
        self.readings: dict[Half, Readings] = {}
        self.outputs: list[weakref.ref[torch.Tensor] | None] = []
        self.raised: list[Meaning] = []
        """The flags that the host found set."""
        self.node: weakref.ref[Node] | None = None
        """None if the call has no gradients."""
        self.replicas: tuple[nn.Module, bool] | None = None
        """The DDP or FSDP module around the call, and whether its next `backward()` reduces the gradients."""

    @property
    def plan(self) -> Plan:
        return self.subject.plan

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
        return [each for each in self.raised if isinstance(each, Sentinel) and self.is_alarm(each)]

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

    def note(self, half: Half, layout: Layout, inputs: Any, outputs: Sequence[Any]) -> Sequence[Any]:
        """Keep what a half has to show, and give its outputs without the flags."""
        count = len(outputs) - len(layout.flags)
        storages = {at: storage_of(outputs[at]) for at in layout.handed_on}
        screen = Screen([inputs[at] for at in layout.written] + [outputs[at] for at in layout.gradients])
        flags = [each if each.is_cpu else each.clone() for each in outputs[count:]]  # a CUDA graph reuses its memory
        self.readings[half] = Readings(layout, flags, screen, storages, next(_clock))
        return outputs[:count]

    def takes(self, other: "Call", alarm: Sentinel) -> bool:
        """Whether the value on which `other` raised the alarm is one of this call's inputs or incoming gradients."""
        half = half_of(alarm)
        if other is self or alarm.position is None or half not in self.given:
            return False
        storage = other.readings[half].storages[alarm.position]
        is_later = half == "backward" or self.time > other.time
        return is_later and any(isinstance(t, torch.Tensor) and storage_of(t) == storage for t in self.given[half][1])

    def read(self) -> None:
        """Bring the flags to the host. Only the first read of a step has an accelerator to wait for."""
        self.raised = []
        for layout, flags, screen, _, _ in self.readings.values():
            for tensor, meanings in zip(flags, layout.flags, strict=True):
                self.raised += itertools.compress(meanings, tensor.tolist())
            if spoiled := screen.read():
                sentinels = [*layout.written.values(), *layout.gradients.values()]
                self.raised += (sentinels[at]["NaN" if math.isnan(spoiled[at]) else "inf"] for at in sorted(spoiled))

    def release(self) -> None:
        """A user who keeps the loss keeps this call, and must not keep the batch with it."""
        self.args, self.given, self.saved, self.readings, self.entry = (), {}, None, {}, None
        self.stack, self.replicas = Stack([], [], 0, None), None


def half_of(alarm: Sentinel) -> Half:
    return "backward" if alarm.role == "gradient" else "forward"
