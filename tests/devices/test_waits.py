"""`fxnan run` waits for a device once for each update, and in inference only when the script does."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import fxnan
from fxnan.graph import later
from fxnan.runtime.journal.journal import THIS_THREAD
from tests.lines import is_culprit
from tests.runtime.common import assert_same, caught, eager, is_finite, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")


def accumulate(model, x, device, leaves_out=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number, batch in enumerate(DataLoader(x, 4)):
        if number // 4 != leaves_out:
            model(batch.to(device)).square().mean().backward()
            if number % 4 == 3:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()


def normed(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(device)


def test_one_wait_for_all_the_micro_batches_of_an_update(sim, device):
    def waits(updates):
        model = normed(device)
        sim.waits()
        with fxnan.run():
            accumulate(model, torch.randn(16 * updates, 3), device)
        return sim.waits()

    assert 6 <= waits(12) - waits(4) <= 8


@pytest.mark.parametrize("row", [33, 38, 46])
def test_a_fault_in_a_micro_batch_that_was_put_off_has_its_sample_and_is_skipped(row, device):
    model, other, x = normed(device), normed(device), torch.randn(80, 3)
    x[row, 0] = math.nan
    with fxnan.run(on_fault="skip") as run:
        accumulate(model, x, device)
    accumulate(other, x, device, leaves_out=2)
    assert [(event.diagnosis.dataset_indices, event.step) for event in run.faults] == [((row,), 2)]
    assert_same(snapshot(model.cpu()), snapshot(other.cpu()))


class Decoder(nn.Linear):
    def forward(self, token, heat):
        return (super().forward(F.one_hot(token, 5).float()) / heat).softmax(-1)  # culprit


def generate(model, device, heats, read):
    token = torch.zeros(1, dtype=torch.long, device=device)
    with torch.no_grad():
        for heat in heats:
            token = torch.multinomial(model(token, heat), 1)[0]
            read(token)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, id])
def test_generation_waits_no_more_often_than_the_script(read, sim, device):
    def waits(context, tokens):
        sim.waits()
        with context:
            generate(model, device, [1.0] * tokens, read)
        return sim.waits()

    model = Decoder(5, 5).to(device).eval()
    plain = waits(torch.no_grad(), 30) - waits(torch.no_grad(), 10)
    assert waits(fxnan.run(), 30) - waits(fxnan.run(), 10) == plain


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.cpu, id])
def test_the_script_never_reads_a_token_that_was_drawn_from_harmless_values(read, device):
    model, seen = Decoder(5, 5).to(device).eval(), []
    with caught(fxnan.run) as found:
        generate(model, device, [1.0, 1.0, 0.0, 1.0], lambda token: seen.append(read(token)))
    assert is_culprit(found.event) and len(seen) == (4 if read is id and device.type != "cpu" else 2)


def test_a_validation_that_was_put_off_is_run_again_in_its_own_mode(device):
    model, x = normed(device), torch.randn(16, 3)
    x[5, 1] = math.nan
    with caught(fxnan.run) as found:
        with torch.no_grad():
            for batch in DataLoader(x, 4):
                model.eval()(batch.to(device))
        accumulate(model.train(), torch.randn(16, 3), device)
    assert found.event.diagnosis.dataset_indices == (5,) and found.event.samples == (1,)


@pytest.mark.parametrize("entry", ["run", "watch", "guard"])
def test_a_check_that_is_still_on_the_device_is_read_before_a_save(entry, device, tmp_path):
    model, x = nn.Linear(3, 1).to(device), torch.ones(3, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = torch.compile(model, backend=eager()) if entry == "guard" else model

    def train():
        for number in range(30):
            optimizer.param_groups[0]["weight_decay"] = math.nan if number == 27 else 0.0
            optimizer.zero_grad()
            with fxnan.watch() if entry == "watch" else torch.enable_grad():
                step(x).sum().backward()
                optimizer.step()  # culprit
            torch.save({name: value.cpu() for name, value in model.state_dict().items()}, tmp_path / "last.pt")

    with pytest.raises(fxnan.NonFiniteError) as raised, fxnan.run() if entry == "run" else torch.enable_grad():
        train()
    assert is_culprit(raised.value.event) and torch.load(tmp_path / "last.pt")["weight"].isfinite().all()


def test_a_weight_that_only_a_reentrant_checkpoint_uses_is_checked_from_the_devices_thread(device):
    class Block(nn.Linear):
        def forward(self, x, size):
            return x + (self.bias.abs() * size).sqrt()  # culprit

    first, block = nn.Linear(3, 1).to(device), Block(1, 1).to(device)
    with caught(fxnan.run) as found:
        checkpoint(block, first(torch.ones(2, 3, device=device)), 0.0, use_reentrant=True).sum().backward()
    assert is_culprit(found.event)


def test_an_update_by_hand_costs_no_wait_and_is_named(sim, device):
    model, waits = nn.Linear(3, 1).to(device), []
    with caught(fxnan.run) as found:
        for step in range(9):
            model(torch.ones(3, device=device)).sum().backward()
            for weight in model.parameters():
                weight.data -= weight.grad / (7 - step)  # culprit
            waits.append(sim.waits())
    assert waits[2:] == [1] * 6 and is_culprit(found.event) and not is_finite(model)


def test_an_error_that_comes_up_at_a_wait_is_the_users(device, monkeypatch):
    def lost(*_):
        raise RuntimeError("the device has fallen off the bus")

    if device.type == "cpu":
        pytest.skip("the CPU is never waited for")
    monkeypatch.setattr(later, "_joined", lambda tensors: type("Lost", (), {"cpu": lost, "view": lambda *_: None})())
    with pytest.raises(RuntimeError, match="off the bus"), fxnan.run():
        nn.Linear(3, 1).to(device)(torch.ones(3, device=device)).sum().backward()


def test_once_fxnan_has_stepped_aside_a_kernel_gets_the_real_values(sim, device):
    with pytest.warns(fxnan.GuardWarning), fxnan.run(), pytest.raises(RuntimeError, match="probability tensor"):
        THIS_THREAD.journal.step_aside(KeyError())
        torch.multinomial(torch.full((2,), math.nan, device=device), 1)
