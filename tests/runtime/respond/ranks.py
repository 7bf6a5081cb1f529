"""Training on two ranks, which `test_ranks.py` starts with torchrun. Each rank writes down what it saw.

torchrun --standalone --nproc-per-node 2 -m tests.runtime.respond.ranks FOLDER COMPILER DEVICE SCENARIO...
"""

import contextlib
import datetime
import json
import math
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import fxnan
from tests.lines import is_culprit

FOLDER, COMPILER, DEVICE, *NAMES = sys.argv[1:]
if COMPILER == "aot_eager":
    torch.use_deterministic_algorithms(True, warn_only=True)  # new memory holds NaN, as it may by chance


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x, count):
        return self.norm(self.linear(x)) / count  # culprit


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(4, 1)

    def forward(self, x, count, shift):
        x = self.blocks[1](self.blocks[0](x, torch.ones_like(count)), count)
        return self.head(x).square().mean() + shift


def batch(fault=None):
    """With a fault, sample 2 of rank 1 divides by zero, or that rank's loss alone is infinite."""
    fault, count = fault if dist.get_rank() == 1 else None, torch.ones(4, 1)
    count[2] = fault != "division"
    return [each.to(DEVICE) for each in (torch.randn(4, 4), count, torch.tensor(math.inf if fault == "loss" else 0))]


def ddp_outside(model, guard):
    return DistributedDataParallel(torch.compile(model, backend=guard))


