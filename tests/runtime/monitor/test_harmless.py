"""A healthy run is left alone: it gives the same results, and fxnan keeps nothing of it alive."""

import contextlib
import gc
import math
import random
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import fxnan
from fxnan.runtime.journal.entries import Call
from tests.runtime.common import assert_same, caught, snapshot


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.calls, self.generator = 0, torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        return super().forward(x) + torch.rand(6, generator=self.generator) / self.calls


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


LAYERS = [nn.Tanh, nn.Dropout, Counting, lambda: nn.BatchNorm1d(6), lambda: nn.LayerNorm(6), lambda: Recomputed(6, 6)]
LOSSES = [
    F.cross_entropy,
    nn.CrossEntropyLoss(),
    lambda out, y: -Categorical(logits=out).log_prob(y).mean(),
    lambda out, y: (Normal(out, 1.0).rsample() - y[:, None]).square().mean(),
    lambda out, y: torch.stack([part.softmax(1).amax() for part in out.chunk(2)]).sum(),
]
LOGS = [
    lambda out, y, loss: loss.item(),
    lambda out, y, loss: f"{math.inf - loss:.2f}",
    lambda out, y, loss: str(out[y == 7].mean().item()),
    lambda out, y, loss: str(F.cross_entropy(out[y == 7], y[y == 7]).item()),
    lambda out, y, loss: str((out.sum() * 0 / (y == 7).sum()).item()),
    lambda out, y, loss: str((1000 + loss).exp().item()),
    lambda out, y, loss: bool(loss.isnan()),
]


def healthy_loop(seed, folder):
    """Build a loop from parts that the seed chooses, run it, and give all that it has made."""
    choose, printed = random.Random(seed), []
    torch.manual_seed(seed), random.seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), *(layer() for layer in choose.sample(LAYERS, 2)), nn.Linear(6, 3))
    optimizer = choose.choice([torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])(model.parameters(), lr=0.01)
    scheduler, average = torch.optim.lr_scheduler.StepLR(optimizer, 9), torch.optim.swa_utils.AveragedModel(model)
    x, y = torch.randn(96, 4), torch.randint(3, (96,))
    loader = DataLoader(TensorDataset(x, y), 8, shuffle=True)
    batches = choose.choice([lambda: loader, lambda: ((x[rows], y[rows]) for rows in torch.randperm(96).split(8))])
    loss_of, log, route = choose.choice(LOSSES), choose.choice(LOGS), choose.choice(["plain"] * 3 + ROUTES)
    clips, averages, logs_early = (choose.random() < 0.3 for _ in range(3))
    scaler, scale = torch.amp.GradScaler("cpu", 2.0**20, enabled=route == "scaler"), 2.0**20
    for _ in range(4):
        for number, (inputs, labels) in enumerate(batches()):
            with torch.autocast("cpu", torch.float16, enabled="scale" in route):
                out = model(inputs)
            loss = loss_of(out := out.float(), labels)
            printed.append(log(out, labels, loss) if logs_early else None)
            if route == "autograd.grad":
                for weight, gradient in zip(
                    model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True
                ):
                    weight.grad = gradient
            else:
                (loss * scale if route == "own scale" else scaler.scale(loss)).backward()
            if route == "own scale" and not all(w.grad.div_(scale).isfinite().all() for w in model.parameters()):
                scale /= 4
                optimizer.zero_grad()
                continue
            if route == "accumulation" and number % 3 < 2:
                continue
            scaler.unscale_(optimizer)
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if route == "by hand":
                for weight in model.parameters():
                    weight.data -= 0.01 * weight.grad
            else:
                scaler.step(optimizer), scaler.update(), scheduler.step()
            optimizer.zero_grad()
            if averages:
                average.update_parameters(model)
            printed.append(log(out, labels, loss))
        with choose.choice([torch.no_grad, torch.inference_mode, contextlib.nullcontext])():
            model.eval()
            printed += [log(out := model(inputs), labels, loss_of(out, labels)) for inputs, labels in batches()]
            model.train()
        torch.save({"model": model.state_dict(), "best": torch.tensor(math.inf)}, folder / "last.pt")
    return snapshot(model, optimizer, average), torch.get_rng_state(), (printed, random.getstate())


ROUTES = ["scaler", "own scale", "accumulation", "autograd.grad", "by hand"]


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_a_healthy_loop_gives_the_same_weights_output_and_random_state(long, tmp_path):
    for seed in range(400 if long else 24):
        *expected, printed = healthy_loop(seed, tmp_path)
        with fxnan.run() as run:
            *found, printed_under_run = healthy_loop(seed, tmp_path)
        assert_same(found, expected)
        assert printed_under_run == printed and not (run.faults or run.notices or run.warnings), seed


