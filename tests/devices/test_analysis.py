"""`analyze` on a model that lies on a device."""

import pytest
import torch
from torch import nn

import fxnan
from tests.devices.entries import moved
from tests.lines import alarms, is_culprit
from tests.runtime.common import Model, assert_same, batch, snapshot


def random_state_of(device):
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def test_a_fault_is_confirmed_and_mended_and_nothing_is_lost(each_device):
    model, example = Model().to(each_device), moved(batch(), each_device)
    before = snapshot(model), random_state_of(each_device)
    report = fxnan.analyze(model, example, ranges={"weights": (0, 2)}, confirm=True, budget=60)
    (finding,) = alarms(report)
    assert is_culprit(finding) and "clamp" in report.diff()
    assert_same((snapshot(model), random_state_of(each_device)), before)
    assert not model(*finding.witness.args).isfinite().item()


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_in_eval_mode(layer, device):
    """cuDNN has no backward pass for one."""
    model = layer(3, 3, 2, dropout=0.5).to(device).eval()
    if device.type == "sim":
        model = layer(3, 3, 2, dropout=0.5).eval()  # sim lacks the fused cells
    modes = []
    model.register_forward_pre_hook(lambda module, _: modes.append((module.training, module.dropout)))
    report = fxnan.analyze(model, torch.rand(5, 2, 3, device=model.bias_hh_l0.device))
    assert report.ok and set(modes) == {(True, 0.0)} and (model.training, model.dropout) == (False, 0.5)


def test_out_of_memory_is_not_taken_for_a_result(device):
    calls = []

    def model(x):
        calls.append(x)
        if len(calls) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.log().sum()

    with pytest.raises(torch.OutOfMemoryError):
        fxnan.analyze(model, torch.rand(3, device=device), ranges={"x": (0, 1)})
