import os
import sys

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core of its own
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the slow tests too, and the soundness tests in full")


@pytest.fixture(scope="session")
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(autouse=True)
def fresh_start():
    """Seed the generator, and forget what earlier tests compiled."""
    torch.manual_seed(0)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--long"):
        pytest.skip("slow; --long runs it")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
