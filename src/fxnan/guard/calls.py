"""What one call of a guarded graph keeps until its step has been checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn

from fxnan._torch.modules import called_module, uncompiled
from fxnan.findings import Frame
from fxnan.graph.sites import caller, frames
from fxnan.graph.step import SinkRole
from fxnan.guard.flags import Meaning, Sentinel
from fxnan.guard.plan import Plan


@dataclass(eq=False)
class Call:
    plan: Plan
    caller: tuple[Frame, ...]
    modules: list[nn.Module]
    """The modules that were being called, innermost first."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """The inputs and incoming gradients by placeholder name, as they were before the graph ran."""
    overwritten: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    """Each buffer that the graph updates, with a copy from before."""
    addresses: dict[SinkRole, list[int | None]] = field(default_factory=dict)
    """Where in memory each output and each gradient lay, to recognise it as another call's input."""
    flags: dict[SinkRole, list[tuple[torch.Tensor, list[Meaning]]]] = field(default_factory=dict)
    """Of forward ("output") and of the latest backward ("gradient"), a tensor for each device."""
    raised: list[Meaning] = field(default_factory=list)
    """The flags that the host found set."""

    @classmethod
    def starting(cls, plan: Plan) -> "Call":
        return cls(plan, caller(), [module for frame in frames() if (module := called_module(frame)) is not None])

    @property
    def alarms(self) -> list[Sentinel]:
        return [each for each in self.raised if isinstance(each, Sentinel) and self.is_alarm(each)]

    def is_alarm(self, sentinel: Sentinel) -> bool:
        return (sentinel.name, sentinel.test) not in self.plan.masks

    @property
    def prefix(self) -> str:
        """After a graph break inside a submodule, names in the graph are relative to that submodule."""
        if not self.modules:
            return ""
        paths: dict[int, str] = {id(module): path for path, module in uncompiled(self.modules[-1]).named_modules()}
        return paths.get(id(self.modules[0]), "")

    def restore_buffers(self) -> None:
        for buffer, old in self.overwritten:
            buffer.data.copy_(old)

    def release(self) -> None:
        """A user who keeps the loss keeps this call, and must not keep the batch with it."""
        self.inputs, self.overwritten, self.flags = {}, [], {}


def read_flags(calls: Sequence[Call]) -> None:
    """The one read of the step: all flags of a device go to the host together."""
    by_device: dict[torch.device, list[tuple[Call, torch.Tensor, list[Meaning]]]] = {}
    for call in calls:
        call.raised = []
        for flags, meanings in chain.from_iterable(call.flags.values()):
            by_device.setdefault(flags.device, []).append((call, flags, meanings))
    for entries in by_device.values():
        bits = torch.cat([flags for _, flags, _ in entries]).tolist()
        if any(bits):
            owners = [(call, meaning) for call, _, meanings in entries for meaning in meanings]
            for (call, meaning), bit in zip(owners, bits, strict=True):
                if bit:
                    call.raised.append(meaning)
