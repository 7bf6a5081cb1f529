"""A run that skips a step ends bit for bit like one that leaves its batch out, or it raises."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import fxnan
from tests.runtime.common import assert_same, eager, is_finite

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")
DOORS = pytest.mark.parametrize("door", ["run", "watch", "guard"])


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(3, 300), nn.Sequential(nn.Linear(3, 300)).requires_grad_(False)

    def forward(self, x):
        for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
            key.data.mul_(0.9).add_(0.1 * query.data)  # torch 2.11 rounds `alpha` differently once compiled
        return self.query(x) * self.key(x)


class Queued(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("queue", torch.randn(12, 2))
        self.pointer = 0

    def forward(self, x):
        scores = (z := super().forward(x)) @ self.queue.clone().T
        self.queue[self.pointer : self.pointer + 4] = z.detach()
        self.pointer = (self.pointer + 4) % 12
        return scores


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        return super().forward(F.dropout(x)) + torch.randn(2, generator=self.generator)


def batches(bad, *, leaves_out):
    x = torch.randn(48 * 4, 3)
    x[bad * 4, 1] = math.nan
    return (batch for batch in DataLoader(x, 4) if not (leaves_out and batch.isnan().any()))


@contextlib.contextmanager
def skipping(door, model):
    with contextlib.nullcontext() if door in ("guard", None) else getattr(fxnan, door)(on_fault="skip"):
        yield torch.compile(model, backend=eager("skip")) if door == "guard" else model


def trained(kind, door, bad):
    """Without a door, the loop leaves the batch out."""
    torch.manual_seed(0)
    model, norms = kind(), []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    averaged, in_place, rebound = (
        AveragedModel(nn.ParameterList(weights)),
        copy.deepcopy(weights),
        copy.deepcopy(weights),
    )
    with skipping(door, model) as step:
        for x in batches(bad, leaves_out=door is None):
            optimizer.zero_grad()
            (step(x) - torch.randn(4, 1)).square().mean().backward()
            optimizer.step()
            scheduler.step()
            norms.append(weights[0].grad.norm())
            averaged.update_parameters(nn.ParameterList(weights))
            with torch.no_grad():
                for number, weight in enumerate(weights):
                    weight.mul_(0.999)
                    in_place[number].mul_(0.9).add_(weight, alpha=0.1)
                    rebound[number] = 0.9 * rebound[number] + 0.1 * weight
    return model.state_dict(), averaged.state_dict(), in_place, rebound, scheduler.last_epoch, torch.get_rng_state()


@pytest.mark.parametrize("bad", [0, 43, 47])
@pytest.mark.parametrize("kind", [lambda: nn.Linear(3, 2), MoCo, Queued, Noisy])
def test_a_skipped_step_leaves_no_trace(kind, bad):
    assert_same(trained(kind, "run", bad), trained(kind, None, bad))


@pytest.mark.parametrize("door", ["watch", "guard"])
@pytest.mark.parametrize("kind", [lambda: nn.Linear(3, 2), MoCo, Noisy])
def test_nor_does_it_under_the_other_doors(kind, door):
    assert_same(trained(kind, door, 9), trained(kind, None, 9))


def test_what_follows_the_loop_and_what_loads_weights_is_not_undone():
    model, target = nn.Linear(3, 2), nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with fxnan.run(on_fault="skip"):
        for x in list(batches(47, leaves_out=False)):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            target.load_state_dict(model.state_dict() if x.isnan().any() else target.state_dict())
        scheduler.step()
        model.bias.data.mul_(0)
    assert scheduler.last_epoch == 1 and target.weight.equal(model.weight) and not model.bias.any()


def test_a_fault_that_a_draw_has_brought_does_not_come_back():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with fxnan.run(on_fault="skip", max_skips=8) as run:
        for x in DataLoader(torch.ones(60, 3), 2):
            keep = torch.rand(2, 1) < 0.6
            optimizer.zero_grad()
            ((model(x) * keep).sum() / keep.sum()).backward()
            optimizer.step()
    assert 0 < len(run.faults) < 15 and is_finite(model)


@DOORS
def test_an_update_by_hand_raises_before_it_spoils_a_weight(door):
    model = nn.Linear(3, 2)
    with pytest.raises(fxnan.NonFiniteError, match="by hand"), skipping(door, model) as step:
        for x in batches(5, leaves_out=False):
            model.zero_grad()
            step(x).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.01 * weight.grad
    assert is_finite(model)


@DOORS
def test_a_hidden_state_that_carries_the_fault_on_raises(door):
    class Cell(nn.Linear):
        def forward(self, x, hidden):
            return (super().forward(x) + hidden).tanh()

    model, hidden = Cell(3, 2), torch.zeros(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(fxnan.NonFiniteError, match="carries a result"), skipping(door, model) as step:
        for x in batches(45, leaves_out=False):
            hidden = step(x, hidden.detach())
            optimizer.zero_grad()
            hidden.sum().backward()
            optimizer.step()


def test_a_second_run_leaves_no_trace_in_a_hooks_list_a_global_or_an_argument():
    class Cache:
        def __init__(self):
            self.keys = []

    class Decoder(nn.Linear):
        def forward(self, x, cache):
            nonlocal calls
            calls += 1
            cache.keys.append(x)
            return super().forward(x)

    model, cache, features, calls = Decoder(3, 1), Cache(), [], 0
    model.register_forward_hook(lambda module, args, output: features.append(output))
    with fxnan.run(on_fault="skip") as run:
        model(torch.full((2, 3), math.nan), cache).sum().backward()
    assert run.faults[0].replayed and len(cache.keys) == len(features) == calls == 1


def test_what_a_hook_has_collected_and_the_loss_scale_are_as_without_the_step():
    model, collected, scaler = nn.Linear(3, 2), [], torch.amp.GradScaler("cpu", 4.0)
    model.register_forward_hook(lambda module, args, output: collected.append(output.detach()))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with fxnan.run(on_fault="skip"):
        for x in batches(5, leaves_out=False):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer), scaler.update()
            assert collected[-1].isnan().any() == x.isnan().any()
    assert len(collected) == 47 and torch.stack(collected).isfinite().all() and scaler.get_scale() == 4


def test_the_scheduler_goes_on_after_a_skip_although_the_journal_is_not_listening(monkeypatch):
    monkeypatch.setattr("fxnan.runtime.compiled.boundary.is_distributed", lambda: True)
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    step = torch.compile(lambda x: model(x).square().mean(), backend=eager("skip"))
    for x in list(batches(5, leaves_out=False)):
        optimizer.zero_grad()
        step(x).backward()
        optimizer.step()
        scheduler.step()
    assert scheduler.last_epoch == 47
