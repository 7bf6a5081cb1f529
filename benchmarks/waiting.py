"""Time the default `analyze` in turns with one plain training step, on GPT-2 and on Mask R-CNN.

scripts/python -m benchmarks.waiting [--rounds N] [gpt2 maskrcnn]
"""

import argparse
import statistics
import time

import torch
from tabulate import tabulate

import fxnan
from benchmarks.timing import ratio


def gpt2():
    """The arguments of `analyze`, and a function that gives the loss."""
    from transformers import AutoModelForCausalLM

    model, tokens = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train(), torch.randint(50257, (2, 32))
    batch = {"input_ids": tokens, "labels": tokens.clone(), "attention_mask": torch.ones_like(tokens)}
    return {"model": model, "example_input": batch}, lambda: model(**batch).loss


def maskrcnn():
    from benchmarks.zoo_models import detector

    job = detector("maskrcnn_resnet50_fpn")
    return vars(job), lambda: job.loss_fn(job.model(*job.example_input))


JOBS = {"gpt2": gpt2, "maskrcnn": maskrcnn}


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def row(name, rounds):
    torch.manual_seed(0)
    arguments, loss_of = JOBS[name]()
    loss_of().backward()
    variants = (lambda: fxnan.analyze(**arguments), lambda: loss_of().backward())
    analyses, steps = zip(*([seconds_of(work) for work in variants] for _ in range(rounds)), strict=True)
    return [name, statistics.median(analyses), statistics.median(steps), ratio(analyses, steps)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = [row(name, options.rounds) for name in options.jobs]
    print(tabulate(rows, ["model", "analyze (s)", "step (s)", "analyze / step"], tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
