"""The places about which the analysis proves nothing."""

from collections.abc import Iterable
from typing import Any

from fxnan._torch.ops import qualified_name, short_name
from fxnan.findings import Unchecked
from fxnan.graph.step import Info, Step, info
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.rules.checks import has_undecided_test
from fxnan.witness.evidence import Path


def collect_unchecked(paths: Iterable[Path]) -> list[Unchecked]:
    places = (place for path in paths for place in _places(path.step, path.ranges))
    return list({(place.file, place.line, place.op): place for place in places}.values())


def _places(step: Step, ranges: Ranges) -> list[Unchecked]:
    def at(place: Info, op: str, reason: Any) -> Unchecked:
        return Unchecked(stack=place.site.stack, module=place.site.module, op=op, reason=reason)

    places = [at(info(node), short_name(node.target), "no rule") for node in ranges.without_rule]
    for node, place in step.reads:
        value = ranges.values[node]
        if value.constant is None and value.range.only is None:
            places.append(place)
    for node in step.graph.nodes:
        is_check = node.op == "call_function" and qualified_name(node.target) == "aten::_is_all_true"
        if is_check and has_undecided_test(ranges.values[node.args[0]]):
            places.append(at(info(node), short_name(node.target), "argument check"))
    return places
