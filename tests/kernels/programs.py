"""Each program has one kind of flag to show, and fails if one element of `x` has a certain value."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch


def loss(x, scale):
    logs = (x * scale).log()  # culprit
    return logs.float().mean()


def output(x, scale):
    ratios = scale / x.tanh()  # culprit
    return ratios.neg()


def slope(x, scale):
    roots = (x * scale).sqrt()  # culprit
    return roots.float().mean()


def gated_mask(x, scale):
    scores = scale.masked_fill(x < 1, -math.inf)
    gated = scores * x  # culprit
    return gated.sigmoid().float().mean()


def drawn(x, scale):
    counts = torch.poisson(x.detach())  # culprit
    return (counts * scale).float().mean()


@dataclass(frozen=True)
class Fault:
    x: float
    scale: float
    flags: set[tuple[str, str]]
    """The half of the step in which it is born sets these flags, and no others."""


@dataclass(frozen=True)
class Program:
    function: Callable
    faults: list[Fault]
    is_backward: bool = False
    learns_x: bool = True


_LOSS = {("forward", "any"), ("loss", "any")}
PROGRAMS = {
    "loss": Program(loss, [Fault(-1, 1, _LOSS), Fault(0, 1, _LOSS)]),
    "output": Program(
        output,
        [
            Fault(0, 0, {("forward", "any"), ("output", "NaN")}),
            Fault(0, -1, {("forward", "any"), ("output", "+inf")}),
            Fault(0, 1, {("forward", "any"), ("output", "-inf")}),
        ],
    ),
    "slope": Program(slope, [Fault(0, 1, {("backward", "any"), ("gradient", "any")})], is_backward=True),
    "mask": Program(gated_mask, [Fault(0, 1, {("forward", "NaN"), ("loss", "any")})], learns_x=False),
    "domain": Program(
        drawn, [Fault(-1, 1, {("loss", "domain")}), Fault(math.nan, 1, {("loss", "domain")})], learns_x=False
    ),
}


def results(step, args):
    """Give the result of one step and its gradients, on the CPU."""
    torch.manual_seed(0)
    result = step(*args)
    result.backward(torch.full_like(result, 64))  # so that no gradient of a mean is subnormal in float16
    return [tensor.cpu() for tensor in (result.detach(), *(arg.grad for arg in args if arg.requires_grad))]
