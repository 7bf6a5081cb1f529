"""Feed a model's history from the journal: its loss, gradients and weights, and now and then its activations."""

import math
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from fxnan._torch import autograd, interception
from fxnan._torch.distributed import is_sharded
from fxnan._torch.interception import Arguments
from fxnan._torch.modules import has_own_weights
from fxnan._torch.tensors import has_values, scale_of
from fxnan.graph.later import Later
from fxnan.ranges.floats import HALF_LIMIT
from fxnan.runtime.history.history import HISTORIES, History, Measure, Norms
from fxnan.runtime.history.series import Sample, Series
from fxnan.runtime.journal.entries import Call
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.models import step_of_trainer

_MEASURED_EVERY = 16  # calls of `backward()`
_MOST_PEAKS = 4096  # in a step


class Vitals:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.weights: list[torch.Tensor] = []
        """The running `backward()` reaches these."""
        self.new_weights: list[torch.Tensor] = []
        self.history: History | None = None
        self.masks: set[int] = set()
        """The buffers with these ids held Inf or NaN from the start."""
        self.loss: float | None = None
        """The running `backward()` has this loss, if reading it took no wait."""
        self.has_noted = False
        """The last `backward()` has added to the history."""
        self.key: Hashable = None
        """It tells the last `backward()` from those of other lines."""
        self._is_sharded = self._is_tight = False
        self._calls = 0
        self._peaks: list[tuple[Measure, weakref.ref[nn.Module], torch.Tensor]] = []

    def wants_measures(self, call: Call) -> bool:
        """The model's own history decides. One that has none yet is measured."""
        if not call.has_gradients or len(self._peaks) > _MOST_PEAKS:
            return False
        self._calls += 1
        if self._calls > _MEASURED_EVERY and self._calls % _MEASURED_EVERY:  # a rollout calls its model again and again
            return False
        history = self.history or HISTORIES.find(call.models[0].parameters())
        return not self._peaks if history is None else self.is_due(history)

    def is_due(self, history: History) -> bool:
        return not history.backwards % _MEASURED_EVERY or self._is_tight

    def measure(self, module: nn.Module, args: Arguments, result: Any) -> None:
        """Measure a layer with weights. In float16 its operand counts too, which may be the product of two layers."""
        for tensor in (result, *args[:1]) if has_own_weights(module) and not interception.is_tracing() else ():
            if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested:
                is_half = tensor.dtype is torch.float16
                is_wanted = is_half or (tensor is result and tensor.dtype in (torch.float32, torch.bfloat16))
                if is_wanted and tensor.numel() and not tensor.is_meta:
                    low, high = tensor.detach().aminmax()
                    self._peaks.append(
                        ("float16" if is_half else "activations", weakref.ref(module), high.maximum(-low))
                    )

    def before_backward(
        self, roots: list[torch.Tensor], only: list[torch.Tensor] | None = None, *, is_late: bool = False
    ) -> None:
        """`autograd.grad` gives the gradients of `only` some weights. If it `is_late`, those were clear before."""
        is_real = bool(roots) and has_values(roots[0]) and not interception.is_tracing()
        is_plain = is_real and len(roots) == 1 and type(roots[0]) is torch.Tensor
        self.loss = roots[0].item().real if is_plain and roots[0].is_cpu and roots[0].numel() == 1 else None
        self._is_sharded = bool(self._journal.replicas) and any(map(is_sharded, self._journal.replicas))
        leaves = autograd.leaves_behind(roots, self._journal.walked) if is_real and not self._journal.jottings else []
        self._take_in(only or leaves if is_real and not self._is_sharded else [], is_late=is_late)

    def add_weights(self, roots: list[torch.Tensor]) -> None:
        """A reentrant checkpoint shows its weights only as its own `backward()` begins."""
        known = set(map(id, self.weights))
        leaves = () if self._is_sharded else autograd.leaves_behind(roots)
        if hidden := [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and id(leaf) not in known]:
            if not any(isinstance(weight, nn.Parameter) for weight in self.weights):  # only an input was in sight
                return self._take_in(list(hidden))
            self.weights += hidden
            self.history, new = HISTORIES.take_in(self.weights)
            self.new_weights += new
        return None

    def _take_in(self, weights: list[torch.Tensor], *, is_late: bool = False) -> None:
        self.weights, self.history = weights, None
        if weights:
            self.history, self.new_weights = HISTORIES.take_in(weights)
            if not self.history.backwards and not self.history.step:
                self.history.step = self.history.first_step = step_of_trainer() or 0
            self.history.backwards += 1
            self.history.since_update += 1
            if is_late:
                self.history.cleared[id(weights[0])] = self.history.step
            elif not self._is_sharded:
                self.history.note_gradient(weights[0])
            own = [] if self.history.has_optimizer else [own for own in weights if id(own) in self.history.subjects]
            if own:
                self.history.note_weights(own)

    def take_measures(self, roots: list[torch.Tensor], given: list[torch.Tensor] | None = None) -> Norms | None:
        """Give the norms of the gradients, the buffers, the loss scale, and the losses that have not been read."""
        peaks, self._peaks, self._calls = self._peaks, [], 0
        if self._is_sharded:  # only now do its modules hold the tensors that have the gradients
            sharded = (weight for module in self._journal.replicas for weight in module.parameters())
            self._take_in([weight for weight in sharded if weight.requires_grad])
        if (history := self.history) is None:
            return None
        journal, step = self._journal, history.step
        gradients = {id(weight): gradient for weight in self.weights if (gradient := weight.grad) is not None}
        if given is not None:
            gradients = dict(zip(map(id, self.weights), given, strict=True))
        buffers = journal.stretch.buffers() if journal.stretch.snapshots else []
        buffers = [buffer for buffer in buffers if id(buffer) not in self.masks] if self.masks else buffers
        losses = [tensor for tensor in roots if tensor.numel() == 1]
        scale = [] if journal.scaler is None else [scale_of(journal.scaler)]
        loss = Later(losses[0].detach().reshape(())) if losses and self.loss is None else self.loss
        measured = Norms([*gradients.values(), *buffers, *(losses if self.loss is None else ()), *scale])
        if not journal.jottings:  # a step that has only been jotted down is like the last
            value = journal.known(roots[0])
            places = () if value is None or value.call is None else value.call.positions[-1:]
            self.key = tuple((id(code), instruction) for code, instruction in places) or len(gradients)
        key = self.key
        owners, count, is_scaled = tuple(gradients), len(buffers), bool(scale)

        def note(sizes: list[float]) -> None:
            factor, rest = (sizes[-1] or 1.0) if is_scaled else 1.0, sizes[len(owners) :]
            total = history.gradient_size = math.hypot(*sizes[: len(owners)]) / factor
            number = history.loss = (loss.read()[0].real if isinstance(loss, Later) else loss or 0.0) / factor
            is_overflow = factor > 1 and not math.isfinite(total)
            self.has_noted = history.is_worth_noting(key, abs(number), 0.0 if is_overflow else total)
            if self.has_noted and not is_overflow:
                parts = [size / factor for size in sizes[: len(owners)]]
                history.add("gradients", key, Sample(step, total, parts, owners))
            if self.has_noted and count:
                history.add("buffers", key, Sample(step, math.hypot(*rest[:count])))
            if self.has_noted and loss is not None:
                history.add("loss", key, Sample(step, number))

        history.when_read(measured, note)
        for measure in {peak[0] for peak in peaks} if peaks else ():
            self.has_noted = True
            alive = ((module(), peak) for its, module, peak in peaks if its == measure)
            _note_peaks(history, measure, [(module, peak) for module, peak in alive if module is not None])
            self._is_tight = any(map(_is_tight, history.of("float16")))
        return measured


def _is_tight(halves: Series) -> bool:
    """Tell whether the float16 activations are so near their limit that every step is to be measured."""
    last = halves.recent[-1].total
    return last > HALF_LIMIT / 16 or (halves.count > 1 and last > 2 * halves.recent[-2].total)


def _note_peaks(history: History, measure: Measure, peaks: list[tuple[nn.Module, torch.Tensor]]) -> None:
    if not peaks:
        return
    step, owners = history.step, [id(module) for module, _ in peaks]
    history.subjects.update((id(module), weakref.ref(module)) for module, _ in peaks)

    def note(sizes: list[float]) -> None:
        largest: dict[int, float] = {}
        for owner, size in zip(owners, sizes, strict=True):
            largest[owner] = max(largest.get(owner, 0.0), size)
        history.add(measure, owners[0], Sample(step, max(largest.values()), list(largest.values()), tuple(largest)))

    history.when_read(Norms([peak for _, peak in peaks]), note)
