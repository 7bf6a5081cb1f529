"""Steps of several graphs, and the uncompiled code around them."""

import math
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxnan
from fxnan.runtime.compiled import calls, trail
from tests.lines import is_culprit
from tests.runtime.common import (
    BOTH,
    EAGER,
    Model,
    Recording,
    assert_same,
    batch,
    eager,
    event_of,
    is_finite,
    snapshot,
)


class Broken(nn.Module):
    def __init__(self, mend):
        super().__init__()
        self.mend = mend

    def forward(self, x, count):
        weight = 1 / count  # culprit
        torch._dynamo.graph_break()
        return x * (weight.nan_to_num(posinf=0) if self.mend else weight)


def test_graph_breaks():
    class Outer(nn.Module):
        def __init__(self, mend):
            super().__init__()
            self.inner = Broken(mend)

        def forward(self, x, count):
            return self.inner(x, count).sum()

    x, count = torch.ones(2, requires_grad=True), torch.zeros(2)
    torch.compile(Outer(mend=True), backend=EAGER)(x, count).backward()
    assert x.grad.tolist() == [0, 0]
    event = event_of(torch.compile(Outer(mend=False), backend=EAGER), x, count)
    assert is_culprit(event) and event.module == "inner"


def test_a_gradient_that_crosses_a_graph_break():
    def root(x, cut):
        size = cut(x)
        torch._dynamo.graph_break()
        return size.sqrt().sum()  # culprit

    x = torch.zeros(2, requires_grad=True)
    torch.compile(root, backend=EAGER)(x, torch.relu).backward()
    assert x.grad.tolist() == [0, 0]
    assert is_culprit(event_of(torch.compile(root, backend=EAGER), x, torch.square))


@pytest.mark.parametrize("trains", [True, False])
def test_no_flag_is_read_while_forward_runs(trains, monkeypatch):
    reads, seen = [], []
    last = torch.compiler.disable(lambda loss: seen.append(len(reads)) or loss)
    step = torch.compile(lambda x, count: last(Broken(False)(x.exp(), count).sum()), backend=EAGER)
    monkeypatch.setattr(calls.GraphCall, "read", lambda self: reads.append(self) or False)
    loss = step(torch.ones(2, requires_grad=trains), torch.ones(2))
    if trains:
        assert not reads
        loss.backward()
    assert seen == [0] and len(set(reads)) > 1


def test_what_a_later_graph_took_in_is_freed_while_backward_goes_on():
    step, x, alive = torch.compile(lambda x: x.sum(), backend=EAGER), torch.ones(2, requires_grad=True), []
    step(x + 1).backward()
    hidden = x + 1
    memory, loss = weakref.ref(hidden.untyped_storage()), step(hidden)
    del hidden
    x.register_hook(lambda gradient: alive.append(memory() is not None))
    loss.backward()
    assert alive == [False]


@BOTH
def test_graph_breaks_without_gradients(backend):
    x, count = torch.ones(2), torch.zeros(2)
    with torch.inference_mode():
        assert torch.compile(Broken(mend=True), backend=backend)(x, count).tolist() == [0, 0]
        with pytest.raises(fxnan.NonFiniteError) as caught:
            torch.compile(Broken(mend=False), backend=backend)(x, count)
    assert is_culprit(caught.value.event) and caught.value.event.spoiled == ("outputs",)


uncompiled = torch.compiler.disable


def test_a_nan_that_uncompiled_code_drops_is_quiet(monkeypatch):
    @uncompiled
    def mean_of_the_finite(terms):
        return terms[terms.isfinite()].mean()

    monkeypatch.setattr(trail, "replay", lambda *args: pytest.fail("a healthy step was replayed"))
    step = torch.compile(lambda x, size: mean_of_the_finite(x + size.log()), backend=EAGER)
    x, size = torch.ones(2, requires_grad=True), torch.tensor([1.0, -1.0])
    step(x, size).backward()
    with torch.no_grad():
        assert step(x, size) == 1 and x.grad.tolist() == [1, 0]


def test_a_gradient_that_uncompiled_code_drops_is_quiet():
    x = torch.zeros(2, requires_grad=True)
    torch.compile(lambda size: size.sqrt().sum(), backend=EAGER)(x.relu()).backward()
    assert x.grad.tolist() == [0, 0]


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(2)

    def forward(self, frames, letters):
        scores = self.norm(self.linear(frames)).log_softmax(-1)
        return F.ctc_loss(scores, letters, [3, 3], [3, 3])  # culprit


