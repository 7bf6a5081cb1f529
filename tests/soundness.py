"""Check the range analysis against real kernels, at every node of a recorded step."""

import math

import torch

from fxnan.graph.program import program_of
from fxnan.graph.record import record
from fxnan.ranges.inputs import input_ranges
from fxnan.ranges.range import range_of
from fxnan.ranges.registry import has_rule
from fxnan.ranges.sources import analyse_step
from fxnan.ranges.value import Basis, Value


class Collector:
    def __init__(self):
        self.real = {}

    def arrived(self, node, source, tensor):
        pass

    def ran(self, node, args, kwargs, result):
        if isinstance(result, torch.Tensor) and not result.is_complex():
            self.real[node] = range_of(result)

    def refused(self, node, args, complaint):
        raise AssertionError(complaint)


def analysed(function, args, ranges=None):
    """The step, its ranges, and the real range at each node."""
    program = program_of(function, args)
    step, collector = record(program, has_rule, Collector)
    if step.error is not None:
        raise step.error
    return step, analyse_step(step, input_ranges(program.inputs, ranges or {})), collector.real


def result_range(function, args, **ranges):
    step, values, _ = analysed(function, args, ranges)
    return values.values[step.sinks[0].node].range


def tightest(args):
    """Ranges for `function(*args)` that hold the arguments and nothing else."""
    found = {f"args.{i}": range_of(arg) for i, arg in enumerate(args)}
    return {name: (x.low, math.inf if x.pos_inf else x.high) for name, x in found.items() if not x.is_empty}


def violations(function, args, ranges=None):
    """The first node whose real values leave their range, unless an overflow that was assumed away came before."""
    step, values, real = analysed(function, args, ranges)
    unwritten = set()
    for node in step.graph.nodes:
        value = values.values.get(node)
        if node not in real or not isinstance(value, Value):
            continue
        if "empty" in value.op or (unwritten & set(node.all_input_nodes) and "copy" not in value.op):
            unwritten.add(node)
            continue
        x, seen = value.range, real[node]
        points = [] if seen.is_empty else [seen.low, seen.high] + [0.0] * seen.zero
        specials = [
            n for n, blame in ((math.nan, seen.nan), (math.inf, seen.pos_inf), (-math.inf, seen.neg_inf)) if blame
        ]
        if not all(map(x.holds, specials)) and value.basis != Basis.DECLARED and _can_overflow(value):
            return []
        if not all(map(x.holds, points + specials)) or seen.tiny < x.tiny:
            operands = ", ".join(str(each.range) for each in value.operands())
            return [f"{node.target}({operands}): real {seen[:4]} {specials} is not in {x[:4]} {x}"]
    return []


def _can_overflow(value):
    return value.range.magnitude >= torch.finfo(value.dtype).max or any(
        each.range.magnitude > 1e18 for each in value.operands()
    )
