"""Run a script until each of its optimizers has stepped, and analyse the first step of each.

Without an optimizer, each `backward()` is a step. Without that too, the first call of a model is.
"""

import linecache
import math
import re
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim.optimizer import Optimizer

from fxnan._torch.interception import hearing_distributions_whole, paused
from fxnan._torch.patches import wrapping
from fxnan._util.scripts import check_script, run_as_main
from fxnan.audit.clock import Clock
from fxnan.audit.data import ScriptData
from fxnan.audit.declared import DeclaredRanges
from fxnan.audit.step import ScriptStep
from fxnan.audit.targets import WAIT, Target
from fxnan.errors import InputError
from fxnan.graph import sites
from fxnan.graph.program import Program, needs_closure
from fxnan.ranges.inputs import InputRange
from fxnan.report.report import Report
from fxnan.runtime.journal.entries import Call, NotedTensor, Stretch
from fxnan.runtime.journal.journal import THIS_THREAD
from fxnan.runtime.journal.models import facts_of
from fxnan.runtime.monitor.blocks import Block
from fxnan.runtime.monitor.follower import Door
from fxnan.runtime.state.snapshot import weights_of

Analyse = Callable[[Program, Mapping[str, InputRange]], Report]
Conclude = Callable[[Callable[[], list[Report]]], NoReturn]
"""It is given a function that gives the reports or raises, and ends the process."""

_MOST_BACKWARDS = 256  # that are run for the sake of a first optimizer step
_MOST_FURTHER = 32  # calls of `backward()` that are run for the sake of an optimizer that has not stepped
_GRACE = 1 / 30  # of the time limit, in which a script that infers, or trains by hand, may still make an optimizer
_OUTSIDE = "the script's other tensors and numbers, such as the learning rate, keep the values of its first step"
_INFERS = "the script did not train in this audit, so only its first call of a model is analysed"


class _Loss(NamedTuple):
    roots: list[NotedTensor]
    stretch: Stretch
    unit: Call | None
    weights: list[torch.Tensor]


def audit_script(target: Target, analyse: Analyse, conclude: Conclude) -> NoReturn:
    check_script(target.source)
    if target.options.get("autocast", "off") != "off" or target.inputs:
        raise InputError("a script has its own inputs and its own autocast, so --input and --autocast do not apply")
    steps = _FirstSteps(target, analyse, conclude)
    door = Door(policy=None, on_backward=steps.note_backward, on_update=steps.note_update, on_forward=steps.note_pass)
    wrappers = wrapping({"torch.optim:Optimizer.__init__": steps.note_optimizer})
    with Block(door), wrappers, hearing_distributions_whole(), steps.clock.running():
        try:
            run_as_main(target.source, target.arguments)
        except (Exception, SystemExit) as error:
            if not steps.reports and getattr(error, "code", True):
                words = f"exited with {error.code!r}" if isinstance(error, SystemExit) else "failed"
                reason = "" if isinstance(error, SystemExit) else f": {error!r}"
                raise InputError(f"the script {words} before its first optimizer step{reason}") from error
        steps.finish()


