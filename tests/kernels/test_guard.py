"""Whole steps under the guard, whose graphs run as Triton kernels."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxnan
from fxnan.runtime.compiled import trail
from tests.kernels.layouts import writing_flags
from tests.lines import is_culprit
from tests.rigs import accelerator
from tests.runtime.common import Model, Recording, assert_same, batch, event_of, snapshot

pytestmark = pytest.mark.slow
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def guarded(function, **options):
    return torch.compile(function, backend=fxnan.Guard(), fullgraph=True, **options)


def train(model, backend, batches):
    step, optimizer = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters(), lr=0.01)
    for args in batches:
        optimizer.zero_grad()
        step(*args).backward()
        optimizer.step()
    return [{name: value.cpu() for name, value in state.items()} for state in snapshot(model)]


@DTYPES
def test_a_skipped_step_leaves_weights_and_statistics_as_plain_inductor_does_without_it(dtype):
    model, on_fault = Model().to("sim", dtype), Recording("skip")
    batches = [[tensor.to("sim", dtype) for tensor in batch(8, bad=turn == 2)] for turn in range(4)]
    expected = train(copy.deepcopy(model), "inductor", batches[:2] + batches[3:])
    with pytest.warns(fxnan.NonFiniteWarning):
        found = train(model, fxnan.Guard(on_fault=on_fault), batches)
    assert [(is_culprit(event), event.samples) for event in on_fault.events] == [(True, (1,))]
    assert_same(found, expected)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(11, 72), nn.LayerNorm(72), nn.Linear(72, 11)

    def forward(self, ids):
        x = self.norm(self.table(ids))
        hidden = torch.ones(9, 9, dtype=torch.bool, device=ids.device).triu(1)
        x = x + F.gelu((x @ x.mT / 72).masked_fill(hidden, -math.inf).softmax(-1) @ x)
        return F.cross_entropy(self.head(x / x.norm(dim=-1, keepdim=True)).flatten(0, 1).float(), ids.flatten())


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, stride=2))

    def forward(self, images):
        maps = self.layers(images).sigmoid()
        return (maps / maps.sum((2, 3), keepdim=True)).log().float().mean()


MODELS = {
    "attention": lambda dtype: (Tagger(), torch.randint(11, (2, 9))),
    "convolutions": lambda dtype: (Segmenter(), torch.randn(2, 3, 23, 23, dtype=dtype)),
}


@DTYPES
@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_trains_as_under_plain_inductor(name, dtype, launches):
    model, example = MODELS[name](dtype)
    model, batches = model.to("sim", dtype), [[example.to("sim")]] * 2
    expected = train(copy.deepcopy(model), "inductor", batches)
    assert_same(train(model, fxnan.Guard(), batches), expected)
    assert {launch.is_backward for launch in writing_flags(launches)} == {False, True}


def test_a_healthy_step_waits_once():
    step, args = guarded(Model().to("sim")), batch(device="sim")
    step(*args).backward()
    accelerator.waits()
    loss = step(*args)
    assert accelerator.waits() == 0
    loss.backward()
    assert accelerator.waits() == 1


@pytest.mark.parametrize("shape", [(7,), (17, 70), (20_011,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_an_output_overflows_exactly_when_its_store_rounds_to_inf(dtype, shape):
    def narrowed(x):
        return x.to(dtype)  # culprit

    step, x = guarded(narrowed), torch.ones(shape)
    largest = torch.tensor(torch.finfo(dtype).max, dtype=dtype)
    halfway = largest.float() + (largest - largest.nextafter(-largest)).float() / 2
    for sign in 1, -1:
        x.view(-1)[-1] = sign * halfway.nextafter(-halfway)
        assert step(x.to("sim")).cpu().view(-1)[-1] == sign * largest
        x.view(-1)[-1] = sign * halfway
        assert is_culprit(event_of(step, x.to("sim")))


@DTYPES
def test_a_mask_may_leave_the_graph_and_hides_no_nan_in_its_row(dtype, set_flags):
    def masked(x):
        roots = x.sqrt()  # culprit
        return roots.masked_fill(x > 1, -math.inf)

    step, x = guarded(masked), torch.linspace(0, 2, 70, dtype=dtype).repeat(17, 1)
    assert step(x.to("sim")).cpu().isneginf().any() and set_flags == {("output", "-inf")}
    x[-1, 0] = -1
    assert is_culprit(event_of(step, x.to("sim")))


@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward")])
def test_without_a_replay_the_flags_name_the_line(value, phase, monkeypatch):
    def roots(x):
        logs = (x + 2).log()
        roots = x.sqrt()  # culprit
        return (logs + roots).sum()

    def out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trail, "replay", out_of_memory)
    x = torch.ones(17, 70)
    x[-1, -1] = value
    with pytest.warns(fxnan.GuardWarning, match="could not replay"):
        event = event_of(guarded(roots), x.to("sim").requires_grad_())
    assert is_culprit(event) and event.phase == phase and not event.replayed


VIEWS = {
    "transposed": lambda x: x.view(70, 18).T,
    "channels last": lambda x: x.view(2, 3, 3, 70).permute(0, 3, 1, 2),
    "with gaps": lambda x: x.view(18, 70)[:, ::3],
    "expanded": lambda x: x.view(1, -1).expand(3, -1),
    "scalar": lambda x: x[-1],
}


@pytest.mark.parametrize("name", VIEWS)
def test_the_flags_follow_any_strides(name):
    def logs(x):
        return VIEWS[name](x.log())  # culprit

    step, x = guarded(logs), torch.rand(1260) + 0.5
    torch.testing.assert_close(step(x.to("sim")).cpu(), logs(x))
    x[-1] = -1
    assert is_culprit(event_of(step, x.to("sim")))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_other_floats(dtype, launches):
    def ratios(x):
        return x / x  # culprit

    step, x = guarded(ratios), torch.ones(17, 70, dtype=dtype)
    assert_same(step(x.to("sim")).cpu(), x)
    assert writing_flags(launches)
    x[-1, -1] = 0
    assert is_culprit(event_of(step, x.to("sim")))


def test_a_selection_may_be_empty():
    def selected(x):
        return x[x[:, 0] > 0].log()  # culprit

    step, x = guarded(selected), torch.ones(17, 70)
    assert step(-x.to("sim")).shape == (0, 70)
    x[-1, -1] = -1
    assert is_culprit(event_of(step, x.to("sim")))


def test_an_input_that_the_graph_overwrites_is_checked_by_its_new_value():
    def in_place(x):
        return x.log_().sum(1)  # culprit

    step, x = guarded(in_place), torch.full((17, 70), 0.5)
    step(x.to("sim"))
    x[0, 0] = -1
    assert is_culprit(event_of(step, x.to("sim")))
