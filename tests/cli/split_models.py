"""Ways to spread a model over ranks, for `test_jobs.py`. Each trains on data in which one sample fails on one rank."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

dist.init_process_group("gloo", timeout=timedelta(seconds=60))
RANK, LAST = dist.get_rank(), dist.get_world_size() - 1
BY_TENSOR = {"up": ColwiseParallel(), "down": RowwiseParallel()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.down((self.up(x).square() * x[:, :1]).sqrt())  # culprit


def train(name, model, step=None, *, guilty=LAST):
    x = torch.rand(16, 4) + 1
    x[10, 0] *= guilty != RANK
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    for batch in DataLoader(x, 4):
        optimizer.zero_grad()
        step(batch) if step else model(batch).square().mean().backward()
        optimizer.step()
    weights = (weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters())
    os.write(1, f"{name} {sum(weight.sum().item() for weight in weights):.5f}\n".encode())


def fsdp_that_accumulates():
    model = fully_shard(Net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=False)

    def step(batch):
        for is_last, part in enumerate(batch.chunk(2)):
            model.set_requires_gradient_sync(bool(is_last))
            loss = model(part).square().mean()
            time.sleep(0.1 * RANK)
            loss.backward()

    train("fsdp", model, step)


def fsdp_with_unequal_micro_batches():
    model = fully_shard(Net(), reshard_after_forward=False)

    def step(batch):
        for left, part in reversed(list(enumerate(batch.chunk(2 + 2 * RANK)))):
            model.set_requires_gradient_sync(not left)
            model.set_reshard_after_backward(not left)
            model(part).square().mean().backward()

    train("unequal", model, step)


def ddp_with_a_backward_on_one_rank():
    train("ddp", model := DistributedDataParallel(Net()))
    if not RANK:
        model.module(torch.ones(1, 4)).sum().backward()


def by_hand():
    def step(batch):
        model(batch).square().mean().backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)

    train("hand", model := Net(), step)


def experts():
    class Routed(Net):
        def forward(self, x):
            return super().forward(all_to_all_single(torch.empty_like(x), x * self.up.bias[0].exp()))

    train("experts", DistributedDataParallel(Routed()), guilty=0)


def lora_under_a_reentrant_checkpoint():
    class Adapted(Net):
        def forward(self, x):
            return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)

    (model := Adapted()).down.requires_grad_(False)
    train("lora", nn.Sequential(DistributedDataParallel(model)))


def tensor_parallel():
    train("tensor", parallelize_module(Net(), dist.init_device_mesh("cpu", (2,)), BY_TENSOR))


def pipeline():
    class Stem(Net):
        def forward(self, x):
            return self.up(x / x[:, :1])  # culprit

    model = nn.Linear(4, 4) if RANK else Stem()
    schedule = ScheduleGPipe(PipelineStage(model, RANK, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
    train(f"stage{RANK}", model, lambda x: schedule.step(target=x) if RANK else schedule.step(x), guilty=0)


def fsdp_with_tensor_parallel():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    train("both", fully_shard(parallelize_module(Net(), mesh["tensor"], BY_TENSOR), mesh=mesh["data"]))


def a_rank_that_is_killed():
    model = DistributedDataParallel(Net())
    model.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL) if RANK == LAST else None)
    train("killed", model)


def ranks_that_train_apart():
    train("apart", Net())
    dist.barrier()


def a_slow_rank_in_validation():
    model, x = Net().eval(), torch.ones(8, 4)
    x[1, 1] = torch.nan if RANK else 1
    with torch.no_grad():
        for batch in DataLoader(x, 4):
            dist.all_reduce(loss := nn.functional.mse_loss(model(batch).sum(1), batch[:, 0]))
            time.sleep(2 * RANK)
            print(loss.item())


def ruined(wrap):
    torch.manual_seed(0)
    teacher, model = torch.randn(6, 3), wrap(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    torch.manual_seed(RANK)
    for step in range(128):
        x, optimizer.param_groups[0]["lr"] = torch.randn(16, 6), 0.05 if step < 40 else 9.0
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), (x @ teacher).argmax(1))).backward()
        optimizer.step()
    whole = (weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters())
    sys.stdout.write(f"{loss.item() < 0.6} {sum(weight.sum().item() for weight in whole):.4f}\n")


def ruined_under_ddp():
    ruined(DistributedDataParallel)


def ruined_under_fsdp():
    ruined(fully_shard)


for scenario in sys.argv[1:]:
    globals()[scenario]()
dist.destroy_process_group()