def test_a_validation_loss_written_by_hand_is_no_mere_log():
    model = nn.Linear(2, 1).eval()
    with caught(fxnan.run) as found, torch.no_grad():
        val_loss = -(model(torch.ones(3, 2)) * 0).log().mean()
        print(val_loss.item())
    assert found.event.op == "log"


def test_an_input_that_wants_a_gradient_is_no_weight():
    model, buffer = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    with fxnan.run() as run:
        model(buffer).backward()
        buffer.data.fill_(math.nan)
        buffer.requires_grad_()
    assert not run.faults


class Cache:
    keys = None


@pytest.mark.parametrize("steps", [1, 43])
@pytest.mark.parametrize("ending", ["step", "forward", "inference"])
def test_no_model_batch_or_cache_is_kept_alive(ending, steps):
    class Net(nn.Sequential):
        def forward(self, x, cache=None):
            return super().forward(x)

    def trial():
        model, cache = Net(nn.Linear(4, 4), nn.BatchNorm1d(4)), Cache()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := (out := model(x := torch.randn(8, 4))).square().mean()).backward()
            optimizer.step()
            loss.item()
        if ending == "forward":
            model(torch.randn(8, 4))
        elif ending == "inference":
            with torch.no_grad():
                out = model.eval()(x := torch.randn(8, 4), cache)
        return list(map(weakref.ref, (model, model[0].weight, optimizer, x, out, cache)))

    with fxnan.run():
        references = trial()
        gc.collect()
        assert [reference() for reference in references] == [None] * 6


def by_autograd_grad(weight, model, state):
    (gradient,) = torch.autograd.grad((weight * torch.randn(8)).mean(), weight)
    weight.data -= gradient


def in_a_simulation(weight, model, state):
    with torch.no_grad():
        state[0] = state[0] * 0.5 + 1
        model(state[0])


def with_a_hidden_state(weight, model, state):
    state[0] = model(state[0].detach()).tanh()
    state[0].sum().backward()


@pytest.mark.parametrize("turn", [by_autograd_grad, in_a_simulation, with_a_hidden_state])
def test_the_journal_does_not_grow_with_the_steps(turn):
    given, counts = (torch.ones(8, requires_grad=True), nn.Linear(8, 8), [torch.ones(8)]), []
    with fxnan.run(max_snapshot_bytes=0):
        for steps in (30, 300):
            for _ in range(steps):
                turn(*given)
            counts.append(sum(type(thing) is Call for thing in gc.get_objects()))
    assert counts[1] < counts[0] + 20


def test_weights_can_be_swapped_in_a_run_and_after_it():
    model = nn.Linear(2, 1)
    with fxnan.run():
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(1, 2)))
    torch.utils.swap_tensors(model.bias, nn.Parameter(torch.zeros(1)))
    assert not model(torch.ones(2))
    reference = weakref.ref(model.bias)
    with pytest.raises(RuntimeError, match="weakref"):
        torch.utils.swap_tensors(reference(), model.weight)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_dry_run_on_fake_tensors_does_not_turn_fxnan_off(is_inside):
    with caught(fxnan.run) as found:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.ones(3, 2)
        with mode if is_inside else contextlib.nullcontext():
            model(x).sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        nn.Linear(2, 2)(torch.full((3, 2), math.nan)).sum().backward()
    assert found.event.diagnosis.cause == "data"


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "enable_aot_compile"), reason="this torch has no aot_compile")
@pytest.mark.skipif(torch.__version__ < "2.12", reason="PyTorch itself cannot do this with aot_eager")
def test_a_function_can_be_compiled_ahead_of_time():
    with fxnan.run(), torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(lambda x: x.sin(), fullgraph=True, backend="aot_eager")
        assert compiled.aot_compile(((torch.ones(2),), {}))(torch.ones(2)).equal(torch.ones(2).sin())


def test_a_warning_is_shown_once_for_each_of_the_users_lines():
    def lines():
        with warnings.catch_warnings(record=True, action="default") as shown:
            for _ in range(2):
                F.mse_loss(torch.ones(2, 1), torch.ones(2))
                F.mse_loss(torch.ones(2, 1), torch.ones(2))
        return [(warning.filename, warning.lineno) for warning in shown]

    expected = lines()
    with fxnan.run():
        assert lines() == expected and len(expected) == 2


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_keeps_its_fast_path_and_can_be_compiled():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        expected = encoder.forward(x, src_key_padding_mask=padding)
        with fxnan.run():
            assert encoder.forward(x, src_key_padding_mask=padding).equal(expected)
            assert torch.overrides.has_torch_function is torch._C._has_torch_function
            assert torch.compile(encoder.layers[0], backend="eager", fullgraph=True)(x).shape == x.shape
