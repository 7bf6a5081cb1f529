"""The witness search beside random search, on the same cases and with the same time.

    scripts/python -m benchmarks.witnesses FOLDER

FOLDER is as for `benchmarks.culprits`, and each case also has `RANGES`. Every witness is run again in plain PyTorch.
"""

import argparse
import linecache
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
from tabulate import tabulate

import fxnan
from benchmarks.culprits import load


def built(case):
    torch.manual_seed(0)
    model = case.Buggy()
    torch.manual_seed(1)
    return model, case.example()


def fails(model, args):
    model.zero_grad()
    try:
        loss = model(*args)
        loss.backward()
    except (RuntimeError, ValueError):
        return True
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return not all(tensor.isfinite().all() for tensor in (loss, *gradients))


def with_fxnan(case, **options):
    """Whether a guilty line got a true witness; how many witnesses were false; and whether the weights changed."""
    report = fxnan.analyze(*built(case), ranges=case.RANGES, **options)
    found, false = [], 0
    for finding in (each for each in report.findings if each.witness is not None):
        model, _ = built(case)
        model.load_state_dict(finding.witness.state, strict=False)
        if not fails(model, finding.witness.args):
            false += 1
        elif "# culprit" in linecache.getline(finding.file, finding.line):
            found.append(bool(finding.witness.state))
    return bool(found), false, bool(found) and all(found)


def drawn(example, bounds):
    if example.dtype == torch.bool:
        return torch.rand(example.shape) < torch.rand(())
    if example.is_floating_point():
        return torch.empty_like(example).uniform_(*bounds)
    return torch.randint_like(example, bounds[0], bounds[1] + 1)


def at_random(case, seconds, *, moves_weights):
    """Uniform inputs. In the second half of the time, if it `moves_weights`, uniform weights too, up to +-10.

    Any failure counts, wherever it is born, and no analysis is charged to its time.
    """
    model, example = built(case)
    names = model.forward.__code__.co_varnames[1:]
    start, args, has_moved = time.monotonic(), example, False
    while (spent := time.monotonic() - start) < seconds:
        if fails(model, args):
            return True, 0, has_moved
        args = [drawn(tensor, case.RANGES.get(name)) for name, tensor in zip(names, example, strict=False)]
        if has_moved := moves_weights and spent > seconds / 2:
            size = 10 ** (2 * torch.rand(()).item() - 1)
            for weight in model.parameters():
                weight.detach().uniform_(-size, size)
    return False, 0, False


def row(name, search, cases):
    results, times = [], []
    for case in cases:
        start = time.perf_counter()
        results.append(search(case))
        times.append(time.perf_counter() - start)
    found, false, moved = map(sum, zip(*results, strict=True))
    print(name, file=sys.stderr)
    return [name, found, moved, false, f"{statistics.median(times):.1f}", f"{max(times):.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget", type=float, default=5, help="seconds for each case")
    options = parser.parse_args()
    cases = [load(path) for path in sorted(options.folder.resolve().rglob("*.py"))]
    if not cases:
        parser.error("the folder holds no case")
    warnings.simplefilter("ignore")
    searches = {
        "`confirm=True`": lambda case: with_fxnan(case, confirm=True, budget=options.budget),
        "the default probes": with_fxnan,
        "random inputs, then random weights": lambda case: at_random(case, options.budget, moves_weights=True),
        "random inputs": lambda case: at_random(case, options.budget, moves_weights=False),
    }
    rows = [row(name, search, cases) for name, search in searches.items()]
    headers = [f"of {len(cases)} cases", "found", "with other weights", "false witnesses", "median s", "longest s"]
    print(f"torch {torch.__version__}\n{tabulate(rows, headers, tablefmt='github', disable_numparse=True)}")
    return rows[0][1] < 0.9 * len(cases) or rows[0][3] > 0


if __name__ == "__main__":
    sys.exit(main())
