"""The policies, the optimizer and the `GradScaler` under `watch`."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxnan
from tests.lines import is_culprit
from tests.runtime.common import Model, Recording, assert_same, batch, caught, is_finite, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")


def train(steps, on_fault, place):
    """Each step is a list of batches. The block is around the "loop", each "step" or each "backward"."""
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())

    def around(here):
        return fxnan.watch(on_fault=on_fault, max_skips=2) if place == here else contextlib.nullcontext()

    with around("loop"):
        for batches in steps:
            with around("step"):
                optimizer.zero_grad()
                for args in batches:
                    with around("backward"):
                        model(*args).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
    return snapshot(model, optimizer)


@pytest.mark.parametrize("place", ["loop", "step", "backward"])
@pytest.mark.parametrize("window", [[True], [False, True, False]], ids=["single", "accumulated"])
def test_skipped_steps_leave_no_trace(place, window):
    healthy = [[batch() for _ in window] for _ in range(4)]
    bad, on_fault = [batch(bad=each) for each in window], Recording("skip")
    steps = [each for step in healthy for each in (step, bad)]
    assert_same(train(steps, on_fault, place), train(healthy, "raise", None))
    assert [(is_culprit(event), event.samples) for event in on_fault.events] == [(True, (1,))] * 4


@pytest.mark.parametrize("place", ["loop", "step", "backward"])
def test_too_many_skips_in_a_row_raise(place):
    with pytest.raises(fxnan.NonFiniteError, match="max_skips=2"):
        train([[batch(bad=True)]] * 3, "skip", place)


def test_warn_changes_nothing():
    steps, on_fault = [[batch()], [batch(bad=True)]], Recording("warn")
    torch.testing.assert_close(train(steps, on_fault, "step"), train(steps, "raise", None), equal_nan=True)
    assert len(on_fault.events) == 1


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.LBFGS])
def test_inside_a_closure(optimizer):
    model, on_fault, args = Model(), Recording("skip"), batch(bad=True)
    optimizer, before = optimizer(model.parameters(), lr=0.1), snapshot(model)

    def closure():
        optimizer.zero_grad()
        (loss := model(*args)).backward()
        return loss

    with fxnan.watch(on_fault=on_fault):
        optimizer.step(closure)
    assert [is_culprit(event) for event in on_fault.events] == [True]
    assert_same(snapshot(model), before)


def test_a_buffer_that_is_rebound_is_checked_and_put_back():
    class Average(nn.Linear):
        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.log().mean()  # culprit
            return super().forward(x).sum()

    model = Average(2, 1)
    model.register_buffer("mean", torch.tensor(5.0))
    with caught() as found:
        model(torch.zeros(2)).backward()
    assert is_culprit(found.event) and found.event.reaches == "buffer `mean`" and model.mean == 5


def test_buffers_that_a_functional_call_swapped_stay_the_modules_own():
    norm, args = nn.BatchNorm1d(2), torch.zeros(3, 2)
    own = dict(norm.named_buffers())
    swapped = {name: each.clone() for name, each in own.items()}
    with caught():
        torch.func.functional_call(norm, swapped, args).log().sum().backward()
    assert all(each is own[name] for name, each in norm.named_buffers())


def test_a_bce_out_of_range_can_be_skipped():
    model, on_fault = nn.Linear(2, 1), Recording("skip")
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), snapshot(model)
    with fxnan.watch(on_fault=on_fault):
        F.binary_cross_entropy(model(torch.ones(2)) + 5, torch.ones(1)).backward()  # culprit
        optimizer.step()
    assert [(event.kind, is_culprit(event)) for event in on_fault.events] == [("bce-domain", True)]
    assert_same(snapshot(model), before)


def test_gradients_that_are_spoiled_after_backward_never_reach_the_weights():
    model = nn.Linear(2, 1, bias=False)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), snapshot(model)
    with caught() as found:
        model(torch.zeros(2)).sum().backward()
        model.weight.grad /= model.weight.grad.norm()  # culprit
        optimizer.step()
    assert is_culprit(found.event) and found.event.reaches == "the gradient of `weight`"
    assert_same(snapshot(model), before)


def test_an_optimizer_that_spoils_a_weight_is_named_at_any_step():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with caught() as found:
        for turn in range(20):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 1e38 if turn == 15 else 0.1
            model(torch.full((2,), 10.0)).sum().backward()
            optimizer.step()  # culprit
    assert is_culprit(found.event) and (found.event.kind, found.event.source, turn) == (
        "non-finite-update",
        "weight",
        15,
    )


def test_a_weight_that_holds_a_mask_is_not_the_optimizers_doing():
    bias = nn.Parameter(torch.tensor([0, 0, -torch.inf]))
    optimizer = torch.optim.SGD([bias], lr=0.1)
    with fxnan.watch():
        for _ in range(2):
            bias.softmax(0)[0].backward()
            optimizer.step()
    assert bias[0] != 0


@pytest.mark.parametrize("steps", [1, 2])
def test_an_update_that_is_written_by_hand(steps):
    model = nn.Linear(2, 1, bias=False)
    with caught() as found:
        for _ in range(steps):
            model(torch.zeros(2)).sum().backward()
            model.weight.data -= model.weight.grad / model.weight.grad.abs()  # culprit
    assert is_culprit(found.event)


def scaled_training(sizes, *, fused=False):
    torch.manual_seed(0)
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2**-4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for size in sizes:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = (model(torch.ones(4)) * size).abs().sqrt().mean()  # culprit
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**20 and is_finite(model)
    return snapshot(model)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_of_the_loss_scale_is_left_to_the_scaler(fused):
    with fxnan.watch():
        watched = scaled_training([1] * 5, fused=fused)
    assert_same(watched, scaled_training([1] * 5, fused=fused))


@pytest.mark.parametrize("healthy", [0, 1, 4])
def test_a_singularity_is_reported_at_any_loss_scale(healthy):
    with caught() as found:
        scaled_training([1] * healthy + [0])
    assert is_culprit(found.event) and found.event.kind == "infinite-gradient"
