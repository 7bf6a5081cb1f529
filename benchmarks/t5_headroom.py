"""The headroom table on two pretrained models: t5-small is known to run in float16, and flan-t5-small is not."""

import sys

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

import fxnan

PAIRS = [
    ("translate English to German: The train leaves at noon, so we should pack now.", "Der Zug fährt am Mittag."),
    ("summarize: The river rose all night. By morning the lower fields were under water.", "The river flooded."),
    ("Answer the question: how many legs do three cats have?", "twelve"),
    ("Is this review positive or negative? The soup was cold and the waiter was rude.", "negative"),
]
EXPECTED_TO_FIT = {"google-t5/t5-small": True, "google/flan-t5-small": False}


def batches(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    for start in (0, 2):
        sources, targets = zip(*PAIRS[start : start + 2], strict=True)
        yield dict(tokenizer(list(sources), text_target=list(targets), padding=True, return_tensors="pt"))


def main():
    agrees = []
    for name, fits in EXPECTED_TO_FIT.items():
        model = T5ForConditionalGeneration.from_pretrained(name)
        for autocast in (True, False):
            table = fxnan.headroom(model, batches(name), autocast=autocast)
            print(f"{name}\n{table}\n")
            agrees.append(table.ok == fits)
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            print("losses under real float16 autocast:", [model(**batch).loss.item() for batch in batches(name)], "\n")
    return not all(agrees)


if __name__ == "__main__":
    sys.exit(main())
