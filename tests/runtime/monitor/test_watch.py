"""What `watch` names, and what it lets pass."""

import math
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal
from torch.utils.checkpoint import checkpoint

import fxnan
from tests.lines import is_culprit, source_at
from tests.runtime.common import Model, Recording, assert_same, batch, caught, snapshot


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


def test_a_fault_has_its_line_module_operands_and_samples():
    model = Model()
    with caught() as found:
        model(*batch(bad=True)).backward()
    event = found.event
    assert is_culprit(event) and (event.kind, event.phase, event.module) == ("zero-denominator", "forward", "pools.0")
    assert (event.samples, event.index, [each.value for each in event.operands]) == ((1,), (1,), [0, 0])
    assert event.spoiled == ("loss", "gradients") and "model(*batch(bad=True))" in event.stack[-3].source


def test_a_healthy_step_gives_the_same_numbers_and_random_state():
    states = []
    for context in (torch.enable_grad, fxnan.watch):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        with context():
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(5, 4)).mean().backward()
                optimizer.step()
        states.append([*snapshot(model, optimizer), torch.get_rng_state()])
    assert_same(*states)


def test_a_gradient_is_blamed_on_its_forward_line():
    x = leaf(0.0, 1.0)
    with caught() as found:
        root = x.sqrt()  # culprit
        (root * 2).sum().backward()
    assert is_culprit(found.event) and (found.event.kind, found.event.op) == ("infinite-gradient", "sqrt")


def test_masks_and_dropped_values_are_passed_over():
    x, keep = leaf(1.0, 2.0, 0.0), torch.tensor([True, True, False])

    def loss(count):
        weights = x.masked_fill(~keep, -math.inf).softmax(0)
        logs = torch.where(keep, x.detach().log(), 0)
        return (weights * logs).sum() / count  # culprit

    with fxnan.watch():
        loss(torch.tensor(2)).backward()
    with caught() as found:
        loss(torch.tensor(0)).backward()
    assert is_culprit(found.event)


def test_a_fault_that_depends_on_dropout_is_replayed_with_the_same_mask():
    x, generator = torch.ones(64, 3, requires_grad=True), torch.Generator().manual_seed(1)
    with caught() as found:
        kept = F.dropout(x, 0.3) * torch.rand(64, 3, generator=generator).gt(0.3)
        after = [torch.get_rng_state(), generator.get_state()]
        kept.sum(1).log().sum().backward()  # culprit
    assert is_culprit(found.event) and found.event.samples == tuple(kept.sum(1).eq(0).nonzero().flatten().tolist())
    assert_same([torch.get_rng_state(), generator.get_state()], after)


def test_an_input_that_the_step_overwrites_is_replayed_as_it_was_and_left_alone():
    x, weight = torch.tensor([3.0, 1.0]), leaf(1.0, 1.0)
    with caught() as found:
        x -= 1
        (weight / x).sum().backward()  # culprit
    assert is_culprit(found.event) and found.event.index == (1,) and x.tolist() == [2, 0]


@pytest.mark.parametrize(("spoiled", "name"), [("input", "weights"), ("weight", "linear.weight")])
def test_a_value_that_arrives_is_named(spoiled, name):
    model, (x, weights) = Model(), batch()
    (weights if spoiled == "input" else model.linear.weight.data)[2, 1] = math.nan
    with caught() as found:
        model(x, weights).backward()
    assert (found.event.kind, found.event.source, found.event.index) == ("non-finite-input", name, (2, 1))


def test_rows_of_a_batch_that_is_made_inside_the_block():
    data, model = torch.utils.data.TensorDataset(*batch(6, bad=True)), Model()
    with caught() as found:
        for args in torch.utils.data.DataLoader(data, sampler=[0, 2, 3, 4, 5, 1], batch_size=3):
            model(*args).backward()
    assert found.event.samples == (2,)


