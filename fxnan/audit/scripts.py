"""Run a training script to its first optimizer step, and take that step as what is to be analysed."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from fxnan._torch.interception import paused
from fxnan._util.scripts import check_script, run_as_main
from fxnan.errors import InputError
from fxnan.graph import sites
from fxnan.graph.program import Program
from fxnan.guarantees import Guarantee, Labels, Mask
from fxnan.report.report import Report
from fxnan.runtime.journal.batches import Origin, more_batches
from fxnan.runtime.journal.entries import Call, NotedTensor, Stretch, Trait, calls_behind, name_of, traits_of
from fxnan.runtime.journal.inputs import Selection
from fxnan.runtime.journal.journal import THIS_THREAD
from fxnan.runtime.journal.step import NotedStep
from fxnan.runtime.monitor.blocks import Block
from fxnan.runtime.monitor.follower import Door

Seen = Mapping[str, tuple[float, float] | Guarantee]
Analyse = Callable[[Program, Seen], Report]

_MOST_BACKWARDS = 256  # before a script is taken to update its weights by hand
_MOST_VALUES = 2**22  # of the data set, that are read for the inputs' ranges
_MOST_BATCHES = 256
_OUTSIDE = "the script's other tensors and numbers, such as the learning rate, keep the values of its first step"


class _Stop(BaseException):
    """Ends the script, past any `except Exception`."""


def audit_script(script: str, arguments: Sequence[str], analyse: Analyse) -> Report:
    check_script(script)
    first = _FirstStep(analyse)
    with Block(Door(policy=None, on_backward=first.note_backward, on_update=first.take)):
        try:
            run_as_main(script, arguments)
        except _Stop:
            pass
        except SystemExit as error:
            if error.code and first.outcome is None:
                raise InputError(f"the script exited with {error.code!r} before its first optimizer step") from error
        except Exception as error:
            if first.outcome is None:
                raise InputError(f"the script failed before its first optimizer step: {error!r}") from error
        with contextlib.suppress(_Stop):
            first.take(None)
    if isinstance(first.outcome, Exception):
        raise first.outcome
    assert first.outcome is not None
    return first.outcome


class _FirstStep:
    def __init__(self, analyse: Analyse) -> None:
        self.outcome: Report | Exception | None = None
        self._journal, self._analyse = THIS_THREAD.journal, analyse
        self._losses: dict[object, tuple[list[NotedTensor], Stretch, Any]] = {}
        """It holds the last `backward()` from each line. A scaler may skip the first steps."""
        self._count = 0

    def note_backward(self, roots: list[torch.Tensor]) -> None:
        journal = self._journal
        values = journal.results_among(roots)
        self._losses[sites.caller()] = values, journal.stretch, journal.unit
        self._count += 1
        if self._count >= _MOST_BACKWARDS:
            self.take(None)

    def take(self, optimizer: Optimizer | None) -> None:
        if self.outcome is None:
            try:
                with paused():
                    self.outcome = self._report(optimizer)
            except Exception as error:  # the script must not catch it
                self.outcome = error
        raise _Stop

    def _report(self, optimizer: Optimizer | None) -> Report:
        if not self._losses:
            hint = "; to name a factory in it, write FILE.py:factory" * (optimizer is None)
            raise InputError(
                f"the script {'ended' if optimizer is None else 'stepped'} without calling backward(){hint}"
            )
        calls = [call for _, stretch, _ in self._losses.values() for call in stretch.calls]
        units = [unit for _, _, unit in self._losses.values() if unit is not None]
        roots, stretch = [value for values, _, _ in self._losses.values() for value in values], Stretch(calls)
        reads = _decisions_about(roots, stretch)
        step = NotedStep(roots, stretch, [*units, *reads], from_batches=True)
        if step.obstacle:
            raise InputError(f"the script's first step cannot be analysed, because {step.obstacle}")
        program = replace(step.program, loss_fn=_total if len(roots) > 1 else None)
        if optimizer is not None and not units and not _needs_closure(optimizer):
            program = replace(program, optimizer=optimizer, update_caller=sites.users(sites.caller()))
        seen = {name: _seen(program.inputs[name], step.more_of(value)) for value, name in step.names.items()}
        report = self._analyse(program, {name: each for name, each in seen.items() if each is not None})
        doubts = [f"the step is analysed as it stands now, though {each}" for each in step.doubts]
        return replace(report, assumptions=[*report.assumptions, _OUTSIDE, *doubts])


def _total(losses: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.float().sum() for each in losses]).sum()


def _decisions_about(roots: list[NotedTensor], stretch: Stretch) -> list[Call]:
    """Where Python has read something that shares an operand with the loss, other than to print it."""

    def lineage(values: list[NotedTensor]) -> set[NotedTensor]:
        found = {*values, *(each for call in calls_behind(values, stretch) for each in call.operands)}
        return {each for each in found if each.call is not None or not each.is_derived}

    reads = (call for call in stretch.calls if not call.is_unit and traits_of(call.function)[0] is Trait.READS)
    used = lineage(roots)
    return [
        call
        for call in reads
        if name_of(call.function) not in ("__format__", "__repr__") and used & lineage(call.operands)
    ]


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _seen(example: torch.Tensor, source: Origin | Selection | None) -> tuple[float, float] | Guarantee | None:
    """An input's range in the script's data. If no row of a mask or of labels is empty, none will be."""
    if example.layout is not torch.strided or example.is_complex() or not example.numel():
        return None
    more = [source.table] if isinstance(source, Selection) else []
    if isinstance(source, Origin):
        batches = more_batches(source.draw, min(max(_MOST_VALUES // example.numel(), 1), _MOST_BATCHES))
        more = [batch[source.field] for batch in batches if source.field in batch]
    tensors = [each.detach().cpu() for each in (example, *more)]
    values = torch.cat([each.flatten().double() for each in tensors])
    if not (finite := values[values.isfinite()]).numel():
        return None
    low, high = finite.min().item(), finite.max().item()
    if more and example.dim() > 1 and example.shape[-1] > 1:
        is_mask = bool(((values == 0) | (values == 1)).all())
        if is_mask and all(each.any(-1).all() for each in tensors):
            return Mask(first=all(bool(each[..., 0].all()) for each in tensors))
        if low == -100 and not example.is_floating_point() and bool(((values >= 0) | (values == low)).all()):
            fewest = min(int((each >= 0).flatten(1).sum(1).min()) for each in tensors)
            return Labels(max(int(high), 0) + 1, at_least=min(fewest, 2))
    return None if example.dtype == torch.bool else (low, high)
