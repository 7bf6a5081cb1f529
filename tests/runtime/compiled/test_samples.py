"""Which samples of the batch an event names. Every dimension has the batch's length, so none can be guessed."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.runtime.common import BOTH, EAGER, event_of

WEIGHT = nn.Parameter(torch.rand(4, 4) + 1)
TABLE = nn.Parameter(torch.arange(4.0)[:, None].repeat(1, 4))

ROUTES = {
    "direct": lambda x: x,
    "flattened": lambda x: x.reshape(16, 4),
    "sequence first": lambda x: x.transpose(0, 1).reshape(16, 4) @ WEIGHT,
    "heads": lambda x: x.reshape(4, 4, 2, 2).permute(2, 0, 1, 3).flatten(0, 1),
    "attention": lambda x: x @ x.transpose(1, 2),
    "on the right of a product": lambda x: WEIGHT @ x[:, 0].T,
    "reduced": lambda x: x.permute(1, 2, 0).sum(0).amax(0),
    "selected": lambda x: x.transpose(0, 2)[0, 1],
    "stacked": lambda x: torch.stack([x, x, x, x]),
    "broadcast": lambda x: x * WEIGHT[:, :, None, None],
    "convolved": lambda x: F.conv1d(x, WEIGHT[:, :, None]),
    "embedded": lambda x: F.embedding((x[:, :, 0] > 0).long(), TABLE),
}


def spoiled_batch():
    x = torch.rand(4, 4, 4) + 1
    x[[1, 3]] = 0
    return x.requires_grad_()


@pytest.mark.parametrize("route", ROUTES)
def test_the_samples_are_followed_to_the_op_that_fails(route):
    event = event_of(torch.compile(lambda x: ROUTES[route](x).log().sum() + x.sum(), backend=EAGER), spoiled_batch())
    assert (event.op, event.samples) == ("log", (1, 3))


@BOTH
def test_the_samples_of_a_fault_in_the_gradient_behind_dropout(backend):
    event = event_of(
        torch.compile(lambda x: F.dropout(x, 0.1).flatten(1).sum(1).sqrt(), backend=backend), spoiled_batch()
    )
    assert (event.phase, event.samples) == ("backward", (1, 3))


@BOTH
def test_a_fault_that_depends_on_the_dropout_mask_is_named_and_its_samples_are_not_made_up(backend):
    event = event_of(torch.compile(lambda x: F.dropout(x).log(), backend=backend), torch.ones(64, requires_grad=True))
    assert (event.op, event.samples) == ("log", ())


def test_a_fault_of_the_whole_batch_has_no_samples():
    event = event_of(torch.compile(lambda x: (0 * x.sum(0)).log(), backend=EAGER), spoiled_batch())
    assert (event.op, event.samples) == ("log", ())


def test_the_samples_in_which_a_nan_arrives_with_dynamic_shapes():
    step = torch.compile(lambda x: x.flatten(0, 1).sin(), backend=EAGER, dynamic=True)
    step(torch.ones(3, 2))
    x = torch.ones(12, 5)
    x[1:11, 4] = math.nan
    assert event_of(step, x).samples == tuple(range(1, 11))