class _FirstSteps:
    def __init__(self, target: Target, analyse: Analyse, conclude: Conclude) -> None:
        self.reports: list[Report] = []
        self.clock = Clock(target.options.get("wait", WAIT), self._give_up)
        self._journal, self._analyse, self._conclude = THIS_THREAD.journal, analyse, conclude
        self._ranges = DeclaredRanges(target.ranges)
        self._losses: dict[object, _Loss] = {}
        """It holds the last `backward()` from each line. A scaler may skip the first steps."""
        self._first_pass: Stretch | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._analysed: set[int] = set()
        """The updates of the weights with these ids have been analysed."""
        self._left = _MOST_BACKWARDS
        self._means_to_train = re.search(r"\.backward\(", "".join(linecache.getlines(target.source))) is not None

    def note_optimizer(self, initialise: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._means_to_train, self.clock.alarm = True, math.inf
        initialise(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)

    def note_pass(self, stretch: Stretch) -> None:
        """A pass without weights, such as one that prepares data, gives way to a later one with them."""
        first = self._first_pass
        if (
            self._losses
            or not stretch.results
            or (first is not None and (_has_model(first) or not _has_model(stretch)))
        ):
            return
        self._first_pass = stretch
        stretch.hold_on()
        if not self._means_to_train:
            self.clock.alarm = time.monotonic() + _GRACE * self.clock.limit

    def note_backward(self, roots: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
        journal, line = self._journal, sites.caller()
        journal.stretch.hold_on()
        is_new, self._first_pass, self._left = line not in self._losses, None, self._left - 1
        self._losses[line] = _Loss(journal.results_among(roots), journal.stretch, journal.unit, list(weights))
        if is_new and not self._optimizers:  # an update by hand may replace the weights, or spoil them
            self._take(lambda: self._report([self._losses[line]]))
        elif not self._optimizers:
            self.clock.alarm = min(self.clock.alarm, time.monotonic() + _GRACE * self.clock.limit)
        if not self._left:
            self.finish()

    def note_update(self, optimizer: Optimizer) -> None:
        if self._is_awaited(optimizer) or not self.reports:
            stepped = set(map(id, weights_of(optimizer)))
            self._analysed |= stepped
            losses = [loss for loss in self._losses.values() if not stepped.isdisjoint(map(id, loss.weights))]
            self._take(lambda: self._report(losses or list(self._losses.values()), optimizer))
            self._left = _MOST_FURTHER
        if not any(map(self._is_awaited, self._optimizers)):
            self.finish()

    def _give_up(self) -> NoReturn:
        if self.reports or self._losses or (self._first_pass is not None and not self._means_to_train):
            self.finish()
        lacks = "called no model in its main thread" if self._first_pass is None else "not called backward()"
        reason = f"after {self.clock.limit:g} s the script has {lacks}, and is at {self.clock.place}"
        self._conclude(lambda: _raise(InputError(f"{reason}; --wait SECONDS gives it longer")))

    def finish(self) -> NoReturn:
        if not self.reports:
            self._take(lambda: self._report(list(self._losses.values())) if self._losses else self._inference())
        self.clock.stop()
        with paused(), warnings.catch_warnings(action="ignore"):
            self._conclude(self._all_reports)

    def _all_reports(self) -> list[Report]:
        self._ranges.check_keys()
        names = sorted(type(optimizer).__name__ for optimizer in self._optimizers if self._is_awaited(optimizer))
        lines = [f"the update by one {name} is not analysed, since it did not step in this audit" for name in names]
        return [replace(self.reports[0], assumptions=[*self.reports[0].assumptions, *lines]), *self.reports[1:]]

    def _is_awaited(self, optimizer: Optimizer) -> bool:
        return any(weight.requires_grad and id(weight) not in self._analysed for weight in weights_of(optimizer))

    def _take(self, report: Callable[[], Report]) -> None:
        self.clock.stop()
        with paused(), warnings.catch_warnings(action="ignore"):  # the script's own run has given them
            try:
                self.reports.append(report())
            except Exception as error:  # the script must not catch it
                self._conclude(lambda error=error: _raise(error))  # type: ignore[misc]
        self.clock.start("a further optimizer's step")

    def _inference(self) -> Report:
        stretch = self._first_pass or self._journal.stretch
        if not (roots := _last_results(stretch)):
            raise InputError(
                "the script called no model, and ended without calling backward(); "
                "to name a factory in it, write FILE.py:factory"
            )
        end = max(value.call.time for value in roots if value.call)  # what Python reads later changes none of them
        step = self._ranges.step_for(
            roots, Stretch([each for each in stretch.calls if each.time <= end]), [], is_last=True
        )
        return self._report_on(step, replace(step.whole(step.leaves), forward_only=True), _INFERS)

    def _report(self, losses: list[_Loss], optimizer: Optimizer | None = None) -> Report:
        if not losses:
            raise InputError("the script stepped without calling backward()")
        stretch = Stretch([call for loss in losses for call in loss.stretch.calls])
        units = [loss.unit for loss in losses if loss.unit is not None]
        roots = [value for loss in losses for value in loss.roots]
        is_last = optimizer is not None and not any(map(self._is_awaited, self._optimizers))
        step = self._ranges.step_for(roots, stretch, units, is_last=is_last)
        program = step.whole(weight for loss in losses for weight in loss.weights)
        program = replace(program, loss_fn=_total if len(roots) > 1 else None)
        if optimizer is not None and not units and not needs_closure(optimizer):
            program = replace(program, optimizer=optimizer, update_caller=sites.users(sites.caller()))
        return self._report_on(step, program)

    def _report_on(self, step: ScriptStep, program: Program, *assumptions: str) -> Report:
        data = ScriptData(step)
        report = self._analyse(program, data.ranges(self._ranges.of(step)))
        doubts = [f"the step is analysed as it stands now, though {doubt}" for doubt in step.doubts]
        findings = [*data.spoiled_samples(program), *report.findings]
        return replace(report, findings=findings, assumptions=[*assumptions, *report.assumptions, _OUTSIDE, *doubts])


def _has_model(stretch: Stretch) -> bool:
    return any(facts_of(model).has_weights for model in stretch.models)


def _last_results(stretch: Stretch) -> list[NotedTensor]:
    """Give the floats from which no others are made. Of a loop, the first turn is enough."""
    used = {operand for value in stretch.results if value.call for operand in value.call.operands}
    firsts: dict[object, NotedTensor] = {}
    for value in stretch.results:
        if value.call is not None and value not in used:
            firsts.setdefault((*value.call.positions, value.position), value)
    return list(firsts.values())


def _raise(error: Exception) -> NoReturn:
    raise error


def _total(losses: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.float().sum() for each in losses]).sum()
