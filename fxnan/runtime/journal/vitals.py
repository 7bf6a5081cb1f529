"""Feed a model's history from the journal: its loss, gradients and weights, and now and then its activations."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fxnan._torch import autograd, interception
from fxnan._torch.distributed import is_sharded
from fxnan._torch.interception import Arguments
from fxnan._torch.modules import has_own_weights
from fxnan._torch.tensors import scale_of
from fxnan.graph.later import Later
from fxnan.ranges.floats import HALF_LIMIT
from fxnan.runtime.history.history import NOTED_EVERY, History, Measure, Norms
from fxnan.runtime.history.series import Sample, Series
from fxnan.runtime.journal.entries import Call
from fxnan.runtime.journal.journal import Journal, Reader
from fxnan.runtime.skips import weights_of
from fxnan.runtime.state import STATE

_MEASURED_EVERY = 16  # calls of `backward()`
_MOST_PEAKS = 4096  # in a step


class Vitals(Reader):
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.weights: list[torch.Tensor] = []
        """Those that the running `backward()` reaches."""
        self.history: History | None = None
        self.masks: set[int] = set()
        """The ids of the buffers that held Inf or NaN from the start."""
        self.loss: float | None = None
        """That of the running `backward()`, if reading it took no wait."""
        self.has_noted = False
        """Whether the last `backward()` has added to the history."""
        self._is_sharded = self._is_tight = False
        self._peaks: list[tuple[Measure, nn.Module, torch.Tensor]] = []

    def wants_measures(self, call: Call) -> bool:
        if not call.has_gradients or len(self._peaks) > _MOST_PEAKS or (history := STATE.histories.latest) is None:
            return call.has_gradients and not self._peaks
        return history.backwards % _MEASURED_EVERY < 1 or self._is_tight

    def measure(self, module: nn.Module, args: Arguments, result: Any) -> None:
        """A layer with weights. In float16 its operand counts too, which may be the product of two layers."""
        if has_own_weights(module) and not interception.is_tracing():
            for tensor in (result, *args[:1]):
                is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
                is_half = is_plain and tensor.dtype is torch.float16
                if (
                    is_plain
                    and (is_half or (tensor is result and tensor.dtype in (torch.float32, torch.bfloat16)))
                    and tensor.numel()
                ):
                    low, high = tensor.detach().aminmax()
                    self._peaks.append(("float16" if is_half else "activations", module, high.maximum(-low)))

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        is_real = bool(roots) and not (interception.is_tracing() or roots[0].is_meta)
        is_free = (
            is_real and len(roots) == 1 and type(root := roots[0]) is torch.Tensor and root.is_cpu and root.numel() == 1
        )
        self.loss = roots[0].item().real if is_free else None
        self._is_sharded = bool(self.journal.replicas) and any(map(is_sharded, self.journal.replicas))
        self._take_in(autograd.leaves_behind(roots) if is_real and not self._is_sharded else [])

    def _take_in(self, weights: list[torch.Tensor]) -> None:
        self.weights, self.history = weights, None
        if weights:
            self.history, new = STATE.histories.take_in(weights)
            self.history.backwards += 1
            if not self._is_sharded:
                self.history.note_gradient(weights[0])
            if not self.history.has_optimizer and (
                own := [each for each in weights if id(each) in self.history.subjects]
            ):
                self.history.note_weights(own)
            if new:
                self.meet(new)

    def meet(self, weights: Sequence[torch.Tensor]) -> None:
        """For the first time."""

    def after_backward(self, roots: list[torch.Tensor]) -> None:
        self.take_measures(roots)
        self.weights = []

    def take_measures(self, roots: list[torch.Tensor]) -> Norms | None:
        """Gives the norms of the gradients, the buffers, the loss scale, and the losses that have not been read."""
        peaks, self._peaks = self._peaks, []
        if self._is_sharded:  # only now do its modules hold the tensors that have the gradients
            self._take_in(
                [each for module in self.journal.replicas for each in module.parameters() if each.requires_grad]
            )
        if (history := self.history) is None:
            return None
        journal, step = self.journal, history.step
        gradients = {id(each): gradient for each in self.weights if (gradient := each.grad) is not None}
        buffers = [each for each in self.buffers() if id(each) not in self.masks] if journal.stretch.saved else []
        losses = [each for each in roots if each.numel() == 1]
        scale = [] if journal.scaler is None else [scale_of(journal.scaler)]
        loss = Later(losses[0].detach().reshape(())) if losses and self.loss is None else self.loss
        measured = Norms([*gradients.values(), *buffers, *(losses if self.loss is None else ()), *scale])
        value = journal.known(roots[0])
        places = () if value is None or value.call is None else value.call.positions[-1:]
        key = tuple((id(code), instruction) for code, instruction in places) or len(gradients)
        owners, count, is_scaled = tuple(gradients), len(buffers), bool(scale)

        def note(sizes: list[float]) -> None:
            factor, rest = (sizes[-1] or 1.0) if is_scaled else 1.0, sizes[len(owners) :]
            total = math.hypot(*sizes[: len(owners)]) / factor
            number = (loss.read()[0].real if isinstance(loss, Later) else loss or 0.0) / factor
            is_overflow = factor > 1 and not math.isfinite(total)
            self.has_noted = history.is_worth_noting(key, abs(number), 0.0 if is_overflow else total)
            if self.has_noted and not is_overflow:
                history.add(
                    "gradients", key, Sample(step, total, [each / factor for each in sizes[: len(owners)]], owners)
                )
            if self.has_noted and count:
                history.add("buffers", key, Sample(step, math.hypot(*rest[:count])))
            if self.has_noted and loss is not None:
                history.add("loss", key, Sample(step, number))

        history.when_read(measured, note)
        for measure in {each[0] for each in peaks} if peaks else ():
            self.has_noted = True
            _note_peaks(history, measure, [(module, peak) for its, module, peak in peaks if its == measure])
            self._is_tight = any(map(_is_tight, history.of("float16")))
        return measured

    def buffers(self) -> list[torch.Tensor]:
        """Those that the step may have changed."""
        present = (each for saved in self.journal.stretch.saved for each in saved.present())
        return list({id(each): each for each in present if each.is_floating_point()}.values())

    def after_update(self, optimizer: Optimizer) -> None:
        self.note_update(optimizer)

    def note_update(self, optimizer: Optimizer) -> Norms | None:
        """Gives the norms of the new weights, if this step is one at which they are noted."""
        group = optimizer.param_groups[0]
        history = STATE.histories.find(group["params"])
        history = (
            history
            or STATE.histories.take_in(
                [each for each in weights_of(optimizer) if each.requires_grad] or group["params"]
            )[0]
        )
        is_due = history.count_update(optimizer) % NOTED_EVERY == 1 or history.backwards <= history.alert_until
        if not is_due and (not isinstance(rate := group.get("lr"), float) or math.isfinite(rate)):
            return None
        if not (weights := [each for each in weights_of(optimizer) if each.requires_grad]) or interception.is_tracing():
            return None
        return STATE.histories.take_in(weights)[0].note_weights(weights, optimizer)


def _is_tight(halves: Series) -> bool:
    """If so, the float16 activations are measured at every step."""
    last = halves.recent[-1].total
    return last > HALF_LIMIT / 16 or (halves.count > 1 and last > 2 * halves.recent[-2].total)


def _note_peaks(history: History, measure: Measure, peaks: list[tuple[nn.Module, torch.Tensor]]) -> None:
    step, owners = history.step, [id(module) for module, _ in peaks]
    history.subjects.update((id(module), weakref.ref(module)) for module, _ in peaks)

    def note(sizes: list[float]) -> None:
        largest: dict[int, float] = {}
        for owner, size in zip(owners, sizes, strict=True):
            largest[owner] = max(largest.get(owner, 0.0), size)
        history.add(measure, owners[0], Sample(step, max(largest.values()), list(largest.values()), tuple(largest)))

    history.when_read(Norms([peak for _, peak in peaks]), note)
