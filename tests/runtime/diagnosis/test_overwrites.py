"""Both lines behind "modified by an inplace operation"."""

import pytest
import torch
from torch import nn

from tests.lines import source_at
from tests.runtime.common import caught


def activation(x):
    y = x.sigmoid()  # reader
    innocent = x * 2
    innocent += 1
    y += 1  # writer
    return y + innocent


def through_a_view(x):
    y = x + 1
    square = y * y  # reader
    y[0] = 0  # writer
    return square


def written_twice(x):
    y = x + 1
    y *= 2
    root = y.log()  # reader
    y.relu_()  # writer
    y.add_(1)
    return root


def saved_by_a_write(x):
    y = x + 1
    y.exp_()  # reader
    y.mul_(2)  # writer
    return y


def saved_by_a_write_to_a_view(x):
    y, factor = x + 1, x * 3
    y[:] *= factor  # reader
    factor.zero_()  # writer
    return y


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def saved_by_a_custom_function(x):
    y = x + 1
    square = Square.apply(y)  # reader
    y.neg_()  # writer
    return square


def only_one_operand_is_needed(x):
    a, b = x + 1, torch.ones(3)
    product = a * b  # reader
    a += 1
    b += 1  # writer
    return product


@pytest.mark.parametrize(
    "forward",
    [
        activation,
        through_a_view,
        written_twice,
        saved_by_a_write,
        saved_by_a_write_to_a_view,
        saved_by_a_custom_function,
        only_one_operand_is_needed,
    ],
)
def test_the_write_and_the_op_that_needed_the_value(forward):
    with caught() as found:
        forward(torch.ones(3, requires_grad=True)).sum().backward()
    (needed,) = found.event.chain
    assert "# writer" in source_at(found.event) and "# reader" in source_at(needed)
    assert found.event.kind == "inplace-write" and isinstance(found.error, RuntimeError)
    assert all(text in str(found.error) for text in ("modified by an inplace operation", "# writer", "# reader"))


@pytest.mark.parametrize("retains", [True, False])
def test_an_optimizer_that_steps_between_forward_and_backward(retains):
    maker, critic = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    optimizer = torch.optim.Adam(critic.parameters())
    with caught() as found:
        fake = maker(torch.ones(4, 2))
        score = critic(fake).mean()  # reader
        (-score if retains else critic(fake.detach()).mean()).backward(retain_graph=retains)
        optimizer.step()  # writer
        score.backward()
    (needed,) = found.event.chain
    assert "# writer" in source_at(found.event) and "# reader" in source_at(needed)
    assert found.event.op == "Adam" and found.event.source.endswith("1.weight")
