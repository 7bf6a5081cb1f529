"""The main job from end to end, on the pretrained distilgpt2, which these tests download."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fxnan
from tests.devices.entries import event_under
from tests.lines import alarms, is_culprit
from tests.runtime.common import is_finite

pytestmark = pytest.mark.slow
NAME = "distilbert/distilgpt2"
TEXTS = [
    "The run went wrong after three days of training.",
    "Nobody could say which line had made the first NaN.",
    "A prompt can be so long that its answer is cut off.",
]


class EachRowAlike(nn.Module):
    """Each row counts the same, however long its answer is."""

    def __init__(self):
        super().__init__()
        self.net = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()

    def forward(self, ids, mask, labels):
        logits = self.net(input_ids=ids, attention_mask=mask, use_cache=False).logits
        losses = F.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:], reduction="none")
        return (losses.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()  # culprit


class WithItsOwnLoss(EachRowAlike):
    def forward(self, ids, mask, labels):
        return self.net(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss


def batch(*rows_without_labels):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    text = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)
    labels[:, :4] = labels[list(rows_without_labels)] = -100
    return text.input_ids, text.attention_mask, labels


def test_it_is_analysed_as_on_cuda_with_a_rule_for_every_op():
    with torch.autocast("cpu", torch.bfloat16):
        report = fxnan.analyze(EachRowAlike(), batch(), device="cuda")
    assert not [each for each in report.unchecked if each.reason != "python value"], report
    assert alarms(report) and all(map(is_culprit, alarms(report))), report


@pytest.mark.parametrize("entry", ["watch", "guard"])
def test_it_trains_until_a_row_has_no_labels(entry, device):
    event = event_under(entry, model := EachRowAlike(), [batch(), batch(), batch(), batch(2)], device)
    assert is_culprit(event) and event.samples == (2,) and is_finite(model)


@pytest.mark.parametrize("entry", ["watch", "guard"])
def test_its_own_loss_fails_only_when_no_row_has_labels(entry, device):
    event = event_under(entry, WithItsOwnLoss(), [batch(), batch(2), batch(0, 1, 2)], device)
    assert event.kind == "empty-mean" and "-100" in event.fix
