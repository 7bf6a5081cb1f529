"""What goes into the graph: few guards, on the graph's own device, and nothing that waits for the host."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fxnan
from fxnan.graph.joint import step_of
from fxnan.graph.step import info
from fxnan.runtime.compiled import graph
from fxnan.runtime.compiled.flags import add_flags
from fxnan.runtime.compiled.plan import plan_guards
from fxnan.runtime.state.finite import FiniteCheck
from fxnan.runtime.state.snapshot import Snapshot

SYNCING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_flags_stay_on_the_device_and_add_no_sync(device, dtype):
    def forward(x, count):
        return (torch.ops.aten.div.Tensor(torch.ops.aten.log.default(x), torch.ops.aten.sqrt.default(count)),)

    with FakeTensorMode():
        args = torch.empty(4, 4, device=device, dtype=dtype), torch.empty(())
    module = make_fx(forward, tracing_mode="fake")(*args)
    before = set(module.graph.nodes)
    layout = add_flags(module, plan_guards(step_of(module.graph, [])), [], set())

    added = set(module.graph.nodes) - before
    assert {node.meta["val"].device.type for node in added} == {device}
    assert not any(SYNCING & set(node.target.tags) for node in added)
    flags = [node.meta["val"] for node in module.graph.output_node().args[0][1:]]
    if device == "cpu":
        assert [(flag.dtype, flag.numel()) for flag in flags] == [(torch.bool, size) for size in (3, 1, 1, 1)]
    else:  # a CPU kernel for the scalar's flag would break a CUDA graph
        assert [(flag.dtype, flag.numel()) for flag in flags] == [(torch.uint8, 16)] * 3 and not layout.suspects


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.devices = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if tensors := [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]:
            self.devices |= {each.device.type for each in tensors}
        if op.namespace == "aten" and not (tensors and op.is_view):
            self.seen.append(op)
        return result


def test_gradients_and_buffers_take_a_few_ops_on_cuda_and_none_waits():
    with FakeTensorMode():
        tensors = [torch.empty(size, device="cuda", dtype=dtype) for size in range(30) for dtype in DTYPES]
        with Ops() as ops:
            FiniteCheck(tensors)
            Snapshot(tensors)
    assert ops.devices == {"cuda"}
    assert len(ops.seen) == 3 * len(DTYPES) and not any(SYNCING & set(op.tags) for op in ops.seen)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.complex64])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_finite_check_is_exact(device, dtype):
    assert_exact(device, dtype)


def assert_exact(device, dtype):
    large = torch.full((70_001,), torch.finfo(dtype).max / 2, dtype=dtype, device=device)
    tensors = [large.clone() for _ in range(4)]
    tensors[1][-1], tensors[2][0], tensors[3][:2] = math.nan, -math.inf, large.new_tensor([math.inf, -math.inf])
    found = FiniteCheck(
        [*tensors, None, large[:0], torch.ones(2, dtype=torch.int64), tensors[2].cpu().to_sparse()]
    ).read()
    assert {position: str(peak) for position, peak in found.items()} == {1: "nan", 2: "inf", 3: "inf", 7: "inf"}


@pytest.mark.inductor
def test_only_hazards_are_guarded_although_inductor_decomposes_the_rest(monkeypatch):
    plans = []
    monkeypatch.setattr(graph, "plan_guards", lambda step: plans.append(plan_guards(step)) or plans[-1])

    def model(x):
        safe = F.layer_norm(x, (4,)).softmax(1) + F.normalize(x) + x.logsumexp(1, keepdim=True) + F.softplus(x)
        return safe.sum() + x.abs().sqrt().sum() + x.log().sum()

    torch.compile(model, backend=fxnan.guarded)(torch.rand(3, 4, requires_grad=True))
    places = [info(suspect.fault.node) for suspect in plans[-1].suspects.values()]
    assert sorted((place.op, place.phase) for place in places) == [
        ("log", "backward"),
        ("log", "forward"),
        ("sqrt", "backward"),
    ]
