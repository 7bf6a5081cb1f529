"""A step that has failed, with all that is needed to run it again."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fxnan._torch.interception import listener
from fxnan._torch.ops import outside_modes, unwatched
from fxnan.findings import Event
from fxnan.graph.devices import is_out_of_memory
from fxnan.graph.program import Program
from fxnan.graph.run import PlainRun, outcome_of
from fxnan.runtime import events
from fxnan.runtime.batches import Origin
from fxnan.runtime.buffers import Saved, restore
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.journal.entries import Call, NotedTensor, comes_from_floats
from fxnan.runtime.journal.inputs import Selection
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.step import NotedStep
from fxnan.runtime.state import STATE

Counters = dict[tuple[nn.Module, str], Any]


@dataclass
class Trial:
    program: Program | None = None
    """None if the step cannot be run again."""
    inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)
    obstacle: str = "fxnan did not see its forward pass"
    doubts: list[str] = field(default_factory=list)
    """Why a second run may differ from the first."""
    saved: Sequence[Saved] = ()
    """The buffers from before the step."""
    roots: Sequence[torch.Tensor] = ()
    is_compiled: bool = False
    keeps_random_state: bool = True
    noted: NotedStep | None = None
    earlier: Callable[[], Program | None] = lambda: None
    """Gives the last healthy step."""
    first_spoiled: int | None = None
    """The number of the first autograd node that had saved a NaN."""
    _counters: Counters = field(default_factory=dict)

    def source_of(self, name: str) -> Origin | Selection | None:
        """The loader or the table from which an input has its rows."""
        names = {} if self.noted is None else self.noted.names
        found = next((self.noted.sources[value] for value, its in names.items() if self.noted and its == name), None)
        if found is None and name in self.inputs:
            return STATE.batches.origin_of(self.inputs[name]) or STATE.batches.search_for(self.inputs[name])
        return found

    @property
    def model(self) -> nn.Module | None:
        return self.noted.holder if self.noted else self.program.owner if self.program else None

    def model_call(self) -> ModelCall | None:
        return None if self.noted is None else self.noted.model_call()

    @contextlib.contextmanager
    def conditions(self) -> Iterator[None]:
        """Have the model as it was before the step. What the user's code prints a second time is dropped."""
        with contextlib.ExitStack() as undo:
            for context in (
                unwatched(),
                outside_modes(),
                STATE.experimenting(),
                warnings.catch_warnings(action="ignore"),
            ):
                undo.enter_context(context)
            undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
            for saved in self.saved:
                undo.callback(saved.again().restore)
            restore(self.saved)
            for (module, name), old in self._counters.items():
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, old)
            is_whole = self.noted is not None and any(not call.has_ended for call in self.noted.units)
            for weight in self.noted.holder.parameters() if self.noted and is_whole else ():  # it may call backward()
                undo.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            yield

    def run(self, program: Program) -> PlainRun:
        with self.conditions():
            return outcome_of(program)

    @cached_property
    def again(self) -> PlainRun:
        """Of a second, uncompiled run. If that is finite and a module counts its calls, the count is put back."""
        if self.program is None:
            return PlainRun(None)
        changes: Counters = {}
        try:
            outcome = self.run(replace(self.program, around=lambda: _noting_changes(self.program, changes)))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            events.failed_replay(error)
            self.program, self.obstacle = None, "the replay ran out of memory"
            return PlainRun(None)
        numbers = {key: each for key, each in changes.items() if not isinstance(each, torch.Tensor)}
        if outcome.fails is False and numbers:
            self._counters = {key: 2 * getattr(*key) - each for key, each in numbers.items()}
            outcome = self.run(self.program)
        self.doubts += [f"its forward pass changes `{name}`" for _, name in list(changes.keys() - numbers.keys())[:1]]
        self.doubts += ["it draws random numbers that were not kept"] * (outcome.draws and not self.keeps_random_state)
        return outcome

    def birth(self) -> Event | None:
        """Where a second run fails."""
        if self.again.fails is False or self.program is None:
            return None
        with self.conditions():
            return events.rerun(self.program)


@contextlib.contextmanager
def _noting_changes(program: Program | None, changes: Counters) -> Iterator[None]:
    """Of the numbers, and of the tensors without a gradient, that modules keep as plain attributes."""

    def state() -> Counters:
        modules = () if program is None or program.owner is None else program.owner.modules()
        attributes = (((module, name), each) for module in modules for name, each in vars(module).items())
        return {key: each for key, each in attributes if type(each) in (int, float, torch.Tensor)}

    before = state()
    with contextlib.nullcontext() if program is None else program.around():
        yield
    for key, new in state().items():
        if type(old := before.get(key)) is type(new) and old is not new:
            is_change = not new.requires_grad if isinstance(new, torch.Tensor) else old != new
            changes.update({key: new} if is_change else {})


def trial_of(journal: Journal, roots: Sequence[torch.Tensor]) -> Trial:
    """For a `backward()` from these tensors."""
    values = [each for each in map(journal.known, roots) if each is not None and each.call is not None]
    trial = trial_behind(journal, values if journal.unit is None else [], list(filter(None, [journal.unit])))
    trial.roots = roots
    trial.doubts += ["`backward()` was given its gradients"] * any(each.numel() > 1 for each in roots)
    return trial


def trial_unfinished(*, forward_only: bool = False) -> Trial:
    """For a stretch that has no `backward()`: up to the call that raised, and to the results from which no floats were
    computed, since any other may have been masked."""
    if (journal := listener()) is None:
        return Trial()
    stretch = journal.stretch
    latest = {call.function: call.time for call in stretch.calls if call.is_unit}
    since = min(latest.values(), default=0) if stretch.has_gradients else 0  # a loop without `no_grad` has many batches
    failed = [call for call in stretch.calls[-1:] if not call.has_ended]
    used = {each for call in (*failed, *(value.call for value in stretch.results)) if call for each in call.operands}
    trial = trial_behind(
        journal,
        [
            each
            for each in stretch.results
            if each not in used and each.call and each.call.time >= since and comes_from_floats(each)
        ],
        failed,
    )
    if trial.program is not None and forward_only:
        trial.program = replace(trial.program, forward_only=True)
    return trial


def trial_behind(journal: Journal, values: Sequence[NotedTensor], also: Sequence[Call] = ()) -> Trial:
    noted, earlier = NotedStep(values, journal.stretch, also), journal.earlier
    if noted.obstacle:
        return Trial(inputs=noted.program.inputs, obstacle=noted.obstacle, noted=noted)

    def earlier_program() -> Program | None:
        step = None if earlier is None else NotedStep(*earlier)
        is_fit = step is not None and not (step.obstacle or step.doubts) and step.modules == noted.modules
        return replace(step.program, forward_only=noted.program.forward_only) if step and is_fit else None

    return Trial(
        noted.program,
        noted.program.inputs,
        doubts=list(noted.doubts),
        saved=list(dict.fromkeys([*journal.stretch.saved, *filter(None, (call.saved for call in noted.units))])),
        is_compiled=noted.is_compiled,
        noted=noted,
        earlier=earlier_program,
    )
