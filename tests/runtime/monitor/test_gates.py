"""However state comes to be spoiled, it is reported at its first bad step, and no checkpoint is lost to it."""

import contextlib
import copy
import math
import os
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import fxnan
from fxnan.runtime.monitor import hooks
from tests.lines import is_culprit
from tests.runtime.common import caught, eager, is_finite

LATE = pytest.mark.parametrize("bad", [1, 43])  # the later step is one of those that are only jotted down


def data(bad=None, steps=48):
    x = torch.randn(steps * 4, 3)
    if bad is not None:
        x[bad * 4 + 1, 2] = math.nan
    return DataLoader(TensorDataset(x, torch.randn(steps * 4, 1)), 4)


def fit(model, batches, optimizer=None, after=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        after(step)


@contextlib.contextmanager
def door(name, model):
    with contextlib.nullcontext() if name == "guard" else getattr(fxnan, name)():
        yield torch.compile(model, backend=eager()) if name == "guard" else model


def opened(model, path):
    with open(path, "wb") as file:
        torch.save(model.state_dict(), file)


def pickled(model, path):
    with path.open("wb") as file:
        pickle.dump(model.state_dict(), file)


def atomic(model, path):
    torch.save({"model": {name: value.clone() for name, value in model.state_dict().items()}}, f"{path}.tmp")
    os.replace(f"{path}.tmp", path)


def rotated(model, path):
    path.unlink(missing_ok=True)
    torch.save(model, path)


SAVES = {
    "torch": lambda model, path: torch.save(model.state_dict(), path),
    "safetensors": lambda model, path: save_file(model.state_dict(), path),
    "dcp": lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path, no_dist=True),
    **{save.__name__: save for save in (opened, pickled, atomic, rotated)},
}


def contents(path):
    return [file.read_bytes() for file in sorted(path.iterdir())] if path.is_dir() else path.read_bytes()


@pytest.mark.filterwarnings("ignore:.*torch.distributed is", "ignore:Detected an existing")
@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", ["run", "watch", "guard"])
def test_the_last_good_checkpoint_stays_even_if_the_script_saves_again_as_it_fails(name, save, tmp_path):
    model, path = nn.Linear(3, 1), tmp_path / "last.pt"
    with pytest.raises(fxnan.NonFiniteError), door(name, model) as step:
        fit(step, data(steps=2))
        SAVES[save](model, path)
        good = contents(path)
        model.weight.data /= 0
        try:
            SAVES[save](model, path)
        finally:
            SAVES[save](model, path)
    assert contents(path) == good


def test_a_spoiled_average_in_a_dict_is_not_saved_but_a_mask_and_an_infinite_best_are(tmp_path):
    model = nn.Linear(3, 1)
    model.register_buffer("mask", torch.full((1, 3), -math.inf))
    with caught(fxnan.run) as found:
        fit(model, data(steps=2))
        torch.save({"model": model.state_dict(), "best": torch.tensor(math.inf)}, tmp_path / "good.pt")
        del model.mask
        average = {name: value * math.nan for name, value in model.state_dict().items()}
        torch.save({"ema": average}, tmp_path / "bad.pt")  # culprit
    assert is_culprit(found.event) and [path.name for path in tmp_path.iterdir()] == ["good.pt"]


def test_a_script_may_dump_the_batch_and_the_model_that_it_has_found_spoiled(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    (tmp_path / "batch.pt").write_text("an older dump")
    with caught(fxnan.run) as found:
        for x, y in data(1):
            if not F.mse_loss(model(x), y).isfinite():
                torch.save(x, tmp_path / "batch.pt")
                torch.save(model.state_dict(), tmp_path / "debug.pt")
    assert "buffers" in found.event.spoiled and is_finite(model)
    assert torch.load(tmp_path / "batch.pt").isnan().any()
    assert torch.load(tmp_path / "debug.pt")["0.running_mean"].isnan().any()


@LATE
def test_a_gradient_that_is_spoiled_by_hand_never_reaches_a_weight(bad):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(fxnan.NonFiniteError), fxnan.run() as run:
        for step, (x, y) in enumerate(data()):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            if step == bad:
                model.bias.grad = model.bias.grad / 0  # culprit
            optimizer.step()
    assert is_culprit(run.faults[0]) and run.faults[0].step == bad and is_finite(model)


def by_autograd_grad(model, x, y):
    gradients = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
    with torch.no_grad():
        torch._foreach_sub_(list(model.parameters()), gradients, alpha=0.01)


def by_torch_func(model, x, y):
    def loss(weights, x, y):
        return F.mse_loss(torch.func.functional_call(model, weights, x), y)

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    for name, gradient in torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y).items():
        weights[name] -= 0.01 * gradient.mean(0)


