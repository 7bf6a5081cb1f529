"""A LoRA fine-tune of distilgpt2 that knows nothing of fxnan. Truncation leaves one row with no label that counts.

pip install ".[transformers]" peft
fxnan run --capture-dir faults examples/lora.py
"""

import tempfile

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

BASE, LENGTH = "distilbert/distilgpt2", 16
PAIRS = [
    ("What colour is the sky?", " It is blue."),
    ("How many legs has a cat?", " It has four."),
    ("Please read all of this long question about the weather in spring, and then tell me if it rains.", " It does."),
    ("What do bees make?", " They make honey."),
]


def build():
    set_seed(0)
    settings = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), settings)


def encode(tokenizer, question, answer):
    """Only the answer is learned."""
    asked, said = tokenizer(question).input_ids, tokenizer(answer).input_ids
    return {"input_ids": (asked + said)[:LENGTH], "labels": ([-100] * len(asked) + said)[:LENGTH]}


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    rows = [encode(tokenizer, *pair) for pair in PAIRS]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
        arguments = TrainingArguments(folder, per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True, **quiet)
        Trainer(build(), arguments, train_dataset=rows).train()
