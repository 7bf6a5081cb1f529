"""`analyze`: record a step, bound every value, keep the hazards that escape, and try to make them happen."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from fxnan.errors import InputError
from fxnan.graph.batches import first_batches, tensors_by_name
from fxnan.graph.program import Program, program_of
from fxnan.graph.record import record
from fxnan.graph.step import Step, info
from fxnan.guarantees import Guarantee
from fxnan.hazards.selections import starved_faults
from fxnan.hazards.trace import Tracer
from fxnan.ranges.assumptions import assumptions
from fxnan.ranges.floats import dtype_name
from fxnan.ranges.inputs import input_ranges
from fxnan.ranges.registry import has_rule
from fxnan.ranges.sources import analyse_step
from fxnan.report.collect import collect_findings
from fxnan.report.report import Report
from fxnan.report.unchecked import collect_unchecked
from fxnan.watching.session import unwatched
from fxnan.witness.padding import padded
from fxnan.witness.probes import EXAMPLE, QUICK, THOROUGH, evidence_in, probe


@unwatched()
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
            happens there becomes an error. `True` tries many more of them, and `False` none.

    Raises:
        InputError: An argument cannot be used, or the model cannot run on the example.
    """
    program = program_of(model, example_input, loss_fn, target, optimizer)
    if not isinstance(confirm, bool | None):
        raise InputError(f"confirm must be True, False or None, not {confirm!r}")
    if not isinstance(weights, str) or weights not in ("reachable", "current"):
        raise InputError(f'weights must be "reachable" or "current", not {weights!r}')
    if weights == "current" and program.is_meta:
        raise InputError('weights="current" needs values, and the model is on the meta device')
    seen = [] if batches is None else [tensors_by_name(batch, program) for batch in first_batches(batches)]
    inputs = input_ranges(program.inputs, {} if ranges is None else ranges, seen)

    step, tracer = record(program, has_rule, Tracer)
    if step.error is not None and not (tracer.faults(step) or step.conflicts):
        raise InputError(_could_not_run(program, step.error)) from step.error
    runs, evidence = [(program, step)], evidence_in(step, tracer, program, EXAMPLE, vouched=True)
    if (second := padded(program, step, inputs)) is not None:
        other, tracer = record(second[0], has_rule, Tracer)
        runs += [(second[0], other)] * (other.error is None)
        evidence += evidence_in(other, tracer, *second, vouched=True)

    trains = weights == "reachable"
    paths = [(each, analyse_step(each, inputs, trains=trains)) for _, each in runs]
    starved = list(starved_faults((run[0], *path) for run, path in zip(runs, paths, strict=True)))
    may_grow = trains and any(values.half_overflows for _, values in paths)
    if confirm is not False and not program.is_meta:
        evidence += probe(program, inputs, THOROUGH if confirm else QUICK, measure=may_grow)
    return Report(
        subject=_subject(program, step),
        findings=collect_findings(paths, starved, evidence, may_grow=may_grow),
        assumptions=assumptions([each for each, _ in paths], inputs, trains=trains),
        unchecked=collect_unchecked(paths),
    )


def _could_not_run(program: Program, error: Exception) -> str:
    shapes = ", ".join(f"`{name}`: {dtype_name(t.dtype)}{list(t.shape)}" for name, t in program.inputs.items())
    return f"{program.title} cannot run on the example ({shapes}): {type(error).__name__}: {error}"


def _subject(program: Program, step: Step) -> str:
    phases = [info(node).phase for node in step.graph.nodes if node.op == "call_function"]
    words = [f"{phases.count('forward')} forward and {phases.count('backward')} backward ops"]
    if isinstance(program.model, torch.nn.Module):
        words.insert(0, "training mode" if program.model.training else "eval mode")
    devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    words += [f"{dtype_name(torch.get_autocast_dtype(device))} autocast" for device in devices[:1]]
    words += [f"an update by {type(program.optimizer).__name__}"] * (program.optimizer is not None)
    return f"{program.title} ({', '.join(words)})"
