"""Find the two lines behind "modified by an inplace operation"."""

import re

from fxnan import kinds
from fxnan._torch import autograd, frames
from fxnan._torch.ops import short_name
from fxnan.findings import Event, Link
from fxnan.graph.checks import OVERWRITTEN
from fxnan.watching.tape import Entry, View
from fxnan.watching.trail import Trail

_COMPLAINT = re.compile(r"\[\S+ \[([\d, ]*)\]\].*? expected version (\d+)")


def event_for_overwrite(error: BaseException, trail: Trail) -> Event | None:
    """Autograd tells the shape of the tensor and the version that it saved. The tape has who took that version away."""
    if (complaint := _COMPLAINT.search(str(error))) is None:
        return None
    shape, version = tuple(map(int, re.findall(r"\d+", complaint[1]))), int(complaint[2])
    nodes = list(autograd.walk_graph(frames.failed_roots(error)))
    stale = [node for node in nodes if complaint[0] in (autograd.stale_reader(node) or "")]
    # The node of a write to a view hides what it saved, and then any node of the graph may be the one.
    numbers = sorted(map(autograd.sequence_number, stale or nodes), reverse=True)
    positions = {entry: position for position, entry in enumerate(trail.entries)}
    writes = [(entry, view.memory) for entry in trail.entries for view, old in entry.writes if old == version]
    for reader in filter(None, map(trail.makers.get, numbers)):
        for saved in (view for view in (*reader.outputs, *reader.operands) if tuple(view.shape) == shape):
            for writer, memory in writes:
                if memory == saved.memory and positions[writer] >= positions[reader]:
                    return _event(writer, reader, saved, trail)
    return None


def _event(writer: Entry, reader: Entry, saved: View, trail: Trail) -> Event:
    written, needed = trail.site_of(writer), trail.site_of(reader)
    name = trail.names.tensors.get(saved.memory, ("", ""))[1]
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
