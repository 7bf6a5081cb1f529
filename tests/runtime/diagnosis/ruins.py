"""Runs that train well and are then ruined, and healthy ones whose loss rises. Each gives its model."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.runtime.diagnosis.failing import mlp

TEACHER = torch.randn(6, 3, generator=torch.Generator().manual_seed(1))
TURN, END = 96, 192
RUINED, HEALTHY = {}, {}


def ruined(cause, *says, imposes=""):
    return lambda run: RUINED.setdefault(run.__name__, (run, cause, says, imposes)) and run


def healthy(run):
    return HEALTHY.setdefault(run.__name__, run)


def task(rows=32):
    x = torch.randn(rows, 6)
    return x, (x @ TEACHER).argmax(1)


def loss_of(model):
    x, y = task(512)
    with torch.no_grad():
        return F.cross_entropy(model(x.to(next(model.parameters()).device)).cpu(), y).item()


def net(kind=torch.optim.Adam, rate=0.02, **settings):
    model = mlp(6, 16, 16, 3)
    return model, kind(model.parameters(), rate, **settings)


def train(model, optimizer, before=lambda step, x, y: None, *, steps=END, clips=False, call=None):
    for step in range(steps):
        x, y = task()
        x, y = before(step, x, y) or (x, y)
        optimizer.zero_grad()
        F.cross_entropy((call or model)(x), y).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


def setting(optimizer, group=0, at=TURN, **values):
    return lambda step, x, y: optimizer.param_groups[group].update(values) if step == at else None


@ruined("divergence", "jumped from 0.02 to 3 at step 96", imposes="a learning rate of")
def a_rate_that_jumps_in_a_loop_that_clips():
    model, optimizer = net()
    return train(model, optimizer, setting(optimizer, lr=3.0), clips=True)


@ruined("divergence", "for the group of `0.weight`", imposes="for the group of `0.weight`")
def the_rate_of_one_group():
    model = mlp(6, 16, 16, 3)
    optimizer = torch.optim.Adam(
        [{"params": model[:3].parameters()}, {"params": model[4].parameters(), "lr": 0.03}], 0.01
    )
    return train(model, optimizer, setting(optimizer, lr=3.0))


@ruined("divergence", "negative", imposes="a learning rate of 0 or more")
def a_negative_rate():
    model, optimizer = net()
    return train(model, optimizer, setting(optimizer, lr=-0.01))


@ruined("divergence", "weight_decay has gone from 0.01 to 30", imposes="a weight_decay of 0.01")
def a_decay_that_jumps():
    model, optimizer = net(torch.optim.AdamW)
    return train(model, optimizer, setting(optimizer, weight_decay=30.0))


@ruined("data", "samples 3190 to 3295 of the data set")
def a_shard_in_another_unit():
    (model, optimizer), (x, y) = net(torch.optim.SGD, 0.1, momentum=0.9), task(32 * END)
    x[3190:3296] *= 1000
    batches = iter(DataLoader(TensorDataset(x, y), 32))
    return train(model, optimizer, lambda *_: next(batches))


@ruined("weights", "`2.weight` leapt")
def a_flipped_bit():
    def flip(step, x, y):
        if step == TURN + 3:
            model[2].weight.detach().numpy()[:, 1] *= 2.0**30

    model, optimizer = net()
    return train(model, optimizer, flip)


@ruined("weights", "`0.weight` leapt")
def a_weight_that_turns_to_nan():
    def flip(step, x, y):
        if step == TURN + 3:
            model[0].weight.detach().numpy()[1, 1] = math.nan

    model, optimizer = net()
    return train(model, optimizer, flip)


@ruined("divergence", "jumped from 0.3 to 30", imposes="a learning rate of")
def an_update_by_hand_that_grows():
    model = mlp(6, 16, 16, 3)
    for step in range(END):
        x, y = task()
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for weight in model.parameters():
            weight.data -= (0.3 if step < TURN else 30) * weight.grad
    return model


@ruined("data", "batches of steps 100 to 102")
def bad_batches_under_a_momentum_by_hand():
    model = mlp(6, 16, 16, 3)
    speeds = [torch.zeros_like(weight) for weight in model.parameters()]
    for step in range(END):
        x, y = task()
        model.zero_grad()
        F.cross_entropy(model(x * (1000 if 100 <= step < 103 else 1)), y).backward()
        for weight, speed in zip(model.parameters(), speeds, strict=True):
            weight.data -= 0.05 * speed.mul_(0.9).add_(weight.grad)
    return model


@healthy
def a_harder_task():
    return train(*net(), lambda step, x, y: (x + 2 * (step > TURN) * torch.randn(32, 6), y))


@healthy
def pruning_by_hand():
    def prune(step, x, y):
        for weight in model.parameters() if step >= TURN else ():
            weight.data *= masks.setdefault(weight, torch.rand_like(weight) < 0.1)

    (model, optimizer), masks = net(), {}
    return train(model, optimizer, prune)


@healthy
def a_search_for_the_rate_by_hand():
    model, optimizer = net(torch.optim.SGD)
    first = copy.deepcopy(model.state_dict())
    train(
        model, optimizer, lambda step, *_: optimizer.param_groups[0].update(lr=0.05 * 1.06**step), steps=150, clips=True
    )
    model.load_state_dict(first)
    return train(model, optimizer, setting(optimizer, at=0, lr=0.01), steps=80)


@healthy
def an_adversary_behind_a_reversed_gradient():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x, factor):
            context.factor = factor
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return context.factor * gradient, None

    (model, optimizer), steps = net(), iter(range(END))
    body, head = model[:4], model[4]
    return train(model, optimizer, call=lambda x: head(Reverse.apply(body(x), 1.0 if next(steps) < TURN else -9.0)))


@healthy
def a_policy_gradient_with_growing_rewards():
    model, optimizer = net(rate=0.01)
    for step in range(400):
        x, best = task()
        policy = torch.distributions.Categorical(logits=model(x))
        reward = ((action := policy.sample()) == best) * (1 + step / 10)
        optimizer.zero_grad()
        (-policy.log_prob(action) * (reward - reward.mean())).mean().backward()
        optimizer.step()
    return model


@healthy
def targets_from_the_models_own_guesses():
    model = nn.Sequential(nn.Embedding(10, 16), nn.ReLU(), nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(400):
        state, action = torch.randint(min(3 + step // 40, 10), (32,)), torch.randint(2, (32,))
        after = (state + 2 * action - 1).clamp(0, 9)
        goal = 10 * (after == 9) * torch.rand(32) + 0.95 * model(after).amax(1).detach()
        optimizer.zero_grad()
        F.mse_loss(model(state).gather(1, action[:, None])[:, 0], goal).backward()
        optimizer.step()
    return model
