"""Follow each `backward()` of a block from its first op to its end, and find the weights that it reaches."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from fxnan._torch import autograd, frames
from fxnan.runtime.eager.record import Record
from fxnan.runtime.state import STATE

_ONES_LIKE = torch.ops.aten.ones_like.default


@dataclass
class RunningBackward:
    """An outermost `backward()` that adds to `.grad`."""

    numbers: set[int]
    """Its own, and those of the reentrant checkpoints inside it."""
    start: frames.BackwardStart
    is_retained: bool
    weights: dict[int, torch.Tensor] = field(default_factory=dict)
    is_fresh: bool = False
    """Its weights had no gradients, so that no step is being accumulated."""


class Backwards:
    def __init__(self, thread: int, record: Record, on_end: Callable[[RunningBackward], None]) -> None:
        self.running: RunningBackward | None = None
        self.replicas: dict[nn.Module, bool] = {}
        """The DDP and FSDP modules that were called, each with whether `backward()` will reduce its gradients."""
        self._thread, self._record, self._on_end = thread, record, on_end

    def changed(self, number: int) -> None:
        """The next op belongs to another `backward()` than the last one did, or with -1 to none."""
        if number < 0:
            self.running = None  # if it is still there, it has raised
        elif self.running is None:
            self._begin(number, frames.backward_start(self._thread))
        elif number not in self.running.numbers:
            self.running.numbers.add(number)
            leaves = self._leaves(frames.backward_start(self._thread))
            self._add(self.running, [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)])

    def _begin(self, number: int, start: frames.BackwardStart) -> None:
        for entry in self._record.tape.entries[-len(start.roots) :] if start.roots else ():
            entry.is_seed = entry.op is _ONES_LIKE and frames.makes_seed(entry.positions)
        if start.accumulates:
            self.running = running = RunningBackward({number}, start, autograd.graph_is_retained())
            self._add(running, self._leaves(start))
            # DDP and FSDP finish in callbacks of their own, and this must come after those.
            autograd.after_backward(functools.partial(autograd.after_backward, functools.partial(self._end, running)))

    def _leaves(self, start: frames.BackwardStart) -> list[torch.Tensor]:
        nodes = list(autograd.walk_graph(start.roots))
        self._record.differentiated.update(map(autograd.sequence_number, nodes))
        return [leaf for leaf in map(autograd.leaf_of, nodes) if leaf is not None]

    def _add(self, running: RunningBackward, leaves: list[torch.Tensor]) -> None:
        if leaves and not running.weights:
            running.is_fresh = leaves[0].grad is None
        STATE.skips.forget_cleared(leaves)
        running.weights.update((id(leaf), leaf) for leaf in leaves)

    def _end(self, running: RunningBackward) -> None:
        self.running = None
        self._on_end(running)
