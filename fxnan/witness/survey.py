"""Record a step, bound its values, run the probes, and gather what is known against each spot."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from fxnan._util.collector import rarely_collecting
from fxnan._util.progress import progress
from fxnan.errors import InputError
from fxnan.graph.program import Program
from fxnan.graph.record import record
from fxnan.graph.run import BOTH_BRANCHES
from fxnan.graph.step import Step, info
from fxnan.hazards.escapes import escaping_faults
from fxnan.hazards.faults import Fault, OpLine
from fxnan.ranges.floats import dtype_name
from fxnan.ranges.inputs import InputRange
from fxnan.ranges.registry import has_rule
from fxnan.ranges.sources import analyse_step
from fxnan.trace.tracer import Tracer
from fxnan.witness.evidence import Evidence, Path, Suspect, evidence_in
from fxnan.witness.probes import padded, probe, survives_extremes
from fxnan.witness.selections import at_full_size, starved_faults
from fxnan.witness.space import Space

_CHEAP = 1500
"""The greatest `Step.cost` at which all the probes together take a few seconds."""


@dataclass(frozen=True)
class Job:
    """What `analyze` was asked."""

    program: Program
    inputs: Mapping[str, InputRange]
    trains: bool
    """Whether the weights may move."""
    probes: bool
    seed: int
    is_thorough: bool = False
    """Whether a costly step gets every run that a cheap one does."""

    @cached_property
    def space(self) -> Space:
        return Space(replace(self.program, seed=self.seed), self.inputs, trains=self.trains)


@dataclass
class Survey:
    paths: list[Path]
    """The example's first."""
    may_grow: bool
    """Whether some float16 result can grow with the weights."""
    suspects: dict[OpLine, Suspect] = field(default_factory=dict)
    close_calls: dict[OpLine, list[Evidence]] = field(default_factory=dict)
    """Float16 results that came near the limit on data that the user vouches for, where the ranges let them pass it."""

    def suspect(self, fault: Fault, path: Path | None = None) -> Suspect:
        return self.suspects.setdefault(OpLine.of(fault), Suspect(path or self.paths[0]))

    def add(self, evidence: Iterable[Evidence]) -> None:
        unbounded = {OpLine.at(info(node)) for path in self.paths for node in path.ranges.half_overflows}
        for each in evidence:
            if not each.fault.is_close_call:
                seen = self.suspect(each.fault).seen
                seen.append(each)
                seen.sort(key=lambda each: not each.vouched)
            elif self.may_grow and each.vouched and (spot := OpLine.of(each.fault)) in unbounded:
                self.close_calls.setdefault(spot, []).append(each)

    def prefer(self, evidence: Iterable[Evidence]) -> None:
        """Put each before whatever else was seen at its spot."""
        for each in evidence:
            self.suspect(each.fault).seen.insert(0, each)

    def wanted(self) -> dict[OpLine, Suspect]:
        """The spots that want a witness and an edit: the suspects, and the close calls."""
        close = {spot: Suspect(self.paths[0], [c.fault for c in calls]) for spot, calls in self.close_calls.items()}
        return self.suspects | {spot: suspect for spot, suspect in close.items() if spot not in self.suspects}


@rarely_collecting()
def survey(job: Job) -> Survey:
    with progress(f"analysing {job.program.title}", 4) as show:
        return _survey(job, show)


def _survey(job: Job, show: Callable[[float, str], None]) -> Survey:
    program = job.program
    show(0, "recording a step")
    step, tracer = record(program, has_rule, Tracer)
    if step.error is not None and not (tracer.faults(step) or step.conflicts):
        raise InputError(_could_not_run(program, step.error)) from step.error
    runs, evidence = [(program, step)], evidence_in(step, tracer, program, "", vouched=True)
    if (second := padded(program, step, job.inputs)) is not None:
        other, tracer = record(second[0], has_rule, Tracer)
        other.notes.append("a batch takes the example's path, or the one that it takes once its masks have padding")
        runs += [(second[0], other)] * (other.error is None)
        evidence += evidence_in(other, tracer, *second, vouched=True)

    show(1, "bounding its values")
    paths = [Path(*run, analyse_step(run[1], job.inputs, trains=job.trains)) for run in runs]
    show(2, "trying other sizes and branches")
    starved = list(starved_faults((path.program, path.step, path.ranges) for path in paths))
    is_thorough = job.is_thorough or step.cost <= _CHEAP
    is_narrow = any(info(node).float_dtype == torch.float16 for node in step.graph.nodes if node.op != "output")
    full = at_full_size(program, step, paths[0].ranges) if is_thorough or is_narrow else None
    for forced in filter(None, (full, _other_branches(program, step))):
        paths.append(Path(program, forced, analyse_step(forced, job.inputs, trains=job.trains)))
    found = Survey(paths, may_grow=job.trains and any(path.ranges.half_overflows for path in paths))
    for path in paths:
        for fault in escaping_faults(path.step, path.ranges):
            if (suspect := found.suspect(fault, path)).path is path:
                suspect.possible.append(fault)
    for fault in starved:
        if not (suspect := found.suspect(fault)).possible:
            suspect.possible.append(fault)
    found.add(evidence)
    if job.probes:
        show(3, "running probes")
        is_open = is_narrow or found.suspects or any(path.ranges.without_rule for path in paths)
        if is_thorough or is_open or not survives_extremes(job.space, step):
            found.add(probe(job.space, measure=found.may_grow))
    return found


def _other_branches(program: Program, step: Step) -> Step | None:
    if BOTH_BRANCHES not in step.notes:
        return None
    other, _ = record(replace(program, takes_other_branches=True), has_rule, Tracer)
    return other if other.error is None else None


def _could_not_run(program: Program, error: Exception) -> str:
    shapes = ", ".join(f"`{name}`: {dtype_name(t.dtype)}{list(t.shape)}" for name, t in program.inputs.items())
    return f"{program.title} cannot run on the example ({shapes}): {type(error).__name__}: {error}"
