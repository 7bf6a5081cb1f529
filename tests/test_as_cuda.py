"""`analyze(device="cuda")` on a machine that may have no GPU: CUDA's autocast, and TF32."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxnan
from tests.lines import alarms, is_culprit

HALVES = [torch.float16, torch.bfloat16]
pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


class After(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x)).float().mean()


def analysed(function, device, dtype=torch.float16, autocast="cpu"):
    with torch.autocast(autocast, dtype):
        return fxnan.analyze(After(function), torch.rand(3, 4), ranges={"x": (0, 1)}, device=device)


@pytest.fixture
def tf32():
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision

    def choose(products, convolutions):
        matmul.fp32_precision, conv.fp32_precision = ("tf32" if each else "ieee" for each in (products, convolutions))

    yield choose
    matmul.fp32_precision, conv.fp32_precision = before


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-8)


@pytest.mark.parametrize("autocast", ["cpu", "cuda"])
@pytest.mark.parametrize("function", [F.normalize, rms_norm])
def test_what_cuda_runs_in_float32_has_no_float16_fault_in_forward(function, autocast):
    assert any(each.phase == "forward" for each in alarms(analysed(function, None)))
    assert not any(each.phase == "forward" for each in alarms(analysed(function, "cuda", autocast=autocast)))


@pytest.mark.parametrize("dtype", HALVES)
def test_each_op_has_the_dtype_that_cuda_gives_it(dtype):
    seen = {}

    def function(x):
        with torch.autocast("cuda", enabled=False):
            outside = x.float() @ x.float().T
        results = {"linear": x, "softmax": x.softmax(1), "sum": x.sum(), "exp": x.exp(), "relu": x.relu()}
        results |= {"norm": F.layer_norm(x, (4,)), "pool": F.avg_pool3d(x[None, None], 1), "outside": outside}
        results |= {"made": torch.ones(4, device="cuda") + x.cuda().to("cuda:0"), "qr": torch.trace(x.float())}
        seen.update({name: each.dtype for name, each in results.items()})
        return x

    analysed(function, "cuda", dtype)
    assert {name for name, each in seen.items() if each == dtype} == {"linear", "relu", "pool"}


def test_bce_is_refused_as_it_is_under_cudas_autocast():
    def function(x):
        return F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x))

    assert not alarms(analysed(function, None, torch.bfloat16))
    with pytest.raises(fxnan.InputError, match="unsafe to autocast"):
        analysed(function, "cuda", torch.bfloat16)


def test_a_float16_fault_of_cudas_is_still_found():
    def function(x):
        return x / (x.relu() + 1e-9)  # culprit

    assert any(map(is_culprit, alarms(analysed(function, "cuda"))))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_and_a_custom_function_get_the_same_casts_again(reentrant):
    seen = []

    class Wide(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append(x.dtype)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    def inner(x):
        seen.append((shares := x.softmax(1)).dtype)
        return shares * Wide.apply(x)

    analysed(lambda x: checkpoint(inner, x, use_reentrant=reentrant), "cuda", torch.bfloat16)
    assert len(seen) >= 4 and set(seen) == {torch.float32}


def test_autocast_inside_the_model_and_a_model_on_meta():
    def function(x):
        with torch.autocast("cuda", torch.bfloat16):
            seen.append(((x @ x.T).dtype, (x @ x.T).softmax(1).dtype))
        return x

    for place in ("cpu", "meta"):
        seen = []
        fxnan.analyze(After(function).to(place), torch.rand(3, 4), device="cuda")
        assert set(seen) == {(torch.bfloat16, torch.float32)}


def test_nothing_stays_changed_and_no_other_thread_is_affected():
    def state():
        return torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")

    def elsewhere():
        with torch.autocast("cpu", torch.bfloat16):
            seen.append(torch.ones(2, dtype=torch.bfloat16).softmax(0).dtype)

    def function(x):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return x

    seen, before = [], (state(), torch.set_autocast_enabled)
    analysed(function, "cuda", torch.bfloat16)
    assert (state(), torch.set_autocast_enabled) == before and set(seen) == {torch.bfloat16}


WINDOW = torch.full((1, 1, 3, 3), 1 / 9)


def deviation_by_convolution(x):
    return (F.conv2d(x * x, WINDOW) - F.conv2d(x, WINDOW) ** 2 + 1e-4).sqrt().mean()  # culprit


def test_tf32_breaks_the_proof_of_a_variance(tf32):
    def report(device):
        return fxnan.analyze(deviation_by_convolution, torch.rand(1, 1, 5, 5), ranges={"x": (0, 1)}, device=device)

    tf32(False, True)
    assert not alarms(report(None)) and any(map(is_culprit, alarms(report("cuda"))))
    tf32(True, False)
    assert not alarms(report("cuda"))


@pytest.mark.parametrize("products", [False, True])
def test_the_assumptions_name_autocast_and_tf32(tf32, products):
    tf32(products, not products)
    text = " ".join(str(analysed(torch.relu, "CUDA:0", torch.bfloat16)).split())
    first, second = ("on", "off") if products else ("off", "on")
    assert "under CUDA's bfloat16 autocast" in text and f"{first} in matrix products and {second} in conv" in text
    assert "CUDA" not in str(analysed(torch.relu, "cpu"))


@pytest.mark.parametrize("device", ["gpu", "mps", 0])
def test_another_device_is_refused(device):
    with pytest.raises(fxnan.InputError, match='device must be "cuda"'):
        analysed(torch.relu, device)
