"""Keep a bad value from a kernel that would assert on it, since a GPU cannot run a step again after that."""

from collections.abc import Callable
from typing import Any

import torch

from fxnan._torch.interception import is_capturing, listener_in_charge
from fxnan._torch.ops import Op
from fxnan.graph.checks import confine_values, spoiled_if
from fxnan.graph.devices import started_accelerator
from fxnan.graph.later import Later
from fxnan.graph.refusals import demands_of


class Refusals:
    """Has a flag on each device, which is set when a kernel is given harmless values in place of the real ones."""

    def __init__(self) -> None:
        self._flags: dict[torch.device, torch.Tensor] = {}
        self.touched: set[torch.device] = set()

    def prepare(self) -> None:
        """Make the flag before any compiled code runs. A CUDA graph owns all the memory that is allocated inside it."""
        if not self._flags and (kind := started_accelerator()) is not None:
            self.flag_on(torch.device(kind, torch.accelerator.current_device_index()))

    def flag_on(self, device: torch.device) -> torch.Tensor:
        if device not in self._flags:
            with torch.inference_mode(False):
                self._flags[device] = torch.zeros((), dtype=torch.bool, device=device)
        return self._flags[device]

    def take(self) -> list[Later]:
        """Start to read the flags that may have been set, and clear them."""
        taken = []
        while self.touched:
            taken.append(Later((flag := self._flags[self.touched.pop()]).clone()))
            flag.zero_()
        return taken


def any_was_set(flags: list[Later]) -> bool:
    return any(flag.read()[0] for flag in flags)


def confined(op: Op, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run the kernel. A BCE that is out of range gives NaN, and does so on the CPU too if the step may be skipped.

    Nothing is swapped unless the flag is sure to be read: not once fxnan has stepped aside, nor in a graph's capture.
    """
    journal, is_bce = listener_in_charge(), "binary_cross_entropy" in op.name() and "out" not in kwargs
    follower = None if journal is None or journal.has_failed or is_capturing() else journal.reader
    if follower is None or (policy := follower.door.policy) is None:
        return run(*args, **kwargs)
    if args[demands_of(op)[0].domain.operand].is_cpu and not (is_bce and policy.on_fault != "raise"):
        return run(*args, **kwargs)
    args, refusals = confine_values(op, args)
    for is_outside in (refusal.flag.as_it_is() for refusal in refusals if refusal.flag is not None):
        follower.passes.refusals.flag_on(is_outside.device).logical_or_(is_outside)
        follower.passes.refusals.touched.add(is_outside.device)
    return spoiled_if(run(*args, **kwargs), refusals) if is_bce else run(*args, **kwargs)
