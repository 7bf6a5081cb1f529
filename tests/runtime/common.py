"""A small model with one fault, and the loop that trains it."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxnan

EAGER = fxnan.Guard(compiler="aot_eager")
BOTH = pytest.mark.parametrize(
    "backend",
    [pytest.param(fxnan.guarded, marks=pytest.mark.inductor, id="inductor"), pytest.param(EAGER, id="aot_eager")],
)


class Share(nn.Module):
    def forward(self, hidden, weights):
        return (hidden * weights).sum(1) / weights.sum(1)  # culprit


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.pools = nn.ModuleList([Share()])

    def forward(self, x, weights):
        return self.pools[0](self.norm(self.linear(x)), weights).square().mean()


def batch(size=3, *, bad=False, device="cpu"):
    """In a bad one, sample 1 divides 0 by 0."""
    weights = torch.rand(size, 4, device=device) + 0.1
    weights[1] *= not bad
    return torch.randn(size, 4, device=device), weights


def event_of(step, *args):
    with pytest.raises(fxnan.NonFiniteError) as caught:
        step(*args).sum().backward()
    return caught.value.event


class Recording:
    """An `on_fault` that keeps the events."""

    def __init__(self, action):
        self.action, self.events = action, []

    def __call__(self, event):
        self.events.append(event)
        return self.action


def eager(on_fault="raise", **options):
    return fxnan.Guard(compiler="aot_eager", on_fault=on_fault, **options)


def snapshot(*holders):
    """The state of modules and optimizers."""
    states = [each.state_dict() for each in holders]
    return copy.deepcopy([state["state"] if "param_groups" in state else state for state in states])


def assert_same(now, before):
    torch.testing.assert_close(now, before, rtol=0, atol=0)


def is_finite(model):
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


@contextlib.contextmanager
def caught(door=fxnan.watch, **options):
    """A block that must raise. Afterwards its value has `.error` and `.event`."""
    found = SimpleNamespace()
    with pytest.raises(fxnan.NonFiniteError) as raised, door(**options):
        yield found
    found.error, found.event = raised.value, raised.value.event
