"""`analyze`: record a step, bound every value, keep the hazards that escape, make them happen, and mend them."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from fxnan._torch.interception import paused
from fxnan.analysis.sizes import EVERY_SIZE, settled_selections
from fxnan.errors import InputError
from fxnan.findings import Finding
from fxnan.fixes.advice import advice_to_write, names_code, once_checked
from fxnan.fixes.mend import Mending, mend
from fxnan.fixes.patching import Patcher
from fxnan.fixes.safe_ranges import safe_ranges
from fxnan.graph.cuda import about_device, autocast_of, for_device
from fxnan.graph.devices import current_autocast, under_autocast
from fxnan.graph.program import Program, first_batches, program_of, tensors_by_name
from fxnan.graph.run import runs_clean
from fxnan.graph.step import Step, info
from fxnan.guarantees import Guarantee
from fxnan.hazards.faults import OpLine
from fxnan.ranges.assumptions import assumptions
from fxnan.ranges.floats import dtype_name
from fxnan.ranges.inputs import InputRange, input_ranges
from fxnan.report.collect import all_findings, collect_unchecked, suspect_findings
from fxnan.report.depth import bands_of
from fxnan.report.paths import with_path
from fxnan.report.regression.writer import write_test
from fxnan.report.report import Report
from fxnan.report.text import changed_lines
from fxnan.witness.evidence import failures_of
from fxnan.witness.search import search
from fxnan.witness.survey import Job, Survey, survey

_COST_OF_SIZES = {False: 10_000, True: 50_000}
_NODES_FOR_SAFE_RANGES = {False: 20_000, True: 200_000}
"""Without and with `confirm=True`."""
_COST_OF_ADVICE = 20_000
_SECONDS_FOR_EDITS = 30
"""Unless the user sets a budget, the checks of edits have at least this long."""


@paused()
def analyze(
    model: Callable[..., Any],
    example_input: Any,
    *,
    loss_fn: Callable[..., Any] | None = None,
    target: Any = None,
    ranges: Mapping[str, tuple[float, float] | Guarantee] | None = None,
    batches: Iterable[Any] | None = None,
    weights: Literal["reachable", "current"] = "reachable",
    optimizer: torch.optim.Optimizer | None = None,
    confirm: bool | None = None,
    budget: float | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Report:
    """Find the ops that can make Inf or NaN in a training step of `model`, forward and backward.

    The model runs in its current mode and under the caller's autocast, and is left as it was.

    Args:
        model: A module, or any other callable.
        example_input: A tensor, a tuple of positional arguments or a dict of keyword arguments.
        loss_fn: Called as `loss_fn(output, target)`, or `loss_fn(output)` without a target. If there is
            none, a scalar output is the loss, and other outputs are assumed to get finite gradients.
        target: The second argument of `loss_fn`.
        ranges: For inputs, by the argument names of `forward` or `"target"`: `(low, high)`, or a guarantee
            such as `Mask()`. An input without one gets a range widened from the example.
        batches: A `DataLoader` or a list. An input that `ranges` leaves out gets its range from the first 8.
        weights: "reachable" covers any weights that training could reach, and "current" only the model's own.
        optimizer: Its update is analysed too, and then undone.
        confirm: By default the model also runs on a few blank and corner inputs, and a finding that
            happens there becomes an error. `True` searches for a failing input for each finding, and checks
            source edits that remove it. `False` runs no probe.
        budget: The seconds that the search may take; checking edits may take half as long again. By default it is
            the time of 100 steps, from 5 to 120 seconds, and the edits have at least 30.
        seed: Of the search, and of the random numbers in every run but the example's.
        device: "cuda" analyses what CUDA would run, on any machine: the caller's autocast is taken for CUDA's, and
            PyTorch's TF32 flags count. Nothing is moved. By default it is the device that the model is on.

    Raises:
        InputError: An argument cannot be used, or the model cannot run on the example.
    """
    program = program_of(model, example_input, loss_fn, target, optimizer)
    seen = [] if batches is None else [tensors_by_name(batch, program) for batch in first_batches(batches)]
    inputs = input_ranges(program.inputs, {} if ranges is None else ranges, seen)
    return analyse_program(program, inputs, weights=weights, confirm=confirm, budget=budget, seed=seed, device=device)


def analyse_program(
    program: Program,
    inputs: Mapping[str, InputRange],
    *,
    weights: str = "reachable",
    confirm: bool | None = None,
    budget: float | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Report:
    program = replace(for_device(program, device), spares_gradients=True)
    _check_options(program, weights, confirm, budget, seed)
    probes = confirm is not False and not program.is_meta
    job = Job(program, inputs, trains=weights == "reachable", probes=probes, seed=seed, is_thorough=bool(confirm))
    autocast, lines = autocast_of(program), about_device(program)
    with under_autocast(autocast) if autocast != current_autocast() else contextlib.nullcontext():
        return _report(job, lines, confirm, budget)


def _report(job: Job, about_device: list[str], confirm: bool | None, budget: float | None) -> Report:
    found = survey(job)
    findings, diff = _confirmed(job, found, budget) if confirm else (_with_checked_advice(job, found), None)
    for spot, condition in safe_ranges(job, found, _NODES_FOR_SAFE_RANGES[bool(confirm)]).items():
        findings[spot] = replace(findings[spot], safe_if=condition)
    failing = [each.program for suspect in found.suspects.values() for each in suspect.seen[:1]]
    settled = settled_selections(job, found, _COST_OF_SIZES[bool(confirm)])
    taken = assumptions([path.step for path in found.paths], job.inputs, trains=job.trains)
    return Report(
        subject=_subject(job.program, found.paths[0].step),
        findings=[with_path(each, found) for each in all_findings(found, findings.values())],
        assumptions=[*about_device, *taken, *[EVERY_SIZE] * bool(settled)],
        unchecked=collect_unchecked(found.paths, settled),
        _bands=bands_of(found.paths[0].step, found.paths[0].ranges),
        _diff=diff if findings else "",
        _follow_up=WithModel(job, failing) if findings else None,
    )


def _confirmed(job: Job, found: Survey, budget: float | None) -> tuple[dict[OpLine, Finding], str | None]:
    """The findings with their witnesses and edits; and the diff, unless the time ran out before it was whole."""
    if job.program.is_meta:
        reason = "the meta device has no values to search among; that proves nothing"
        return {spot: replace(each, search=reason) for spot, each in suspect_findings(found).items()}, ""
    outcome = search(job.space, found.wanted(), budget)
    found.prefer(outcome.evidence.values())
    mending = mend(job, found, budget / 2 if budget else max(outcome.budget / 2, _SECONDS_FOR_EDITS))
    findings = {
        spot: replace(each, search=outcome.failure * (each.witness is None))
        for spot, each in suspect_findings(found).items()
    }
    return _with_edits(findings, mending), mending.diff if mending.is_complete else None


def _with_checked_advice(job: Job, found: Survey) -> dict[OpLine, Finding]:
    """Advice that names code is checked as an edit, if the model may run and that takes no more than a few seconds."""
    findings = suspect_findings(found)
    others = {spot[:3] for spot, each in findings.items() if not (names_code(each) or each.also)}
    if (
        not job.probes
        or all(spot[:3] in others for spot in findings)
        or found.paths[0].step.cost > _COST_OF_ADVICE / 20
    ):
        return findings
    checked = _with_edits(findings, mend(job, found, leave=others, cost=_COST_OF_ADVICE))
    return {spot: replace(each, edit="") for spot, each in checked.items()}


def checked_edit(program: Program, line: tuple[str, int], seconds: float) -> str:
    """Give the advice for an edit of this line that passes the checks and leaves the example finite, if any does."""
    job = Job(program, input_ranges(program.inputs, {}), trains=False, probes=False, seed=0)
    if (found := survey(job)).paths[0].step.cost > _COST_OF_ADVICE / 20:
        return ""
    found.add(failures_of(program))
    mending = mend(job, found, seconds, leave={spot[:3] for spot in found.suspects if spot[:2] != line})
    with Patcher().applied([change for edit in mending.accepted for change in edit]):
        is_mended = bool(mending.accepted) and runs_clean(program)
    written = [text[1:].strip() for text in changed_lines(mending.diff) if text.startswith("+")]
    return advice_to_write(written) if is_mended and written else ""


def _with_edits(findings: dict[OpLine, Finding], mending: Mending) -> dict[OpLine, Finding]:
    for spot in findings.keys() & {*mending.edits, *mending.refused}:
        edit = mending.edits.get(spot, "")
        written = [line[1:].strip() for line in changed_lines(edit) if line.startswith("+")]
        is_shared = bool(findings[spot].also) or list(mending.edits.values()).count(edit) > 1
        fix = once_checked(findings[spot], written, is_shared=is_shared)
        findings[spot] = replace(findings[spot], edit=edit, fix=fix)
    return findings


def _check_options(program: Program, weights: Any, confirm: Any, budget: Any, seed: Any) -> None:
    if not isinstance(confirm, bool | None):
        raise InputError(f"confirm must be True, False or None, not {confirm!r}")
    if not isinstance(weights, str) or weights not in ("reachable", "current"):
        raise InputError(f'weights must be "reachable" or "current", not {weights!r}')
    if weights == "current" and program.is_meta:
        raise InputError('weights="current" needs values, and the model is on the meta device')
    if budget is not None:
        if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 < float(budget) < math.inf:
            raise InputError(f"budget must be a positive number of seconds, not {budget!r}")
        if not confirm:
            raise InputError("budget is the time for the search, so it needs confirm=True")
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise InputError(f"seed must be an integer from 0 to 2**32 - 1, not {seed!r}")


def _subject(program: Program, step: Step) -> str:
    phases = [info(node).phase for node in step.graph.nodes if node.op == "call_function"]
    words = [f"{phases.count('forward')} forward and {phases.count('backward')} backward ops"]
    if isinstance(program.model, torch.nn.Module):
        words.insert(0, "training mode" if program.model.training else "eval mode")
    words += ["as on CUDA"] * program.as_cuda
    words += [f"{dtype_name(dtype)} autocast" for dtype in current_autocast().values()][:1]
    words += [f"an update by {type(program.optimizer).__name__}"] * (program.optimizer is not None)
    return f"{program.title} ({', '.join(words)})"


@dataclass(frozen=True)
class WithModel:
    """Keeps the model and the failing runs, and none of the graphs."""

    job: Job
    failing: Sequence[Program]
    autocast: dict[str, torch.dtype] = field(default_factory=current_autocast)

    def diff(self) -> str:
        return self.mending().diff

    def mending(self, leave: Iterable[Finding] = ()) -> Mending:
        with paused(), under_autocast(self.autocast):
            found = survey(self.job)
            found.add(each for program in self.failing for each in failures_of(program))
            return mend(self.job, found, leave={(each.file, each.line, each.op) for each in leave})

    def write_test(self, path: Path, findings: list[Finding], build: Callable[[], Any] | None) -> None:
        with paused():
            write_test(path, self.job.program, findings, build, self.autocast)
