"""Training on a device: the CPU's answers, few waits, and nothing kept alive."""

import contextlib
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxnan
from fxnan.runtime.respond.ranks import Ranks
from tests.devices.entries import ENTRIES, event_under, moved
from tests.lines import is_culprit
from tests.runtime.common import EAGER, Model, Recording, Share, assert_same, batch, eager, is_finite, snapshot
from tests.runtime.compiled.test_flags import assert_exact
from tests.runtime.diagnosis import ruins

pytestmark = pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")
LOOPS = ["run", "watch", "guard"]


@contextlib.contextmanager
def checked(entry, model, **options):
    with contextlib.nullcontext() if entry == "guard" else getattr(fxnan, entry)(**options):
        yield torch.compile(model, backend=eager(**options)) if entry == "guard" else model


class Root(Model):
    def forward(self, x, weights):
        lengths = (self.linear(x) * weights).square().sum(1).sqrt()  # culprit
        return lengths.mean()


class Penalty(Model):
    def forward(self, x, weights):
        x = x.clone().requires_grad_()
        lengths = (self.linear(x) * weights).square().sum(1).sqrt()  # culprit
        (slope,) = torch.autograd.grad(lengths.sum(), x, create_graph=True)
        return slope.square().mean()


class Deep(nn.Module):
    def __init__(self, depth, *, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(depth))
        self.pool, self.breaks = Share(), breaks

    def forward(self, x, weights):
        for block in self.blocks:
            x = block(x)
            x = x / x.abs().add(0.1).sqrt() + x.exp().log()
        if self.breaks:
            torch._dynamo.graph_break()
        return self.pool(x, weights).square().mean()


@pytest.mark.parametrize(("kind", "phase"), [(Model, "forward"), (Root, "backward")])
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_fault_is_named_before_a_weight_is_spoiled(entry, kind, phase, each_device):
    event = event_under(entry, model := kind(), [batch(), batch(), batch(bad=True)], each_device)
    assert is_culprit(event) and (event.phase, event.samples) == (phase, (1,)) and is_finite(model)


def test_a_gradient_that_forward_takes_is_placed_at_its_own_line(each_device):
    assert is_culprit(event_under("watch", Penalty(), [batch(), batch(bad=True)], each_device))


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_skipped_step_leaves_weights_and_statistics_as_if_it_had_not_been(entry, device):
    model, other, batches = Model(), Model(), [batch(), batch(bad=True)]
    other.load_state_dict(model.state_dict())
    event_under(entry, model, batches, device, on_fault=(on_fault := Recording("skip")))
    event_under(entry, other, batches[:1], device)
    assert len(on_fault.events) == 1
    assert_same(snapshot(model.cpu()), snapshot(other.cpu()))


@pytest.mark.parametrize("entry", LOOPS)
def test_an_optimizer_that_spoils_a_weight(entry, device):
    model, ids = nn.Embedding(3, 2).half().to(device), torch.tensor([1], device=device)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(fxnan.NonFiniteError, match=r"Adam.step\(\) wrote"), checked(entry, model) as step:
        for _ in range(2):
            optimizer.zero_grad()
            step(ids).sum().backward()
            optimizer.step()


def waits_of(sim, entry, model, batches, device, **options):
    model, batches = model.to(device), [moved(each, device) for each in batches]
    sim.waits()
    event = event_under(entry, model, batches, device, **options)
    return sim.waits(), event


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_healthy_step_waits_once(entry, breaks, sim, device, monkeypatch):
    def for_three_steps():
        counts = [waits_of(sim, entry, Deep(2, breaks=breaks), [batch(8)] * n, device)[0] for n in (2, 5)]
        return counts[1] - counts[0]

    checked, trainers_own = for_three_steps(), 0
    if entry not in LOOPS:
        monkeypatch.setattr("tests.devices.entries.CHECKS", False)
        trainers_own = for_three_steps()
    assert checked - trainers_own == 3


