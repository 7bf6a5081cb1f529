"""The guarded backend. Behaviour that does not depend on the compiler is tested on `aot_eager`, which is quick."""

import copy
import gc
import itertools
import math
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxnan
from fxnan.runtime.compiled import graph, trail
from tests.lines import is_culprit
from tests.runtime.common import BOTH, EAGER, Model, batch, event_of


@BOTH
def test_a_fault_is_named_with_its_operands_and_nothing_is_lost(backend):
    model = Model()
    step, optimizer = torch.compile(model, backend=backend), torch.optim.Adam(model.parameters())

    def train(*args):
        optimizer.zero_grad()
        step(*args).backward()
        optimizer.step()

    train(*batch())
    before, bad, random_state = copy.deepcopy(model.state_dict()), batch(bad=True), torch.get_rng_state()
    with pytest.raises(fxnan.NonFiniteError, match=r"div\(0, 0\) gave NaN at \[1\]") as caught:
        train(*bad)
    event = caught.value.event
    assert is_culprit(event)
    assert (event.kind, event.phase, event.op, event.module) == ("zero-denominator", "forward", "div", "pools.0")
    assert ([operand.value for operand in event.operands], event.index) == ([0, 0], (1,))
    assert pickle.loads(pickle.dumps(caught.value)).event.line == event.line
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)

    train(*batch())
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert model.norm.num_batches_tracked == 2


@BOTH
def test_a_fault_only_in_the_gradient_is_named_at_its_forward_line(backend):
    def distance(a, b):
        return (a - b).square().sum().sqrt()  # culprit

    event = event_of(torch.compile(distance, backend=backend), torch.ones(3, requires_grad=True), torch.ones(3))
    assert is_culprit(event) and (event.kind, event.phase, event.op) == ("infinite-gradient", "backward", "sqrt")


@BOTH
def test_an_infinite_loss_with_finite_gradients(backend):
    def loss(guess, size):
        return F.l1_loss(guess, size.log())  # culprit

    assert is_culprit(event_of(torch.compile(loss, backend=backend), torch.ones(3, requires_grad=True), torch.zeros(3)))


@BOTH
def test_swapped_bce_arguments(backend):
    def loss(score):
        return F.binary_cross_entropy(torch.ones_like(score), score)  # culprit

    event = event_of(torch.compile(loss, backend=backend), torch.tensor([-1.0, 2.0], requires_grad=True))
    assert is_culprit(event) and event.kind.startswith("bce-")


@pytest.mark.inductor
def test_a_line_that_inductor_rewrites_is_still_named():
    def attend(score, temperature):
        scaled = score / temperature  # culprit
        return scaled.softmax(-1)[:, 0]

    assert is_culprit(
        event_of(torch.compile(attend, backend="fxnan"), torch.rand(2, 3, requires_grad=True), torch.zeros(()))
    )


@pytest.mark.inductor
def test_a_float16_result_that_overflows_only_when_it_is_stored():
    def scale(x):
        return x * 300  # culprit

    step = torch.compile(scale, backend=fxnan.guarded)
    assert step(torch.full((2,), 218.0).half()).isfinite().all()
    event = event_of(step, torch.full((2,), 219.0).half())
    assert is_culprit(event) and event.kind == "overflow"


@pytest.mark.parametrize(
    ("name", "number"), [("x", math.nan), ("x", math.inf), ("x", -math.inf), ("linear.bias", math.nan)]
)
def test_a_value_that_arrives_is_reported_as_its_input_or_weight(name, number):
    model, (x, weights) = Model(), batch()
    {"x": x, **dict(model.named_parameters())}[name].data.view(-1)[2] = number
    event = event_of(torch.compile(model, backend=EAGER), x, weights)
    assert (event.kind, event.source) == ("non-finite-input", name)
    assert f"`{name}` holds" in event.cause


def test_a_gradient_from_an_uncompiled_loss_is_not_blamed_on_the_model():
    step = torch.compile(nn.Linear(2, 2), backend=EAGER)
    event = event_of(lambda x: (0 * step(x)).abs().sqrt(), torch.ones(2))  # culprit
    assert (event.kind, event.phase) == ("infinite-gradient", "backward") and is_culprit(event)


