"""What the analysis costs: the range pass against `make_fx`, its growth with depth, and a model of 8B weights."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import LlamaConfig, LlamaForCausalLM

import fxnan
from fxnan.graph.program import program_of
from fxnan.graph.record import record
from fxnan.ranges.inputs import input_ranges
from fxnan.ranges.registry import has_rule
from fxnan.ranges.sources import analyse_step
from fxnan.trace.tracer import Tracer

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
TINY = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


def tiny_llama(layers):
    """Its tensors are tiny, so that `make_fx` spends its time on tracing and not in kernels."""
    tokens = torch.randint(100, (2, 16))
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **TINY))
    return model, {"input_ids": tokens, "labels": tokens}


def range_pass(layers):
    """A function that runs the pass, and the number of nodes."""
    program = program_of(*tiny_llama(layers))
    step, _ = record(program, has_rule, Tracer)
    inputs = input_ranges(program.inputs, {})
    return (lambda: analyse_step(step, inputs)), len(step.graph.nodes)


def tracing(layers):
    model, batch = tiny_llama(layers)

    def step(weights, batch):
        loss = torch.func.functional_call(model, weights, (), batch).loss
        return torch.autograd.grad(loss, list(weights.values()))

    def trace():
        return make_fx(step)(dict(model.named_parameters()), batch)

    return trace, len(trace().graph.nodes)


def compare(rounds):
    jobs = {"make_fx": tracing(11), "range pass": range_pass(50), "range pass, a tenth of the layers": range_pass(5)}
    costs = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, (run, nodes) in jobs.items():
            start = time.perf_counter()
            run()
            costs[name].append((time.perf_counter() - start) / nodes)
    for name, (_, nodes) in jobs.items():
        print(f"{name}: {nodes} nodes, {statistics.median(costs[name]) * 1e6:.0f} us a node")
    traced, deep, shallow = costs.values()
    handled = statistics.median(2500 * a / b for a, b in zip(traced, deep, strict=True))
    growth = statistics.median(a / b for a, b in zip(deep, shallow, strict=True))
    print(f"nodes analysed while make_fx traces 2,500: {handled:,.0f} (target: 10,000)")
    print(f"cost of a node with 10 times the layers: {growth:.2f} times")
    return handled >= 10_000 and growth <= 1.25


def analyse_8b():
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA_3_8B)).bfloat16()
        tokens = torch.empty(1, 2048, dtype=torch.long)
    example = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    ranges = {"input_ids": fxnan.TokenIds(128256), "attention_mask": fxnan.Mask(), "labels": (0, 128255)}
    report = fxnan.analyze(model, example, ranges=ranges, confirm=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"verdict": str(report).splitlines()[0], "ok": report.ok, "bytes": peak}))


def large_model():
    """In a process of its own, so that time and memory include the imports and building the model."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", __spec__.name, "--only-8b"], text=True)
    seconds, result = time.perf_counter() - start, json.loads(output.splitlines()[-1])
    print(f"Llama-3-8B on meta: {seconds:.0f} s, {result['bytes'] / 1e9:.2f} GB (targets: 60 s, 2 GB)")
    print(result["verdict"])
    return result["ok"] and seconds < 60 and result["bytes"] < 2e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only-8b", action="store_true", help="analyse the large model in this process")
    options = parser.parse_args()
    if options.only_8b:
        analyse_8b()
    else:
        sys.exit(not all([large_model(), compare(options.rounds)]))
