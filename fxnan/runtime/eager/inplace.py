"""Find the two lines behind "modified by an inplace operation"."""

import re
from collections.abc import Iterator

from fxnan import kinds
from fxnan._torch import autograd, frames
from fxnan._torch.ops import short_name
from fxnan.findings import Event, Link
from fxnan.graph.checks import OVERWRITTEN
from fxnan.runtime.eager.checks import Places
from fxnan.runtime.eager.tape import TapedOp, View, view_of

_COMPLAINT = re.compile(r"\[\S+ \[([\d, ]*)\]\].*? expected version (\d+)")


def event_for_overwrite(error: BaseException, places: Places) -> Event | None:
    """Autograd tells the shape of the tensor and the version that it saved. The tape has who took that version away."""
    if (complaint := _COMPLAINT.search(str(error))) is None:
        return None
    shape, version = tuple(map(int, re.findall(r"\d+", complaint[1]))), int(complaint[2])
    positions = {entry: position for position, entry in enumerate(places.entries)}
    writes = [(entry, view.memory) for entry in places.entries for view, old in entry.writes if old == version]
    found = [
        (writer, reader, saved)
        for reader, saved in _needed(error, complaint[0], places)
        for writer, memory in writes
        if memory == saved.memory and tuple(saved.shape) == shape and positions[writer] >= positions[reader]
    ]
    # An op can overwrite what it has saved, but that is the last resort.
    return _event(*min(found, key=lambda each: each[0] is each[1]), places) if found else None


def _needed(error: BaseException, complaint: str, places: Places) -> Iterator[tuple[TapedOp, View]]:
    """Each op with a tensor that it may have saved and lost, in the order in which backward asks for them."""
    for node in sorted(autograd.walk_graph(frames.failed_roots(error)), key=autograd.sequence_number, reverse=True):
        if (reader := places.makers.get(autograd.sequence_number(node))) is not None:
            views = reader.operands if autograd.hides_saved_tensors(node) else []
            yield from (
                (reader, view) for view in (*views, *map(view_of, autograd.stale_tensors(node, complaint))) if view
            )


def _event(writer: TapedOp, reader: TapedOp, saved: View, places: Places) -> Event:
    written, needed = places.site_of(writer), places.site_of(reader)
    name = places.names.tensors.get(saved.memory, ("", ""))[1]
    tensor = f"`{name}`" if name else f"a tensor of shape {list(saved.shape)}"
    return Event(
        stack=written.stack,
        module=written.module,
        kind=kinds.INPLACE_WRITE.name,
        phase="backward",
        op=writer.op if isinstance(writer.op, str) else short_name(writer.op),
        cause=f"{tensor} is {OVERWRITTEN} on this line, and backward still needs its old value",
        fix=kinds.INPLACE_WRITE.fix,
        source=name or None,
        chain=(
            Link(stack=needed.stack, module=needed.module, text=f"{short_name(reader.op)} saved it for its gradient"),
        ),
    )
