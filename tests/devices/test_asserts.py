"""On CUDA a kernel that refuses a value asserts, and the process loses its GPU. None may be launched."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxnan
from tests.devices.entries import ENTRIES, event_under, moved
from tests.lines import alarms, is_culprit


@pytest.fixture(autouse=True)
def no_kernel_asserts(device):
    """Sim's kernels raise as the CPU's do, which the caller could catch. So each refusal is written down."""
    refusals = []

    def noting(op):
        def kernel(*args, **kwargs):
            try:
                return op(*(each.cpu() if torch.is_tensor(each) else each for each in args), **kwargs).to(device)
            except (RuntimeError, IndexError) as error:
                refusals.append(error)
                raise

        return kernel

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("binary_cross_entropy", "bernoulli", "multinomial", "gather") if device.type == "sim" else ():
            library.impl(name, noting(getattr(torch.ops.aten, name).default), "PrivateUse1")
        yield
    assert not refusals and torch.ones(1, device=device).item() == 1


class Bce(nn.Linear):
    def forward(self, x):
        return F.binary_cross_entropy(x + 0 * self.bias, torch.ones_like(x))  # culprit


class Bernoulli(nn.Linear):
    def forward(self, x):
        return (torch.bernoulli(x) * self.bias).sum()  # culprit


class Multinomial(nn.Linear):
    def forward(self, x):
        return (torch.multinomial(x, 1) * self.bias).sum()  # culprit


class Gather(nn.Linear):
    def forward(self, x):
        return x.gather(1, (x * 3).long()).mul(self.bias).sum()


def chances(*, bad=False):
    x = torch.rand(4, 3) * 0.8 + 0.1
    x[2, 1] -= 2 * bad
    return (x,)


@pytest.mark.parametrize("kind", [Bce, Bernoulli, Multinomial, Gather])
def test_probes_and_the_search_give_the_cpus_findings(kind, each_device):
    def findings(device):
        torch.manual_seed(0)
        model, example = kind(1, 1).to(device), moved(chances(), device)
        report = fxnan.analyze(model, example, ranges={"x": (-2, 2)}, confirm=True, budget=30)
        return {(each.kind, each.severity, each.line, each.witness is None) for each in alarms(report)}

    assert findings(each_device) == findings("cpu") and (kind is Gather or findings("cpu"))


@pytest.mark.parametrize("kind", [Bce, Bernoulli, Multinomial])
@pytest.mark.parametrize("entry", [each for each in ENTRIES if "compiled" not in each])
def test_the_line_is_named_and_the_kernel_never_sees_the_value(entry, kind, device):
    assert is_culprit(event_under(entry, kind(1, 1), [chances(), chances(bad=True)], device))


def test_nor_does_it_when_a_checkpoint_runs_it_again_on_the_devices_thread(device):
    model, (x,) = Bernoulli(1, 1).to(device), moved(chances(bad=True), device)
    with pytest.raises(fxnan.NonFiniteError) as raised, fxnan.run():
        checkpoint(model, x, use_reentrant=False).backward()
    assert is_culprit(raised.value.event)


def test_nothing_that_is_allocated_for_the_swap_outlives_the_models_call(device):
    """A CUDA graph tree rejects a tensor that does, unless it is an output."""

    def count():
        return sum(type(thing) is torch.Tensor and not thing.is_cpu for thing in gc.get_objects())

    model, (x,), counts = Multinomial(1, 1).to(device), moved(chances(), device), []
    model.register_forward_pre_hook(lambda *_: counts.append(count()))
    model.register_forward_hook(lambda *_: counts.append(count()))
    model(x)
    with fxnan.run():
        model(x)
    assert counts[3] - counts[2] == counts[1] - counts[0]