def by_reentrant_checkpoint(model, x, y):
    F.mse_loss(checkpoint(model, x.requires_grad_(), use_reentrant=True), y).backward()


@pytest.mark.parametrize("step", [by_autograd_grad, by_torch_func, by_reentrant_checkpoint])
def test_each_route_to_the_gradients_names_the_sample_before_a_weight_is_spoiled(step):
    model = nn.Linear(3, 1)
    with caught(fxnan.run) as found:
        for x, y in data(5):
            step(model, x, y)
    assert found.event.diagnosis.dataset_indices == (21,) and is_finite(model)


@pytest.mark.parametrize("bad", [1, 43, 47])
def test_a_write_by_hand_is_named_although_its_model_is_gone_by_the_end(bad):
    def main():
        def project(step):
            if step == bad:
                model.weight.data /= 0 * model.weight.data.norm()  # culprit

        fit(model := nn.Linear(3, 1), data(), after=project)

    with pytest.raises(fxnan.NonFiniteError), fxnan.run() as run:
        main()
    assert is_culprit(run.faults[0]) and run.faults[0].step == bad


def test_a_write_that_nobody_sees_is_not_put_down_to_a_plain_update():
    model = nn.Linear(3, 1)
    values, batches = model.bias.detach().numpy(), [(torch.ones(4, 3), torch.ones(4, 1))] * 44
    with caught(fxnan.run) as found:
        fit(
            model, batches, torch.optim.SGD(model.parameters(), 1e-4), lambda step: step == 43 and values.fill(math.nan)
        )
    assert found.event.diagnosis.cause == "unknown" and "`bias` holds" in found.event.cause


def test_a_write_that_the_next_line_mends_and_a_mask_in_a_weight_are_no_faults():
    model = nn.Linear(3, 1)
    model.transitions = nn.Parameter(torch.zeros(2))

    def mend(step):
        model.weight.data.div_(step % 2).nan_to_num_(0, 0, 0)
        model.transitions.data[0] = -math.inf

    with fxnan.run() as run:
        fit(model, data(), after=mend)
    assert not run.faults


def test_a_spoiled_average_that_takes_the_place_of_the_old_one():
    model = nn.Linear(3, 1)
    kept = copy.deepcopy(model.state_dict())

    def average(step):
        for name, value in model.state_dict().items():
            kept[name] = kept[name] + (value - kept[name]) / torch.tensor(40 - step)  # culprit

    with pytest.raises(fxnan.NonFiniteError), fxnan.run() as run:
        fit(model, data(), after=average)
    assert is_culprit(run.faults[0]) and run.faults[0].step == 40


