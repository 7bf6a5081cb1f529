"""Run a training script until each of its optimizers has stepped, and analyse the first step of each."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim.optimizer import Optimizer

from fxnan._torch.interception import paused
from fxnan._torch.patches import wrapping
from fxnan._util.scripts import check_script, run_as_main
from fxnan.audit.data import ScriptData, Seen
from fxnan.errors import InputError
from fxnan.graph import sites
from fxnan.graph.program import Program
from fxnan.report.report import Report
from fxnan.runtime.journal.entries import Call, NotedTensor, Stretch, Trait, calls_behind, name_of, traits_of
from fxnan.runtime.journal.journal import THIS_THREAD
from fxnan.runtime.journal.step import NotedStep
from fxnan.runtime.monitor.blocks import Block
from fxnan.runtime.monitor.follower import Door
from fxnan.runtime.state.snapshot import weights_of

Analyse = Callable[[Program, Seen], Report]
Conclude = Callable[[Callable[[], list[Report]]], NoReturn]
"""It is given a function that gives the reports or raises, and ends the process."""

_MOST_BACKWARDS = 256  # before a script is taken to update its weights by hand
_MOST_FURTHER = 32  # calls of `backward()` that are run for the sake of an optimizer that has not stepped
_OUTSIDE = "the script's other tensors and numbers, such as the learning rate, keep the values of its first step"


class _Loss(NamedTuple):
    roots: list[NotedTensor]
    stretch: Stretch
    unit: Call | None
    weights: set[int]


def audit_script(script: str, arguments: Sequence[str], analyse: Analyse, conclude: Conclude) -> NoReturn:
    check_script(script)
    steps = _FirstSteps(analyse, conclude)
    door = Door(policy=None, on_backward=steps.note_backward, on_update=steps.note_update)
    with Block(door), wrapping({"torch.optim:Optimizer.__init__": steps.note_optimizer}):
        try:
            run_as_main(script, arguments)
        except (Exception, SystemExit) as error:
            if not steps.reports and getattr(error, "code", True):
                words = f"exited with {error.code!r}" if isinstance(error, SystemExit) else "failed"
                reason = "" if isinstance(error, SystemExit) else f": {error!r}"
                raise InputError(f"the script {words} before its first optimizer step{reason}") from error
        steps.finish()


class _FirstSteps:
    def __init__(self, analyse: Analyse, conclude: Conclude) -> None:
        self.reports: list[Report] = []
        self._journal, self._analyse, self._conclude = THIS_THREAD.journal, analyse, conclude
        self._losses: dict[object, _Loss] = {}
        """It holds the last `backward()` from each line. A scaler may skip the first steps."""
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._analysed: set[int] = set()
        """The updates of the weights with these ids have been analysed."""
        self._left = _MOST_BACKWARDS

    def note_optimizer(self, initialise: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)

    def note_backward(self, roots: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
        journal = self._journal
        journal.stretch.hold_on()
        values = journal.results_among(roots)
        self._losses[sites.caller()] = _Loss(values, journal.stretch, journal.unit, set(map(id, weights)))
        self._left -= 1
        if not self._left:
            self.finish()

    def note_update(self, optimizer: Optimizer) -> None:
        if self._is_awaited(optimizer) or not self.reports:
            self._take(optimizer)
            self._analysed.update(map(id, weights_of(optimizer)))
            self._left = _MOST_FURTHER
        if not any(map(self._is_awaited, self._optimizers)):
            self.finish()

    def finish(self) -> NoReturn:
        if not self.reports:
            self._take(None)
        names = sorted(type(optimizer).__name__ for optimizer in self._optimizers if self._is_awaited(optimizer))
        lines = [f"the update by one {name} is not analysed, since it did not step in this audit" for name in names]
        first = replace(self.reports[0], assumptions=[*self.reports[0].assumptions, *lines])
        with paused():
            self._conclude(lambda: [first, *self.reports[1:]])

    def _is_awaited(self, optimizer: Optimizer) -> bool:
        return any(weight.requires_grad and id(weight) not in self._analysed for weight in weights_of(optimizer))

    def _take(self, optimizer: Optimizer | None) -> None:
        with paused():
            try:
                self.reports.append(self._report(optimizer))
            except Exception as error:  # the script must not catch it
                self._conclude(lambda error=error: _raise(error))  # type: ignore[misc]

    def _report(self, optimizer: Optimizer | None) -> Report:
        if not self._losses:
            if optimizer is not None:
                raise InputError("the script stepped without calling backward()")
            raise InputError(
                "the script ended without calling backward(); to name a factory in it, write FILE.py:factory"
            )
        stepped = set() if optimizer is None else set(map(id, weights_of(optimizer)))
        losses = [loss for loss in self._losses.values() if loss.weights & stepped] or list(self._losses.values())
        calls = [call for loss in losses for call in loss.stretch.calls]
        units = [loss.unit for loss in losses if loss.unit is not None]
        roots, stretch = [value for loss in losses for value in loss.roots], Stretch(calls)
        step = NotedStep(roots, stretch, [*units, *_decisions_about(roots, stretch)], from_batches=True)
        if step.obstacle:
            raise InputError(f"the script's first step cannot be analysed, because {step.obstacle}")
        program = replace(step.program, loss_fn=_total if len(roots) > 1 else None)
        if optimizer is not None and not units and not _needs_closure(optimizer):
            program = replace(program, optimizer=optimizer, update_caller=sites.users(sites.caller()))
        data = ScriptData(step)
        report = self._analyse(program, data.ranges())
        doubts = [f"the step is analysed as it stands now, though {doubt}" for doubt in step.doubts]
        findings = [*data.spoiled_samples(program), *report.findings]
        return replace(report, findings=findings, assumptions=[*report.assumptions, _OUTSIDE, *doubts])


def _raise(error: Exception) -> NoReturn:
    raise error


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
