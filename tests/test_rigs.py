"""Run the tests that need a rig, each set in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


def run_pytest(*arguments, through=()):
    command = [*through, sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *arguments]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr


def test_on_sim():
    run_pytest("tests/devices", "--device", "sim")


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, though no GPU")
def test_on_fake_cuda():
    run_pytest("tests/fake_cuda", through=[ROOT / "tests/rigs/fake_cuda"])
