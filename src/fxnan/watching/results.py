"""What escapes from a step that has no `backward()`: the tensors at which its data flow ends."""

import math
from collections.abc import Iterator

from fxnan._torch.ops import is_view, qualified_name
from fxnan.ranges.rules.factories import UNINITIALISED
from fxnan.watching.modules import RootCall
from fxnan.watching.suspects import extremes_of, read_extremes
from fxnan.watching.tape import Entry, Memory, Tape, View
from fxnan.watching.trail import Escape, Trail


def escaped_results(tape: Tape, roots: list[RootCall], trail: Trail, *, with_survivors: bool) -> list[Escape]:
    """The ends that come from a module's spoiled output; `with_survivors`, also the spoiled ones that are alive."""
    outputs = [output for call in roots for output in call.outputs]
    seen = zip(outputs, read_extremes([extremes for _, _, extremes in outputs]), strict=True)
    names = {view.memory: name for (name, view, _), values in seen if _is_suspect(view, values, trail)}
    if not (names or with_survivors):
        return []
    ends = list(_ends(tape.entries, {view.memory for _, view, _ in outputs} | tape.sources.keys()))
    carriers = _downstream(tape.entries, set(names))
    held = [view for view in ends if with_survivors and view.memory not in tape.blank]
    now = zip(held, read_extremes([extremes_of(view.on(view.memory())) for view in held]), strict=True)
    spoiled = {view for view, values in now if _is_suspect(view, values, trail)}
    found = (view for view in ends if view.memory in carriers or view in spoiled)
    return [Escape("output", names.get(view.memory, ""), view, is_sure=view in spoiled) for view in found]


def _is_suspect(view: View, values: list[float], trail: Trail) -> bool:
    """Among several numbers, -inf is a mask unless an op that can make one has failed its check."""
    if all(map(math.isfinite, values)):
        return False
    return not all(math.isfinite(each) or each < 0 for each in values) or not view.shape or bool(trail.failed)


def _ends(entries: list[Entry], outputs: set[Memory]) -> Iterator[View]:
    """The first result of each op of which nothing was computed later. A view of one of `outputs` is no use of it."""
    used: set[Memory] = set()
    for entry in reversed(entries):
        results = [view for view in entry.outputs if view.is_float]
        if (
            not results
            or qualified_name(entry.op) in UNINITIALISED
            or (is_view(entry.op) and results[0].memory in outputs)
        ):
            continue
        if used.isdisjoint(view.memory for view in results):
            yield results[0]
        used.update(view.memory for view in entry.operands)


def _downstream(entries: list[Entry], carriers: set[Memory]) -> set[Memory]:
    for entry in entries if carriers else ():
        if any(view.memory in carriers for view in entry.operands):
            carriers.update(view.memory for view in entry.outputs if view.is_float)
    return carriers
