"""Importing this makes Inductor compile graphs on the device "sim" as it would for an H100, and interprets the kernels.

Each graph is shown to Inductor as a graph on CUDA, so its CUDA lowerings, fusions and block sizes apply. Any build of
PyTorch will do. Import it in a process under `interpreted`, from which it cannot be taken out again.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._inductor.compile_fx as compile_fx
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from tests.rigs import accelerator, interpreter, without_driver  # noqa: F401
from tests.rigs.kernel_code import kernel_codes

SIM, CUDA = torch.device("sim", 0), torch.device("cuda", 0)
_H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)
_LOADED = "async_compile.wait(globals())"  # the kernels' sources stand before this line, and their calls after it
_ON_SIM = {
    r"torch\.cuda\._DeviceGuard": "torch.sim.device",
    r"torch\.cuda\.set_device\(0\)|get_raw_stream\(0\)": "None",
    r"\bempty_strided_cuda": "torch.sim.unwritten",
    r"'cuda(:0)?'": "'sim'",
}
_compile, _generate = compile_fx._compile_fx_inner, GraphLowering.codegen


@dataclass
class Launch:
    """Says how one kernel ran."""

    name: str
    source: str
    sizes: dict[str, int]
    """It holds the numbers of elements that were passed, such as `xnumel`, and the block sizes."""
    tensors: dict[str, torch.Tensor]
    """These are meta tensors, so that a launch keeps no memory alive."""
    is_backward: bool
    has_masked: bool


launches: list[Launch] = []


def _compile_for_cuda(module, inputs, *args, **kwargs):
    with _shown_on_cuda(module, inputs):
        return _compile(module, inputs, *args, **kwargs)


@contextlib.contextmanager
def _shown_on_cuda(module, inputs):
    """The other half of the graph shares some of the fake tensors, so all go back to "sim" afterwards."""
    moved = _move(module, inputs, SIM, CUDA)
    try:
        yield
    finally:
        _move(module, moved, CUDA, SIM)


def _move(module, tensors, old, new):
    def renamed(value):
        return new if isinstance(value, torch.device) and value.type == old.type else value

    for node in module.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), renamed)
    values = tree_leaves([tensors, [node.meta.get("val") for node in module.graph.nodes]])
    fakes = [value for value in values if isinstance(value, FakeTensor)]
    for fake in fakes:
        fake.fake_device = renamed(fake.fake_device)
    module.recompile()
    return fakes


def _generate_for_sim(lowering):
    """Leave the kernels as they are, and make the code that calls them allocate on "sim"."""
    wrapper, *rest = _generate(lowering)
    kernels, _, calls = wrapper.value.partition(_LOADED)
    for pattern, replacement in _ON_SIM.items():
        calls = re.sub(pattern, replacement, calls)
    wrapper.value = re.sub(r"from torch._C import _cuda_.*", "", kernels) + _LOADED + calls
    return wrapper, *rest


def _unwritten(shape, strides, dtype):
    """Set every bit of new memory, so that a float or a flag which no kernel writes raises an alarm."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=SIM)
    torch.empty(0, dtype=torch.uint8, device=SIM).set_(tensor.untyped_storage()).fill_(255)
    return tensor


def _run(tuner, *args, stream):
    """Inductor would time several block sizes. This takes the one with the fewest programs, which is quickest here."""
    config = max(tuner.configs, key=lambda config: config.kwargs.get("XBLOCK", 1))
    args, grid = tuner._interpret_args_grid(args, config)
    has_masked = interpreter.launch(tuner.fn, grid, args, config.kwargs)
    named = dict(zip(tuner.fn.arg_names, args, strict=False))
    launches.append(
        Launch(
            name=tuner.fn.__name__,
            source=kernel_codes(Path(tuner.filename).read_text())[0],
            sizes={name: arg for name, arg in named.items() if isinstance(arg, int)} | config.kwargs,
            tensors={name: arg.to("meta") for name, arg in named.items() if isinstance(arg, torch.Tensor)},
            is_backward=torch._C._current_graph_task_id() != -1,
            has_masked=has_masked,
        )
    )


torch.ops.sim.allow_fake_cuda()
torch.sim.unwritten = _unwritten
CudaInterface.is_bf16_supported = lambda including_emulation=False: True
torch.cuda.get_device_properties = CudaInterface.get_device_properties = lambda device=None: _H100
compile_fx._compile_fx_inner = _compile_for_cuda
GraphLowering.codegen = _generate_for_sim
CachingAutotuner.run = _run
