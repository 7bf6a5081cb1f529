"""Run the tests that need a rig, each set in a process of its own."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
HAS_OWN_TRITON = importlib.util.find_spec("triton") is not None


def run_pytest(*arguments, through=()):
    command = [*through, sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *arguments]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr


def test_on_sim():
    run_pytest("tests/devices", "--device", "sim")


@pytest.mark.skipif(not HAS_OWN_TRITON and not (ROOT / "build/triton").exists(), reason="needs scripts/fetch-triton")
def test_on_interpreted_kernels(long):
    """The gate has no Triton in its environment, and time for only a few."""
    options = ["--long"] if long or HAS_OWN_TRITON else []
    run_pytest("tests/kernels", *options, through=[ROOT / "tests/rigs/interpreted"])


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, though no GPU")
def test_on_fake_cuda():
    run_pytest("tests/fake_cuda", through=[ROOT / "tests/rigs/fake_cuda"])
