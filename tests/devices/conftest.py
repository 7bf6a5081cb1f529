"""These tests run on the device that `--device` names."""

import importlib
import os
from unittest.mock import patch

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def device(request):
    """Autograd counts its devices at the first backward pass, so the rig has to come before any test."""
    if (name := request.config.getoption("--device")) is None:
        pytest.skip("needs --device")
    if name == "sim":
        importlib.import_module("tests.rigs.accelerator")
    return torch.device(name, 0)


@pytest.fixture
def sim(device):
    """The rig, for what only it can count or refuse."""
    if device.type != "sim":
        pytest.skip("needs --device sim")
    rig = importlib.import_module("tests.rigs.accelerator")
    yield rig
    rig.no64(False)


@pytest.fixture(params=["with float64", "without float64"])
def each_device(request, device):
    if request.param == "without float64":
        request.getfixturevalue("sim").no64(True)
    return device


@pytest.fixture(autouse=True)
def environment():
    """`TrainingArguments` hands its settings to Accelerate through the environment."""
    with patch.dict(os.environ):
        yield
