"""Kernels that write to a tensor's memory behind PyTorch's back, as hand-written Triton and CUDA kernels do."""

import ctypes
import itertools

import numpy
import pytest
import torch

import fxnan
from tests.lines import source_at


def by_address(x, out):
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)  # kernel


def by_array(x, out):
    numpy.copyto(out.numpy(), x.numpy())  # kernel


def unseen(x, out):
    """As a C++ extension, which asks Python for nothing."""
    with torch._C.DisableTorchFunction():
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)


class Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, make, kernel):
        out = make(x)
        kernel(x.detach(), out)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, None


MAKERS = {
    "empty": lambda x: torch.empty(x.shape),
    "empty_like": torch.empty_like,
    "new_empty": lambda x: x.new_empty(x.shape),
    "a view of empty": lambda x: torch.empty(2, *x.shape)[1],
    "zeros": torch.zeros_like,
    "empty and zero_": lambda x: torch.empty_like(x).zero_(),
    "a clone": lambda x: (x * 0).clone(),
}


@pytest.mark.parametrize(
    ("kernel", "maker"),
    [*itertools.product([by_address, by_array], MAKERS), *((unseen, each) for each in MAKERS if each != "a clone")],
)
def test_what_a_raw_kernel_writes_is_unknown_and_unchecked(kernel, maker):
    def model(x):
        return (Launch.apply(x, MAKERS[maker], kernel) + 1).log().sum()

    report = fxnan.analyze(model, torch.rand(4, requires_grad=True), ranges={"x": (-5, 5)})
    (place,) = (each for each in report.unchecked if each.op == "raw_kernel")
    assert place.file == __file__ and (kernel is unseen or "# kernel" in source_at(place))
    assert "log-domain" in {each.kind for each in report.findings}


def test_memory_that_pytorch_fills_is_known():
    def model(x):
        out = torch.empty(2, 4)
        out[0], out[1] = x.sigmoid(), 0.5
        assert x.data_ptr() % 4 == 0
        return (torch.empty_like(out).copy_(out) + torch.empty(4).uniform_() + 1).log().sum()

    report = fxnan.analyze(model, torch.rand(4, requires_grad=True), ranges={"x": (-5, 5)})
    assert not report.unchecked and not report.findings


def test_numbers_that_pytorch_itself_copies_into_a_tensor_are_no_raw_kernel():
    def loss(x):
        return torch.nn.functional.ctc_loss(x.log_softmax(-1), torch.ones(3), [4], [3], zero_infinity=True)

    assert fxnan.analyze(loss, torch.randn(4, 8, requires_grad=True)).ok
