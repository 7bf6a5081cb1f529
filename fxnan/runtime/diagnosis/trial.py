"""Run a failed step again, as it was or with one thing changed. Every experiment goes through a `Trial`."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from fxnan._torch.distributed import without_wrappers
from fxnan._torch.interception import paused
from fxnan._torch.modules import replicas_in_turn, unwrapped
from fxnan._torch.ops import NoCollectives, outside_modes
from fxnan._torch.weak import Ref
from fxnan.errors import INTERNAL_ERRORS
from fxnan.findings import Event
from fxnan.graph.devices import is_out_of_memory
from fxnan.graph.program import Program
from fxnan.graph.record import record
from fxnan.graph.run import PlainRun, outcome_of
from fxnan.graph.step import Step
from fxnan.graph.undo import Launch, launch_plainly
from fxnan.ranges.registry import has_rule
from fxnan.runtime.diagnosis import events
from fxnan.runtime.history.history import HISTORIES
from fxnan.runtime.journal.batches import BATCHES, Origin
from fxnan.runtime.journal.entries import (
    Call,
    Nested,
    NotedTensor,
    calls_behind,
    comes_from_floats,
    hooks_among,
    name_of,
)
from fxnan.runtime.journal.inputs import Selection
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.journal.step import NotedStep
from fxnan.runtime.state.finite import spoiled_among
from fxnan.runtime.state.snapshot import Snapshot, rewound
from fxnan.runtime.state.surroundings import Added, leaving_alone, quietly
from fxnan.trace.samples import batch_size, samples_of
from fxnan.trace.tracer import Tracer

Attributes = dict[tuple[nn.Module, str], Any]


class Trial:
    """Runs the calls behind the `values`, and those in `also`. Without any, the step cannot be run."""

    def __init__(
        self,
        journal: Journal,
        values: Sequence[NotedTensor] = (),
        also: Sequence[Call] = (),
        *,
        forward_only: bool = False,
        noted: NotedStep | None = None,
    ) -> None:
        self.journal, self.noted = journal, noted or NotedStep(values, journal.stretch, also)
        self.obstacle = self.noted.obstacle
        self.doubts = list(self.noted.doubts)
        """For these reasons a second run may differ from the first."""
        program = replace(self.noted.program, forward_only=True) if forward_only else self.noted.program
        self.program = None if self.obstacle else program
        self.inputs: Mapping[str, torch.Tensor] = program.inputs
        self.batch_size = batch_size(part for name, part in self.inputs.items() if name not in self.noted.time_first)
        own = (snapshot for call in self.noted.units for snapshot in call.snapshots)
        self.snapshots: list[Snapshot] = list(dict.fromkeys((*journal.stretch.snapshots, *own)))
        self.roots: Sequence[torch.Tensor] = ()
        self.first_spoiled: int | None = None
        """The autograd node with this number was the first to save a NaN."""
        self._alone = NoCollectives()
        self.added, self._added = Added(), Added()
        """The control has shown that the step added these items to these lists, as a hook does."""
        self.failed_call: dict[str, Any] = {}
        """The guard knows which of the calls failed, and gives these fields of the `ModelCall` for a capture."""

    @property
    def needs_other_ranks(self) -> bool:
        """Tell whether the step has a collective of its own, as between experts or in a loss that gathers."""
        return self.again.fails is None and self._alone.has_refused

    def source_of(self, name: str) -> Origin | Selection | None:
        """Find the loader or the table from which an input has its rows."""
        found = next((self.noted.sources[value] for value, its in self.noted.names.items() if its == name), None)
        return found or BATCHES.origin_of(self.inputs[name]) or BATCHES.search_for(self.inputs[name])

    @cached_property
    def earlier_inputs(self) -> dict[str, torch.Tensor]:
        """Give the inputs of a healthy step, as far as there are copies that can stand for this step's."""
        weights = (value.reference() for call in self.noted.calls for value in call.operands if value.is_derived)
        history = HISTORIES.find(itertools.chain(self.noted.root.parameters(), (w for w in weights if w is not None)))
        olds = {name: history.earlier.get(place) for name, place in self.noted.places.items()} if history else {}
        kinds = {name: (tensor.dtype, tensor.dim()) for name, tensor in self.inputs.items()}
        return {name: old for name, old in olds.items() if old is not None and (old.dtype, old.dim()) == kinds[name]}

    @contextlib.contextmanager
    def conditions(
        self, *, is_in_step: bool = False, compiles: bool = False, with_counters: bool = True
    ) -> Iterator[None]:
        """Have the model as it was before the step, and leave no trace. What the user's code prints is dropped.

        Nothing would run compiled under the mode that refuses collectives, so a caller that `compiles` must be alone.
        If it `is_in_step`, the other ranks are running the same.
        """
        units = self.noted.units
        given = (argument for call in units for argument in (*call.args, *call.kwargs.values()))
        arguments = (part() if type(part) is Ref else part.template if type(part) is Nested else part for part in given)
        functions = [getattr(call.function, "__self__", None) or unwrapped(call.function) for call in units]
        functions += hooks_among(self.noted.calls)
        with contextlib.ExitStack() as undo:
            for context in (
                paused(),
                outside_modes(),
                self.journal.around_second_run(),
                quietly(),
                replicas_in_turn(),
            ):
                undo.enter_context(context)
            plain = [argument for argument in arguments if not isinstance(argument, NotedTensor)]
            modules = {module: None for model in (self.noted.root, *self.noted.models) for module in model.modules()}
            undo.enter_context(without_wrappers(modules))
            self._added = undo.enter_context(leaving_alone(modules, functions, plain))
            undo.enter_context(rewound(self.snapshots, with_counters=with_counters))
            if not all(call.has_ended for call in self.noted.units):  # such a unit may call backward() itself
                for weight in self.noted.root.parameters():
                    undo.callback(setattr, weight, "grad", weight.grad)
                    weight.grad = None
            if not (compiles or is_in_step):
                undo.enter_context(self._alone)
            yield

    def run(self, program: Program, launch: Launch = launch_plainly) -> PlainRun:
        with self.conditions():
            return outcome_of(program, launch)

    def fails_afresh(self) -> bool:
        """Tell whether the batch fails again with the random numbers and the counters that the next step will have."""
        if self.program is None:
            return False
        program = replace(self.noted.as_program(reseeds=False), forward_only=self.program.forward_only)
        with self.conditions(with_counters=False):
            return bool(outcome_of(program).fails)

    def record(self, program: Program) -> tuple[Step, Tracer] | None:
        """Run it op by op, so that each value can be followed. The user's code need not be fit for that."""
        try:
            with self.conditions():
                return record(program, has_rule, partial(Tracer, waits=False))
        except (MemoryError, *INTERNAL_ERRORS) as error:
            if is_out_of_memory(error):
                events.failed_replay(error)
            return None

    @cached_property
    def again(self) -> PlainRun:
        """This is the control: an uncompiled run with nothing changed."""
        if self.program is None:
            return PlainRun(None)
        changes: Attributes = {}
        try:
            outcome = self.run(replace(self.program, around=partial(_noting_changes, self.noted.root, changes)))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            events.failed_replay(error)
            self.program, self.obstacle = None, "the replay ran out of memory"
            return PlainRun(None)
        self.added = self._added
        for (module, name), new in changes.items():
            if isinstance(new, torch.Tensor) or not any(kept.covers(vars(module)) for kept in self.snapshots):
                self.doubts.append(f"its forward pass changes `{name}`")
        if outcome.draws and any(call.random is None for call in self.noted.units):
            self.doubts.append("its random numbers were not kept")
        return outcome

    @cached_property
    def birth(self) -> Event | None:
        """This is the first fault of a second run."""
        if self.again.fails is False or self.program is None or (recorded := self.record(self.program)) is None:
            return None
        step, tracer = recorded
        if not (faults := tracer.faults(step)):
            return None
        arrived = faults[0].source.tensor if faults[0].source and faults[0].source.role == "weight" else None
        if arrived is not None and arrived.grad_fn is not None and not spoiled_among(self.noted.strays):
            self.doubts.append("part of it ran in another thread")
            return None
        given = ((node, source) for node, source in step.sources.items() if source.role in ("input", "gradient"))
        batch = {node for node, source in given if source.name not in self.noted.time_first}
        return events.event_of(faults[0], samples_of(faults[0], step, tracer.shapes.get, self.batch_size, batch))