@pytest.mark.parametrize("setting", ["lr", "momentum", "weight_decay"])
@pytest.mark.parametrize("last", [46, 47, 48])
def test_a_setting_that_spoils_the_last_update_of_a_model_that_is_then_gone(setting, last):
    def main():
        model, batches = nn.Linear(3, 1), [(torch.ones(4, 3), torch.ones(4, 1))] * (last + 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
        spoil = partial(optimizer.param_groups[0].update, {setting: math.nan})
        fit(model, batches, optimizer, lambda step: step == last - 1 and spoil())

    with pytest.raises(fxnan.NonFiniteError), fxnan.run() as run:
        main()
    assert (run.faults[0].op, run.faults[0].step) == ("SGD", last)


def test_what_a_models_own_threads_spoil_is_not_put_down_to_its_weights():
    class Parallel(nn.Linear):
        def forward(self, x):
            with ThreadPoolExecutor(2) as pool:
                return torch.cat(list(pool.map(lambda part: nn.Linear.forward(self, part.log()), x.chunk(2))))

    with caught(fxnan.run) as found:
        fit(Parallel(3, 1), data())
    assert found.event.diagnosis.cause == "unknown"


@pytest.mark.parametrize("is_a_module", [True, False])
def test_a_spoiled_average_of_the_weights(is_a_module):
    model = nn.Linear(3, 1)
    kept = copy.deepcopy(model).weight if is_a_module else model.weight.detach().clone()

    def average(step):
        kept.data.lerp_(model.weight.data, 0.1 if step < 40 else math.nan)  # culprit

    with pytest.raises(fxnan.NonFiniteError), fxnan.run() as run:
        fit(model, data(), after=average)
    assert is_culprit(run.faults[0]) and run.faults[0].step == 40


@LATE
@pytest.mark.parametrize("name", ["run", "watch"])
def test_an_infinite_moment_of_adam(name, bad):
    model, batches = nn.Linear(3, 1), data()
    batches.dataset.tensors[0][bad * 4, 0] = 1e13
    steps = []
    with caught(getattr(fxnan, name)) as found:
        fit(model, batches, torch.optim.Adam(model.parameters()), steps.append)
    assert found.event.spoiled == ("optimizer",) and "exp_avg_sq" in found.event.cause and len(steps) == bad
    assert name == "watch" or found.event.diagnosis.dataset_indices == (bad * 4,)


@LATE
@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("is_bad", [torch.isnan, lambda loss: math.isnan(loss.item())])
def test_a_batch_that_the_script_passes_over_is_told_of_and_is_no_fault(is_bad, has_loader, bad):
    model, batches = nn.Linear(3, 1), data(bad) if has_loader else list(data(bad))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.warns(fxnan.GuardWarning, match=r"diagnosis\[data\]"), fxnan.run() as run:
        for x, y in batches:
            loss = F.mse_loss(model(x), y)
            if is_bad(loss):
                continue
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert not run.faults and len(run.notices) == 1 and f"step {bad}" in run.notices[0]


@pytest.mark.parametrize("evaluates", [True, False])
def test_a_validation_without_no_grad(evaluates):
    model, batches = nn.Linear(3, 1), data()
    batches.dataset.tensors[1][9] = math.nan
    with caught(fxnan.run) as found:
        fit(model, data())
        model.train(not evaluates)
        sum(F.mse_loss(model(x), y).item() for x, y in batches)
    assert found.event.diagnosis.dataset_indices == (9,)


@pytest.mark.parametrize("add", [torch.Tensor.add_, torch.add])
def test_a_validation_loss_that_goes_straight_into_a_total(add):
    model, total, batches = nn.Linear(3, 1).eval(), torch.zeros(()), data()
    batches.dataset.tensors[1][9] = math.nan
    with caught(fxnan.run) as found, torch.no_grad():
        for x, y in batches:
            total = add(total, F.mse_loss(model(x), y))
    assert found.event.diagnosis.dataset_indices == (9,)


def test_an_infinite_slope_under_a_scaler_is_named_at_once():
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu")
    with caught(fxnan.run) as found:
        scaler.scale((0 * model(torch.randn(4, 3))).square().mean().sqrt()).backward()  # culprit
    assert is_culprit(found.event) and scaler.get_scale() == 2**16


def test_an_overflow_under_a_scale_made_by_hand_is_a_fault_once_it_is_used():
    model = nn.Linear(3, 1).half()
    with caught(fxnan.run) as found:
        (model(torch.ones(4, 3).half()).float().sum() * 2.0**20).backward()
        is_left_to_the_script = True
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert is_left_to_the_script and found.event.kind == "overflow" and is_finite(model)


def test_training_in_other_threads():
    model, other = nn.Linear(3, 1), nn.Linear(3, 1)
    with fxnan.run(on_fault="skip") as run, pytest.warns(fxnan.NonFiniteWarning):
        (thread := threading.Thread(target=fit, args=(model, data(3)))).start()
        thread.join()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fit, other, data(5)).result()
    assert [event.diagnosis.dataset_indices for event in run.faults] == [(13,), (21,)]
    assert is_finite(model) and is_finite(other)


