"""Compare the time of the default `analyze` with an earlier commit's, on GPT-2 and on Mask R-CNN.

    scripts/python -m benchmarks.waiting [--against COMMIT] [--rounds N] [gpt2 maskrcnn]

The two versions take turns, each analysis in a process of its own. The findings must be the same.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

ROOT = Path(__file__).parents[1]
TARGET = 1 / 3


def gpt2():
    import torch
    from transformers import AutoModelForCausalLM

    model, tokens = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train(), torch.randint(50257, (2, 32))
    batch = {"input_ids": tokens, "labels": tokens.clone(), "attention_mask": torch.ones_like(tokens)}
    return {"model": model, "example_input": batch}


def maskrcnn():
    from benchmarks.zoo_models import detector

    return vars(detector("maskrcnn_resnet50_fpn"))


JOBS = {"gpt2": gpt2, "maskrcnn": maskrcnn}


def analyse(name, folder):
    sys.path.insert(0, folder)
    import torch

    import fxnan

    assert fxnan.__file__.startswith(folder)
    torch.manual_seed(0)
    job, analyze = JOBS[name](), fxnan.analyze
    start = time.perf_counter()
    report = analyze(**job)
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, [[each.severity, each.kind, each.file, each.line] for each in report.findings]]))


def in_own_process(name, folder):
    command = [sys.executable, "-W", "ignore", "-m", __spec__.name, name, "--only", str(folder)]
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=quiet, text=True).splitlines()[-1])


def export(commit, folder):
    """Give the folder that holds that commit's package."""
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit], cwd=ROOT))) as archive:
        archive.extractall(folder, filter="data")
    return min(Path(folder).rglob("fxnan/__init__.py"), key=lambda path: len(path.parts)).parents[1]


def row(name, earlier, rounds):
    pairs = [(in_own_process(name, earlier), in_own_process(name, ROOT)) for _ in range(rounds)]
    before, now = (statistics.median(seconds for seconds, _ in runs) for runs in zip(*pairs, strict=True))
    ratios = [new[0] / old[0] for old, new in pairs]
    is_same = all(old[1] == new[1] for old, new in pairs)
    return [name, before, now, statistics.median(ratios), min(ratios), max(ratios), is_same]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--against", default="b629624")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", metavar="FOLDER", help="analyse once, in this process, with the package in FOLDER")
    options = parser.parse_args()
    if options.only:
        return analyse(options.jobs[0], options.only)
    with tempfile.TemporaryDirectory() as folder:
        earlier = export(options.against, folder)
        rows = [row(name, earlier, options.rounds) for name in options.jobs]
    headers = ["model", f"{options.against} (s)", "now (s)", "ratio", "least", "greatest", "same findings"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))
    return not all(each[3] <= TARGET and each[-1] for each in rows)


if __name__ == "__main__":
    sys.exit(main())
