"""What escapes from a step that has no `backward()`: the tensors at which its data flow ends."""

import math
from collections.abc import Iterator

from fxnan._torch.ops import is_view, qualified_name
from fxnan.graph.raw import UNINITIALISED
from fxnan.runtime.eager.checks import Checks
from fxnan.runtime.eager.modules import RootCall
from fxnan.runtime.eager.suspects import extremes_of, read_extremes
from fxnan.runtime.eager.tape import Memory, Tape, TapedOp, View
from fxnan.runtime.eager.trail import Escape


def escaped_results(tape: Tape, roots: list[RootCall], checks: Checks, *, with_survivors: bool) -> list[Escape]:
    """The ends that come from a module's spoiled output or, `with_survivors`, from any spoiled result that is alive."""
    outputs = [output for call in roots for output in call.outputs]
    seen = zip(outputs, read_extremes([extremes for _, _, extremes in outputs]), strict=True)
    names = {view.memory: name for (name, view, _), values in seen if _is_suspect(view, values, checks)}
    held = [view for entry in tape.entries for view in _results(entry)[:1]] if with_survivors else []
    held = [view for view in dict.fromkeys(held) if view.memory not in tape.blank and view.memory not in tape.sources]
    now = zip(held, read_extremes([extremes_of(view.on(view.memory())) for view in held]), strict=True)
    spoiled = {view for view, values in now if _is_suspect(view, values, checks)}
    if not (names or spoiled):
        return []
    carriers = _downstream(tape.entries, names.keys() | {view.memory for view in spoiled})
    ends = _ends(tape.entries, {view.memory for _, view, _ in outputs} | tape.sources.keys())
    found = (view for view in ends if view.memory in carriers)
    return [Escape("output", names.get(view.memory, ""), view, is_sure=view in spoiled) for view in found]


def _results(entry: TapedOp) -> list[View]:
    return [] if qualified_name(entry.op) in UNINITIALISED else [view for view in entry.outputs if view.is_float]


def _is_suspect(view: View, values: list[float], checks: Checks) -> bool:
    """Among several numbers, -inf is a mask unless an op that can make one has failed its check."""
    if all(map(math.isfinite, values)):
        return False
    return not all(math.isfinite(each) or each < 0 for each in values) or not view.shape or bool(checks.failed)


def _ends(entries: list[TapedOp], outputs: set[Memory]) -> Iterator[View]:
    """The first result of each op of which no floats were computed later. A view of `outputs` is no use of them."""
    used: set[Memory] = set()
    tested: set[Memory] = set()
    for entry in reversed(entries):
        if not (results := _results(entry)):
            tested.update(view.memory for view in entry.operands if entry.outputs)
        elif qualified_name(entry.op) == "aten::abs" and results[0].memory in tested and results[0].memory not in used:
            continue  # a piece of `isfinite`
        elif not (is_view(entry.op) and results[0].memory in outputs):
            if used.isdisjoint(view.memory for view in results):
                yield results[0]
            used.update(view.memory for view in entry.operands)


def _downstream(entries: list[TapedOp], carriers: set[Memory]) -> set[Memory]:
    for entry in entries if carriers else ():
        if any(view.memory in carriers for view in entry.operands):
            carriers.update(view.memory for view in entry.outputs if view.is_float)
    return carriers