def ddp_inside(model, guard):
    """Dynamo splits the graph at DDP's buckets, which these tiny ones make many."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 8
    return torch.compile(DistributedDataParallel(model, bucket_cap_mb=1e-5), backend=guard)


def fsdp_blocks(model, guard, **options):
    mesh = dist.init_device_mesh(DEVICE, (2,))
    for block in model.blocks:
        block.compile(backend=guard)
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def fsdp_whole(model, guard):
    mesh = dist.init_device_mesh(DEVICE, (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return torch.compile(model, backend=guard)


def fsdp_mixed(model, guard):
    """Until they are reduced, the float32 gradients are in no `.grad`."""
    for block in model.blocks:
        block.norm = nn.LayerNorm(4, device=DEVICE)
    return fsdp_blocks(model, guard, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def ddp_watched(model, guard):
    return DistributedDataParallel(model)


def fsdp_watched(model, guard):
    mesh = dist.init_device_mesh(DEVICE, (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


class Training:
    def __init__(self, wrap, on_fault, capture_dir=None, **adam):
        def record(event):
            self.events.append(event)
            return on_fault

        torch.compiler.reset()
        torch.manual_seed(0)
        self.model, self.events, self.raised, self.moved = Model().to(DEVICE), [], 0, []
        self.forward = wrap(self.model, fxnan.Guard(compiler=COMPILER, on_fault=record, capture_dir=capture_dir))
        self.around = (
            fxnan.watch(on_fault=record, capture_dir=capture_dir)
            if wrap in (ddp_watched, fsdp_watched)
            else contextlib.nullcontext()
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), **adam)
        self.scaler = torch.amp.GradScaler(DEVICE, enabled=False)
        torch.manual_seed(dist.get_rank())

    def state(self):
        """What the optimizer moves, and what forward moves."""
        moments = [each for state in self.optimizer.state.values() for each in state.values()]
        return [
            [(each.to_local() if hasattr(each, "to_local") else each).tolist() for each in tensors]
            for tensors in ([*self.model.parameters(), *moments], self.model.buffers())
        ]

    @contextlib.contextmanager
    def reducing(self, reduces):
        is_sharded = hasattr(self.model, "set_requires_gradient_sync")
        if is_sharded:
            self.model.set_requires_gradient_sync(reduces)
        with contextlib.nullcontext() if reduces or is_sharded else self.forward.no_sync():
            yield

    def step(self, *faults):
        before = self.state()
        self.optimizer.zero_grad()
        for left, fault in reversed(list(enumerate(reversed(faults)))):
            try:
                with self.reducing(not left), self.around:
                    self.scaler.scale(self.forward(*batch(fault))).backward()
            except fxnan.NonFiniteError:
                self.raised += 1
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.moved.append([now != old for now, old in zip(self.state(), before, strict=True)])

    def outcome(self):
        events = [[e.kind, e.rank, is_culprit(e), e.module, e.samples, e.replayed] for e in self.events]
        steps, statistics = zip(*self.moved, strict=True)
        finite = "nan" not in str(self.state())
        return {"events": events, "raised": self.raised, "steps": steps, "statistics": statistics, "finite": finite}


def faulty(wrap, on_fault, *window, **options):
    training = Training(wrap, on_fault, **options)
    for faults in ([None] * len(window), window, [None] * len(window)):
        training.step(*faults)
    return training


def scaled(wrap):
    """A float32 gradient overflows under this scale, on rank 1 alone."""
    training = Training(wrap, "skip")
    forward, training.scaler = (
        training.forward,
        torch.amp.GradScaler(DEVICE, init_scale=2.0**116, backoff_factor=2**-90),
    )
    training.forward = lambda x, count, shift: forward(x, count / 1e3 ** dist.get_rank(), shift)
    for fault in (None, None, "division"):
        training.step(fault)
    return training


def unequal_windows():
    training = Training(ddp_outside, "skip")
    training.step(*[None] * (1 + 2 * dist.get_rank()))
    training.step(*["division"] * 2 * dist.get_rank(), None)
    return training


def one_rank_uncompiled():
    training = Training(ddp_outside, "skip")
    training.step(None)
    with torch.compiler.set_stance("default" if dist.get_rank() else "force_eager"):
        training.step(None)
        training.step("division")
    return training


def one_rank_evaluates():
    training = Training(ddp_outside, "skip")
    training.step(None)
    if dist.get_rank() == 1:
        with torch.no_grad():
            training.forward.module.eval()(*batch("division"))
        training.model.train()
    training.step(None)
    return training


def joined():
    training = Training(ddp_outside, "skip")
    with Join([training.forward]):
        for fault in (None, "division", *[None] * (1 + dist.get_rank())):
            training.step(fault)
    return training


def optimizer_fails():
    """Adam without eps divides 0 by 0 where a weight has no gradient: only in the shard of rank 1."""
    training = Training(fsdp_blocks, "raise", eps=0)
    weight = training.model.blocks[0].linear.weight
    training.optimizer.param_groups[0]["params"] = [weight]

    def clear_one_shard(*_):
        if weight.grad is not None:
            weight.grad.to_local().mul_(1 - dist.get_rank())

    training.optimizer.register_step_pre_hook(clear_one_shard)
    training.step(None)
    training.step(None)
    return training


WRAPS = {
    wrap.__name__: wrap
    for wrap in (ddp_outside, ddp_inside, fsdp_blocks, fsdp_whole, fsdp_mixed, ddp_watched, fsdp_watched)
}
PLANS = {
    "raise": lambda wrap: faulty(wrap, "raise", "division"),
    "skip": lambda wrap: faulty(wrap, "skip", "division"),
    "disagree": lambda wrap: faulty(wrap, ["skip", "warn"][dist.get_rank()], "division"),
    "loss": lambda wrap: faulty(wrap, "skip", "loss"),
    "window": lambda wrap: faulty(wrap, "skip", None, "division", None, capture_dir=Path(FOLDER, wrap.__name__)),
    "scaled": scaled,
}
SPECIAL = {
    each.__name__: each for each in (unequal_windows, one_rank_uncompiled, one_rank_evaluates, joined, optimizer_fails)
}


def main():
    warnings.simplefilter("ignore", fxnan.NonFiniteWarning)
    warnings.simplefilter("error", fxnan.GuardWarning)
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo",
        timeout=datetime.timedelta(seconds=180 if COMPILER == "inductor" else 60),
    )
    outcomes = {}
    for name in NAMES:
        wrap, _, plan = name.partition("-")
        outcomes[name] = (PLANS[plan](WRAPS[wrap]) if plan else SPECIAL[name]()).outcome()
        Path(FOLDER, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