@pytest.mark.parametrize("reentrant", [True, False])
def test_inside_a_checkpoint(reentrant):
    linear = nn.Linear(2, 2, bias=False)

    def block(x):
        return linear(x).square().sqrt()  # culprit

    with caught() as found:
        checkpoint(block, torch.zeros(2, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert is_culprit(found.event) and found.event.phase == "backward"


def test_the_backward_of_a_custom_function():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (gradient - 1)  # culprit

    with caught() as found:
        Scale.apply(leaf(1.0)).sum().backward()
    assert is_culprit(found.event) and found.event.phase == "backward"


def test_a_gradient_penalty():
    x, weight = leaf(1.0), leaf(0.0)
    with caught() as found:
        (slope,) = torch.autograd.grad((x * weight).sum(), x, create_graph=True)
        slope.square().sum().sqrt().backward()  # culprit
    assert is_culprit(found.event)


def test_the_result_of_autograd_grad_and_of_torch_func():
    def root(x):
        return x.sqrt().sum()  # culprit

    for differentiate in (lambda x: torch.autograd.grad(root(x), x), torch.func.grad(root)):
        with caught() as found:
            gradient = differentiate(leaf(0.0))
        assert is_culprit(found.event) and gradient[0].isinf().all()


def test_a_second_loss_that_was_made_before_the_first_backward():
    first, second = leaf(1.0), leaf(0.0)
    optimizer = torch.optim.SGD([first], lr=0.1)
    with caught() as found:
        later = second.log().sum()  # culprit
        first.square().sum().backward()
        optimizer.step()
        later.backward()
    assert is_culprit(found.event) and found.event.replayed


def test_a_value_from_an_earlier_step_is_named_by_its_check():
    x = leaf(0.0)
    with caught() as found:
        carried = x.detach().log()  # culprit
        x.sum().backward()
        (x * carried).sum().backward()
    assert is_culprit(found.event) and (found.event.op, found.event.replayed) == ("log", False)


def test_a_value_that_an_earlier_step_masked_is_not_blamed():
    norm, x = nn.BatchNorm1d(1), torch.tensor([[math.nan], [1.0]])
    with caught() as found:
        norm(torch.tensor([[0.0], [1.0]]).log().clamp_min(-5)).sum().backward()
        norm(x).sum().backward()
    assert found.event.source == "x"


def test_a_backward_that_computes_nothing_is_checked():
    with caught() as found:
        (leaf(1.0) + torch.zeros(1).log()).backward()  # culprit
    assert is_culprit(found.event) and found.event.spoiled == ("loss",)


def test_only_backward_inside_the_block():
    loss = leaf(0.0).sqrt().sum()
    with caught() as found:
        loss.backward()  # culprit
    assert is_culprit(found.event) and found.event.phase == "backward"


def test_a_gradient_that_was_spoiled_before_the_block():
    x = leaf(1.0)
    x.grad = torch.tensor([math.nan])
    with caught() as found:
        x.sum().backward()
    assert "there before" in str(found.error) and found.event.diagnosis.cause == "unknown"
    assert found.event.spoiled == ("gradients",)


@pytest.mark.parametrize("is_guilty", [True, False])
def test_a_kernel_that_the_dispatcher_does_not_see(is_guilty):
    def fused(x):
        result = torch.empty_like(x)  # the kernel
        result.numpy()[:] = math.nan if is_guilty else 0
        return result

    x = leaf(1.0)
    with caught() as found:
        (x / fused(x.detach())).sum().backward()  # the division
    assert source_at(found.event).endswith("# the kernel\n" if is_guilty else "# the division\n")
    assert found.event.replayed != is_guilty


def test_sparse_and_complex_tensors():
    table, links = nn.Embedding(4, 2, sparse=True), torch.eye(2).to_sparse()

    def loss(scale):
        spectrum = torch.fft.fft(torch.sparse.mm(links, table(torch.tensor([0, 2])))).conj()
        return (spectrum.real * scale).square().sum().sqrt()  # culprit

    with fxnan.watch():
        loss(1).backward()
    with caught() as found:
        loss(0).backward()
    assert is_culprit(found.event)


REFUSALS = {
    "bce-domain": lambda x: F.binary_cross_entropy(x + 2, torch.ones(1)),  # culprit
    "failed-check": lambda x: Normal(x, x, validate_args=True).log_prob(x),  # culprit
    "singular-matrix": lambda x: torch.linalg.cholesky(x[None]),  # culprit
    "log-domain": lambda x: torch.multinomial((x - 1).log(), 1),  # culprit
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_an_error_of_pytorchs_own_checks_is_explained(kind):
    with caught() as found:
        REFUSALS[kind](leaf(0.0))
    assert is_culprit(found.event) and found.event.kind == kind and found.error.__context__ is not None


def test_an_error_that_the_user_has_caught_is_not_blamed():
    x = leaf(0.0)
    with caught() as found:
        with pytest.raises(RuntimeError):
            torch.linalg.cholesky(x[None])
        x.log().sum().backward()  # culprit
    assert is_culprit(found.event)


def test_the_users_own_check_for_nan_keeps_its_error_and_gets_the_line():
    with pytest.raises(ValueError, match="# culprit"), fxnan.watch():
        loss = Model()(*batch(bad=True))
        if not loss.isfinite():
            raise ValueError(f"the loss is {loss.item()}")


def test_a_fault_after_an_lstm_is_replayed():
    with caught() as found:
        states, _ = nn.LSTM(3, 4, batch_first=True)(torch.randn(2, 5, 3))
        (states * torch.tensor([1.0, 0.0])[:, None, None]).abs().log().sum().backward()  # culprit
    assert is_culprit(found.event) and found.event.samples == (1,)


def test_any_other_error_passes_through_and_leaves_no_hook_or_mode():
    with pytest.raises(KeyError), fxnan.watch():
        raise KeyError
    Model()(*batch(bad=True)).backward()
    assert not nn.modules.module._global_forward_pre_hooks and not torch._C._len_torch_dispatch_stack()


def test_as_a_decorator_used_twice_and_nested():
    on_fault = Recording("warn")

    @fxnan.watch(on_fault=on_fault)
    def step():
        Model()(*batch(bad=True)).backward()

    with pytest.warns(fxnan.NonFiniteWarning), fxnan.watch():
        step(), step()
    assert [is_culprit(event) for event in on_fault.events] == [True, True]


def test_analysis_inside_the_block_is_not_watched():
    with fxnan.watch():
        report = fxnan.analyze(Model(), batch(bad=True))
    assert not report.ok


def test_another_thread_is_not_watched():
    losses = []
    thread = threading.Thread(target=lambda: losses.append(Model()(*batch(bad=True))) or losses[0].backward())
    with fxnan.watch(), warnings.catch_warnings(action="error"):
        thread.start(), thread.join()
    assert losses[0].isnan()


def test_a_compiled_function_runs_uncompiled_inside_and_compiled_afterwards():
    graphs = []
    step = torch.compile(Model(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    with caught() as found:
        step(*batch(bad=True)).backward()
    assert is_culprit(found.event) and found.event.module == "pools.0" and not graphs
    step(*batch())
    assert graphs


@pytest.mark.parametrize("options", [{"on_fault": "ignore"}, {"max_skips": 0}, {"capture_dir": 3}], ids=str)
def test_a_bad_option_is_named(options):
    with pytest.raises(fxnan.InputError, match=next(iter(options))):
        fxnan.watch(**options)


def test_a_weight_that_the_forward_pass_initialises_is_blamed_on_the_line_that_computes_it():
    class Calibrated(nn.Linear):
        is_ready = False

        def forward(self, x):
            if not self.is_ready:
                self.weight.data.copy_(1 / x.std(0))  # culprit
                self.is_ready = True
            return super().forward(x)

    with caught() as found:
        Calibrated(2, 1)(torch.ones(3, 2)).sum().backward()
    assert is_culprit(found.event)


@pytest.mark.parametrize("healthy_steps", [0, 2])
def test_a_gradient_that_does_not_fail_again_is_named_by_its_check(healthy_steps):
    def loss(x):
        root = (x * scales.pop(0)).sqrt()  # culprit
        return root.sum()

    class Root(nn.Module):
        forward = staticmethod(loss)

    x, scales = leaf(1.0), [1.0] * healthy_steps + [0.0] + [1.0] * 9
    with caught() as found:
        for _ in range(healthy_steps + 1):
            Root()(x).backward()
    assert is_culprit(found.event) and (found.event.phase, found.event.replayed) == ("backward", False)
