"""Read the CUDA code that Inductor generates, with and without the guard. It needs no GPU, and times nothing.

    TORCH=2.14.1 scripts/python -c "" && tests/rigs/fake_cuda .venv-2.14.1/bin/python -m benchmarks.generated_code

It fails if the guard allocates over 1.02 times plain Inductor's memory, or adds over 2 launches to a graph.
"""

import argparse
import math
import re
import sys
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

import fxnan
from benchmarks.models import gpt2_job, llama_block_job, logits_job, resnet18_job
from benchmarks.training import GPU_SIZES
from tests.rigs.generated import generated, inductor

JOBS = {
    "logits": logits_job,
    "llama": llama_block_job,
    "resnet18": partial(resnet18_job, **GPU_SIZES["resnet18"]),
    "gpt2": partial(gpt2_job, **GPU_SIZES["gpt2"]),
}
MOST_MEMORY, MOST_LAUNCHES = 1.02, 2


def launches(graph):
    return len(re.findall(r"\.run\(", _calls(graph)))


def allocated(graph):
    buffers = re.findall(r"empty_strided_cuda\(\(([\d, ]*)\), \([\d, ]*\), torch\.(\w+)\)", _calls(graph))
    return sum(
        math.prod(map(int, re.findall(r"\d+", shape))) * getattr(torch, name).itemsize for shape, name in buffers
    )


def _calls(graph):
    return graph.source[graph.source.index("def call(") :]


def graphs_of(job, dtype, is_autocast, compiler):
    def build():
        torch.set_default_dtype(torch.float32 if is_autocast else dtype)
        try:
            return JOBS[job]()
        finally:
            torch.set_default_dtype(torch.float32)

    return generated(compiler, build, dtype if is_autocast else None)


def parser_for(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--dtype", nargs="+", choices=["bfloat16", "float16"], default=["bfloat16", "float16"])
    parser.add_argument("--autocast", action="store_true", help="keep the weights in float32, under autocast")
    return parser


def setting(options):
    return f"torch {torch.__version__}, {'autocast' if options.autocast else '16-bit weights'}"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--save", type=Path, help="a folder for the generated code")
    options = parser.parse_args()

    rows, is_met = [], True
    for job in options.jobs:
        for name in options.dtype:
            make = partial(graphs_of, job, getattr(torch, name), options.autocast)
            plain, guarded = make(inductor), make(fxnan.Guard())
            counts = [(launches(a), launches(b)) for a, b in zip(plain, guarded, strict=True)]
            memory = [sum(map(allocated, graphs)) for graphs in (plain, guarded)]
            reads = [sum(graph.reads for graph in graphs) for graphs in (plain, guarded)]
            is_met &= memory[1] <= MOST_MEMORY * memory[0] and all(b - a <= MOST_LAUNCHES for a, b in counts)
            added = f"{(reads[1] - reads[0]) / 1e6:.1f} (to {reads[0] / 1e6:.0f})"
            rows.append([job, name, f"{memory[1] / memory[0]:.4f}", *(f"{a} to {b}" for a, b in counts), added])
            if options.save:
                for title, graphs in ("plain", plain), ("guarded", guarded):
                    (options.save / f"{job}-{name}-{title}.py").write_text("".join(each.source for each in graphs))
    print(f"{setting(options)}, read from generated code")
    titles = ["model", "dtype", "memory / plain", "launches, forward", "launches, backward", "MB read, added"]
    print(tabulate(rows, titles, tablefmt="github", disable_numparse=True))
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
