"""The `fxnan.run` block: its policies, its memory, its own failures, and the other entry points' diagnoses."""

import contextlib
import gc
import tracemalloc
import warnings
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxnan
from fxnan.runtime.diagnosis import experiments
from fxnan.runtime.history.vitals import Vitals
from tests.lines import is_culprit
from tests.runtime.common import Recording, assert_same, eager, snapshot
from tests.runtime.diagnosis.failing import fit, mlp, shuffled, table

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning", "ignore::fxnan.GrowthWarning")
ENTRIES = ["run", "watch", "guard", "guard in run", "watch in run"]


@contextlib.contextmanager
def under(entry, model, **options):
    outer = fxnan.run(**{} if " in " in entry else options) if "run" in entry else contextlib.nullcontext()
    with outer, fxnan.watch(**options) if "watch" in entry else contextlib.nullcontext():
        yield torch.compile(model, backend=eager(**options)) if "guard" in entry else model


def event_under(entry, model, train):
    with pytest.raises(fxnan.NonFiniteError) as caught, under(entry, model) as step:
        train(step)
    return caught.value.event


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_entry_point_names_the_sample(entry):
    x, y = table()
    y[41] = 1e30
    diagnosis = event_under(entry, mlp(6, 8, 1), lambda step: fit(step, shuffled(x, y))).diagnosis
    assert (diagnosis.cause, diagnosis.dataset_indices, diagnosis.field) == ("data", (41,), "y")


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_entry_point_tells_of_gradients_that_are_never_zeroed(entry):
    model, (x, y) = mlp(6, 32, 32, 1), table()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def train(step):
        for _ in range(300):
            F.mse_loss(step(x), y).backward()
            optimizer.step()

    event = event_under(entry, model, train)
    assert event.diagnosis.cause == "divergence" and "zero_grad" in event.fix


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_entry_point_names_the_line_of_an_uncompiled_loss_and_its_dtype(entry):
    def train(step):
        for x, y in shuffled(*table()):
            with torch.autocast("cpu", torch.float16):
                out = step(x)
                loss = ((out + 20) * 9000).sum()  # culprit
            loss = loss + F.mse_loss(out.float(), y)
            loss.backward()

    event = event_under(entry, mlp(6, 8, 1), train)
    assert is_culprit(event) and event.diagnosis.cause == "precision"


def test_the_guard_draws_no_batch_twice():
    step, batches = torch.compile(nn.Linear(2, 1), backend=eager()), iter([torch.ones(2)] * 3)
    with pytest.raises(fxnan.NonFiniteError) as caught:
        (step(next(batches)) + torch.inf).backward()  # culprit
    assert len(list(batches)) == 2 and is_culprit(caught.value.event) and caught.value.event.replayed


def test_a_skipped_batch_leaves_the_run_as_if_it_had_not_been_there():
    def trained(batches):
        torch.manual_seed(1)
        model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1))
        optimizer = torch.optim.Adam(model.parameters())
        with fxnan.run(on_fault="skip") as run:
            fit(model, batches, optimizer)
        return snapshot(model, optimizer), [each.step for each in run.faults]

    batches = [table(8) for _ in range(5)]
    batches[2][0][3, 3] = torch.inf
    (state, steps), (expected, _) = trained(batches), trained(batches[:2] + batches[3:])
    assert_same(state, expected)
    assert steps == [2]


@pytest.mark.parametrize("action", ["skip", "warn"])
def test_an_evaluation_in_training_mode_has_its_statistics_put_back(action):
    model, (x, _) = nn.BatchNorm1d(6), table()
    x[15, 0] = torch.inf
    with fxnan.run(on_fault=(seen := Recording(action))), torch.no_grad():
        for (batch,) in DataLoader(TensorDataset(x[:20]), 10):
            model(batch)
    assert model.running_mean.isfinite().all() == (action == "skip")
    assert "`running_mean`" in seen.events[0].diagnosis.evidence[-1] and "model.eval()" in seen.events[0].fix


def test_an_error_in_the_users_policy_is_theirs():
    with pytest.raises(ZeroDivisionError), fxnan.run(on_fault=lambda event: 1 / 0):
        nn.Linear(1, 1)(torch.tensor([torch.nan])).backward()


@pytest.mark.parametrize("method", ["before_backward", "take_measures", "measure"])
def test_after_a_failure_of_its_own_it_warns_once_and_the_run_goes_on(method):
    def trained(context):
        torch.manual_seed(0)
        with context:
            fit(model := mlp(6, 8, 1), shuffled(*table()))
        return snapshot(model)

    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        patch.object(Vitals, method, side_effect=KeyError),
    ):
        state = trained(fxnan.run())
    assert [each.category for each in caught] == [fxnan.GuardWarning]
    assert_same(state, trained(contextlib.nullcontext()))


def test_a_failed_experiment_does_not_hide_the_fault():
    x, y = table()
    x[3, 3] = torch.nan
    with patch.object(experiments, "fails_without", side_effect=KeyError), pytest.warns(fxnan.GuardWarning):
        event = event_under("run", mlp(6, 1), lambda step: fit(step, shuffled(x, y)))
    assert (event.kind, event.diagnosis.cause) == ("non-finite-input", "unknown")


@pytest.mark.parametrize("loop", ["training", "inference", "inference with gradients", "data alone"])
def test_old_batches_are_let_go(loop):
    model, alive = nn.Linear(2**10, 1).train(loop == "training"), weakref.WeakSet()
    with fxnan.run(), torch.set_grad_enabled(loop != "inference"):
        for _ in range(40):
            alive.add(x := torch.from_numpy(torch.ones(2**10, 2**10).numpy()))
            result = (x * 2 if loop == "data alone" else model(x)).sum()
            if loop == "training":
                result.backward()
        assert len(alive) <= (20 if loop == "inference with gradients" else 3)


def test_a_look_at_the_users_variables_keeps_none_alive_and_changes_no_dict_of_theirs():
    def train(model):
        results = []
        for _ in range(8):
            (out := model(torch.ones(2))).backward()
            results.append(weakref.ref(out))
        return results[0]() is None

    with fxnan.run():
        own = locals()
        assert train(nn.Linear(2, 1)) and "train" in own


def test_memory_does_not_grow_with_the_steps():
    model, batch, sizes = nn.Linear(6, 1), [table(4)], []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with fxnan.run():
        tracemalloc.start()
        for _ in range(3):
            fit(model, batch, optimizer, epochs=1024)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[2] - sizes[0] < 100 * 1024  # a leak of 50 bytes a step would show
