"""Faults in code that the user cannot edit: the library's line, the user's call, and advice that works."""

import pytest
import torch
import transformers
from torch import nn

import fxnan
from benchmarks.models import gpt2_job
from benchmarks.t5_headroom import batches
from tests.runtime.common import caught


def assert_both_lines(found, file, text):
    library, _, user = str(found.error).partition("called from")
    assert found.event.file.endswith(file) and text in library and "# the call" in user


def test_gpt2_with_every_label_ignored():
    model, (tokens,) = gpt2_job(batch=2, length=8, layers=1, width=32, vocabulary=50)
    with fxnan.watch():
        model.net(tokens, labels=tokens.masked_fill(torch.tensor([[True], [False]]), -100)).loss.backward()
    with caught() as found:
        model.net(tokens, labels=torch.full_like(tokens, -100)).loss.backward()  # the call
    assert_both_lines(found, "loss_utils.py", "cross_entropy")
    assert found.event.fix.startswith("every label that the loss reads is -100")


def test_wav2vec2_with_too_short_a_clip():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(conv_dim=[8] * 7, mask_time_prob=0, **sizes)
    model, labels = transformers.Wav2Vec2ForCTC(config), torch.tensor([[5, 6, -100, -100], [5, 6, 7, 8]])
    with fxnan.watch():
        model(torch.randn(2, 4000), labels=labels).loss.backward()
    with caught() as found:
        model(torch.randn(2, 1200), labels=labels).loss.backward()  # the call
    assert_both_lines(found, ".py", "ctc_loss")
    assert found.event.samples == (1,) and "set `config.ctc_zero_infinity = True` on the model" in found.event.fix

    model.zero_grad()
    model.config.ctc_zero_infinity = True
    with fxnan.watch():
        model(torch.randn(2, 1200), labels=labels).loss.backward()


def t5_step(model, batch, dtype):
    with torch.autocast("cpu", dtype):
        loss = model(**batch).loss  # the call
    loss.backward()


def assert_t5_overflows_in_float16_only(model, batch):
    with fxnan.watch():
        t5_step(model, batch, torch.bfloat16)
    with caught() as found:
        t5_step(model, batch, torch.float16)
    assert_both_lines(found, "modeling_t5.py", "self.wo(")
    assert found.event.kind == "overflow" and found.event.fix.endswith("to bfloat16") and found.event.diagnosis.tried


def test_t5_with_large_activations():
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model, tokens = transformers.T5ForConditionalGeneration(config), torch.randint(20, (2, 5))
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense
    for layer in (feed_forward.wi, feed_forward.wo):
        layer.weight.data *= 1000
    assert_t5_overflows_in_float16_only(model, {"input_ids": tokens, "labels": tokens})


def test_pretrained_flan_t5_small(long):
    if not long:
        pytest.skip("it downloads a model; run with --long")
    model = transformers.T5ForConditionalGeneration.from_pretrained("google/flan-t5-small")
    assert_t5_overflows_in_float16_only(model, next(batches("google/flan-t5-small")))


@pytest.mark.parametrize(("batch_first", "trains"), [(True, True), (False, True), (True, False)])
def test_attention_with_a_row_that_is_all_padding(batch_first, trains):
    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first).train(trains)
    x, padding = (
        torch.randn(3, 6, 8).transpose(0, int(not batch_first)),
        torch.arange(6) >= torch.tensor([[6], [2], [0]]),
    )

    def step(padding, **options):
        with torch.set_grad_enabled(trains):
            output, _ = attention(x, x, x, key_padding_mask=padding, **options)  # the call
        return output.sum().backward() if trains else output

    with fxnan.watch():
        step(padding[[0, 1, 1]])
        step(padding, need_weights=False) if trains else None
    with caught() as found:
        step(padding)
    assert (found.event.kind, found.event.samples) == ("masked-softmax", (2,))
    assert "# the call" in str(found.error) and found.event.stack[-1].in_torch
    assert found.event.fix.startswith("leave one position") and ("need_weights=False" in found.event.fix) == trains


def test_an_overflow_of_float32_is_not_put_down_to_float16():
    with caught() as found:
        scores = transformers.TemperatureLogitsWarper(1e-45)(None, torch.ones(1, 2).half().float())
    assert scores.isinf().all() and found.event.kind == "overflow" and "float16" not in found.event.fix


def test_inside_a_distribution_the_advice_points_at_the_argument():
    shape = torch.full((1,), 2.0, requires_grad=True)
    with caught() as found:
        torch.distributions.Beta(shape, shape).log_prob(torch.zeros(1)).backward()
    assert found.event.fix.endswith("do that to the argument from which the operand comes")
