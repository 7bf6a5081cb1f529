"""Time whole training steps under `fxnan.run`, beside plain Python and `detect_anomaly`, and follow its memory.

    scripts/python -m benchmarks.run_overhead [--seconds 60] [--steps 100000] [--device cuda] [JOB ...]

Each loop is written as a script would have it: a `DataLoader`, a model, a loss outside it, and an optimizer.
REINFORCE plays an episode of 200 moves, each with a small model and a distribution, for each `backward()`.
It fails if a target is missed.
"""

import argparse
import contextlib
import itertools
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.models import ResNet18
from benchmarks.timing import median_ratio, ratio, take_turns

MOST_TIME = {"resnet18": 1.03, "encoder": 1.03, "mlp": 1.2, "reinforce": 1.5}
MOST_MEMORY = 1.05
TURNS = {"mlp": 0.75, "reinforce": 1.5}  # seconds, in which steps of every kind come by
START = 0.0, 0.0, 0.01, 0.0


def encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.Sequential(
        nn.Embedding(1000, 256), nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(128 * 256, 10)
    )


def mlp(width):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


FOLLOWED = ("-m", "fxnan", "run")
JOBS = {
    "resnet18": (ResNet18, lambda: torch.randn(32, 3, 112, 112), 8),
    "encoder": (encoder, lambda: torch.randint(1000, (32, 128)), 8),
    "mlp": (partial(mlp, 256), lambda: torch.randn(4096, 64), 128),  # as large as that of the other benchmarks
    "tiny": (partial(mlp, 32), lambda: torch.randn(4096, 64), 16),  # it has no target, and shows the fixed cost
}


class Loop:
    def __init__(self, job, device):
        torch.manual_seed(0)
        make_model, make_data, size = JOBS[job]
        data, self.model, self.device = make_data(), make_model().to(device), device
        loader = DataLoader(TensorDataset(data, torch.randint(10, data.shape[:1])), size, shuffle=True)
        self.batches = itertools.chain.from_iterable(itertools.repeat(loader))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4)

    def __call__(self):
        x, y = next(self.batches)
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(x.to(self.device)), y.to(self.device)).backward()
        self.optimizer.step()
        if self.device != "cpu":
            torch.accelerator.synchronize()


class Episode:
    """A pole on a cart, which is set up again when it falls, so that every episode is as long."""

    def __init__(self, job, device):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2), nn.Softmax(-1)).to(device)
        self.optimizer, self.device = torch.optim.Adam(self.model.parameters(), 1e-4), device

    def __call__(self):
        state, chances, rewards = START, [], []
        for _ in range(200):
            choice = torch.distributions.Categorical(self.model(torch.tensor(state, device=self.device)))
            chances.append(choice.log_prob(action := choice.sample()))
            state = moved(*state, push=10.0 if action.item() else -10.0)
            rewards.append(float(is_up := abs(state[2]) < 0.2))
            state = state if is_up else START
        returns = torch.tensor([*itertools.accumulate(reversed(rewards), lambda later, now: now + 0.99 * later)][::-1])
        returns = ((returns - returns.mean()) / (returns.std() + 1e-6)).to(self.device)
        self.optimizer.zero_grad()
        (-torch.stack(chances) * returns).sum().backward()
        self.optimizer.step()


def moved(place, speed, angle, spin, *, push):
    turning = 15 * math.sin(angle) - 1.4 * push * math.cos(angle)
    return place + 0.02 * speed, speed + 0.02 * push, angle + 0.02 * spin, spin + 0.02 * turning


def loop_for(job, device):
    return (Episode if job == "reinforce" else Loop)(job, device)


@contextlib.contextmanager
def after_a_step(loop, context=contextlib.nullcontext):
    """A block starts afresh at each turn, so its first step is not timed."""
    with context():
        loop()
        yield


def times(job, options):
    import fxnan  # the plain process for memory must not have it

    contexts = dict.fromkeys(["plain", "plain again"], contextlib.nullcontext)
    contexts |= {"run": fxnan.run, "detect_anomaly": torch.autograd.detect_anomaly}
    loops = {name: loop_for(job, options.device) for name in contexts}
    variants = {name: (loop, partial(after_a_step, loop, contexts[name])) for name, loop in loops.items()}
    return take_turns(
        variants,
        options.seconds,
        average=statistics.mean,
        shortest=TURNS.get(job, 0.25),
        warm_up=2 if job in TURNS else 9,
    )


def snapshot_seconds(job, options):
    """A median of short turns leaves out what a step pays only now and then, so this is measured by itself."""
    import fxnan
    from fxnan.runtime.history.history import HISTORIES

    loop, seconds = loop_for(job, options.device), []
    with fxnan.run():
        loop()
        loop()
    past = HISTORIES.find(loop.model.parameters()).past
    for _ in range(9):
        start = time.perf_counter()
        past.checkpoint()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / past.interval


def peaks(job, options, steps, before=()):
    """The peak resident memory in MiB of a process of its own, after a tenth of the steps and after all."""
    command = ["-m", "benchmarks.run_overhead", "--device", options.device, "--steps", str(steps), "--alone", job]
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}  # or the allocator's luck moves the peak by a tenth
    out = subprocess.check_output([sys.executable, *before, *command], env=environment)
    return [float(each) for each in out.split()]


def alone(job, options):
    loop = loop_for(job, options.device)
    for steps in (options.steps // 10, options.steps - options.steps // 10):
        for _ in range(steps):
            loop()
        with open("/proc/self/status") as status:
            print(next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=(jobs := [*JOBS, "reinforce"]), help=", ".join(jobs))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=60, help="time to measure each model for")
    parser.add_argument("--steps", type=int, default=100_000, help="of the MLP, for its memory")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        return alone(options.jobs[0], options)
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")

    columns, failed = {}, False
    for job in options.jobs:
        timed, steps = times(job, options), options.steps if job == "mlp" else 20
        commands = (), FOLLOWED, (*FOLLOWED, "--max-snapshot-bytes", "0")
        (_, plain), (early, kept), (_, late) = (peaks(job, options, steps, command) for command in commands)
        share = snapshot_seconds(job, options) / statistics.median(timed["plain"])
        columns[job] = [
            f"{1000 * statistics.median(timed['plain']):.2f} ms",
            *(ratio(timed[name], timed["plain"]) for name in ("run", "plain again", "detect_anomaly")),
            f"{late / plain:.3f} ({plain:.0f} MiB)",
            f"{kept / plain:.3f}",
            f"{kept / early:.3f} ({steps:,} steps)",
            f"{share:.4f}",
        ]
        failed |= (
            median_ratio(timed["run"], timed["plain"]) > MOST_TIME.get(job, math.inf) or late / plain > MOST_MEMORY
        )
    titles = [
        "plain step",
        "run / plain",
        "plain / plain",
        "detect_anomaly / plain",
        "peak memory without snapshots / plain",
    ]
    titles += ["with snapshots", "peak at the end / after a tenth", "time for snapshots / plain"]
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    print(tabulate({"": titles} | columns, "keys", tablefmt="github"))
    return sys.exit(failed)


if __name__ == "__main__":
    main()
