"""Say why a fault is possible, or what was seen: the operand, and the chain of lines that made it."""

import math
from collections.abc import Iterable

from torch import fx

from fxnan import kinds
from fxnan._torch.ops import short_name
from fxnan.findings import Link, Operand
from fxnan.graph.aliases import found_in
from fxnan.graph.step import Step, info
from fxnan.hazards.faults import Fault
from fxnan.ranges.floats import dtype_name, format_of, nearest
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.registry import RULES
from fxnan.ranges.value import Value

_LINKS = 3
_GUARDS = {"aten::add", "aten::clamp", "aten::clamp_min", "aten::clamp_max", "aten::maximum", "aten::rsub"}


def subject_of(fault: Fault, ranges: Ranges) -> Value | None:
    """The operand that allows the fault. For a pole in the gradient it is that of the forward op."""
    forward = info(fault.node).forward
    if forward is not None and fault.kind in (kinds.INFINITE_GRADIENT, kinds.BCE_SWAPPED):
        operands = _outer_operands(forward, ranges)
        return operands[-1 if info(forward).op == "div" else 0] if operands else None
    operands = _operands(fault.node, ranges)
    wanted = None if fault.operand is None else fault.operand[:2]
    matching = [value for value in operands if value.range[:2] == wanted]
    if matching:
        return matching[-1 if fault.kind is kinds.ZERO_DENOMINATOR else 0]
    return max(operands, key=_width, default=None)


def _operands(node: fx.Node, ranges: Ranges) -> list[Value]:
    return [value for each in found_in(fx.Node, node.args) if isinstance(value := ranges.values.get(each), Value)]


def _outer_operands(node: fx.Node, ranges: Ranges) -> list[Value]:
    """The operands of the op that the user called, which the node may be the last piece of."""
    operands, site = _operands(node, ranges), info(node).site
    while (
        operands and (inner := operands[0].node) is not None and inner.op != "placeholder" and info(inner).site is site
    ):
        operands = _operands(inner, ranges)
    return operands


def _width(value: Value) -> tuple[bool, bool, bool, float]:
    x = value.range
    return bool(x.inf), value.constant is None, value.dtype.is_floating_point, x.high - x.low


def possible_cause(fault: Fault, subject: Value | None) -> str:
    """Why the ranges allow the fault."""
    kind, dtype = fault.kind, info(fault.node).float_dtype
    if kind is kinds.ARRIVED:
        return f"{fault.source} already holds Inf or NaN"
    if kind is kinds.CONSTANT:
        holder = f"in {fault.source}" if fault.source else "written here"
        return f"nothing removes the {'infinity' if fault.deliberate else 'NaN'} {holder}"
    from_forward = kind in (kinds.INFINITE_GRADIENT, kinds.BCE_SWAPPED)
    shown = subject.range if subject is not None and (from_forward or fault.operand is None) else fault.operand
    trouble = kind.trouble.format(dtype=dtype_name(dtype), largest=f"{format_of(dtype).largest:.5g}")
    noun = "the denominator" if kind is kinds.INFINITE_GRADIENT and info(fault.node).op == "div" else kind.subject
    if kind is kinds.ZERO_DENOMINATOR and shown is not None and not shown.zero:
        trouble = f"it can be so near 0 that its reciprocal overflows {dtype_name(dtype)}"
    return (trouble if shown is None else f"{noun} is in {shown}: {trouble}") + _lost_margin(subject)


def _lost_margin(value: Value | None) -> str:
    """Names an eps just before the fault that its dtype rounds away."""
    for _ in range(_LINKS + 1):
        if value is None or not value.dtype.is_floating_point:
            break
        for number in (each.range.only for each in value.operands() if each.node is None):
            if (
                value.op in _GUARDS
                and number
                and (held := nearest(number, value.dtype)) != number
                and abs(held) in (0, 1)
            ):
                return f"; {number:.10g} is {held:g} in {dtype_name(value.dtype)}"
        value = next(iter(each for each in value.operands() if each.node is not None), None)
    return ""


def starved_cause(fault: Fault) -> tuple[str, Link]:
    """For a fault that needs a mask to keep too little: the cause, and the line that selects."""
    assert fault.selection is not None
    site, count = fault.selection
    left = "one element" if count else "nothing"
    cause = f"the selection can hold {left}, and then {seen_cause(fault)}"
    return cause, Link(stack=site.stack, module=site.module, text=f"the mask can keep {left}")


