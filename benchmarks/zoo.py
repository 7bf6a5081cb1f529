"""Analyse real architectures, and hold every error and warning to account: a step has to fail there."""

import argparse
import sys
import time
import warnings
from dataclasses import replace

import torch
import transformers
from tabulate import tabulate

import fxnan
from benchmarks.zoo_models import TRIGGERS, ZOO
from fxnan.graph.program import program_of
from fxnan.graph.record import record
from fxnan.graph.step import info
from fxnan.ranges.registry import has_rule
from fxnan.trace.tracer import Tracer


def built(build):
    torch.manual_seed(0)
    return build()


def fails_in_eager(program):
    """Plain PyTorch, with nothing of fxnan's in the way."""
    torch.manual_seed(0)
    output = program.forward()
    loss = output if torch.is_tensor(output) else output.loss
    loss.backward()
    gradients = [weight.grad for weight in program.model.parameters() if weight.grad is not None]
    return not all(tensor.isfinite().all() for tensor in (loss, *gradients))


def is_born_at(finding, program):
    torch.manual_seed(0)
    _, tracer = record(program, has_rule, Tracer)
    places = (info(fault.node) for origins in tracer.origins.values() for fault in origins if fault is not None)
    return (finding.file, finding.line, finding.op) in {(p.site.file, p.site.line, p.op) for p in places}


def failing_input(finding, name, build):
    """In words; or None if the finding is not shown to be real."""
    attempts = [(finding.witness.description.partition(":")[0], None)] if finding.witness else TRIGGERS.get(name, [])
    for words, change in attempts:
        job = built(build)
        if change is not None:
            change(job)
        program = program_of(job.model, job.example_input, job.loss_fn, job.target)
        if change is None:
            program = replace(
                program, args=finding.witness.args, kwargs=finding.witness.kwargs, target=finding.witness.target
            )
        if is_born_at(finding, program) and fails_in_eager(program):
            return words
    return None


def row(family, name, build):
    """The model's line of the table, and whether it is in order."""
    job = built(build)
    start = time.perf_counter()
    report = fxnan.analyze(**vars(job))
    seconds = time.perf_counter() - start
    alarms = [finding for finding in report.findings if finding.severity != "note"]
    proofs = [failing_input(finding, name, build) for finding in alarms]
    unruled = sum(place.reason == "no rule" for place in report.unchecked)
    text = "; ".join(
        f"`{finding.kind}` in {finding.op}, {f'real if {proof}' if proof else 'NOT SHOWN REAL'}"
        for finding, proof in zip(alarms, proofs, strict=True)
    )
    cells = [
        family,
        name,
        f"{seconds:.0f}",
        len(report.unchecked) - unruled,
        len(report.findings) - len(alarms),
    ]
    text += f" {unruled} OPS WITHOUT A RULE" * bool(unruled)
    return [*cells, text or "none"], all(proofs) and not unruled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the models whose names contain one of these")
    names = parser.parse_args().names or [""]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results = []
    for family, models in ZOO.items():
        for name, build in models.items():
            if any(part in name for part in names):
                print(name, file=sys.stderr)
                results.append(row(family, name, build))
    headers = ["family", "model", "seconds", "paths", "notes", "errors and warnings"]
    print(tabulate([cells for cells, _ in results], headers, tablefmt="github"))
    print(f"\n{sum(ok for _, ok in results)} of {len(results)} in order, on torch {torch.__version__}")
    return not (results and all(ok for _, ok in results))


if __name__ == "__main__":
    sys.exit(main())
