"""Time a training step on two ranks under `fxnan.run`, beside plain DDP and FSDP2.

    scripts/python -m torch.distributed.run --standalone --nproc-per-node 2 -m benchmarks.rank_overhead [--rounds 20]

The ranks use gloo, and take the variants in the same order. It fails if a step takes more than 1.05 times plain.
"""

import argparse
import contextlib
import random
import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tabulate import tabulate
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fxnan
from benchmarks.run_overhead import encoder
from benchmarks.timing import median_ratio, ratio

MOST_TIME = 1.05
STEPS = 2  # that are timed in a turn, after one that is not


def sharded(model):
    for layer in model[1].layers:
        fully_shard(layer)
    return fully_shard(model)


def turns_of(wrap, context):
    torch.manual_seed(0)
    model, x, y = wrap(encoder()), torch.randint(1000, (8, 128)), torch.randint(10, (8,))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    while True:
        with context():
            starts = []
            for _ in range(STEPS + 1):
                starts.append(time.perf_counter())
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
            seconds = (time.perf_counter() - starts[1]) / STEPS
        yield seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=20)
    rounds, order, columns, failed = parser.parse_args().rounds, random.Random(0), {}, False
    dist.init_process_group("gloo")
    contexts = {"plain": contextlib.nullcontext, "plain again": contextlib.nullcontext, "run": fxnan.run}
    for title, wrap in (("DDP", DistributedDataParallel), ("FSDP2", sharded)):
        turns = {name: turns_of(wrap, context) for name, context in contexts.items()}
        times = {name: [] for name in turns}
        for name in (name for _ in range(rounds) for name in order.sample(list(turns), len(turns))):
            times[name].append(next(turns[name]))
        plain = times["plain"]
        columns[title] = [
            f"{1000 * statistics.median(plain):.0f} ms",
            *(ratio(times[n], plain) for n in list(times)[:0:-1]),
        ]
        failed |= median_ratio(times["run"], plain) > MOST_TIME
    if not dist.get_rank():
        print(tabulate({"": ["plain step", "run / plain", "plain / plain"]} | columns, "keys", tablefmt="github"))
    dist.destroy_process_group()
    sys.exit(failed)


if __name__ == "__main__":
    main()
