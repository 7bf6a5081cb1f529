"""The places about which the analysis proves nothing."""

from typing import Any

from fxnan._torch.ops import qualified_name, short_name
from fxnan.findings import Unchecked
from fxnan.graph.step import Info, Step, info
from fxnan.ranges.elements import element
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.rules.checks import BOUND_TESTS, failing_tests


def collect_unchecked(step: Step, ranges: Ranges) -> list[Unchecked]:
    def at(place: Info, op: str, reason: Any) -> Unchecked:
        return Unchecked(stack=place.site.stack, module=place.site.module, op=op, reason=reason)

    places = [at(info(node), short_name(node.target), "no rule") for node in ranges.without_rule]
    for node, place in step.reads:
        value = ranges.values[node]
        if value.constant is None and value.range.only is None:
            places.append(place)
    for node in step.graph.nodes:
        if node.op == "call_function" and qualified_name(node.target) == "aten::_is_all_true":
            tests = failing_tests(element(ranges.values[node.args[0]]))
            if any(
                test.op not in BOUND_TESTS and not any(v.range.nan for v in test.value.operands()) for test in tests
            ):
                places.append(at(info(node), "validate_args", "argument check"))
    return list({(place.file, place.line, place.op): place for place in places}.values())
