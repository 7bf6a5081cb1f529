"""Time whole training steps under `fxnan.guarded`, beside plain Inductor and its own `nan_asserts`.

    scripts/python -m benchmarks.guard_overhead [--seconds 240] [--device cuda] [resnet18 gpt2 vit mlp]

Plain Inductor runs twice: the ratio between its two copies shows the noise.
"""

import contextlib
import statistics

import torch
from tabulate import tabulate

import fxnan
from benchmarks.timing import ratio, take_turns, unguarded
from benchmarks.training import Training, parser_for, setting

BASELINES = {
    "plain again": "plain",
    "guarded": "plain",
    "nan_asserts": "plain",
}


def variants(job, options):
    """Each variant's training, and the context that it runs in."""
    return {
        "plain": (Training(job, options, "inductor"), unguarded),
        "plain again": (Training(job, options, "inductor"), unguarded),
        "guarded": (Training(job, options, fxnan.guarded), contextlib.nullcontext),
        "nan_asserts": (Training(job, options, "inductor", nan_asserts=True), unguarded),
    }


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=240, help="time to measure each model for")
    options = parser.parse_args()

    columns = {"": ["rounds", "plain step", *(f"{name} / {base}" for name, base in BASELINES.items())]}
    for job in options.jobs:
        torch.compiler.reset()
        times = take_turns(variants(job, options), options.seconds, may_stop=["nan_asserts"])
        step = f"{1000 * statistics.median(times['plain']):.2f} ms"
        ratios = [ratio(times[name], times[base]) if name in times else "stops" for name, base in BASELINES.items()]
        columns[job] = [len(times["plain"]), step, *ratios]
    print(setting(options))
    print(tabulate(columns, "keys", tablefmt="github"))


if __name__ == "__main__":
    main()
