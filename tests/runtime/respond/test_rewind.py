"""`on_fault="rewind"` puts a healthy snapshot back in place, and imposes what a trial has shown to work."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fxnan
from tests.runtime.common import caught
from tests.runtime.diagnosis import ruins
from tests.runtime.diagnosis.ruins import END, TURN, loss_of, net, setting, task, train

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.GrowthWarning", "ignore::fxnan.NonFiniteWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ruins.RUINED)
def test_a_ruined_run_is_rescued_with_the_mildest_remedy(name, tmp_path):
    run, cause, _, imposes = ruins.RUINED[name]
    with fxnan.run(on_fault="rewind", output=tmp_path / "run.json") as followed:
        model = run()
    (rewind,) = json.loads((tmp_path / "run.json").read_text())["rewinds"]
    assert loss_of(model) < 0.4 and rewind["cause"] == cause and rewind["to_step"] <= TURN < rewind["step"]
    assert imposes in rewind["remedy"] and bool(imposes) == bool(rewind["remedy"])
    assert f"the lasting fix: {rewind['fix']}" in followed._summary() and "rewind, step" in followed._repr_html_()


def blow(step, x, y):
    return (x * 1e12, y) if TURN <= step < TURN + 2 else None


def test_all_state_goes_back_in_place_and_the_schedule_goes_on():
    model = net()[0]
    model.register_buffer("seen", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, args: (module.seen.add_(args[0].abs().mean()), args[0])[1])
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), torch.amp.GradScaler("cpu")
    schedule, places = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999), set()
    average, rebound = (
        AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
        [w.detach().clone() for w in model.parameters()],
    )
    with fxnan.run(on_fault="rewind") as run:
        for step in range(END):
            x, y = task()
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x * (1e3 if TURN <= step < TURN + 3 else 1)), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            average.update_parameters(model)
            rebound = [
                0.9 * old + 0.1 * weight.detach() for old, weight in zip(rebound, model.parameters(), strict=True)
            ]
            state = [*model.parameters(), *(moments["momentum_buffer"] for moments in optimizer.state.values())]
            places.add(tuple(tensor.data_ptr() for tensor in state))
    assert len(run.rewinds) == len(places) == 1
    assert loss_of(model) < 0.4 and loss_of(average.module) < 0.4 and max(old.abs().max() for old in rebound) < 10
    assert model.seen < 1000 and schedule.last_epoch == END


def test_a_cap_is_hidden_from_the_script_and_lifted_once_it_is_needless():
    def spike(step, x, y):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.param_groups[0]["lr"] = 3.0 if TURN <= step < END else 0.02

    (model, optimizer), rates = net(), []
    with fxnan.run(on_fault="rewind") as run:
        train(model, optimizer, spike, steps=2 * END + 64)
    (rewind,) = run.rewinds
    assert rewind.remedy and set(rates) == {0.02, 3.0} and rewind.lifted_at > END and loss_of(model) < 0.4


def test_a_fault_that_a_skip_mends_is_skipped():
    with fxnan.run(on_fault="rewind") as run:
        train(*net(), lambda step, x, y: (x * math.nan, y) if step == 40 else None, steps=50)
    assert len(run.faults) == 1 and not run.rewinds and "skipped 1" in run._summary()


def test_the_rest_of_a_bad_shard_is_passed_over():
    model, optimizer = net()
    with fxnan.run(on_fault="rewind") as run:
        train(model, optimizer, lambda step, x, y: (x * 1e22, y) if 60 <= step < 75 else None, steps=90)
    (rewind,) = run.rewinds
    assert rewind.cause == "data" and rewind.step + rewind.passed_over == 74 and loss_of(model) < 0.4


def test_a_batch_with_an_absurdly_low_loss_is_no_healthy_one():
    model, optimizer = net()
    with fxnan.run(on_fault="rewind") as run:
        for step in range(60):
            x, y = task()
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) * torch.tensor(-1e25 if step == 50 else 1)).backward()
            optimizer.step()
    assert [rewind.cause for rewind in run.rewinds] == ["data"] and loss_of(model) < 0.4


def test_a_spoiled_hidden_state_is_not_carried_past_a_rewind():
    cell, head, state = nn.RNN(1, 8, nonlinearity="relu"), nn.Linear(8, 1), torch.zeros(1, 8, 8)
    optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], 0.03, momentum=0.9)
    with fxnan.run(on_fault="rewind") as run:
        for step in range(80):
            setting(optimizer, at=50, lr=3.0)(step, None, None)
            outputs, state = cell(x := torch.randn(6, 8, 1), state.detach())
            optimizer.zero_grad()
            (loss := F.mse_loss(head(outputs), x)).backward()
            optimizer.step()
    assert len(run.rewinds) == 1 and loss < 0.1


def test_a_spoiled_update_is_rewound():
    model, optimizer = net(torch.optim.SGD, 0.3)
    with fxnan.run(on_fault="rewind") as run:
        train(model, optimizer, setting(optimizer, lr=math.nan), steps=TURN + 8)
    assert [rewind.remedy for rewind in run.rewinds] == ["a learning rate of 0 or more"] and loss_of(model) < 0.4


def test_it_gives_up_when_the_rewinds_are_spent():
    def flip(step, x, y):
        if step % 40 == 39:
            model[0].weight.detach().numpy()[1, 1] = math.nan

    model, optimizer = net()
    with caught(fxnan.run, on_fault="rewind", max_rewinds=2) as found:
        train(model, optimizer, flip)
    assert found.event.step == 119 and "rewound 2 times already (max_rewinds=2)" in str(found.error)


def test_it_gives_up_on_a_ruin_for_which_no_remedy_works():
    class Drifting(torch.optim.Adam):
        def step(self):
            super().step()
            self.param_groups[0]["params"][-1].data[0] += self.param_groups[0]["drift"]

    model, optimizer = net(Drifting)
    optimizer.param_groups[0]["drift"] = 0
    with caught(fxnan.run, on_fault="rewind") as found:
        train(model, optimizer, setting(optimizer, drift=9))
    assert str(found.error).startswith("error[ruin]") and "no remedy that fxnan can impose" in str(found.error)


def test_too_little_memory_is_refused_at_the_first_step_unless_there_is_a_folder(tmp_path):
    steps = []
    with pytest.raises(fxnan.InputError, match="snapshot_dir"), fxnan.run(on_fault="rewind", max_snapshot_bytes=0):
        train(*net(), lambda step, x, y: steps.append(step))
    with fxnan.run(on_fault="rewind", max_snapshot_bytes=0, snapshot_dir=tmp_path / "new") as run:
        model = ruins.a_weight_that_turns_to_nan()
    assert steps == [0] and len(run.rewinds) == 1 and loss_of(model) < 0.4 and not list((tmp_path / "new").iterdir())


def test_a_guard_refuses_it():
    with pytest.raises(fxnan.InputError, match="cannot rewind"):
        fxnan.Guard(on_fault="rewind")


def test_watch_around_each_step_rewinds():
    (model, optimizer), watch = net(), fxnan.watch(on_fault="rewind")
    with pytest.warns(fxnan.GrowthWarning, match="rewound from step"):
        for step in range(END):
            x, y = task()
            setting(optimizer, lr=3.0)(step, x, y)
            optimizer.zero_grad()
            with watch:
                F.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert loss_of(model) < 0.4


def test_a_compiled_model_is_rewound_without_a_recompile():
    (model, optimizer), counter = net(), CompileCounterWithBackend("aot_eager")
    with fxnan.run(on_fault="rewind") as run:
        compiled = torch.compile(lambda x: model(x), backend=counter)
        train(model, optimizer, setting(optimizer, lr=3.0), call=compiled)
    assert len(run.rewinds) == 1 and counter.frame_count == 1 and loss_of(model) < 0.4


def test_under_raise_the_last_healthy_state_is_kept_as_plain_state_dicts(tmp_path):
    model, optimizer = net(torch.optim.SGD, 0.1, momentum=0.9)
    with caught(fxnan.run, capture_dir=tmp_path) as found:
        train(model, optimizer, blow)
    kept = torch.load(tmp_path / "last-healthy.pt", weights_only=True)
    assert "last-healthy.pt" in str(found.error) and kept["step"] < TURN and not loss_of(model) < 1
    model.load_state_dict(kept["model"])
    optimizer.load_state_dict(kept["optimizers"][0])
    assert loss_of(train(model, optimizer, steps=3)) < 0.4
