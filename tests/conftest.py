import gc
import os
import sys
from pathlib import Path

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core of its own
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the slow tests too, and the soundness tests in full")
    parser.addoption("--device", help="run tests/devices on this device: sim, or a real one such as cuda")
    parser.addoption("--cases", type=Path, help="a folder of cases on which tests/devices compares it with the CPU")


def pytest_ignore_collect(collection_path, config):
    """A rig would stay in the process, so tests/test_rigs.py gives these tests processes of their own."""
    is_wanted = {
        "devices": config.getoption("--device"),
        "fake_cuda": "fake-cuda" in os.environ.get("LD_PRELOAD", ""),
        "kernels": os.environ.get("TRITON_INTERPRET") == "1",
    }
    is_left_out = collection_path.parent == Path(__file__).parent and not is_wanted.get(collection_path.name, True)
    return is_left_out or None


@pytest.fixture(scope="session")
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(autouse=True)
def fresh_start():
    """Seed the generator, and forget what earlier tests compiled."""
    torch.manual_seed(0)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def pytest_collection_finish():
    """What has been imported stays alive, and the collector would walk it again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--long"):
        pytest.skip("slow; --long runs it")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
