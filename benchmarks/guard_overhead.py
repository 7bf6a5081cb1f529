"""Time whole training steps under `fxnan.guarded`, beside plain Inductor and the other ways to check for NaN.

    scripts/python -m benchmarks.guard_overhead [--seconds 240] [--device cuda] [resnet18 gpt2 vit mlp]

The variants take turns in a shuffled order, so that drift in the machine's speed reaches all of them alike.
Plain Inductor runs twice: the ratio between its two copies shows the noise.
"""

import contextlib
import random
import statistics
import time
import warnings
from unittest.mock import patch

import torch
from tabulate import tabulate
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fxnan
from benchmarks.training import Training, parser_for, setting

WARM_UP = 12  # past the steps in which the guard also checks the new weights
SHORTEST_TURN = 0.05  # seconds
BASELINES = {
    "plain again": "plain",
    "guarded": "plain",
    "nan_asserts": "plain",
    "every op": "eager",
    "detect_anomaly": "eager",
}


class CheckEveryOp(TorchDispatchMode):
    """Counts rather than raises, because healthy steps hold masks and memory that is not yet written."""

    found = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result) if not op.is_view else ():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                self.found += not tensor.isfinite().all()
        return result


@contextlib.contextmanager
def unguarded(checker=contextlib.nullcontext):
    """fxnan's optimizer hooks are global, and the other variants must not pay for them."""
    with (
        patch.dict(_global_optimizer_pre_hooks, clear=True),
        patch.dict(_global_optimizer_post_hooks, clear=True),
        checker(),
    ):
        yield


def variants(job, options):
    """Each variant's training, and the context that it runs in."""
    return {
        "plain": (Training(job, options, "inductor"), unguarded),
        "plain again": (Training(job, options, "inductor"), unguarded),
        "guarded": (Training(job, options, fxnan.guarded), contextlib.nullcontext),
        "nan_asserts": (Training(job, options, "inductor", nan_asserts=True), unguarded),
        "eager": (Training(job, options), unguarded),
        "every op": (Training(job, options), lambda: unguarded(CheckEveryOp)),
        "detect_anomaly": (Training(job, options), lambda: unguarded(torch.autograd.detect_anomaly)),
    }


def timed(step, context):
    """One turn: the time of a step. Steps that are short run back to back, as in training, and give their median."""
    times = []
    with context():
        while sum(times) < SHORTEST_TURN:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(job, options):
    """The time of each step, for each variant. A rival that stops a healthy run has none."""
    torch.compiler.reset()
    running = variants(job, options)
    times = {name: [] for name in running}

    def take_turns(names):
        for name in names:
            try:
                times[name].append(timed(*running[name]))
            except (AssertionError, RuntimeError) as error:
                if name not in ("nan_asserts", "detect_anomaly"):
                    raise
                print(f"{job}: {name} stopped a healthy run with {type(error).__name__}")
                del running[name], times[name]

    for _ in range(WARM_UP):
        take_turns(list(running))
    order, end = random.Random(0), time.perf_counter() + options.seconds
    while time.perf_counter() < end:
        take_turns(order.sample(list(running), len(running)))
    return {name: each[WARM_UP:] for name, each in times.items()}


def ratio(times, baseline):
    """The median ratio within a round, with a 95% bootstrap interval."""
    ratios = [a / b for a, b in zip(times, baseline, strict=True)]
    draws = random.Random(0)
    cuts = statistics.quantiles((statistics.median(draws.choices(ratios, k=len(ratios))) for _ in range(400)), n=40)
    return f"{statistics.median(ratios):.3f} ({cuts[0]:.3f} to {cuts[-1]:.3f})"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=240, help="time to measure each model for")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")

    columns = {"": ["rounds", "plain step", "eager step", *(f"{name} / {base}" for name, base in BASELINES.items())]}
    for job in options.jobs:
        times = measure(job, options)
        steps = [f"{1000 * statistics.median(times[name]):.2f} ms" for name in ("plain", "eager")]
        ratios = [ratio(times[name], times[base]) if name in times else "stops" for name, base in BASELINES.items()]
        columns[job] = [len(times["plain"]), *steps, *ratios]
    print(setting(options))
    print(tabulate(columns, "keys", tablefmt="github"))


if __name__ == "__main__":
    main()