@BOTH
def test_masks_and_dropped_nans_are_quiet(backend, monkeypatch):
    def healthy(x, mask):
        logits = x.masked_fill(mask, -math.inf)
        return logits, logits.softmax(1)[:, 0].sum() + torch.where(mask, 0, (~mask).float().log()).sum()

    monkeypatch.setattr(trail, "replay", lambda *args: pytest.fail("a healthy step was replayed"))
    x = torch.rand(2, 3, requires_grad=True)
    logits, loss = torch.compile(healthy, backend=backend)(x, torch.arange(3).expand(2, 3) > 1)
    loss.backward()
    assert logits.isinf().any() and x.grad.isfinite().all()


def test_a_mask_that_passes_through_is_replayed_once(monkeypatch):
    replays, replay = [], trail.replay
    monkeypatch.setattr(trail, "replay", lambda *args: replays.append(1) or replay(*args))
    step = torch.compile(lambda x, bias: x + bias, backend=EAGER)
    for _ in range(3):
        step(torch.ones(2), torch.tensor([0, -math.inf]))
    assert len(replays) == 1
    assert event_of(step, torch.ones(2), torch.tensor([0, math.nan])).source == "bias"


def test_the_birth_is_found_past_a_harmless_nan():
    def loss(x, gate):
        harmless = (-gate).log()
        harmful = x.rsqrt()  # culprit
        return torch.where(gate > 0, harmful, harmless)

    assert is_culprit(event_of(torch.compile(loss, backend=EAGER), -torch.ones(2, requires_grad=True), torch.ones(2)))


def test_a_row_that_a_mask_closes():
    def attend(score, bias):
        return (score + bias).softmax(-1)  # culprit

    event = event_of(torch.compile(attend, backend=EAGER), torch.rand(2, 3), torch.full((3,), -math.inf))
    assert is_culprit(event) and event.kind == "masked-softmax"


@BOTH
def test_a_failed_factorisation(backend):
    def whiten(x):
        return torch.linalg.cholesky(x @ x.T)  # culprit

    event = event_of(torch.compile(whiten, backend=backend), torch.zeros(2, 2, requires_grad=True))
    assert is_culprit(event) and event.kind == "singular-matrix"


def test_without_gradients_the_call_raises():
    step = torch.compile(Model().eval(), backend=EAGER)
    with torch.no_grad(), pytest.raises(fxnan.NonFiniteError):
        step(*batch(bad=True))


@BOTH
def test_dynamic_shapes_compile_once(backend):
    step = torch.compile(Model(), backend=backend, dynamic=True)
    step(*batch(3)).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        step(*batch(7)).backward()
        assert is_culprit(event_of(step, *batch(9, bad=True)))


def test_checkpointing_and_autocast():
    model = Model().eval()
    step = torch.compile(lambda *args: checkpoint(model, *args, use_reentrant=False), backend=EAGER)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = step(*batch(bad=True))
    assert is_culprit(event_of(lambda: loss))


def test_a_compiled_function_that_calls_backward_and_steps():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend=EAGER)
    def train(x, weights):
        optimizer.zero_grad()
        model(x, weights).backward()
        optimizer.step()

    train(*batch())
    with pytest.raises(fxnan.NonFiniteError) as caught:
        train(*batch(bad=True))
    assert is_culprit(caught.value.event) and caught.value.event.replayed
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_the_backward_of_a_custom_function():
    class Steep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.saved_tensors[0]  # culprit

    event = event_of(torch.compile(lambda x: Steep.apply(x), backend=EAGER), torch.zeros(2, requires_grad=True))
    assert is_culprit(event) and event.phase == "backward"


def test_the_input_of_one_of_torchs_own_modules_has_its_name():
    event = event_of(torch.compile(nn.Linear(2, 2), backend=EAGER), torch.tensor([1, math.nan]))
    assert (event.source, event.reaches) == ("input", "the loss, the output, and the gradient of `weight`")


