"""How far each element of an op's operand is from the values at which the op fails."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, fx

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.graph.refusals import demands_of
from fxnan.graph.step import Spec, info
from fxnan.graph.walks import ancestors
from fxnan.ranges.floats import format_of
from fxnan.ranges.registry import domain_of

Distance = Callable[..., Tensor]


class Goal(NamedTuple):
    nodes: tuple[fx.Node, ...]
    distance: Distance
    """From the nodes' values in float64. The op fails where it is 0 or less."""


_COMPARISONS = {"aten::gt": 1, "aten::ge": 1, "aten::lt": -1, "aten::le": -1}


def goals_for(node: fx.Node, kind: kinds.Kind) -> list[Goal]:
    """The cheapest first: a gradient's pole lies at a value of the forward op's operand."""
    if node.op != "call_function" or info(node).phase == "update":
        return []
    if kind.goal == "test":
        return [*_at_a_pole(node), *_flipping_a_test(node)]
    if kind.goal == "singular" and not _is_float(node):  # the verdict comes after the factorisation
        node = next((each for each in ancestors([node]) if any(map(_is_float, each.all_input_nodes))), node)
    goals: list[Goal] = []
    for each in filter(None, (info(node).forward, node)):
        poles = [] if kind.goal == "overflow" and each is node else list(_at_a_pole(each))
        goals += poles or (_singular(each) if kind.goal == "singular" else ())
    if kind.goal == "overflow" or not goals:
        goals.insert(0 if info(node).forward is None else len(goals), _overflowing(node))
    if kind.goal != "overflow" and (
        first := next(filter(_is_float, (info(node).forward or node).all_input_nodes), None)
    ):
        goals.append(Goal((first,), torch.abs))  # norms, and ops that are known only by their pieces
    return [goal for goal in goals if all(map(_is_float, goal.nodes))]


def _is_float(node: object) -> bool:
    result = info(node).result if isinstance(node, fx.Node) else None
    return isinstance(result, Spec) and result.dtype.is_floating_point and 0 not in result.shape


def _at_a_pole(node: fx.Node) -> Iterator[Goal]:
    name, operands = qualified_name(node.target), node.all_input_nodes
    domain = next((each.domain for each in demands_of(node.target)), domain_of(name))
    if domain is not None and not domain.is_exponent:
        operand = node.args[domain.operand]
        yield from [Goal((operand,), domain.distance)] if isinstance(operand, fx.Node) and _is_float(operand) else ()
    elif name == "aten::atan2" and len(operands) == 2:
        yield Goal(tuple(operands), torch.hypot)
    elif name == "aten::linalg_cholesky_ex":
        yield Goal(tuple(operands), lambda matrix: torch.linalg.eigvalsh(matrix)[..., 0])


def _singular(node: fx.Node) -> Iterator[Goal]:
    for matrix in list(filter(_is_float, node.all_input_nodes))[:1]:
        yield Goal((matrix,), lambda x: torch.linalg.svdvals(x)[..., -1])


def _overflowing(node: fx.Node) -> Goal:
    """A pole shows as a huge result too, so this serves any op."""
    limit = math.log(format_of(info(node).float_dtype).largest)
    result = node if _is_float(node) else next(filter(_is_float, node.users), node)
    return Goal((result,), lambda x: limit - x.abs().clamp_min(1e-300).log())


def _flipping_a_test(node: fx.Node, most: int = 2) -> Iterator[Goal]:
    """For a check, or a mask that is made from activations: the nearest comparisons of floats, each way round."""
    tests = (each for each in ancestors([node]) if qualified_name(each.target) in _COMPARISONS)
    for test in [each for each in tests if _is_float(each.args[0])][:most]:
        for sign in (_COMPARISONS[qualified_name(test.target)], -_COMPARISONS[qualified_name(test.target)]):
            yield _crossing(test, sign)


def _crossing(test: fx.Node, sign: int) -> Goal:
    bound = test.args[1]
    if isinstance(bound, int | float):
        return Goal(tuple(test.all_input_nodes), lambda x: sign * (x - bound))
    return Goal(tuple(test.all_input_nodes), lambda *pair: sign * (pair[0] - pair[-1]))
