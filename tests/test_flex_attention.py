"""`flex_attention`, which is not an op of the dispatcher's, under the analysis and `watch`."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxnan
from tests.lines import alarms, is_culprit
from tests.runtime.common import caught


def capped(score, batch, head, query, key):
    return 20 * torch.tanh(score / 20)


def by_distance(score, batch, head, query, key):
    return score / (query - key)  # culprit


class Attention(nn.Linear):
    def __init__(self, change=None, mask=None, attend=flex_attention):
        super().__init__(16, 48)
        self.change, self.attend = change, attend
        self.mask = mask and create_block_mask(mask, None, None, 8, 8, device="cpu")

    def forward(self, x):
        query, key, value = super().forward(x).chunk(3, -1)
        return self.attend(query, key, value, self.change, self.mask).square().mean()  # the call


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("attend", [flex_attention, torch.compile(flex_attention)], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("change", "mask"), [(None, None), (capped, lambda b, h, q, k: q >= k), (None, lambda b, h, q, k: q > k)]
)
def test_a_healthy_one_is_proven(change, mask, attend, device):
    with torch.autocast("cpu", torch.bfloat16, enabled=device is not None):
        report = fxnan.analyze(Attention(change, mask, attend), torch.randn(1, 2, 8, 16), device=device)
    assert not alarms(report) and not report.unchecked


def test_a_fault_in_the_score_function_is_placed_there():
    assert any(map(is_culprit, alarms(fxnan.analyze(Attention(by_distance), torch.randn(1, 2, 8, 16)))))


@pytest.mark.inductor
@pytest.mark.slow
def test_watch_leaves_a_compiled_one_fused_and_names_its_line():
    model, x = Attention(capped, attend=torch.compile(flex_attention)), torch.randn(1, 2, 32, 16)
    with torch.no_grad():  # the CPU has no kernel for its backward pass
        expected = model(x)
        with fxnan.watch(), torch.profiler.profile() as profile:
            assert model(x) == expected
        assert not any("softmax" in each.name or "bmm" in each.name for each in profile.events())

        model.change = by_distance
        with caught() as found:
            model(x).item()
    assert found.event.op == "flex_attention" and "# the call" in str(found.error)
