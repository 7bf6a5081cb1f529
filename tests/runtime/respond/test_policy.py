"""What happens after a fault: the policies, accumulation, the optimizer, and what the event says."""

import contextlib
import copy
import gc
import itertools
import math
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxnan
from tests.lines import is_culprit
from tests.runtime.common import BOTH, EAGER, Model, Recording, assert_same, batch, eager, event_of, is_finite, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")


def train(step, optimizer, windows, *, scaler=None, to_none=True):
    """Each window is a list of batches. It goes on after an error, as a user might."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for window in windows:
        optimizer.zero_grad(set_to_none=to_none)
        for args in window:
            with contextlib.suppress(fxnan.NonFiniteError):
                scaler.scale(step(*args)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        scaler.step(optimizer)
        scaler.update()


class Shifted(Model):
    """An infinite shift spoils the loss and no gradient."""

    def forward(self, x, weights, shift):
        return super().forward(x, weights) + shift


@pytest.mark.parametrize("spoils", ["gradients", "loss"])
@pytest.mark.parametrize(
    ("action", "scaled", "fused", "length", "to_none"),
    [
        *(("skip", *mix, True) for mix in itertools.product([False, True], [False, True], [1, 3])),
        ("raise", False, False, 1, True),
        ("raise", True, True, 3, True),
        ("skip", False, False, 3, False),
    ],
)
def test_training_goes_on_as_if_the_bad_step_had_not_been(action, scaled, fused, length, to_none, spoils):
    windows = [[(*batch(), torch.zeros(())) for _ in range(length)] for _ in range(4)]
    windows[2][length // 2] = *batch(bad=spoils == "gradients"), torch.tensor(math.inf if spoils == "loss" else 0.0)
    original, on_fault, states = Shifted(), Recording(action), []
    guard = eager(on_fault)
    for chosen in (windows, windows[:2] + windows[3:]):
        model = copy.deepcopy(original)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        train(torch.compile(model, backend=guard), optimizer, chosen, scaler=scaler, to_none=to_none)
        states.append(snapshot(model, optimizer))
    assert_same(*states)
    assert states[0][0]["norm.num_batches_tracked"] == 3 * length and states[0][1][0]["step"] == 3
    assert [spoils in event.spoiled for event in on_fault.events] == [True]


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("guarded_again", [True, False])
def test_clearing_the_gradients_after_an_error_lets_the_next_step_through(to_none, guarded_again):
    model = Shifted()
    step, optimizer = torch.compile(model, backend=EAGER), torch.optim.Adam(model.parameters())
    event_of(step, *batch(), torch.tensor(math.inf))
    loss = (step if guarded_again else model)(*batch(), torch.zeros(()))
    optimizer.zero_grad(set_to_none=to_none)
    loss.backward()
    optimizer.step()
    assert optimizer.state[model.linear.weight]["step"] == 1 and model.norm.num_batches_tracked == 1


@pytest.mark.parametrize("to_none", [True, False])
def test_a_fault_that_leaves_gradients_of_zero_lasts_until_they_are_cleared(to_none):
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    step = torch.compile(lambda label: F.cross_entropy(model(x), torch.tensor([label])), backend=EAGER)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), snapshot(model)
    train(step, optimizer, [[(-100,), (0,), (0,)]], to_none=to_none)
    assert_same(snapshot(model), before)

    optimizer.zero_grad(set_to_none=to_none)
    assert event_of(step, -100).spoiled == ("loss",)
    train(step, optimizer, [[(0,)]], to_none=to_none)
    assert not torch.equal(model.weight, before[0]["weight"])


def test_a_step_whose_closure_runs_no_backward_is_skipped():
    model = Model()
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), snapshot(model)
    with pytest.warns(fxnan.NonFiniteWarning):
        torch.compile(model, backend=eager("skip"))(*batch(bad=True)).backward()
    optimizer.step(closure=lambda: None)
    assert_same(snapshot(model), before)


def test_a_fault_under_autograd_grad_spoils_no_later_step():
    model = Model()
    step, optimizer = torch.compile(model, backend=EAGER), torch.optim.Adam(model.parameters())
    with pytest.raises(fxnan.NonFiniteError):
        torch.autograd.grad(step(*batch(bad=True)), list(model.parameters()))
    train(step, optimizer, [[batch()]])
    assert optimizer.state[model.linear.weight]["step"] == 1


def test_warn_changes_nothing_and_the_optimizer_is_not_blamed():
    model = Model()
    step, optimizer = torch.compile(model, backend=eager("warn")), torch.optim.SGD(model.parameters(), lr=0.1)
    train(step, optimizer, [[batch()]])
    with pytest.warns(fxnan.NonFiniteWarning, match=r"warning\[zero-denominator\]") as caught:
        train(step, optimizer, [[batch(bad=True)]])
    assert [is_culprit(each.message.event) for each in caught] == [True]
    assert model.norm.num_batches_tracked == 2 and not is_finite(model)


def test_every_skipped_step_is_announced():
    model, bad = Model(), batch(bad=True)
    step, optimizer = torch.compile(model, backend=eager("skip")), torch.optim.SGD(model.parameters(), lr=0.1)
    train(step, optimizer, [[batch()]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        train(step, optimizer, [[bad]] * 3)
    assert ["the step is skipped" in str(each.message) for each in caught] == [True] * 3


def test_a_callable_decides_each_time():
    answers, model = iter(["skip", "raise", None]), Model()
    step = torch.compile(model, backend=eager(lambda event: next(answers)))
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), snapshot(model)
    step(*batch(bad=True)).backward()
    assert is_culprit(event_of(step, *batch(bad=True)))
    with pytest.raises(fxnan.InputError, match=r"on_fault must return .* not None") as caught:
        step(*batch(bad=True)).backward()
    assert is_culprit(caught.value.__cause__.event)
    optimizer.step()
    assert_same(snapshot(model), before)


@pytest.mark.parametrize("options", [{"on_fault": "ignore"}, {"on_fault": None}, {"max_skips": 0}, {"max_skips": 2.5}])
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(fxnan.InputError, match=f"{next(iter(options))} must be"):
        fxnan.Guard(**options)


@pytest.mark.parametrize("scaled", [False, True])
def test_only_a_run_of_skipped_steps_raises(scaled):
    model, scaler = Model(), torch.amp.GradScaler("cpu", enabled=scaled)
    step = torch.compile(model, backend=eager("skip", max_skips=3))
    optimizer = torch.optim.SGD(model.linear.parameters(), lr=0.1)  # nothing updates or clears the norm's weights

    def run(pattern):
        for bad in pattern:
            optimizer.zero_grad()
            for _ in range(2):
                scaler.scale(step(*batch(bad=bad))).backward()
            scaler.step(optimizer)
            scaler.update()

    run([True, True, True, False] * 3 + [True] * 3)
    assert model.norm.num_batches_tracked == 6
    with pytest.raises(fxnan.NonFiniteError, match="the 3 steps before this one were skipped too"):
        run([True])
    assert is_finite(model)


def test_a_spoiled_weight_cannot_be_skipped():
    model = Model()
    step, optimizer = torch.compile(model, backend=eager("skip")), torch.optim.SGD(model.parameters(), lr=0.1)
    train(step, optimizer, [[batch()]])
    model.linear.bias.data[0] = math.nan
    event = event_of(step, *batch())
    assert (event.kind, event.source) == ("non-finite-input", "linear.bias") and "weights" in event.spoiled


def test_skip_without_gradients_warns_and_gives_the_output():
    step = torch.compile(Model().eval(), backend=eager("skip"))
    with torch.no_grad(), pytest.warns(fxnan.NonFiniteWarning):
        assert step(*batch(bad=True)).isnan()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS])
def test_a_step_with_a_closure_is_skipped(kind):
    model = Model()
    step, optimizer = torch.compile(model, backend=eager("skip")), kind(model.parameters(), lr=0.1)

    def update(args):
        def closure():
            optimizer.zero_grad()
            loss = step(*args)
            loss.backward()
            return loss

        before = snapshot(model)
        optimizer.step(closure)
        return before

    before = update(batch(bad=True))
    assert_same(snapshot(model), before)
    assert not torch.equal(update(batch())[0]["linear.weight"], model.linear.weight) and is_finite(model)


def test_two_optimizers_of_one_backward_both_skip():
    class Rooted(Model):
        def __init__(self):
            super().__init__()
            self.size = nn.Parameter(torch.zeros(()))

        def forward(self, *args):
            return super().forward(*args) + self.size.sqrt()

    model = Rooted()
    optimizers = [torch.optim.Adam(model.linear.parameters()), torch.optim.Adam([model.size])]
    before = snapshot(model, *optimizers)
    torch.compile(model, backend=eager("skip"))(*batch()).backward()
    assert model.linear.weight.grad.isfinite().all()
    for optimizer in optimizers:
        optimizer.step()
    assert_same(snapshot(model, *optimizers), before)


@BOTH
def test_a_gan_skips_only_the_half_that_failed(backend):
    class Generator(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

        def forward(self, noise, size):
            return (self.net(noise) * size).square().sqrt()  # culprit

    on_fault = Recording("skip")
    guard = fxnan.Guard(compiler=backend.compiler, on_fault=on_fault)
    models = [Generator(), nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())]
    generate, judge = (torch.compile(model, backend=guard) for model in models)
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    for size in (1.0, 0.0, 1.0):
        fake, ones = generate(torch.randn(4, 2), torch.tensor(size)), torch.ones(4, 1)
        optimizers[1].zero_grad()
        F.binary_cross_entropy(judge(torch.randn(4, 2)), ones).backward()
        F.binary_cross_entropy(judge(fake.detach()), 0 * ones).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        F.binary_cross_entropy(judge(fake), ones).backward()
        optimizers[0].step()
    assert [is_culprit(event) for event in on_fault.events] == [True] and all(map(is_finite, models))
    assert [int(each.state_dict()["state"][0]["step"]) for each in optimizers] == [2, 3]
    assert models[0].net[1].num_batches_tracked == 2


def test_the_policy_is_that_of_the_model_in_which_the_fault_is():
    first, second = torch.compile(Model(), backend=eager("skip")), torch.compile(lambda x: 2 * x, backend=EAGER)
    with pytest.warns(fxnan.NonFiniteWarning):
        (first(*batch(bad=True)) + second(torch.ones((), requires_grad=True))).backward()


def test_a_fault_causes_no_recompile():
    model = Model()
    step, optimizer = torch.compile(model, backend=eager("skip")), torch.optim.Adam(model.parameters())
    train(step, optimizer, [[batch()]])
    with torch.compiler.set_stance("fail_on_recompile"):
        train(step, optimizer, [[batch(bad=True), batch()], [batch()]])
    assert optimizer.state[model.linear.weight]["step"] == 2


def test_a_nan_that_reaches_bce_can_be_skipped():
    def loss(x):
        return F.binary_cross_entropy(x.sqrt(), torch.ones(2))  # culprit

    on_fault = Recording("skip")
    torch.compile(loss, backend=eager(on_fault))(-torch.ones(2, requires_grad=True)).backward()
    assert [(is_culprit(event), event.kind) for event in on_fault.events] == [(True, "negative-root")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_inside_a_checkpoint(reentrant):
    model, on_fault = Model(), Recording("skip")
    step, optimizer = torch.compile(model, backend=eager(on_fault)), torch.optim.Adam(model.parameters())

    def checkpointed(x, weights):
        return checkpoint(step, x.requires_grad_(), weights, use_reentrant=reentrant)

    train(checkpointed, optimizer, [[batch()]])
    before = snapshot(model, optimizer)
    train(checkpointed, optimizer, [[batch(), batch(bad=True), batch()]])
    assert_same(snapshot(model, optimizer), before)
    assert [is_culprit(event) for event in on_fault.events] == [True]
    with torch.no_grad():
        checkpointed(*batch(bad=True))
    assert len(on_fault.events) == 2


def test_statistics_that_a_dropped_step_spoiled_are_put_back():
    model = Model()
    step, before, (x, weights) = torch.compile(model, backend=EAGER), snapshot(model), batch()
    step(x * math.nan, weights)  # the user sees the NaN, and does not call backward()
    event = event_of(step, x, weights)
    assert (event.source, event.spoiled) == ("x", ("buffers",))
    assert_same(snapshot(model), before)


def test_an_optimizer_that_makes_a_nan_is_named():
    model = nn.Embedding(3, 2).half()
    step, optimizer = torch.compile(model, backend=eager("skip")), torch.optim.Adam(model.parameters())
    step(torch.tensor([1])).sum().backward()
    with pytest.raises(
        fxnan.NonFiniteError, match=r"Adam.step\(\) wrote NaN .*exp_avg_sq=0.*eps is 0 in float16"
    ) as caught:
        optimizer.step()  # culprit
    event = caught.value.event
    assert is_culprit(event) and event.spoiled == ("weights",)
    assert (event.kind, event.phase, event.op, event.source) == ("non-finite-update", "update", "Adam", "weight")


@pytest.mark.parametrize("writer", ["optimizer", "user"])
def test_later_in_training_the_last_to_write_the_weight_is_named(writer):
    model = Model()
    step, optimizer = torch.compile(model, backend=EAGER), torch.optim.SGD(model.parameters(), lr=0.01)
    train(step, optimizer, [[batch()]] * 30)
    optimizer.param_groups[0]["weight_decay"] = math.nan if writer == "optimizer" else 0.0
    step(*batch()).backward()
    with pytest.raises(fxnan.NonFiniteError) as caught:
        optimizer.step()  # culprit
        assert writer == "user"
        model.linear.weight.data.fill_(math.nan)
        step(*batch()).backward()
    event = caught.value.event
    assert (event.source, "weights" in event.spoiled) == ("linear.weight", True)
    assert (is_culprit(event) and "SGD.step()" in event.cause) == (event.phase == "update") == (writer == "optimizer")


def test_a_gradient_that_is_spoiled_after_backward_is_kept_from_the_weights():
    model = nn.Linear(2, 2)
    torch.compile(model, backend=EAGER)(torch.zeros(2)).sum().backward()
    model.weight.grad /= model.weight.grad.norm()
    with pytest.raises(fxnan.NonFiniteError, match=r"between backward\(\) and the update"):
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert is_finite(model)


def test_a_compiled_optimizer_that_makes_a_nan_is_named():
    model = nn.Embedding(3, 2)
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(fxnan.NonFiniteError) as caught:
        torch.compile(optimizer.step, backend=EAGER)()
    assert caught.value.event.phase == "update" and is_finite(model)


def test_a_weight_that_holds_a_mask_and_an_unguarded_model_are_left_alone():
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    model.bias.data[0] = -math.inf
    torch.compile(lambda x: (x + model.bias).softmax(0)[1], backend=EAGER)(torch.ones(2)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    other(torch.full((2,), math.nan)).sum().backward()
    torch.optim.SGD(other.parameters(), lr=0.1).step()
    assert model.bias[0] == -math.inf and other.weight.isnan().all()


def test_a_model_is_freed_after_a_fault():
    model = Model()
    step, optimizer = torch.compile(model, backend=eager("skip")), torch.optim.Adam(model.parameters())
    train(step, optimizer, [[batch()], [batch(bad=True)]])
    alive = [weakref.ref(each) for each in (model, model.linear.weight, optimizer)]
    del model, step, optimizer
    torch.compiler.reset()
    gc.collect(), gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_a_guard_lists_what_it_guards_and_why():
    guard = eager()
    assert guard.checks() == []
    step = torch.compile(Model(), backend=guard)
    step(*batch()).backward()
    step(*batch(5)).backward()
    division = guard.checks()[0]
    assert is_culprit(division) and (division.subject, division.kind) == ("div", "zero-denominator")
    assert str(division).endswith("div (forward): the denominator is in (-inf, inf): it can be exactly 0")
    leaving = [(check.subject, check.phase) for check in guard.checks() if check.kind is None]
    assert leaving == [("the loss, and 2 buffers", "forward"), ("4 gradients", "backward")]
