"""The code that Inductor generates for an H100, without running it. Import this in a process under `fake_cuda`."""

import contextlib
import types

import torch
import torch._functorch.config as functorch_config
import torch._inductor.graph
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.rigs import without_driver  # noqa: F401

functorch_config.force_non_lazy_backward_lowering = True
_graphs = []


def _reads(kernel):
    sizes = {}
    for each in () if kernel.is_extern() else kernel.read_writes.reads:
        sizes[each.name] = max(sizes.get(each.name, 0), each.numbytes_hint())
    return sum(sizes.values())


def _only_generate(self):
    source = self.codegen()[0].value
    with V.set_graph_handler(self):
        _graphs.append(types.SimpleNamespace(source=source, reads=sum(map(_reads, self.scheduler.nodes))))
    self.cache_key, self.cache_path, self.cache_linemap = "x", "", []
    return types.SimpleNamespace(call=lambda args: None, runner=None)


torch._inductor.graph.GraphLowering.compile_to_module = _only_generate


class _Compiled(BaseException):
    """Stops before any kernel would run."""


def inductor(graph, inputs):
    return torch._TorchCompileInductorWrapper(None, None, None)(graph, inputs)


def generated(compiler, build, autocast=None):
    """The forward and the backward graph of what `build` gives: a function and its arguments.

    Each has its Python and Triton `source`, and as `reads` the bytes that its Triton kernels load, each operand once.
    """
    torch.compiler.reset()
    _graphs.clear()

    def backend(graph, inputs):
        compiler(graph, inputs)
        raise _Compiled

    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda"):
        function, args = build()
    with (
        contextlib.suppress(_Compiled),
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast("cuda", autocast, enabled=autocast is not None),
    ):
        torch.compile(function, backend=backend, fullgraph=True)(*args)
    return list(_graphs)