def seen_cause(fault: Fault) -> str:
    """What a real run showed."""
    seen, place = fault.sighting, info(fault.node)
    assert seen is not None
    if fault.source is not None:
        return f"{fault.source} holds {number_text(seen.value)}{_at(seen.index)}"
    if seen.is_close_call:
        return f"it reached {seen.value:,.0f}, and float16 ends at 65,504: training can grow it that far"
    if seen.growth:
        who = "norm layers with almost no variance" if fault.kind is kinds.ZERO_VARIANCE else "this line"
        dtype = dtype_name(info(fault.node).float_dtype)
        return f"{who} multiplied the gradient by about 1e{seen.growth:.0f}, until it overflowed {dtype}"
    operands = ", ".join(map(_operand, seen.operands))
    if seen.complaint:
        checked = f" (operands: {operands})" if fault.kind is kinds.BCE_DOMAIN else ""
        return f"PyTorch raised: {seen.complaint.strip().splitlines()[0]}{checked}"
    step = _piece(fault.node)
    inside = f", in the gradient of {place.op}" if place.forward else f", inside {place.op}" if step != place.op else ""
    return f"{step}({operands}) gave {number_text(seen.value)}{_at(seen.index)}{inside}"


def _piece(node: fx.Node) -> str:
    name = short_name(node.target)
    return info(node).op if name in ("kernel_result", "batch_norm") else name


def _operand(operand: Operand) -> str:
    if operand.value is not None:
        return number_text(operand.value)
    if 0 in operand.shape:
        return "no elements"
    return (
        f"{'x'.join(map(str, operand.shape)) or 'scalar'} in [{number_text(operand.low)}, {number_text(operand.high)}]"
    )


def number_text(number: float) -> str:
    return (
        "NaN" if math.isnan(number) else f"{number + 0.0:.8g}" if abs(abs(number) - 1) < 1e-4 else f"{number + 0.0:.5g}"
    )


def _at(index: tuple[int, ...] | None) -> str:
    return f" at [{', '.join(map(str, index))}]" if index else ""


def chain(fault: Fault, subject: Value | None, step: Step, ranges: Ranges) -> tuple[Link, ...]:
    """The last few lines that made the operand, following the widest range back, and where that starts."""
    links: list[Link] = []
    seen = {(info(fault.node).site.file, info(fault.node).site.line)}
    value = subject
    while value is not None and value.node is not None:
        if (source := step.sources.get(value.node)) is not None:
            if source.role in ("input", "weight", "buffer") and len(links) < _LINKS:
                links.append(Link(text=f"{source} is in {value.range}"))
            break
        place = info(value.node)
        if (
            (line := (place.site.file, place.site.line)) not in seen
            and place.phase == "forward"
            and not only_rearranges(value)
        ):
            if len(links) == _LINKS:
                break
            seen.add(line)
            links.append(Link(stack=place.site.stack, module=place.site.module, text=f"{place.op} gives {value.range}"))
        value = max(_operands(value.node, ranges), key=lambda each: (_is_data(each, step), _width(each)), default=None)
    return tuple(links)


def only_rearranges(value: Value) -> bool:
    return value.op in RULES and RULES[value.op].moves and [v.range for v in value.operands()] == [value.range]


def _is_data(value: Value, step: Step) -> tuple[bool, bool]:
    """The way back to an input says more than the way to a weight."""
    node = value.node
    while node is not None and node not in step.sources and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return bool(value.range.inf), node not in step.sources or step.sources[node].role == "input"


def reach(sinks: Iterable[tuple[str, str]]) -> str:
    """For example "the loss, and 2 gradients", from the role and name of each sink."""
    unique = list(dict.fromkeys(sinks))
    parts = ["the loss"] * any(role == "loss" for role, _ in unique)
    for role in ("output", "gradient", "weight", "buffer"):
        names = [name for its_role, name in unique if its_role == role]
        if len(names) > 1:
            parts.append(f"{len(names)} {role}s")
        elif names and names[0].rstrip(".0123456789") not in ("", "output"):
            parts.append(
                f"the gradient of `{names[0]}`"
                if role == "gradient"
                else f"{role} `{names[0].removeprefix('output.')}`"
            )
        elif names:
            parts.append("the output" if role == "output" else f"a {role}")
    return ", and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))
