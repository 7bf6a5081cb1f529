"""CUDA's own choice of kernels, forward and backward, on fake tensors. Run under `tests/rigs/fake_cuda`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import fxnan
from fxnan.graph.step import info
from fxnan.runtime.compiled import graph
from fxnan.runtime.compiled.plan import plan_guards
from tests.rigs.generated import generated, inductor

aten = torch.ops.aten


@pytest.fixture
def plans(monkeypatch):
    found = []
    monkeypatch.setattr(graph, "plan_guards", lambda step: found.append(plan_guards(step)) or found[-1])
    return found


def made(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def attention(backend):
    def attend(x):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    return lambda: (attend, (made(2, 4, 50, 64),))


def packed():
    def attend(x, starts):
        return aten._flash_attention_forward(x, x, x, starts, starts, 8, 8, 0.0, True, False)[0]

    return attend, (made(16, 4, 64), torch.empty(3, dtype=torch.int32))


def float8():
    def product(x, y, scale):
        narrow = (each.clamp(-448, 448).to(torch.float8_e4m3fn) for each in (x, y))
        return torch._scaled_mm(next(narrow), next(narrow).T, scale, scale, out_dtype=torch.bfloat16)

    return product, (made(16, 32).detach(), made(16, 32).detach(), torch.empty(()))


def grouped():
    def product(x, y, rows, columns, ends):
        x, y = (each.clamp(-448, 448).to(torch.float8_e4m3fn) for each in (x, y))
        return torch._scaled_grouped_mm(x, y.mT, rows, columns, ends, out_dtype=torch.bfloat16)

    scales = torch.empty(32), torch.empty(2, 16)
    return product, (torch.empty(32, 64), torch.empty(2, 16, 64), *scales, torch.empty(2, dtype=torch.int32))


KERNELS = {
    "flash attention": attention(SDPBackend.FLASH_ATTENTION),
    "efficient attention": attention(SDPBackend.EFFICIENT_ATTENTION),
    "packed flash attention": packed,
    "float8": float8,
    "grouped float8": grouped,
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_healthy_kernel_has_a_rule_and_needs_no_guard(name, plans):
    assert generated(fxnan.Guard(), KERNELS[name])
    assert not [(info(each.fault.node).op, each.why) for each in plans[-1].suspects.values()]


def test_flex_attention_stays_one_kernel_each_way(plans):
    def build():
        return (lambda x: flex_attention(x, x, x, lambda score, *_: score.tanh()).sum()), (made(2, 4, 256, 64),)

    for plain, guarded in zip(generated(inductor, build), generated(fxnan.Guard(), build), strict=True):
        assert guarded.source.count("def triton_tem_") == plain.source.count("def triton_tem_") == 1


def test_a_users_triton_kernel_is_guarded_and_so_is_the_rest_of_its_graph(plans):
    import triton
    import triton.language as tl

    @triton.jit
    def doubled(source, target, SIZE: tl.constexpr):
        places = tl.arange(0, SIZE)
        tl.store(target + places, 2 * tl.load(source + places))

    def step(x, weight):
        out = torch.empty_like(x)
        doubled[(1,)](x, out, SIZE=16)
        return (out * weight).log().sum()

    generated(fxnan.Guard(), lambda: (step, (torch.empty(16), made(16, dtype=torch.float32))))
    ops = {info(each.fault.node).op for each in plans[-1].suspects.values()}
    assert "log" in ops and any("triton" in op for op in ops)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_analysis_casts_as_cudas_autocast_does(dtype):
    def dtypes(x, layers):
        half = layers[0](x)
        results = [half, half.softmax(1), half.sum(), half.pow(2), half + x, F.normalize(half), half.cumsum(0)]
        results += [
            F.softplus(half),
            F.mse_loss(half, half),
            half.tanh(),
            torch.addcmul(half, x, half),
            layers[1](half),
        ]
        return [each.dtype for each in results], half

    def layers():
        return nn.ModuleList([nn.Linear(4, 4), nn.LayerNorm(4)])

    with FakeTensorMode(), torch.device("cuda"):
        x, on_cuda = torch.empty(3, 4), layers()
        with torch.autocast("cuda", dtype):
            expected, _ = dtypes(x, on_cuda)

    def model(x):
        found, half = dtypes(x, on_cpu)
        assert found == expected
        return half

    on_cpu = layers()
    with torch.autocast("cpu", dtype):
        fxnan.analyze(model, torch.rand(3, 4), device="cuda")
