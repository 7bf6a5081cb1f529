"""Time whole training steps under `fxnan.watch`, beside `detect_anomaly` and a check of every op.

    scripts/python -m benchmarks.watch_overhead [--seconds 120] [--device cuda] [resnet18 gpt2 vit mlp]

Each step enters its checker anew. It fails if `watch` is slower than `detect_anomaly`, or takes over 1.2 times eager on
a model other than the MLP.
"""

import contextlib
import statistics
import sys
import warnings

import torch
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fxnan
from benchmarks.timing import median_ratio, ratio, take_turns, unguarded
from benchmarks.training import Training, parser_for, peak_bytes, setting

MOST_TIME = 1.2


class CheckEveryOp(TorchDispatchMode):
    """Counts rather than raises, because healthy steps hold masks and memory that is not yet written."""

    found = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result) if not op.is_view else ():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                self.found += not tensor.isfinite().all()
        return result


CHECKERS = {
    "eager": contextlib.nullcontext,
    "eager again": contextlib.nullcontext,
    "watch": fxnan.watch,
    "detect_anomaly": torch.autograd.detect_anomaly,
    "every op": CheckEveryOp,
}


def measure(job, options):
    """A column of the table, and whether `watch` is quick enough."""
    steps = {name: Training(job, options, around=checker) for name, checker in CHECKERS.items()}
    variants = {name: (step, contextlib.nullcontext if name == "watch" else unguarded) for name, step in steps.items()}
    times = take_turns(variants, options.seconds)
    column = [
        len(times["eager"]),
        f"{1000 * statistics.median(times['eager']):.2f} ms",
        *(ratio(times[name], times["eager"]) for name in list(CHECKERS)[1:]),
        ratio(times["watch"], times["detect_anomaly"]),
        f"{peak_bytes(steps['watch']) / peak_bytes(steps['eager']):.3f}",
    ]
    is_near_eager = job == "mlp" or median_ratio(times["watch"], times["eager"]) <= MOST_TIME
    return column, is_near_eager and median_ratio(times["watch"], times["detect_anomaly"]) < 1


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="time to measure each model for")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")

    titles = ["rounds", "eager step", *(f"{name} / eager" for name in list(CHECKERS)[1:])]
    titles += ["watch / detect_anomaly", "peak memory, watch / eager"]
    columns, passes = zip(*(measure(job, options) for job in options.jobs), strict=True)
    print(setting(options))
    print(tabulate({"": titles} | dict(zip(options.jobs, columns, strict=True)), "keys", tablefmt="github"))
    return not all(passes)


if __name__ == "__main__":
    sys.exit(main())
