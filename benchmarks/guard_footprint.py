"""Compare the compile time and the peak memory of `fxnan.guarded` with plain Inductor's.

    scripts/python -m benchmarks.guard_footprint [--device cuda] [resnet18 gpt2 vit mlp]

Each figure comes from a process of its own: first with an empty cache, then with the cache that the first one left.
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


def cold_and_warm(job, options, backend):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for _ in range(2):
            yield in_own_process(footprint, job, options, backend)


def compared(guarded, plain, unit):
    return f"{guarded / plain:.3f} ({guarded:.1f} / {plain:.1f} {unit})"


def main():
    options = parser_for(__doc__).parse_args()
    columns = {"guarded / plain": ["peak memory", "cold compile", "warm compile", "Inductor's cache when warm"]}
    for job in options.jobs:
        plain_cold, plain_warm = cold_and_warm(job, options, "inductor")
        cold, warm = cold_and_warm(job, options, "fxnan")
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
