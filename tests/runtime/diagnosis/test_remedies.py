"""Advice is tried on the failed run, a ruin without NaN is noticed, and neither leaves a trace."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fxnan
from fxnan.report.text import render_event, render_forecast
from fxnan.runtime.history.history import HISTORIES
from fxnan.runtime.state.checkpoint import room_in_containers
from fxnan.runtime.state.surroundings import quietly
from tests.lines import is_culprit
from tests.runtime.common import assert_same, caught, snapshot
from tests.runtime.diagnosis import ruins
from tests.runtime.diagnosis.failing import fit, mlp, shuffled, table

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.GrowthWarning", "ignore::fxnan.NonFiniteWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def plainly(run):
    with torch.random.fork_rng():
        return snapshot(run()), torch.get_rng_state()


@pytest.mark.parametrize("name", ruins.RUINED)
def test_a_ruin_is_explained_with_a_tried_remedy_and_the_run_goes_on_unchanged(name):
    run, cause, says, _ = ruins.RUINED[name]
    plain = plainly(run)
    with fxnan.run(on_fault="warn") as followed:
        state = snapshot(run()), torch.get_rng_state()
    torch.testing.assert_close(state, plain, rtol=0, atol=0, equal_nan=True)
    first = next(iter([warning for warning in followed.warnings if warning.diagnosis] + followed.faults))
    message = render_event(first) if first in followed.faults else render_forecast(first)
    assert first.diagnosis.cause == cause and all(words in message for words in says), message
    if "momentum_by_hand" in name:
        assert "fix, untried: " in message and "cannot repeat the way in which the script updates" in message
    else:
        assert "fix, tried: " in message and first.diagnosis.tried[0].loss < 0.5, message
    assert "loop_that_clips" not in name or "clip" not in message


@pytest.mark.parametrize("name", ruins.HEALTHY)
def test_a_loss_that_rises_for_a_good_reason_is_left_alone(name):
    plain = plainly(ruins.HEALTHY[name])
    with fxnan.run(on_fault="rewind") as followed:
        assert_same((snapshot(ruins.HEALTHY[name]()), torch.get_rng_state()), plain)
    assert not (followed.faults or followed.warnings or followed.rewinds or followed.notices)


def diverge(rate=2.0):
    model, (x, y) = mlp(6, 16, 1), table()
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    fit(model, shuffled(x, y), optimizer, epochs=2)
    optimizer.param_groups[0]["lr"] = rate
    fit(model, shuffled(x, y), optimizer, epochs=10)


def test_the_advised_rate_mends_the_run_and_its_trial_is_in_the_report_and_the_capture(tmp_path):
    with (
        torch.random.fork_rng(),
        caught(fxnan.run, output=tmp_path / "run.json", capture_dir=tmp_path / "kept") as found,
    ):
        diverge()
    attempt = found.event.diagnosis.tried[0]
    assert attempt.helped and attempt.first_step <= 40 and attempt.loss < 1 and math.isnan(attempt.control_loss)
    assert f"From step {attempt.first_step}, the same {attempt.steps} steps and 64 more end" in str(found.error)
    written = json.loads((tmp_path / "run.json").read_text())["faults"][0]["diagnosis"]["tried"][0]
    assert (written["remedy"], written["control_loss"]) == (found.event.fix, "nan")
    assert fxnan.load_capture(found.event.capture).event.diagnosis.tried[0].curve == attempt.curve
    with fxnan.run() as mended:
        diverge(float(found.event.fix.split()[4]))
    assert not mended.warnings


def test_without_room_for_snapshots_the_advice_says_that_it_is_untried():
    with caught(fxnan.run, max_snapshot_bytes=0) as found:
        diverge()
    assert found.event.diagnosis.cause == "divergence" and not found.event.diagnosis.tried
    assert "fix, untried: " in str(found.error) and "may take 0 MiB" in str(found.error)


def test_the_snapshots_keep_within_their_size_and_lie_at_growing_distances():
    model, batch = nn.Linear(6, 1), [table(4)]
    with fxnan.run():
        fit(model, batch, epochs=400)
        steps = [mark.step for mark in HISTORIES.find(model.parameters()).past.marks]
    assert len(steps) == 8 and steps[1] - steps[0] >= 3 * (steps[-1] - steps[-2])
    model = nn.Linear(6, 3000)
    with fxnan.run(max_snapshot_bytes=1_400_000):
        fit(model, [(torch.randn(2, 6), torch.zeros(2, 3000))], epochs=150)
        past = HISTORIES.find(model.parameters()).past
    batches = sum(part.recording.size for step in past.steps for part in step.backwards if part.recording)
    assert len(past.marks) > 1 and (len(past.marks) + 2) * past.marks[0].checkpoint.size + batches <= 1_400_000


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/task\n")
    for group, limit in (("job", "8000"), ("job/task", "max")):
        (folder := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True)
        (folder / "memory.max").write_text(f"{limit}\n")
        (folder / "memory.current").write_text("3000\n")
    assert list(room_in_containers(tmp_path)) == [5000]


def test_the_timeline_keeps_the_healthy_range_and_draws_each_remedy():
    from fxnan.report.timeline import panels_of

    with pytest.raises(fxnan.NonFiniteError), fxnan.run() as run:
        diverge()
    whole, close_up, tried, *_ = panels_of(run._report())
    assert max(float(label) for _, label in whole.levels) < 100 and "off this scale" in whole.remark
    assert close_up.steps[0][1] >= 20 and any(label.startswith("snapshot") for *_, label in tried.marks)
    assert [label for label, _ in tried.lines][:2] == ["the run", run.faults[0].fix]


def test_weights_in_float16_are_tried_in_float32_and_put_back():
    model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 1)).half()
    with caught(fxnan.run) as found:
        fit(model, [(torch.tensor([1, 2]), torch.ones(2, 1).half())], torch.optim.Adam(model.parameters()))
    assert found.event.diagnosis.tried[0].helped and "float32" in found.event.fix
    assert model[1].weight.dtype is model[1].weight.grad.dtype is torch.float16


def test_a_loaded_state_with_second_moments_of_zero():
    def train(steps):
        words = torch.randint(300, (steps, 16))
        fit(model, zip(words, torch.randint_like(words, 3), strict=True), optimizer, F.cross_entropy)

    model = nn.Sequential(nn.Embedding(300, 4), nn.Linear(4, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    train(100)
    optimizer.state[model[0].weight]["exp_avg_sq"].zero_()
    with fxnan.run(on_fault="warn") as run:
        train(70)
    (warning,) = (warning for warning in run.warnings if warning.diagnosis)
    assert warning.diagnosis.cause == "optimizer" and "`exp_avg_sq`" in warning.diagnosis.summary


def test_the_line_inside_the_users_optimizer():
    class Signed(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                inverse = weight.grad.square().rsqrt()  # culprit
                weight -= 0.01 * weight.grad * inverse

    model = nn.Embedding(4, 1)
    with caught(fxnan.run) as found:
        fit(model, [(torch.tensor([1]), torch.ones(1, 1))], Signed(model.parameters(), {}))
    assert is_culprit(found.event) and found.event.diagnosis.cause == "optimizer"


def test_a_single_parameter_that_runs_away_is_named_and_no_rate_is_offered():
    class Tempered(nn.Linear):
        def __init__(self):
            super().__init__(6, 1)
            self.heat = nn.Parameter(torch.zeros(()))

        def forward(self, x, y):
            return self.heat.exp().detach() * (super().forward(x) - y).square().mean() - self.heat

    model, (x, y) = Tempered(), table()
    optimizer = torch.optim.Adam([{"params": [model.heat], "lr": 0.5}, {"params": [model.weight, model.bias]}])
    with caught(fxnan.run) as found:
        for _ in range(300):
            optimizer.zero_grad()
            model(x, y).backward()
            optimizer.step()
    assert "`heat` runs away" in found.event.diagnosis.summary and "rate" not in found.event.fix


def test_a_clipping_norm_that_overflows_is_a_warning_with_its_line():
    model = nn.Linear(4, 1).half()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with fxnan.run() as run:
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.full((1, 4), 300.0).half()).sum().backward()
            norm = sum(weight.grad.square().sum() for weight in model.parameters()).sqrt()  # culprit
            for weight in model.parameters():
                weight.grad /= norm.clamp_min(1)
            optimizer.step()
    (warning,) = run.warnings
    assert warning.diagnosis.cause == "precision" and "# culprit" in render_forecast(warning)


def test_an_edit_of_the_guilty_line_is_checked():
    class Share(nn.Linear):
        def forward(self, x):
            return super().forward(x).sum() / x.abs().sum()

    with caught(fxnan.run) as found:
        Share(2, 1)(torch.zeros(3, 2)).backward()
    assert "fix, tried: write `return super().forward(x).sum() / x.abs().sum().clamp_min(" in str(found.error)


def test_the_line_that_made_a_buffer_which_no_checkpoint_holds():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("scale", torch.tensor([1.0, -1.0]).sqrt(), persistent=False)  # culprit

        def forward(self, x):
            return super().forward(x) * self.scale

    with caught(fxnan.run) as found:
        Scaled()(torch.ones(2)).sum().backward()
    assert is_culprit(found.event) and "no checkpoint holds it" in found.event.fix


def diagnosis_of(step):
    with caught(fxnan.run) as found:
        step()
    return found.event.diagnosis, found.event.fix


def test_targets_outside_the_range_of_the_loss():
    x, y = table()
    loss = F.binary_cross_entropy_with_logits
    diagnosis, fix = diagnosis_of(lambda: fit(mlp(6, 8, 8, 1), shuffled(x, 255.0 * (y > 0)), loss=loss, epochs=20))
    assert diagnosis.cause == "data" and "divide it by 255" in fix


def test_a_nan_from_a_random_transform_blames_no_sample():
    class Jittered(Dataset):
        def __len__(self):
            return 400

        def __getitem__(self, index):
            return (torch.ones(6) - 2 * (torch.rand(()) < 0.01)).sqrt(), torch.ones(1)

    diagnosis, fix = diagnosis_of(lambda: fit(nn.Linear(6, 1), DataLoader(Jittered(), 10)))
    assert diagnosis.cause == "data" and "random transform" in fix and "drop" not in fix


def test_a_nan_that_a_given_mask_was_meant_to_remove():
    (x, y), model = table(20), nn.Linear(6, 1)
    y[::3] = math.nan

    def step():
        for features, target, mask in DataLoader(TensorDataset(x, y, y.isfinite()), 10):
            ((model(features) - target).square() * mask).mean().backward()

    diagnosis, fix = diagnosis_of(step)
    assert diagnosis.cause == "code" and "target.nan_to_num()" in fix and diagnosis.tried


def test_rows_that_the_loop_has_reordered_or_mixed():
    x, model = table()[0], nn.Linear(6, 1)
    x[43, 2] = math.nan

    def step(change):
        for features in DataLoader(x, 10):
            model(change(features)).sum().backward()

    for change in (lambda rows: rows[rows[:, 0].argsort()], lambda rows: rows.flip(0), lambda r: r + r.roll(1, 0)):
        assert diagnosis_of(lambda change=change: step(change))[0].dataset_indices == (43,)


def test_a_random_draw_blames_no_sample():
    class Dropped(nn.Linear):
        def forward(self, x):
            return super().forward(x) / (torch.rand(len(x), 1) > 0.01)

    diagnosis, _ = diagnosis_of(lambda: fit(Dropped(6, 1), shuffled(*table()), epochs=5))
    assert diagnosis.cause == "code" and "random draw" in diagnosis.summary and not diagnosis.dataset_indices


def test_a_state_that_the_model_feeds_back_is_no_bad_data():
    def step():
        model, state = nn.Linear(4, 4), torch.ones(3, 4)
        model.weight.data = 30 * torch.eye(4)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for _ in range(40):
            optimizer.zero_grad()
            (result := model(state)).square().mean().backward()
            optimizer.step()
            state = torch.from_numpy(result.detach().numpy().copy())

    diagnosis, fix = diagnosis_of(step)
    assert diagnosis.cause == "divergence" and "state" in fix


def test_the_embedding_of_an_untrained_token():
    model = nn.Sequential(nn.Embedding(5, 4), *(nn.RMSNorm(4, eps=1e-12) for _ in range(8)))
    model[0].weight.data[4] = 0
    diagnosis, _ = diagnosis_of(lambda: [model(row).sum().backward() for row in DataLoader(torch.arange(5), 2)])
    assert (diagnosis.cause, diagnosis.dataset_indices) == ("weights", (4,)) and diagnosis.tried


def test_a_hook_on_an_activation_is_run_again():
    def step():
        output = nn.Linear(2, 1)(torch.ones(3, 2))
        output.register_hook(lambda gradient: gradient / gradient.norm())
        (output.sum() * 0).backward()

    assert diagnosis_of(step)[0].cause == "code"


def test_a_second_run_with_other_values_proves_no_transient_fault(tmp_path):
    class Reader(nn.Linear):
        def forward(self, x):
            with open(tmp_path / "calls", "a") as file:
                file.write("x")
            return super().forward(x) + (tmp_path / "calls").stat().st_size * torch.tensor([1.0, 9.0]) - self.hole()

        def hole(self):
            return torch.tensor([math.nan if (tmp_path / "calls").stat().st_size == 1 else 0.0, 0.0])

    def step():
        output = Reader(2, 2)(torch.ones(3, 2))
        output.sum().backward()

    diagnosis, _ = diagnosis_of(step)
    assert diagnosis.cause == "unknown" and "finite values differ" in " ".join(diagnosis.evidence)


def test_a_second_run_uses_the_same_attention_kernel():
    class Fussy(nn.Linear):
        def forward(self, x):
            return super().forward(x) / float(torch.backends.cuda.flash_sdp_enabled())

    def step():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            output = Fussy(2, 1)(torch.ones(3, 2))
        output.sum().backward()

    assert diagnosis_of(step)[0].cause == "code" and torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("other", ["thread", "processes"])
def test_a_model_that_others_use_is_not_rehearsed(other):
    model, (x, y) = mlp(6, 16, 1), table()
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    with caught(fxnan.run) as found, ThreadPoolExecutor(1) as pool:
        fit(model.share_memory() if other == "processes" else model, shuffled(x, y), optimizer)
        if other == "thread":
            pool.submit(torch.no_grad()(lambda: [model(row) for row in DataLoader(x, 100)])).result()
        optimizer.param_groups[0]["lr"] = 2.0
        fit(model, shuffled(x, y), optimizer, epochs=10)
    assert other in found.event.diagnosis.untried and not found.event.diagnosis.tried


def test_a_second_run_drops_only_what_its_own_thread_prints(capsys):
    with quietly(), ThreadPoolExecutor(1) as pool:
        print("own")
        pool.submit(print, "other").result()
    assert capsys.readouterr().out == "other\n"