@contextlib.contextmanager
def _noting_changes(root: nn.Module, changes: Attributes) -> Iterator[None]:
    """Note the new values of the numbers, and of the tensors without a gradient, that modules keep as attributes."""

    def attributes() -> Attributes:
        found = (((module, name), value) for module in root.modules() for name, value in vars(module).items())
        return {key: value for key, value in found if type(value) in (int, float, torch.Tensor)}

    before = attributes()
    yield
    for key, new in attributes().items():
        is_rebound = type(old := before.get(key)) is type(new) and old is not new
        if is_rebound and (not new.requires_grad if isinstance(new, torch.Tensor) else old != new):
            changes[key] = new


def trial_of(journal: Journal, roots: Sequence[torch.Tensor], units: Sequence[Call] = ()) -> Trial:
    """Set up the step that ends in a `backward()` from the roots. If those were not noted, it ends with the `units`."""
    journal.catch_up()
    if journal.unit is not None:
        trial = Trial(journal, [] if roots else [journal.unit.results()], [journal.unit])
    elif values := journal.results_among(roots):
        trial = Trial(journal, values, units)
    else:
        trial = Trial(journal, [unit.results() for unit in units], units)
        trial.doubts += ["fxnan did not see its loss"] if roots else []
    trial.roots = roots
    if any(root.numel() > 1 for root in roots):
        trial.doubts.append("`backward()` was given its gradients")
    return trial


def trial_unfinished(journal: Journal, *, forward_only: bool = False, with_data: bool = False) -> Trial:
    """Set up a stretch that has no `backward()`, as far as the call that raised and the results at which it ends.

    Any result from which more floats were computed may have been masked. `with_data` has results count that no model
    took part in.
    """
    stretch = journal.stretch
    latest = {call.function: call.time for call in stretch.calls if call.is_unit}
    since = min(latest.values(), default=0) if stretch.has_gradients else 0  # a loop without `no_grad` has many batches
    failed = [call for call in stretch.calls[-1:] if not call.has_ended]
    if not forward_only:  # a distribution raises in Python, after this has read its arguments
        failed += [call for call in stretch.calls if name_of(call.function) == "_is_all_true"][-1:]
    results = [*stretch.results, *stretch.data] if with_data else stretch.results
    used = {value for call in (*failed, *(result.call for result in results)) if call for value in call.operands}
    ends = [result for result in results if result not in used and result.call and result.call.time >= since]
    data = [value for value in (*ends, *used) if with_data and not value.is_derived]
    values = [end for end in ends if with_data or comes_from_floats(end)]
    return Trial(journal, values, [*failed, *calls_behind(data, stretch)], forward_only=forward_only)
