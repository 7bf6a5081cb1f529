"""`analyze`: record a step, bound every value, keep the hazards that escape, and try to make them happen."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxnan.errors import InputError
from fxnan.graph.program import Program, program_of
from fxnan.graph.record import record
from fxnan.graph.step import Step, info
from fxnan.hazards.trace import Tracer
from fxnan.ranges.floats import dtype_name
from fxnan.ranges.inputs import input_ranges
from fxnan.ranges.registry import has_rule
from fxnan.ranges.sources import analyse_step, assumptions
from fxnan.report.collect import collect_findings
from fxnan.report.report import Report
from fxnan.report.unchecked import collect_unchecked
from fxnan.witness.probes import QUICK, THOROUGH, Evidence, probe, witness_of


def analyze(
    model: Callable[..., Any],
    example_input: Any,
    *,
    loss_fn: Callable[..., Any] | None = None,
    target: Any = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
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
        ranges: `(low, high)` for inputs, by the argument names of `forward`, or `"target"`. An input
            without one gets a range widened from the example.
        confirm: By default the model also runs on a few blank and corner inputs, and a finding that
            happens there becomes an error. `True` tries many more of them, and `False` none.

    Raises:
        InputError: An argument cannot be used, or the model cannot run on the example.
    """
    program = program_of(model, example_input, loss_fn, target)
    inputs = input_ranges(program.inputs, {} if ranges is None else ranges)
    if not isinstance(confirm, bool | None):
        raise InputError(f"confirm must be True, False or None, not {confirm!r}")

    step, tracer = record(program, has_rule, Tracer)
    example = witness_of(program, "the example fails here")
    evidence = [Evidence(fault, example, vouched=True) for fault in tracer.faults(step)]
    if step.error is not None and not (evidence or step.conflicts):
        raise InputError(_could_not_run(program, step.error)) from step.error

    values = analyse_step(step, inputs)
    if confirm is not False:
        evidence += probe(program, inputs, THOROUGH if confirm else QUICK)
    return Report(
        subject=_subject(program, step),
        findings=collect_findings(step, values, evidence),
        assumptions=assumptions(step, inputs),
        unchecked=collect_unchecked(step, values),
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
    return f"{program.title} ({', '.join(words)})"
