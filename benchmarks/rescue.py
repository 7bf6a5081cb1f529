"""Train a small GPT through three kinds of trouble, and compare what each defence leaves of the run.

    scripts/python -m benchmarks.rescue [--seed 0]

It fails if a run under `on_fault="rewind"` ends more than 5% above the undisturbed one.
"""

import argparse
import contextlib
import statistics
import sys
import warnings
from collections import deque

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn

import fxnan

WORDS, LENGTH, WIDTH, STEPS, TROUBLE = 48, 16, 48, 1200, 500
MOST_LOSS = 1.05
TROUBLES = ("a bad shard", "a rate spike", "a flipped bit")
DEFENCES = ("plain Python", "clipping to 1", "a six-deviation skip", "rewind")


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, text, weights):
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        scores = self.head(self.blocks(self.words(text[:, :-1]) + self.places.weight, causal, is_causal=True))
        return (F.cross_entropy(scores.transpose(1, 2), text[:, 1:], reduction="none").mean(1) * weights).mean()


def corpus(rows):
    """Each word depends on the third before it, so the model needs its attention."""
    odds, text = (4 * torch.randn(WORDS, WORDS)).softmax(1), torch.randint(WORDS, (rows, LENGTH + 1))
    for place in range(3, LENGTH + 1):
        text[:, place] = torch.multinomial(odds[text[:, place - 3]], 1)[:, 0]
    return text


def is_an_outlier(value, last):
    is_far = len(last) > 16 and not value <= statistics.fmean(last) + 6 * statistics.stdev(last)
    last.extend([] if is_far else [value])
    return is_far


def final_loss(trouble, defence, seed):
    torch.manual_seed(seed)
    (*batches, _), model = (text := corpus(16 * STEPS + 2048)).split([16] * STEPS + [2048]), Gpt()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    losses, norms = deque(maxlen=128), deque(maxlen=128)
    for step, batch in enumerate(batches):
        rate, weights = 4e-3 * min(1, 2 - 2 * step / STEPS), torch.ones(16)
        if trouble == "a bad shard" and TROUBLE <= step < TROUBLE + 12:  # its rows' weights are random bytes
            weights = torch.randint(-(2**31), 2**31, (16,), dtype=torch.int32).view(torch.float32)
        if trouble == "a rate spike" and TROUBLE <= step < TROUBLE + 40:
            rate *= 500
        if trouble == "a flipped bit" and step == TROUBLE:
            model.blocks.layers[0].linear2.bias.detach().view(torch.int32).numpy()[3] ^= 1 << 30
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (loss := model(batch, weights)).backward()
        if defence == "clipping to 1":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if defence == "a six-deviation skip":
            norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()
            if is_an_outlier(loss.item(), losses) | is_an_outlier(norm, norms):
                continue
        optimizer.step()
    with torch.no_grad():
        return model(text[-2048:], 1.0).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed, rows = parser.parse_args().seed, []
    undisturbed = final_loss(None, "plain Python", seed)
    for trouble in TROUBLES:
        row = [trouble]
        for defence in DEFENCES:
            block = fxnan.run(on_fault="rewind") if defence == "rewind" else contextlib.nullcontext()
            with warnings.catch_warnings(record=True), contextlib.suppress(fxnan.NonFiniteError), block:
                row.append(float("nan"))
                row[-1] = final_loss(trouble, defence, seed)
        rows.append([*row, len(block.rewinds), row[-1] / undisturbed])
    print(f"the undisturbed run ends with a test loss of {undisturbed:.3f}")
    print(tabulate(rows, ["", *DEFENCES, "rewinds", "rewind / undisturbed"], floatfmt=".3f"))
    return not all(row[-1] <= MOST_LOSS for row in rows)


if __name__ == "__main__":
    sys.exit(main())
