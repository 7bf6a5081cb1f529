"""Compare the compile time and the peak memory of `fxnan.guarded` with plain Inductor's.

    scripts/python -m benchmarks.guard_footprint [--device cuda] [resnet18 gpt2 vit mlp]

Each figure comes from a process of its own: first with an empty cache, then three times with the cache that it left.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch._dynamo.utils import counters

from benchmarks.training import Training, parser_for, peak_bytes, setting

WARM_RUNS = 3


class Footprint(NamedTuple):
    seconds: float
    hits: int
    misses: int
    peak: int


def footprint(job, options, backend):
    # What a process pays once, whatever it compiles, would only flatter the ratio.
    torch.compile(lambda x: x.sin().sum())(torch.ones(64, device=options.device, requires_grad=True)).backward()
    counters.clear()
    step, start = Training(job, options, backend), time.perf_counter()
    step()
    seconds, counts = time.perf_counter() - start, counters["inductor"]
    return Footprint(seconds, counts["fxgraph_cache_hit"], counts["fxgraph_cache_miss"], peak_bytes(step))


def in_own_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def cold_and_warm(job, options):
    """For plain Inductor and for the guard, which take turns: the cold run, and the median of the warm ones."""
    runs = {"inductor": [], "fxnan": []}
    with tempfile.TemporaryDirectory() as folder:
        for backend in list(runs) * (1 + WARM_RUNS):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, backend)
            runs[backend].append(in_own_process(footprint, job, options, backend))
    return [(cold, sorted(warm)[WARM_RUNS // 2]) for cold, *warm in runs.values()]


def compared(guarded, plain, unit):
    return f"{guarded / plain:.3f} ({guarded:.1f} / {plain:.1f} {unit})"


def main():
    options = parser_for(__doc__).parse_args()
    columns = {"guarded / plain": ["peak memory", "cold compile", "warm compile", "Inductor's cache when warm"]}
    for job in options.jobs:
        (plain_cold, plain_warm), (cold, warm) = cold_and_warm(job, options)
        columns[job] = [
            compared(cold.peak / 2**20, plain_cold.peak / 2**20, "MiB"),
            compared(cold.seconds, plain_cold.seconds, "s"),
            compared(warm.seconds, plain_warm.seconds, "s"),
            f"{warm.hits} of {warm.hits + warm.misses} graphs",
        ]
    print(setting(options))
    print(tabulate(columns, "keys", tablefmt="github"))


if __name__ == "__main__":
    main()