def test_the_line_inside_data_parallel_is_named(monkeypatch):
    """Two threads on the CPU stand in for two GPUs."""

    class Part(nn.Linear):
        def forward(self, x):
            return super().forward(x.log())  # culprit

    class OnTheCpu(nn.DataParallel):
        def forward(self, x):
            return torch.cat(self.parallel_apply([self.module] * 2, [(part,) for part in x.chunk(2)], [{}, {}]))

    def in_threads(replicas, inputs, *_):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda replica, args: replica(*args), replicas, inputs))

    monkeypatch.setattr(sys.modules[nn.DataParallel.__module__], "parallel_apply", in_threads)
    model = OnTheCpu(Part(3, 1))
    model.device_ids = [None, None]
    with caught(fxnan.run) as found:
        fit(model, data())
    assert is_culprit(found.event)


def test_a_thread_that_outlives_the_block_is_left_alone():
    model, may_go_on, x = nn.Linear(3, 1), threading.Event(), torch.full((3,), math.nan)
    with fxnan.run() as run:
        (thread := threading.Thread(target=lambda: may_go_on.wait() and model(x).sum().backward())).start()
    may_go_on.set()
    thread.join()
    assert not run.faults and model.weight.grad.isnan().all()


def test_the_guard_checks_a_function_in_which_dynamo_finds_no_graph():
    model = nn.Linear(3, 1)
    inner = torch.compiler.disable(lambda x, y: F.mse_loss(model(x), y))
    step = torch.compile(lambda x, y: inner(x, y), backend=eager())
    with pytest.raises(fxnan.NonFiniteError):
        step(*next(iter(data(0)))).backward()


@pytest.mark.parametrize(("category", "count"), [(Warning, 1), (UserWarning, 1), (fxnan.NonFiniteWarning, 0)])
def test_only_a_filter_that_names_the_warning_hides_a_fault(category, count):
    with (
        warnings.catch_warnings(record=True, action="ignore", category=category) as shown,
        fxnan.watch(on_fault="skip"),
    ):
        fit(nn.Linear(3, 1), data(1, steps=3))
    assert len(shown) == count


def test_a_newer_torch_gets_one_notice(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.1.0")
    with pytest.warns(fxnan.GuardWarning, match=f"tested up to torch {hooks.LAST_TESTED}") as shown, fxnan.run() as run:
        fit(nn.Linear(3, 1), data(steps=1))
        fxnan.watch()(fit)(nn.Linear(3, 1), data(steps=1))
    assert len(shown) == len(run.notices) == 1


def test_the_replays_of_a_cuda_graph_get_one_notice(monkeypatch):
    replays = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph))
    monkeypatch.setattr(hooks, "_wrappers", type(hooks._wrappers)(hooks._wrappers._context.__wrapped__))
    with pytest.warns(fxnan.GuardWarning, match="replay of a CUDA graph"), fxnan.run() as run:
        for _ in range(3):
            torch.cuda.CUDAGraph.replay(None)
    assert len(run.notices) == 1 and len(replays) == 3


def test_the_gate_lets_a_capture_of_spoiled_weights_through(tmp_path):
    model = nn.Linear(3, 1)
    with caught(fxnan.run, capture_dir=tmp_path), torch.no_grad():
        with torch.enable_grad():
            fit(model, data(steps=2))
        model.bias.detach().numpy().fill(math.nan)
        model(torch.ones(3))
    assert len(list(tmp_path.iterdir())) == 1 and fxnan.load_capture(tmp_path).state["bias"].isnan()
