"""What the benchmarks of the guard and of `watch` share: the jobs, their command line, and one training step."""

import argparse
import contextlib
from itertools import accumulate

import torch

from benchmarks.models import gpt2_job, mlp_job, resnet18_job, vit_job

JOBS = {"resnet18": resnet18_job, "gpt2": gpt2_job, "vit": vit_job, "mlp": mlp_job}
GPU_SIZES = {
    "resnet18": {"batch": 64, "size": 224},
    "gpt2": {"batch": 8, "length": 1024, "layers": 12, "width": 768, "vocabulary": 50257},
    "vit": {"batch": 128, "layers": 12},
    "mlp": {},
}
TINY_SIZES = {
    "resnet18": {"batch": 4, "size": 32},
    "gpt2": {"batch": 2, "length": 16, "layers": 1, "width": 64, "vocabulary": 256},
    "vit": {"batch": 2, "size": 32, "layers": 1},
    "mlp": {},
}


def parser_for(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", type=job_named, default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--device", type=device_named, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of autocast")
    parser.add_argument("--mode", choices=["default", "reduce-overhead", "max-autotune"], default="default")
    parser.set_defaults(cpu_sizes={})
    return parser


def job_named(name):
    if name not in JOBS:
        raise argparse.ArgumentTypeError(f"no model {name}; choose from {', '.join(JOBS)}")
    return name


def device_named(name):
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("there is no CUDA device")
    return torch.device(name)


def setting(options):
    device = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else options.device
    return f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads, {options.dtype}, {options.mode}"


class Training:
    """A job's model and batch, the same each time. Calling it takes one step; float16 has a `GradScaler`."""

    def __init__(self, job, options, backend=None, around=contextlib.nullcontext, **inductor_options):
        """`around` gives a context for each step."""
        torch.manual_seed(0)
        sizes = GPU_SIZES if options.device.type == "cuda" else options.cpu_sizes
        model, batch = JOBS[job](**sizes.get(job, {}))
        self.device, self.dtype = options.device, getattr(torch, options.dtype)
        self.model, self.batch = model.to(self.device), [tensor.to(self.device) for tensor in batch]
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.forward, self.around = model, around
        if backend is not None:
            settings = torch._inductor.list_mode_options(options.mode) | inductor_options
            self.forward = torch.compile(model, backend=backend, options=settings)

    def __call__(self):
        with self.around():
            self._step()
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def _step(self):
        self.optimizer.zero_grad()
        if self.dtype == torch.float32:
            self.forward(*self.batch).backward()
            self.optimizer.step()
        else:
            with torch.autocast(self.device.type, self.dtype):
                loss = self.forward(*self.batch)
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()


def peak_bytes(step):
    """The most that tensors hold at once in two steps, with the weights, the buffers and the batch."""
    step.optimizer.zero_grad()
    if step.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step(), step()
        return torch.cuda.max_memory_allocated()
    with torch.profiler.profile(profile_memory=True) as profile:
        step(), step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(accumulate(changes)) + sum(
        t.nbytes for t in (*step.model.parameters(), *step.model.buffers(), *step.batch)
    )
