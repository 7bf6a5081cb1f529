"""The guard, `watch` and `run` are doors into one monitor, and give one answer."""

import contextlib
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import fxnan
from tests.lines import is_culprit
from tests.runtime.common import eager, is_finite

pytestmark = pytest.mark.parametrize("door", ["guard", "watch", "run"])


@contextlib.contextmanager
def through(door, **options):
    """Its value prepares a model or a function for that door."""
    with contextlib.nullcontext() if door == "guard" else getattr(fxnan, door)(**options):
        yield (lambda model: torch.compile(model, backend=eager(**options))) if door == "guard" else lambda model: model


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))


def loader(rows=32):
    return DataLoader(TensorDataset(torch.randn(rows, 4), torch.rand(rows, 1)), 8)


def loss_in_a_helper(model, step, optimizer):
    def root_of_mean(errors):
        return errors.square().mean().sqrt()  # culprit

    for turn, (x, y) in enumerate(loader()):
        optimizer.zero_grad()
        root_of_mean((step(x) - y) * (turn != 2)).backward()
        optimizer.step()


def term_that_comes_late(model, step, optimizer):
    for turn, (x, _) in enumerate(loader()):
        loss = step(x).square().mean()
        if turn == 3:
            loss = loss + (model[0].weight - model[0].weight.detach()).square().sum().sqrt()  # culprit
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def gradients_without_backward(model, step, optimizer):
    for turn, (x, _) in enumerate(loader()):
        loss = (step(x) * (turn != 2)).abs().sqrt().sum()  # culprit
        for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, [*model.parameters()]), strict=True):
            weight.grad = gradient
        optimizer.step()


def under_a_scaler(model, step, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for turn, (x, y) in enumerate(loader(96)):
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(step(x).float(), y) + torch.tensor(float(turn != 10)).log()  # culprit
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def through_a_checkpoint(model, step, optimizer):
    for turn, (x, _) in enumerate(loader()):
        optimizer.zero_grad()
        result = checkpoint(step, x.requires_grad_(), use_reentrant=False)
        (result / (turn - 2)).mean().backward()  # culprit
        optimizer.step()


def in_a_closure(model, step, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := (step(torch.randn(8, 4)) / next(counts)).mean()).backward()  # culprit
        return loss

    counts = iter(torch.tensor([2.0, 1.0, 0.0]))
    for _ in range(3):
        optimizer.step(closure)


@pytest.mark.parametrize(
    "train",
    [
        loss_in_a_helper,
        term_that_comes_late,
        gradients_without_backward,
        under_a_scaler,
        through_a_checkpoint,
        in_a_closure,
    ],
)
def test_a_line_outside_the_model_is_named_before_a_weight_is_spoiled(door, train):
    model = mlp()
    with pytest.raises(fxnan.NonFiniteError) as caught, through(door) as prepared:
        train(model, prepared(model), torch.optim.Adam(model.parameters()))
    event = caught.value.event
    assert is_culprit(event) and event.replayed and event.diagnosis.cause == "code" and is_finite(model)


def test_a_sample_is_named_at_the_call_that_reads_it(door):
    batches, step = loader(), mlp()
    batches.dataset.tensors[0][19, 2] = torch.nan
    with pytest.raises(fxnan.NonFiniteError) as caught, through(door) as prepared:
        step = prepared(step)
        for x, y in batches:
            result = step(x)  # culprit
            F.mse_loss(result, y).backward()
    assert is_culprit(caught.value.event) and caught.value.event.diagnosis.dataset_indices == (19,)


def test_a_value_that_a_layer_made_is_never_put_down_to_the_data(door):
    before, model = nn.Linear(4, 4), nn.Linear(4, 1)
    with pytest.raises(fxnan.NonFiniteError) as caught, through(door) as prepared:
        prepared(model)((before(torch.randn(3, 4)) * 0).log()).sum().backward()
    assert caught.value.event.diagnosis.cause == ("unknown" if door == "guard" else "code")


def test_a_second_run_starts_no_collective(door):
    def gathered(x):
        parts = [torch.zeros_like(x) for _ in range(2)]
        dist.all_gather(parts, x.detach())
        calls.append(len(parts))
        return x

    class Contrast(nn.Linear):
        def forward(self, x):
            return torch.compiler.disable(gathered)(super().forward(x)).mul(0).log().sum()

    calls = []
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with pytest.raises(fxnan.NonFiniteError), through(door) as prepared:
            prepared(Contrast(2, 2))(torch.ones(3, 2)).backward()
    finally:
        dist.destroy_process_group()
    assert calls == [2]


@pytest.mark.parametrize("loop", ["device", "mode", "thread", "gradients"])
def test_no_mode_is_left_behind_and_none_of_the_users_is_taken(door, loop):
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with through(door) as prepared:
        step = prepared(model)
        for x, _ in loader():
            with torch.device("cpu") if loop == "device" else Mode() if loop == "mode" else contextlib.nullcontext():
                loss = step(x).sum()
            if loop == "thread":
                (thread := threading.Thread(target=loss.backward)).start()
                thread.join()
            else:
                torch.autograd.grad(loss, [*model.parameters()]) if loop == "gradients" else loss.backward()
            optimizer.step()
    assert not torch._C._len_torch_function_stack()


def test_a_warning_of_pytorchs_keeps_the_users_line(door):
    with warnings.catch_warnings(record=True, action="always") as caught, through(door) as prepared:
        F.mse_loss(prepared(nn.Linear(4, 1))(torch.randn(3, 4)), torch.randn(3)).backward()
    assert [warning.filename for warning in caught if "target size" in str(warning.message)] == [__file__]


def test_a_model_can_be_exported_meanwhile(door):
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    with through(door) as prepared:
        prepared(model)(x).sum().backward()
        exported = torch.export.export(model, (x,))
    assert [node.target for node in exported.graph.nodes if node.op == "call_function"] == [
        torch.ops.aten.linear.default
    ]


def test_a_plain_compiled_function_beside_it_is_compiled_at_most_once(door):
    graphs, model = [], mlp()
    with through(door) as prepared:
        step = prepared(model)
        loss_of = torch.compile(lambda y: y.square().mean(), backend=lambda graph, _: graphs.append(graph) or graph)
        for x, _ in loader():
            loss_of(step(x)).backward()
    assert len(graphs) == (door != "watch")
