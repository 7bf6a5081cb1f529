"""The witness search on large models with a planted fault: its time, its memory, and whether it leaves a trace.

It downloads three pretrained models, and needs torchvision. Each measurement runs in a process of its own.
"""

import argparse
import hashlib
import json
import resource
import subprocess
import sys
import time
import warnings

import torch
import torch.nn.functional as F
import transformers as hf
from tabulate import tabulate
from torch import nn

import fxnan
from benchmarks.zoo_models import Job, detector
from tests.lines import is_culprit

BUDGET = 60
MOST_MEMORY = 2.0
"""Times the peak of a process that trains one plain step."""
SENTENCES = ["The loss went to NaN after three days.", "Nobody had changed the data loader."]


class UnitLength(nn.Module):
    def forward(self, features):
        return features / features.norm(dim=1, keepdim=True)  # culprit


def mask_rcnn():
    """Box features are scaled to length 1 without an eps, after a ReLU."""
    job = detector("maskrcnn_resnet50_fpn")
    job.model.roi_heads.box_head = nn.Sequential(job.model.roi_heads.box_head, UnitLength())
    return job


def gpt2():
    """An entropy bonus is written with log(softmax)."""

    def loss(output):
        chances = output.logits.softmax(-1)
        return output.loss + 0.01 * (chances * chances.log()).sum(-1).mean()  # culprit

    name = "openai-community/gpt2"
    tokens = hf.AutoTokenizer.from_pretrained(name)(SENTENCES[:1], return_tensors="pt").input_ids
    ranges = dict.fromkeys(("input_ids", "labels"), (0, 50256))
    return Job(
        hf.AutoModelForCausalLM.from_pretrained(name).train(), {"input_ids": tokens, "labels": tokens}, ranges, loss
    )


def minilm():
    """The distance between two sentences is the root of a sum of squares."""

    def loss(output):
        first, second = output.last_hidden_state.mean(1)
        return (first - second).square().sum().sqrt()  # culprit

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = hf.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt").input_ids
    return Job(hf.AutoModel.from_pretrained(name), {"input_ids": tokens}, {"input_ids": fxnan.TokenIds(30522)}, loss)


def resnet():
    """The log of a sigmoid stands in for logsigmoid."""

    def loss(output, target):
        chances = output.logits.sigmoid()
        return -(F.one_hot(target, 1000) * chances.log()).mean()  # culprit

    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    ranges = {"pixel_values": (-3, 3), "target": fxnan.Labels(1000)}
    return Job(model, {"pixel_values": torch.rand(1, 3, 224, 224)}, ranges, loss, torch.tensor([7]))


MODELS = {"Mask R-CNN": mask_rcnn, "GPT-2": gpt2, "all-MiniLM-L6-v2": minilm, "ResNet-50": resnet}


def step_fails(job, args, kwargs, target):
    output = job.model(*args, **kwargs)
    loss = job.loss_fn(output) if target is None else job.loss_fn(output, target)
    loss.backward()
    gradients = [weight.grad for weight in job.model.parameters() if weight.grad is not None]
    return not all(tensor.isfinite().all() for tensor in (loss, *gradients))


def fingerprint(model):
    digest = hashlib.sha256(torch.get_rng_state().numpy())
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(tensor.detach().contiguous().numpy())
    return digest.digest(), [m.training for m in model.modules()], [w.grad is None for w in model.parameters()]


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(name, mode):
    torch.manual_seed(0)
    job = MODELS[name]()
    if mode == "step":
        example = ((), job.example_input) if isinstance(job.example_input, dict) else (job.example_input, {})
        return {"fails": step_fails(job, *example, job.target), "bytes": peak_bytes()}
    before, start = fingerprint(job.model), time.perf_counter()
    report = fxnan.analyze(**vars(job), **({"confirm": True, "budget": BUDGET} if mode == "search" else {}))
    result = {"seconds": time.perf_counter() - start, "bytes": peak_bytes(), "same": fingerprint(job.model) == before}
    finding = next(filter(is_culprit, report.findings))
    print(report, file=sys.stderr)
    if (witness := finding.witness) is not None:
        job.model.load_state_dict(witness.state, strict=False)
        torch.manual_seed(witness.seed or 0)
        if step_fails(job, witness.args, witness.kwargs, witness.target):
            result["witness"] = witness.description.rpartition(": ")[0]
    return result | {"edit": bool(finding.edit)}


def row(name):
    """The model's line of the table, and whether it meets the targets."""
    command = [sys.executable, "-m", __spec__.name, name, "--mode"]
    outputs = (subprocess.check_output([*command, mode], text=True) for mode in ("step", "default", "search"))
    step, default, search = (json.loads(output.splitlines()[-1]) for output in outputs)
    ratio, extra = search["bytes"] / step["bytes"], search["seconds"] - default["seconds"]
    cells = [name, f"{default['seconds']:.0f} s", f"{search['seconds']:.0f} s"]
    cells += [f"{ratio:.2f} ({search['bytes'] / 1e9:.1f} GB)", search["same"], search["edit"], search.get("witness")]
    is_within = ratio <= MOST_MEMORY and extra <= 1.5 * BUDGET + default["seconds"]
    return cells, is_within and search["same"] and "witness" in search and not step["fails"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--mode", choices=("step", "default", "search"), help="take one measurement in this process")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    if options.mode:
        return print(json.dumps(measure(options.names[0], options.mode)))
    results = [row(name) for name in options.names or MODELS]
    headers = ["model", "default", "confirm=True", "peak memory / a step's", "untouched", "edit", "witness"]
    print(f"torch {torch.__version__}\n{tabulate([cells for cells, _ in results], headers, tablefmt='github')}")
    return not all(ok for _, ok in results)


if __name__ == "__main__":
    sys.exit(main())
