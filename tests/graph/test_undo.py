"""Analysis leaves weights, buffers, gradients, mode and random state as they were."""

import contextlib
import copy
import random

import numpy
import pytest
import torch
from torch import nn

import fxnan


class Restless(nn.Module):
    """Changes itself in every way that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.table = nn.Embedding(4, 3, max_norm=0.1)
        self.register_buffer("average", torch.zeros(3))
        self.register_buffer("total", torch.zeros(3))
        self.calls, self.history = 0, []

    def forward(self, x, fail=False):
        x.mul_(random.random() + numpy.random.rand())
        self.calls += 1
        self.history.append(self.calls)
        self.layers[0].bias.data = self.layers[0].bias.data * 2
        self.layers[0].weight.data[0].add_(1)
        out = self.layers(x) + self.table(torch.arange(4))
        self.average = 0.9 * self.average + out.detach().mean(0)
        self.total += out.sum(0)
        self.cache = out
        self.eval()
        if fail:
            raise KeyError("no")
        return out.sum()


def snapshot(model, x):
    tensors = {**model.state_dict(keep_vars=True), "x": x}
    return {
        "values": {name: tensor.tolist() for name, tensor in tensors.items()},
        "identity": {name: (id(t), t.data_ptr(), t._version, t.requires_grad) for name, t in tensors.items()},
        "gradients": [None if weight.grad is None else weight.grad.tolist() for weight in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "attributes": (model.calls, copy.copy(model.history), sorted(vars(model))),
        "random": (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
        "numpy position": numpy.random.get_state()[2],
    }


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("wrapped", [False, True], ids=["module", "closure"])
def test_nothing_changes(fail, wrapped):
    model, x = Restless(), torch.rand(4, 3)
    model.layers[0].weight.grad = torch.ones(3, 3)
    before = snapshot(model, x)
    with pytest.raises(fxnan.InputError, match="KeyError") if fail else contextlib.nullcontext():
        fxnan.analyze((lambda x, fail: model(x, fail)) if wrapped else model, (x, fail))
    assert snapshot(model, x) == before


def test_a_pending_backward_still_works():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.rand(4, 3)
    hidden = model(x)
    fxnan.analyze(model, hidden)
    hidden.square().sum().backward()
    assert model[0].weight.grad.abs().sum() > 0


def test_views_of_weights_in_a_recurrent_layer():
    assert fxnan.analyze(nn.GRU(4, 8, 2), torch.randn(3, 2, 4)).ok
