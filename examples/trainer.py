"""A small GPT-2 under Hugging Face's Trainer. In one batch, truncation has left no label that counts.

Needs the extra: pip install ".[transformers]"
"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import fxnan
from fxnan.integrations.transformers import FxnanCallback

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0))

rows = []
for prompt_length in (40, 3, 5, 4):  # only the reply is learned, and the first one lies beyond the 16 tokens
    tokens = torch.randint(100, (16,))
    rows.append({"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(16) < prompt_length, -100)})

with tempfile.TemporaryDirectory() as folder:
    quiet = {"disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
    arguments = TrainingArguments(folder, per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True, **quiet)
    callback = FxnanCallback(on_fault="skip", capture_dir=f"{folder}/faults")
    Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()

    capture = fxnan.load_capture(f"{folder}/faults")
    print(f"The labels at step {capture.event.step}:", capture.kwargs["labels"].unique().tolist())

print("The weights are still finite:", all(weight.isfinite().all() for weight in model.parameters()))
