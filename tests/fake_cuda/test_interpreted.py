"""The kernels that `tests/kernels` runs are the ones that Inductor generates for tensors on CUDA."""

import json
import subprocess
import sys
from pathlib import Path

import torch

import fxnan
from tests.kernels.layouts import LAYOUTS
from tests.kernels.programs import PROGRAMS
from tests.rigs.generated import generated
from tests.rigs.kernel_code import kernel_codes

ROOT = Path(__file__).parents[2]
CASES = list(zip(PROGRAMS, ["split", "rows", "long_rows", "elements", "rows"], strict=True))
SCRIPT = """
import json, torch, fxnan
from tests.rigs import h100
from tests.kernels.programs import PROGRAMS, results

for name, shape in json.loads(input()):
    h100.launches.clear()
    x, scale = (torch.ones(shape, dtype=torch.bfloat16, device="sim") for _ in range(2))
    args = x.requires_grad_(PROGRAMS[name].learns_x), scale.requires_grad_()
    results(torch.compile(PROGRAMS[name].function, backend=fxnan.Guard()), args)
    print(json.dumps(sorted({launch.source for launch in h100.launches})))
"""


def kernels_on_cuda(program, shape):
    def build():
        x, scale = (torch.empty(shape, dtype=torch.bfloat16) for _ in range(2))
        return program.function, (x.requires_grad_(program.learns_x), scale.requires_grad_())

    return sorted({code for graph in generated(fxnan.Guard(), build) for code in kernel_codes(graph.source)})


def test_the_kernels_are_the_same_letter_for_letter(monkeypatch):
    monkeypatch.delenv("LD_PRELOAD")
    monkeypatch.delenv("LD_LIBRARY_PATH")
    cases = [(name, LAYOUTS[layout].shapes[0]) for name, layout in CASES]
    command = [ROOT / "tests/rigs/interpreted", sys.executable, "-c", SCRIPT]
    run = subprocess.run(command, cwd=ROOT, input=json.dumps(cases), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for (name, shape), line in zip(cases, run.stdout.splitlines(), strict=True):
        assert json.loads(line) == kernels_on_cuda(PROGRAMS[name], shape) != []
