"""Run the tests that need a GPU, then time whole training steps on it and print the table for docs/devices.md.

    python -m benchmarks.gpu [--seconds 10] [--no-tests] [resnet18 gpt2 vit mlp]

It fails if a test fails, or if a guarded step of a model other than the MLP takes over 1.02 times plain Inductor's.
`--device cpu` only tries the command. Its models are tiny, since most CPUs are slow in 16 bits, and no time is judged.
"""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys

import torch
from tabulate import tabulate

import fxnan
from benchmarks.guard_footprint import footprint, in_own_process
from benchmarks.timing import median_ratio, ratio, take_turns, unguarded
from benchmarks.training import JOBS, TINY_SIZES, Training, device_named, job_named

MODES = ["default", "reduce-overhead", "max-autotune"]
MOST_TIME = 1.02
TITLES = ["model", "dtype", "mode", "plain step", "guarded / plain", "plain / plain", "memory", "watch / eager"]


def run_tests(device):
    """The exit code of each suite. A kernel's assert would end its process, so they do not share one."""
    suites = [["tests/devices", "--device", device.type], ["-m", "gpu"]]
    return [subprocess.run([sys.executable, "-m", "pytest", "-q", *each]).returncode for each in suites]


def measure(job, options):
    """A row of the table, and the guard's ratio."""
    torch.compiler.reset()
    variants = {
        "plain": (Training(job, options, "inductor"), unguarded),
        "plain again": (Training(job, options, "inductor"), unguarded),
        "guarded": (Training(job, options, fxnan.guarded), contextlib.nullcontext),
    }
    if options.mode == "default":
        variants["eager"] = Training(job, options), unguarded
        variants["watch"] = Training(job, options, around=fxnan.watch), contextlib.nullcontext
    times = take_turns(variants, options.seconds)
    plain, guarded = (in_own_process(footprint, job, options, backend).peak for backend in ("inductor", "fxnan"))
    return [
        *(job, options.dtype, options.mode, f"{1000 * statistics.median(times['plain']):.2f} ms"),
        *(ratio(times[name], times["plain"]) for name in ("guarded", "plain again")),
        f"{guarded / plain:.3f}",
        ratio(times["watch"], times["eager"]) if "watch" in times else "",
    ], median_ratio(times["guarded"], times["plain"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", type=job_named, default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--device", type=device_named, default="cuda")
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16"], default=["bfloat16", "float16"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES[:2], help="of torch.compile")
    parser.add_argument("--seconds", type=float, default=10, help="time to measure each row for")
    parser.add_argument("--no-tests", action="store_true", help="only the table")
    parser.set_defaults(cpu_sizes=TINY_SIZES)
    options = parser.parse_args()

    failed = not options.no_tests and any(run_tests(options.device))
    rows = []
    for job, dtype, mode in itertools.product(options.jobs, options.dtypes, options.modes):
        row, cost = measure(job, argparse.Namespace(**vars(options), dtype=dtype, mode=mode))
        print(*row, sep=" | ", file=sys.stderr)
        rows.append(row)
        failed |= options.device.type != "cpu" and job != "mlp" and cost > MOST_TIME
    name = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else options.device
    print(f"torch {torch.__version__}, {name}")
    print(tabulate(rows, TITLES, tablefmt="github", disable_numparse=True))
    sys.exit(failed)


if __name__ == "__main__":
    main()
