"""What escapes when there is no `backward()`."""

import math

import pytest
import torch
from torch import nn

import fxnan
from tests.lines import is_culprit
from tests.runtime.common import Model, Share, assert_same, batch, caught, snapshot


def test_an_output_that_is_gone_by_the_end_of_the_block():
    model, seen = Model().eval(), []
    with caught() as found, torch.no_grad():
        for is_bad in (False, True, False):
            seen.append(model(*batch(bad=is_bad)).item())
    assert is_culprit(found.event) and found.event.samples == (1,) and len(seen) == 2


@pytest.mark.parametrize("trains", [True, False])
def test_a_result_that_the_user_holds(trains):
    x = torch.zeros(2, requires_grad=trains)
    with caught() as found:
        result = x.log() * 2  # culprit
        assert not result.isfinite().any()
    assert is_culprit(found.event) and found.event.spoiled == ("outputs",)


def test_what_is_masked_dropped_or_sliced_away_is_quiet():
    hidden, weights = batch(bad=True)
    with fxnan.watch(), torch.no_grad():
        shares = Share()(hidden, weights)
        mended = torch.where(shares.isfinite(), shares, 0)
        masked = nn.Softmax(0)(hidden).masked_fill(weights == 0, -math.inf)
        first = (hidden / weights)[0]
        unwritten = torch.empty(1000)
    assert shares.isnan().any() and masked.isinf().any() and all(each.isfinite().all() for each in (mended, first))
    assert len(unwritten) == 1000


def test_a_metric_beside_a_healthy_step_is_quiet():
    with fxnan.watch():
        Model()(*batch()).backward()
        recall = torch.zeros(2) / torch.zeros(2)
    assert recall.isnan().all()


def test_statistics_that_a_pass_without_gradients_spoils_are_put_back():
    norm = nn.BatchNorm1d(2)
    before = snapshot(norm)
    with caught() as found, torch.no_grad():
        norm(torch.zeros(3, 2).log())  # culprit
    assert is_culprit(found.event) and "buffers" in found.event.spoiled
    assert_same(snapshot(norm), before)
