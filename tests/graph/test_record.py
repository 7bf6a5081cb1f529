"""The recorded graph: writes through views, and the forward line of each backward op."""

import pytest
import torch

import fxnan
from tests.lines import is_culprit
from tests.soundness import result_range


def test_a_write_through_a_view_reaches_the_base_and_other_views():
    def written(x):
        out = x + 1
        column = out[:, 0]
        out[0] = -5
        return column

    x = result_range(written, torch.rand(3, 3))
    assert (x.low, x.high) == (-5, 2)


def test_what_is_wholly_overwritten_is_forgotten():
    def filled(x):
        out = torch.zeros(3, 2)
        out[:, 0] = x + 1
        out[:, 1] = x + 2
        return out

    x = result_range(filled, torch.rand(3))
    assert (x.low, x.high) == (1, 3)


def in_place(x):
    y = x * x
    y.sqrt_()  # culprit
    return y + 1


def in_place_on_a_view(x):
    y = x * x
    y[1:].sqrt_()  # culprit
    return y + 1


def in_place_with_a_saved_clone(x):
    y = x * x
    y.pow_(0.5)  # culprit
    return y + 1


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0]  # culprit


def penalty(x):
    (slope,) = torch.autograd.grad((3 * x).tanh().sum(), x, create_graph=True)
    return slope.square().sum().sqrt()  # culprit


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (in_place, "sqrt"),
        (in_place_on_a_view, "sqrt"),
        (in_place_with_a_saved_clone, "pow"),
        (Steep.apply, "div"),
        (penalty, "sqrt"),
    ],
)
def test_a_backward_fault_has_its_line_and_op(function, op):
    x = (torch.rand(3) + 1).requires_grad_()
    (finding,) = fxnan.analyze(function, x, confirm=False).findings
    assert is_culprit(finding) and (finding.phase, finding.op) == ("backward", op)


def test_autograds_zero_tensors_and_unwritten_memory_are_not_read():
    def model(x):
        out = torch.empty(2, 3)
        out[0], out[1] = x.sgn(), x
        return out

    assert fxnan.analyze(model, torch.rand(3).requires_grad_()).ok


def test_a_buffer_that_the_step_updates_can_move():
    class Scaler(torch.nn.Module):
        def __init__(self, update):
            super().__init__()
            self.register_buffer("level", torch.ones(()))
            self.update = update

        def forward(self, x):
            out = x / (self.level + 1e-3)
            if self.update:
                self.level.mul_(0.9).add_(0.1 * self.update(x))
            return out

    x = torch.randn(5)
    verdicts = [fxnan.analyze(Scaler(update), x, confirm=False).ok for update in (None, torch.var, torch.mean)]
    assert verdicts == [True, True, False]