@BOTH
def test_a_gradient_that_is_one_number_expanded(backend):
    weight = nn.Parameter(torch.ones(3, 2))
    step = torch.compile(lambda scale: weight.sum() * scale.sqrt(), backend=backend)
    step(torch.tensor(4.0)).backward()
    assert weight.grad.eq(2).all() and event_of(step, torch.tensor(-1.0)).spoiled == ("loss", "gradients")


@BOTH
def test_one_bad_element_anywhere_in_an_output_is_seen(backend):
    step = torch.compile(lambda x, y: x * y, backend=backend)
    for position, factor in itertools.product([0, 17, 4096, 50_002], [math.nan, 1e30, -1e30]):
        y = torch.ones(50_003)
        y[position] = factor
        assert event_of(step, torch.full_like(y, 1e30), y).index == (position,)


def test_a_copy_of_a_compiled_model_is_guarded():
    step = torch.compile(Model(), backend=EAGER)
    step(*batch()).backward()
    assert is_culprit(event_of(copy.deepcopy(step), *batch(bad=True)))
    assert is_culprit(event_of(pickle.loads(pickle.dumps(step)), *batch(bad=True)))


@pytest.mark.parametrize(
    "function", [lambda x: x.view(-1), lambda x: (x.view(-1), x.detach() + 1), lambda x: x.exp().T]
)
def test_a_graph_that_returns_a_view(function):
    x = torch.zeros(2, 2, requires_grad=True)
    result = torch.compile(function, backend=EAGER)(x)
    (result[0] if isinstance(result, tuple) else result).sum().backward()
    assert x.grad.eq(1).all()


def test_two_calls_before_one_backward():
    step = torch.compile(Model(), backend=EAGER)
    assert is_culprit(event_of(lambda: step(*batch(bad=True)) + step(*batch())))


def test_a_bad_step_that_the_user_drops_is_not_held_against_the_next():
    step = torch.compile(Model(), backend=EAGER)
    dropped = step(*batch(bad=True))
    step(*batch()).backward()
    assert dropped.isnan()


def test_a_kept_loss_does_not_keep_its_batch():
    step, (x, weights) = torch.compile(Model(), backend=EAGER), batch()
    step(*batch()).backward()
    loss, alive = step(x, weights), weakref.ref(x)
    loss.backward()
    del x
    gc.collect()
    assert alive() is None


@pytest.mark.inductor
def test_when_the_replay_does_not_fail_the_flags_name_the_line(monkeypatch):
    replay = trail.replay
    monkeypatch.setattr(trail, "replay", lambda step, inputs: replay(step, {}))
    event = event_of(torch.compile(Model(), backend=fxnan.guarded), *batch(bad=True))
    assert is_culprit(event) and not event.replayed and "replay did not fail" in event.cause


def test_when_the_analysis_fails_the_sentinels_remain(monkeypatch):
    monkeypatch.setattr(graph, "step_of", lambda *args: 1 / 0)
    step = torch.compile(Model(), backend=EAGER)
    with pytest.warns(fxnan.GuardWarning, match="ZeroDivisionError") as caught:
        step(*batch()).backward()
    assert len(caught) == 1
    assert "the loss" in event_of(step, *batch(bad=True)).reaches


@pytest.mark.inductor
def test_mode_and_options_reach_inductor():
    seen = []
    step = torch.compile(Model(), backend=fxnan.guarded, options={"joint_custom_pre_pass": seen.append})
    assert is_culprit(event_of(step, *batch(bad=True))) and seen
    assert is_culprit(event_of(torch.compile(Model(), backend=fxnan.guarded, mode="reduce-overhead"), *batch(bad=True)))


def test_the_backend_is_found_by_name_without_an_import():
    model = "torch.compile(torch.nn.LSTM(1, 1).requires_grad_(False), backend='fxnan')"  # of which no graph is made
    code = f"import torch; {model}(torch.full((1, 1), torch.nan))"
    assert "NonFiniteError" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
