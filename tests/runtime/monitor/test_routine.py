"""A step that repeats the one before is only jotted down. A fault in it is explained like any other."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import fxnan
from fxnan.runtime.journal.journal import THIS_THREAD
from tests.lines import is_culprit
from tests.runtime.common import is_finite


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.rare = nn.Linear(3, 2), nn.Parameter(torch.zeros(()))

    def forward(self, state, heat=1.0, is_rare=False):
        scores = self.body(nn.functional.dropout(state, 0.1)) / heat
        return (scores + (self.rare.sqrt() if is_rare else 0)).softmax(-1)  # culprit


def episode(model, *, state=1.0, spread=1.0, **options):
    chances = []
    for _ in range(3):
        choice = Categorical(model(torch.full((3,), state), **options))
        chances.append(choice.log_prob(choice.sample()))
    loss = -(torch.stack(chances) / spread).sum()
    chances.clear()
    return loss


def fault_at(bad, **options):
    """Give the event, and whether the step before was only jotted down."""
    torch.manual_seed(0)
    model, were_jotted = Policy(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with pytest.raises(fxnan.NonFiniteError) as raised, fxnan.run():
        for step in range(bad + 1):
            optimizer.zero_grad()
            loss = episode(model, **options if step == bad else {})
            were_jotted += [bool(THIS_THREAD.journal.jottings)] if step < bad else []
            loss.backward()
            optimizer.step()
    assert is_finite(model)
    return raised.value.event, were_jotted[-1]


@pytest.mark.parametrize("fault", [{"state": math.nan}, {"heat": 0.0}, {"spread": 0.0}, {"is_rare": True}], ids=str)
def test_it_has_the_event_of_a_step_that_was_noted_in_full(fault):
    (early, was_early_jotted), (late, was_late_jotted) = fault_at(1, **fault), fault_at(43, **fault)
    assert was_late_jotted and not was_early_jotted and late.replayed
    assert (late.stack, late.kind, late.op, late.module) == (early.stack, early.kind, early.op, early.module)
    assert replace(late.diagnosis, evidence=(), ruled_out=()) == replace(early.diagnosis, evidence=(), ruled_out=())
    assert is_culprit(late) == ("is_rare" in fault)


def test_large_results_are_not_kept_for_the_jottings_sake():
    model = nn.Linear(1, 600)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with fxnan.run():
        for rows in [2] * 43 + [2000]:
            optimizer.zero_grad()
            loss = model(torch.ones(rows, 1)).mean()
            is_jotted = bool(THIS_THREAD.journal.jottings)
            loss.backward()
            optimizer.step()
    assert not is_jotted