@pytest.mark.parametrize("trains", [True, False])
def test_an_op_that_dynamo_leaves_out_is_named_and_nothing_is_lost(trains):
    model, frames = Speller(), torch.randn(3, 2, 4)
    step = torch.compile(model, backend=EAGER)
    step(frames, torch.tensor([[1, 2, 3], [3, 2, 1]])).backward()
    model.zero_grad()
    before, random_state = snapshot(model), torch.get_rng_state()
    with torch.set_grad_enabled(trains):
        event = event_of(step, frames, torch.tensor([[1, 2, 3], [2, 2, 2]]))
    assert is_culprit(event) and event.kind == "no-alignment" and "loss" in event.spoiled
    assert_same(snapshot(model), before)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_value_born_between_graphs_is_not_blamed_on_the_input():
    @uncompiled
    def spread(x, keep):
        return x[keep].std()  # culprit

    def loss(x, keep):
        return (x / spread(x.exp(), keep)).sum()

    step, x = torch.compile(loss, backend=EAGER), torch.rand(3, requires_grad=True)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        event = event_of(step, x, torch.tensor([True, False, False]))
    assert is_culprit(event) and event.source is None
    event = event_of(step, torch.tensor([1, math.nan, 2], requires_grad=True), torch.ones(3, dtype=torch.bool))
    assert event.source == "x"


@pytest.mark.filterwarnings("ignore:std")
def test_the_spread_of_a_slice_whose_length_comes_from_a_mask():
    class Normalised(nn.Linear):
        def forward(self, x, keep):
            score = super().forward(x)
            spread = score[: int(keep.sum())].std()  # culprit
            return (score / spread).mean()

    step, x = torch.compile(Normalised(2, 1), backend=EAGER), torch.randn(4, 2)
    for count in (4, 3):
        step(x, torch.arange(4) < count).backward()
    event = event_of(step, x, torch.arange(4) < 1)
    assert is_culprit(event) and event.source is None


def test_a_function_that_cannot_run_twice_still_gets_its_event():
    once = iter([-1.0])
    between = uncompiled(lambda x: (x * next(once)).log())
    event = event_of(torch.compile(lambda x: between(x.exp()).sin(), backend=EAGER), torch.ones(2, requires_grad=True))
    assert event.source is None and "uncompiled code" in event.cause


@pytest.mark.parametrize("mask", [math.inf, -math.inf])
def test_a_mask_that_uncompiled_code_returns_is_quiet(mask):
    calls = []
    masked = uncompiled(lambda x: calls.append(1) or x.masked_fill(x > 2, mask))
    step = torch.compile(lambda x: masked(x.exp()), backend=EAGER)
    for _ in range(3):
        calls.clear()
        assert step(torch.tensor([0.0, 1.0])).tolist() == [1, mask]
    assert len(calls) == 1


@BOTH
def test_with_the_loss_outside_a_fault_in_the_model_is_named(backend):
    class Pooled(Model):
        def forward(self, x, weights):
            return self.pools[0](self.norm(self.linear(x)), weights)

    step = torch.compile(Pooled(), backend=backend)
    event = event_of(lambda *args: F.mse_loss(step(*args), torch.zeros(3)), *batch(bad=True))
    assert is_culprit(event) and event.spoiled == ("loss", "outputs", "gradients") and event.samples == (1,)


def test_an_uncompiled_loss_that_is_infinite_with_finite_gradients():
    model = nn.Linear(2, 1)
    step, optimizer = torch.compile(model, backend=eager("skip")), torch.optim.SGD(model.parameters(), lr=1)
    before, loss = snapshot(model), F.l1_loss(step(torch.ones(2)), torch.zeros(1).log())  # culprit
    with pytest.warns(fxnan.NonFiniteWarning, match="log-domain") as caught:
        loss.backward()
    assert is_culprit(caught[0].message.event) and caught[0].message.event.spoiled == ("loss",)
    assert model.weight.grad.isfinite().all()
    optimizer.step()
    assert_same(snapshot(model), before)


def test_the_gradient_of_an_uncompiled_layer_is_checked():
    scale, step = nn.Parameter(torch.zeros(2)), torch.compile(nn.Linear(2, 2), backend=EAGER)
    event = event_of(lambda: step(scale.sqrt()))
    assert (event.phase, event.spoiled, event.reaches) == ("backward", ("gradients",), "the gradient of `scale`")


def test_blocks_that_are_compiled_one_by_one():
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).abs().sqrt()  # culprit

    model = nn.Sequential(nn.Linear(2, 2), *(Block(2, 2) for _ in range(3)))
    for block in model[1:]:
        block.compile(backend=EAGER)
    model(torch.ones(2)).sum().backward()
    nn.init.zeros_(model[2].weight), nn.init.zeros_(model[2].bias)
    event = event_of(model, torch.ones(2))
    assert is_culprit(event) and (event.module, event.phase) == ("2", "backward")


