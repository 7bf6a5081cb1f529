"""Time several variants of a training step in turns, so that drift in the machine's speed reaches all of them alike."""

import contextlib
import random
import statistics
import time
from unittest.mock import patch

from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

WARM_UP = 12  # rounds
SHORTEST_TURN = 0.05  # seconds


@contextlib.contextmanager
def unguarded(checker=contextlib.nullcontext):
    """fxnan's optimizer hooks are global, and the other variants must not pay for them."""
    with (
        patch.dict(_global_optimizer_pre_hooks, clear=True),
        patch.dict(_global_optimizer_post_hooks, clear=True),
        checker(),
    ):
        yield


def timed(step, context, average, shortest):
    """One turn: the time of a step. Steps that are short run back to back, as in training, and give their average."""
    times = []
    with context():
        while sum(times) < shortest:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return average(times)


def take_turns(variants, seconds, may_stop=(), average=statistics.median, shortest=SHORTEST_TURN, warm_up=WARM_UP):
    """The time of each step, for each variant. A rival in `may_stop` that stops a healthy run has none."""
    running, times = dict(variants), {name: [] for name in variants}

    def one_round(names):
        for name in names:
            try:
                times[name].append(timed(*running[name], average, shortest))
            except (AssertionError, RuntimeError) as error:
                if name not in may_stop:
                    raise
                print(f"{name} stopped a healthy run with {type(error).__name__}")
                del running[name], times[name]

    for _ in range(warm_up):
        one_round(list(running))
    order, end = random.Random(0), time.perf_counter() + seconds
    while time.perf_counter() < end:
        one_round(order.sample(list(running), len(running)))
    return {name: each[warm_up:] for name, each in times.items()}


def median_ratio(times, baseline):
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))


def ratio(times, baseline):
    """The median ratio within a round, with a 95% bootstrap interval."""
    ratios = [a / b for a, b in zip(times, baseline, strict=True)]
    draws = random.Random(0)
    cuts = statistics.quantiles((statistics.median(draws.choices(ratios, k=len(ratios))) for _ in range(400)), n=40)
    return f"{statistics.median(ratios):.3f} ({cuts[0]:.3f} to {cuts[-1]:.3f})"
