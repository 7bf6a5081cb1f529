"""Check the range analysis against real kernels, at every node of a recorded step."""

import math
from typing import NamedTuple

import torch

from fxnan import InputError, kinds
from fxnan.graph.program import Program, program_of
from fxnan.graph.record import record
from fxnan.ranges.inputs import InputRange, input_ranges
from fxnan.ranges.range import fault, range_of
from fxnan.ranges.registry import has_rule
from fxnan.ranges.relations.tighten import Tightener
from fxnan.ranges.sources import analyse_step
from fxnan.ranges.value import Basis, Value


class Collector:
    waits = True

    def __init__(self):
        self.real = {}
        self.refusals = set()

    def arrived(self, node, source, tensor):
        pass

    def ran(self, node, args, kwargs, result):
        if isinstance(result, torch.Tensor):
            self.real[node] = range_of(result)

    def refused(self, node, args, refusals):
        self.refusals.add(node)


class Outcome(NamedTuple):
    violations: list
    without_rule: list
    error: Exception | None = None


def analysed(function, args, ranges=None):
    """The step, its ranges, and what the real run showed."""
    program = program_of(function, args)
    step, collector = record(program, has_rule, Collector)
    if step.error is not None:
        raise step.error
    return step, analyse_step(step, input_ranges(program.inputs, ranges or {})), collector


def result_range(function, args, **ranges):
    step, values, _ = analysed(function, args, ranges)
    result = values.values[step.sinks[0].node]
    Tightener().tighten([result])
    return result.range


def violations(function, args, ranges):
    """The first node whose real values leave their range, with the inputs anywhere in `ranges`."""
    return _violations(*analysed(function, args, ranges))


def check(function, args):
    """The same, with ranges that hold the arguments and nothing else. A step that raises is checked up to there."""
    program = Program(function, args, {}, tuple(f"args.{i}" for i in range(len(args))))
    try:
        step, collector = record(program, has_rule, Collector)
    except InputError:  # it gives no tensor
        return Outcome([], [])
    exact = {name: range_of(tensor) for name, tensor in program.inputs.items()}
    exact = {name: x._replace(nan=x.nan and fault(kinds.ARRIVED)) for name, x in exact.items()}
    values = analyse_step(step, {name: InputRange(x, x, declared=True) for name, x in exact.items()})
    return Outcome(_violations(step, values, collector), values.without_rule, step.error)


def _violations(step, values, collector):
    """It stops at an overflow that the printed assumptions exclude, and at a failed check, which has to be foreseen."""
    Tightener().tighten([value for value in values.values.values() if isinstance(value, Value)])  # every claim is tried
    unwritten = set()
    for node in step.graph.nodes:
        if node in collector.refusals:
            is_fixed = all(values.values[each].constant is not None for each in node.all_input_nodes)
            foreseen = is_fixed or any(not hazard.deliberate for hazard in values.hazards)
            spoiled = any(not seen.is_finite for seen in collector.real.values())
            return [] if foreseen or spoiled else [f"{node.target} raised, and no hazard says that it can"]
        value = values.values.get(node)
        if node not in collector.real or not isinstance(value, Value):
            continue
        if node in values.without_rule:
            return []
        if "empty" in value.op or unwritten & set(node.all_input_nodes["copy" in value.op :]):
            unwritten.add(node)
            continue
        x, seen = value.range, collector.real[node]
        if any(hazard.kind.raises and hazard.node is value.node for hazard in x.blame):  # its result is never used
            return []
        points = [] if seen.is_empty else [seen.low, seen.high] + [0.0] * seen.zero
        specials = [
            n for n, blame in ((math.nan, seen.nan), (math.inf, seen.pos_inf), (-math.inf, seen.neg_inf)) if blame
        ]
        if not all(map(x.holds, specials)) and value.basis != Basis.DECLARED and _can_overflow(value):
            return []
        if not all(map(x.holds, points + specials)) or seen.tiny < x.tiny:
            operands = ", ".join(str(each.range) for each in value.operands())
            return [f"{value.node.target}({operands}): real {seen[:4]} {specials} is not in {x[:4]} {x}"]
    return []


def _can_overflow(value):
    if not (value.dtype.is_floating_point or value.dtype.is_complex):
        return False
    return value.range.magnitude >= torch.finfo(value.dtype).max or any(
        each.range.magnitude > 1e18 for each in value.operands()
    )
