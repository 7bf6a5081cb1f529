"""How often each eager checker names the guilty line, and how often it stops a healthy step.

    scripts/python -m benchmarks.culprits FOLDER

FOLDER holds one Python file for each case, with the models `Buggy` and `Fixed`, which return a loss; `example()` and
`trigger(model)`, which give a healthy and a failing batch; `# culprit` on the guilty lines; and `ALWAYS = True` if
`Buggy` has no healthy batch.
"""

import argparse
import importlib.util
import linecache
import re
import sys
import traceback
import warnings
from pathlib import Path

import torch
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fxnan

_FRAME = re.compile(r'File "(.+)", line (\d+)')


def last_line(text, file):
    """The innermost line of the case in a printed stack; 0 if it shows none."""
    return next((int(line) for name, line in reversed(_FRAME.findall(text)) if name == file), 0)


def under_watch(step, file):
    try:
        with fxnan.watch():
            step()
    except fxnan.NonFiniteError as error:
        return error.event.line if error.event.file == file else 0
    return None


def under_detect_anomaly(step, file):
    """The forward line that it prints, or else the line at which PyTorch raised."""
    with warnings.catch_warnings(record=True) as printed:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly():
                step()
        except (RuntimeError, ValueError):
            return last_line(str(printed[-1].message), file) or last_line(traceback.format_exc(), file)
    return None


class StopAtFirst(TorchDispatchMode):
    """It passes over memory that is not yet written, and knows a backward op's forward line from anomaly mode."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        results = tree_leaves(result) if not op.is_view and "empty" not in op.name() else ()
        if not all(each.isfinite().all() for each in results if isinstance(each, torch.Tensor)):
            node = torch._C._current_autograd_node()
            raise FloatingPointError("".join(node.metadata.get("traceback_", ())) if node else "")
        return result


def under_first_non_finite(step, file):
    try:
        with torch.autograd.detect_anomaly(check_nan=False), StopAtFirst():
            step()
    except (FloatingPointError, RuntimeError, ValueError) as error:
        return last_line(str(error), file) or last_line(traceback.format_exc(), file)
    return None


CHECKERS = {
    "fxnan.watch": under_watch,
    "detect_anomaly": under_detect_anomaly,
    "stop at the first non-finite op": under_first_non_finite,
}


def load(path):
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    sys.modules[spec.name] = case = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def blamed(checker, case, name, *, triggered):
    """The line that the checker stops at, or None if it lets the step pass."""
    torch.manual_seed(0)
    model = getattr(case, name)()
    torch.manual_seed(1 + triggered)
    with torch.no_grad():
        args = case.trigger(model) if triggered else case.example()
    torch.manual_seed(3)
    return checker(lambda: model(*args).backward(), case.__file__)


def score(checker, case):
    line = blamed(checker, case, "Buggy", triggered=True)
    healthy = [("Fixed", True)] + [("Buggy", False)] * (not getattr(case, "ALWAYS", False))
    cries_wolf = any(blamed(checker, case, name, triggered=triggered) is not None for name, triggered in healthy)
    return "# culprit" in linecache.getline(case.__file__, line or 0), line is None, cries_wolf


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    cases = [load(path) for path in sorted(parser.parse_args().folder.resolve().rglob("*.py"))]
    if not cases:
        parser.error("the folder holds no case")
    warnings.simplefilter("ignore")
    scores = {name: [score(checker, case) for case in cases] for name, checker in CHECKERS.items()}
    rows = [[name, *map(sum, zip(*each, strict=True))] for name, each in scores.items()]
    headers = [f"of {len(cases)} cases", "names the line", "misses the fault", "stops a healthy step"]
    print(f"torch {torch.__version__}\n{tabulate(rows, headers, tablefmt='github')}")


if __name__ == "__main__":
    main()
