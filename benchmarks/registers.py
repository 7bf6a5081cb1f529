"""Compile Inductor's Triton kernels for an H100, with and without the guard, and compare their registers and spills.

    TORCH=2.14.1 scripts/python -c "" && tests/rigs/fake_cuda .venv-2.14.1/bin/python -m benchmarks.registers

It needs no GPU, and runs no kernel. Each distinct kernel counts once, with the worst of the block sizes that Inductor
would time. It fails if the guarded kernels spill more than the plain ones.
"""

import sys
from functools import partial

import torch
from tabulate import tabulate

import fxnan
from benchmarks.generated_code import graphs_of, parser_for, setting
from tests.rigs.generated import inductor
from tests.rigs.sm90 import kernels_of, usages_of

TITLES = ["model", "dtype", "kernels", "changed", "most registers", "in the changed", "bytes spilled"]


def compare(plain, guarded):
    """Give the cells of a row, and whether the guard spills no more. Each side maps a kernel's code to its source."""
    usages = {code: usages_of(source) for code, source in (plain | guarded).items()}
    changed = plain.keys() - guarded.keys(), guarded.keys() - plain.keys()

    def most_registers(codes):
        return max((usage.registers for code in codes for usage in usages[code]), default=0)

    spills = [sum(max(usage.spilled for usage in usages[code]) for code in codes) for codes in (plain, guarded)]
    pairs = [map(len, (plain, guarded)), map(len, changed), map(most_registers, (plain, guarded))]
    pairs += [map(most_registers, changed), spills]
    return [f"{before} to {after}" for before, after in pairs], spills[1] <= spills[0]


def main():
    options = parser_for(__doc__).parse_args()
    rows, is_met = [], True
    for job in options.jobs:
        for name in options.dtype:
            make = partial(graphs_of, job, getattr(torch, name), options.autocast)
            cells, spills_no_more = compare(kernels_of(make(inductor)), kernels_of(make(fxnan.Guard())))
            rows.append([job, name, *cells])
            is_met &= spills_no_more
    print(f"{setting(options)}, compiled for sm_90, plain to guarded")
    print(tabulate(rows, TITLES, tablefmt="github", disable_numparse=True))
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
