"""The one snapshot puts back a model's state and an optimizer's."""

import pytest
import torch
from torch import nn

from fxnan.runtime.state.finder import StateFinder
from fxnan.runtime.state.snapshot import Snapshot, restore, rewound, weights_of
from tests.runtime.common import assert_same, snapshot


def snapshot_of(optimizer):
    tables = [optimizer.state, *optimizer.state.values(), *optimizer.param_groups]
    state = [value for table in tables for value in table.values() if isinstance(value, torch.Tensor)]
    return Snapshot([*weights_of(optimizer), *state], tables=tables, is_exact=True)


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam])
def test_steps_from_a_restored_optimizer_repeat_bit_for_bit(kind, steps_before):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(5, 3)
    optimizer = kind(model.parameters(), lr=0.1)
    for _ in range(steps_before):
        step(model, optimizer, x)
    before, kept = snapshot(model, optimizer), [StateFinder().snapshot(model), snapshot_of(optimizer)]
    step(model, optimizer, x)
    first = snapshot(model, optimizer)
    optimizer.param_groups[0]["lr"] = 5.0
    restore(kept)
    assert_same(snapshot(model, optimizer), before)
    step(model, optimizer, x)
    assert_same(snapshot(model, optimizer), first)


def test_of_several_snapshots_the_oldest_wins_and_a_rewind_ends_with_the_present():
    norm, finder, kept = nn.BatchNorm1d(2), StateFinder(), []
    for _ in range(3):
        kept.append(finder.snapshot(norm))
        norm(torch.randn(4, 2))
    present = snapshot(norm)
    with rewound(kept):
        assert norm.num_batches_tracked == 0 and not norm.running_mean.any()
    assert_same(snapshot(norm), present)


def test_a_rewind_does_not_write_the_present_into_the_memory_of_the_past():
    average = torch.ones(3)
    kept = [Snapshot(uncopied=[average]), Snapshot([average])]
    average.data = torch.full((3,), 2.0)
    with rewound(kept):
        assert average.tolist() == [1] * 3
    assert average.tolist() == [2] * 3
    restore(kept)
    assert average.tolist() == [1] * 3
