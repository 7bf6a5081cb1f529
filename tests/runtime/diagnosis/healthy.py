"""Whole runs that stay healthy, though each holds something that looks like a fault. Each gives its final model."""

import copy
import math
import pickle
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.runtime.diagnosis.failing import fit, mlp, shuffled, table

RUNS = {}


def healthy(run):
    RUNS[run.__name__] = run
    return run


@healthy
def a_spike_that_recovers():
    model, (x, y) = mlp(6, 16, 1, activation=nn.Tanh), table()
    optimizer, spiked = torch.optim.SGD(model.parameters(), 0.01), y.index_fill(0, torch.tensor(50), 2000)
    for epoch in range(9):
        fit(model, shuffled(x, spiked if epoch == 2 else y), optimizer)
    return model


@healthy
def a_burst_of_a_high_rate():
    model, (x, y) = mlp(6, 16, 1, activation=nn.Tanh), table()
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 0.6 if 50 <= step < 54 else 0.02
        fit(model, [(x, y)], optimizer)
    return model


@healthy
def weights_that_grow_from_zero():
    model, (x, y) = nn.Linear(6, 1), table()
    for weight in model.parameters():
        nn.init.zeros_(weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-7)
    for _ in range(150):
        optimizer.param_groups[0]["lr"] = min(optimizer.param_groups[0]["lr"] * 1.2, 0.1)
        fit(model, [(x, 500 * y)], optimizer)
    return model


@healthy
def a_loop_that_passes_over_bad_batches():
    model, (x, y) = mlp(6, 1), table()
    y[::40] = torch.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for features, target in shuffled(x, y):
        if math.isfinite((loss := F.mse_loss(model(features), target)).item()):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model


@healthy
def metrics_and_masks_in_evaluation():
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(torch.tensor([False, False, True]), -torch.inf)

    model, (x, _) = Masked(6, 3).eval(), table()
    with torch.no_grad():
        for (batch,) in shuffled(x):
            guesses = model(batch).softmax(-1).argmax(1)
            print(((guesses == 2).sum() / (guesses == 2).sum()).item(), model(batch).log().nanmean().isnan())
    return model


@healthy
def a_nan_that_the_caller_drops():
    class Logarithm(nn.Module):
        def forward(self, x):
            return x.log()

    model, (x, _) = Logarithm(), table()
    with torch.no_grad():
        print(sum(model(batch).nan_to_num(0).sum().item() for (batch,) in shuffled(x)))
    return model


@healthy
def every_kind_of_random_number_and_a_talkative_model():
    class Noisy(nn.Linear):
        def forward(self, x):
            print("called")
            return F.dropout(super().forward(x)) + random.random() + np.random.rand()

    model, scaler = Noisy(6, 1), torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in shuffled(*table(), num_workers=1):
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x).float(), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    print(random.random(), np.random.rand(), torch.rand(1))
    return model


@healthy
def checkpoints_transforms_and_copies():
    model, (x, y) = mlp(6, 8, 1), table()
    for is_reentrant in (True, False):
        checkpoint(model, x.clone().requires_grad_(), use_reentrant=is_reentrant).sum().backward()
    weights = dict(model.named_parameters())
    gradient = torch.func.grad(lambda weights, row: torch.func.functional_call(model, weights, row).sum())
    print(torch.func.vmap(gradient, (None, 0))(weights, x)["0.bias"].sum())
    print(torch.fx.symbolic_trace(model)(x).sum(), torch.jit.trace(model, x)(x).sum())
    with torch.device("meta"):
        nn.Linear(3, 3)(torch.ones(3)).sum().backward()
    fit(model := pickle.loads(pickle.dumps(copy.deepcopy(model))), shuffled(x, y))
    return model


@healthy
def unusual_weights_and_buffers():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.lookup, self.lazy = nn.Embedding(9, 4, sparse=True), nn.LazyLinear(2, dtype=torch.float64)
            self.phase, self.norm = nn.Parameter(torch.ones(2, dtype=torch.complex64)), nn.LazyBatchNorm1d()
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))
            self.transitions = nn.Parameter(torch.tensor([0, -torch.inf]))

        def forward(self, tokens):
            scores = self.lazy(self.norm(self.lookup(tokens)).double()) * self.phase.abs()
            return (scores + self.mask + self.transitions).softmax(-1).float()

    model = Odd()
    fit(model, shuffled(torch.randint(9, (200,)), torch.rand(200, 2)))
    return model


@healthy
def attention_keeps_its_fast_path():
    model, x = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval(),
        torch.randn(3, 5, 8),
    )
    with torch.no_grad():
        print(model(x, src_key_padding_mask=torch.arange(5) >= torch.tensor([[2], [3], [5]])).tolist())
    return model


@healthy
def a_compiled_model_and_a_compiled_loss():
    model = mlp(6, 8, 1)
    loss = torch.compile(lambda out, y: F.mse_loss(out, y), backend="aot_eager", fullgraph=True)
    fit(torch.compile(model, backend="aot_eager", fullgraph=True), shuffled(*table()), loss=loss)
    return model


@healthy
def an_orthogonal_initialisation():
    model = mlp(6, 8, 1)
    nn.init.orthogonal_(model[0].weight)
    with torch.no_grad():
        model[2].weight.view(-1)[::2].mul_(2)
    fit(model, shuffled(*table()))
    return model


@healthy
def an_optimizer_that_raises_once():
    class Fussy(torch.optim.SGD):
        def step(self):
            if not hasattr(self, "has_raised"):
                self.has_raised = True
                raise OSError
            super().step()

    model, batches = mlp(6, 1), shuffled(*table())
    optimizer = Fussy(model.parameters(), 0.01)
    try:
        fit(model, batches, optimizer)
    except OSError:
        fit(model, batches, optimizer)
    return model
