"""Time whole training steps under `fxnan.guarded` beside plain Inductor.

    scripts/python -m benchmarks.guard_overhead [--seconds 60] [--device cuda] [resnet18 gpt2 mlp]

The variants take turns in a shuffled order, so that drift in the machine's speed reaches all of them alike.
Plain Inductor runs twice: the ratio between its two copies shows the noise.
"""

import argparse
import copy
import random
import statistics
import time

import torch
from tabulate import tabulate

import fxnan
from benchmarks.models import gpt2_job, mlp_job, resnet18_job

JOBS = {"resnet18": resnet18_job, "gpt2": gpt2_job, "mlp": mlp_job}
VARIANTS = {"plain": "inductor", "plain again": "inductor", "guarded": fxnan.guarded}
WARM_UP = 5


def timed_step(model, batch, backend, device):
    compiled = torch.compile(model, backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        compiled(*batch).backward()
        optimizer.step()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    for _ in range(WARM_UP):
        step()
    return step


def measure(job, seconds, device):
    """The time of each step, for each variant."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, batch = JOBS[job]()
    batch = [tensor.to(device) for tensor in batch]
    steps = {name: timed_step(copy.deepcopy(model).to(device), batch, each, device) for name, each in VARIANTS.items()}
    times = {name: [] for name in steps}
    order, end = random.Random(0), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for name in order.sample(list(steps), len(steps)):
            times[name].append(steps[name]())
    return times


def ratio(times, baseline):
    """The median ratio within a round, with a 95% bootstrap interval."""
    ratios = [a / b for a, b in zip(times, baseline, strict=True)]
    draws = random.Random(0)
    cuts = statistics.quantiles((statistics.median(draws.choices(ratios, k=len(ratios))) for _ in range(400)), n=40)
    return f"{statistics.median(ratios):.3f} ({cuts[0]:.3f} to {cuts[-1]:.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--seconds", type=float, default=60, help="time to measure each model for")
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no model {', '.join(unknown)}; choose from {', '.join(JOBS)}")

    rows = []
    for job in options.jobs:
        times = measure(job, options.seconds, options.device)
        plain = times["plain"]
        ratios = [ratio(times[name], plain) for name in ("guarded", "plain again")]
        rows.append([job, len(plain), f"{1000 * statistics.median(plain):.2f} ms", *ratios])
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    print(tabulate(rows, ["model", "rounds", "plain step", "guarded / plain", "plain / plain"], tablefmt="github"))


if __name__ == "__main__":
    main()