@pytest.mark.parametrize("entry", ENTRIES)
def test_the_waits_of_an_explanation_do_not_grow_with_depth(entry, sim, device):
    def waits(depth):
        def on_fault(event):
            assert is_culprit(event) and event.replayed
            counts.append(sim.waits())
            return "skip"

        waits_of(sim, entry, Deep(depth), [batch(8, bad=True)], device, on_fault=on_fault)

    counts = []
    waits(2), waits(6)
    assert counts[0] == counts[1] <= 12, counts


def test_the_logits_and_their_gradient_are_not_kept_when_the_graph_breaks_before_the_loss(device):
    """Whether they are gone shows in a hook that runs later in the backward pass."""

    @torch.compiler.disable
    def seen(logits):
        memories.append(weakref.ref(logits.untyped_storage()))
        logits.register_hook(lambda gradient: memories.append(weakref.ref(gradient.untyped_storage())))
        return logits

    def loss(x, labels):
        return nn.functional.cross_entropy(seen(head(x)), labels)

    head, memories, alive = nn.Linear(4, 5000).to(device), [], []
    x = torch.randn(8, 4, device=device, requires_grad=True) * 2
    x.register_hook(lambda _: alive.extend(each() is not None for each in memories))
    torch.compile(loss, backend=EAGER)(x, torch.arange(8, device=device)).backward()
    assert alive == [False, False]


def test_a_fault_behind_a_break_is_replayed_although_its_input_is_gone(each_device):
    event = event_under("guard", Deep(2, breaks=True), [batch(8, bad=True)], each_device)
    assert is_culprit(event) and event.replayed and event.samples == (1,)


@pytest.mark.parametrize("entry", LOOPS)
def test_a_replay_that_runs_out_of_memory_says_so(entry, device):
    calls = []

    @torch.library.custom_op(f"starved::{entry}", mutates_args=())
    def starved(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        if len(calls) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.clone()

    starved.register_fake(torch.empty_like)

    class Starved(Model):
        def forward(self, x, weights):
            return super().forward(starved(x + 1) + 1, weights)

    with pytest.warns(fxnan.GuardWarning, match="could not replay"):
        event = event_under(entry, Starved(), [batch(bad=True)], device)
    assert len(calls) > 1 and (entry == "run" or is_culprit(event)) and "out of memory" in str(event)


@pytest.mark.parametrize("entry", LOOPS)
def test_a_capture_keeps_its_autocast_on_the_cpu(entry, device, tmp_path):
    with pytest.raises(fxnan.NonFiniteError), checked(entry, Model().to(device), capture_dir=tmp_path) as step:
        with torch.autocast(device.type, torch.float16):
            loss = step(*batch(bad=True, device=device))
        loss.backward()
    capture = fxnan.load_capture(tmp_path)
    with capture.conditions():
        assert nn.Linear(4, 4)(capture.args[0]).dtype == torch.float16


def test_ranks_vote_on_the_device_when_fsdp_keeps_the_weights_on_the_cpu(device, monkeypatch):
    """NCCL refuses a tensor on the CPU."""
    seen = []
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, *_: seen.append(tensor.device.type))
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh = dist.init_device_mesh(device.type, (2,))
        model = fully_shard(
            nn.Linear(4, 4, device=device), mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False)
        )
        assert model.weight.is_cpu and Ranks([model]).highest(1) and seen == [device.type]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.complex64])
def test_a_finite_check_is_exact(device, dtype):
    assert_exact(device, dtype)


@pytest.mark.filterwarnings("ignore::fxnan.GrowthWarning")
def test_a_ruined_run_is_rewound(device):
    def on_the_device(step, x, y):
        ruins.setting(optimizer, at=48, lr=3.0)(step, x, y)
        return x.to(device), y.to(device)

    torch.manual_seed(0)
    model = ruins.net()[0].to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with fxnan.run(on_fault="rewind") as run:
        ruins.train(model, optimizer, on_the_device, steps=128, clips=True)
    assert len(run.rewinds) == 1 and ruins.loss_of(model) < 0.4