class Recurrent(nn.Module):
    """Dynamo makes no graph at all of a module that calls an LSTM."""

    def __init__(self):
        super().__init__()
        self.norm, self.lstm = nn.BatchNorm1d(2), nn.LSTM(2, 1, batch_first=True)

    def forward(self, x, size):
        score = (self.lstm(self.norm(x))[0].square().sum((1, 2)) * size).sqrt()  # culprit
        return F.binary_cross_entropy(score.tanh(), torch.zeros_like(score))


@pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")
def test_a_model_without_any_graph_is_guarded():
    model, on_fault = Recurrent(), Recording("skip")
    guard = eager(on_fault)
    step, optimizer = torch.compile(model, backend=guard), torch.optim.Adam(model.parameters())

    def train(*sizes):
        optimizer.zero_grad()
        for size in sizes:
            step(torch.randn(3, 2, 2), torch.tensor([1, size, 1])).backward()
        optimizer.step()

    train(1.0)
    before = snapshot(model, optimizer)
    train(1.0, 0.0, 1.0)
    assert_same(snapshot(model, optimizer), before)
    assert [(is_culprit(e), e.phase, e.samples) for e in on_fault.events] == [(True, "backward", (1,))]

    with pytest.raises(fxnan.NonFiniteError, match="negative-root") as caught:  # BCE refuses the NaN
        train(-1.0)
    assert is_culprit(caught.value.event) and guard.checks() == []
    assert_same(snapshot(model, optimizer), before)
    train(1.0)
    assert model.norm.num_batches_tracked == 2 and len(on_fault.events) == 1


def test_a_function_that_dynamo_has_stopped_compiling_is_guarded():
    def loss(x, power):
        return x.log().sum() ** len(power)  # culprit

    step = torch.compile(loss, backend=EAGER, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        step(torch.ones(2, requires_grad=True), "a").backward()
        assert is_culprit(event_of(step, torch.zeros(3, requires_grad=True), "b"))


def test_analysis_of_a_guarded_model_is_not_stopped_by_its_guard():
    model = nn.Sequential(torch.compile(nn.Linear(2, 2), backend=EAGER))
    nn.init.constant_(model[0].bias, math.inf)
    assert not fxnan.analyze(model, torch.ones(2)).ok


def test_a_result_that_refers_to_itself():
    @uncompiled
    def pack(x):
        result = {"x": x, "nothing": torch.zeros(2).to_sparse()}
        return result.setdefault("all", result)

    assert torch.compile(lambda x: pack(x.exp()), backend=EAGER)(torch.zeros(()))["all"]["x"] == 1


def test_threads_do_not_hear_each_others_faults():
    models, outcomes, barrier = [Model() for _ in range(3)], {}, threading.Barrier(3, timeout=60)
    steps = [torch.compile(model, backend=EAGER) for model in models]
    steps[0](*batch()).backward()

    def train(number):
        optimizer, outcomes[number] = torch.optim.Adam(models[number].parameters()), []
        for turn in range(6):
            optimizer.zero_grad()
            loss = steps[number](*batch(bad=turn % 3 == number))
            barrier.wait()
            try:
                loss.backward()
            except fxnan.NonFiniteError as error:
                outcomes[number] += [turn] * is_culprit(error.event)
            barrier.wait()
            optimizer.step()
        outcomes[number].append(int(optimizer.state[models[number].linear.weight]["step"]))

    threads = [threading.Thread(target=train, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == {0: [0, 3, 4], 1: [1, 4, 4], 2: [2, 5, 4]} and all(map(is_finite, models))


def test_backward_in_another_thread_than_forward():
    loss, errors = torch.compile(Model(), backend=EAGER)(*batch(bad=True)), []
    thread = threading.Thread(target=lambda: errors.append(event_of(lambda: loss)))
    thread.start(), thread.join()
    assert is_culprit(errors[0])


@pytest.mark.parametrize("change", ["another backward comes between", "the compiler is turned off"])
def test_a_step_that_was_one_graph_is_still_checked_when_it_no_longer_is(change):
    step, x = torch.compile(lambda x, shift: x.sum() + shift, backend=EAGER), torch.ones(2, requires_grad=True)
    other = torch.ones(2, requires_grad=True).sum()
    for _ in range(2):
        step(x, torch.zeros(())).backward()
    with pytest.raises(fxnan.NonFiniteError):
        if change == "the compiler is turned off":
            with torch.compiler.set_stance("force_eager"):
                loss = step(x, torch.tensor(math.inf))
        else:
            loss = step(x, torch.zeros(()))
            other.backward()
            loss = loss + math.inf
        loss.backward()
