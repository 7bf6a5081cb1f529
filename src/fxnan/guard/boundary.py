"""Stand at the start and the end of each call of a compiled function, to guard what no graph covers."""

import threading
from typing import Any

import torch
from torch import nn

from fxnan._torch import frames
from fxnan._torch.boundary import is_compilation_off
from fxnan.errors import FxnanError, NonFiniteError
from fxnan.graph.checks import is_refusal
from fxnan.graph.nested import named_tensors
from fxnan.guard import monitor, updates
from fxnan.guard.buffers import Saved, restore
from fxnan.guard.calls import Call, Subject
from fxnan.guard.entry import Entry
from fxnan.guard.policy import Policy
from fxnan.guard.trail import Trail
from fxnan.report.text import render_event


class _Running(threading.local):
    depth = 0
    """Of compiled functions that call one another. Only the outermost has an entry."""
    boundary: "Boundary | None" = None
    entry: Entry | None = None
    is_whole = False
    """One graph has been the whole of it."""


running = _Running()


class Boundary:
    """The context around the calls of one compiled function."""

    def __init__(self, policy: Policy) -> None:
        self._subject = Subject(policy, [("weight", "")], trained=[0], differentiated=[], anchor=None)
        self._was_whole = False

    def __call__(self) -> "Boundary":
        return self

    def __enter__(self) -> None:
        if running.depth and not frames.is_nested_call():  # an error of Dynamo's own can pass over __exit__
            running.depth, running.entry = 0, None
        if not running.depth:
            running.boundary, running.is_whole = self, False
            if not self._was_whole:
                self.open()
        running.depth += 1

    def __exit__(self, *_: object) -> None:
        running.depth -= 1
        if running.depth or (running.is_whole and running.entry is None):
            return
        entry = running.entry or self.open()
        running.entry = None
        if entry is not None:
            try:
                self._close(entry)
            finally:
                entry.calls = []

    def open(self) -> Entry | None:
        """Start an entry. If that is only once the function has run, its statistics cannot be put back."""
        if is_compilation_off():
            return None
        updates.follow_steps()
        stack, frame = frames.around_boundary()
        entry = running.entry = Entry(frame)
        module = entry.module
        weight = None if module is None else next((each for each in module.parameters() if each.requires_grad), None)
        call = Call(self._subject, id(self), () if weight is None else (weight,), stack, entry)
        if module is not None and (statistics := _statistics(module)):
            with torch.no_grad():
                call.saved = Saved(statistics)
        entry.calls.append(call)
        return entry

    def _close(self, entry: Entry) -> None:
        self._was_whole = running.is_whole and len(entry.calls) == 1
        if self._was_whole:
            return
        entry.end()
        error, result = frames.outcome()
        if error is None:
            monitor.after_entry(entry, named_tensors(result, "output") or None)
        elif not isinstance(error, FxnanError) and is_refusal(error) and (event := Trail([]).rerun(entry.calls[:1])):
            restore(call.saved for call in entry.calls if call.saved)
            raise NonFiniteError(render_event(event), event)


def entry_for_a_part() -> Entry | None:
    """The entry of the running function, for a graph that is only a part of it."""
    return running.entry or (running.boundary.open() if running.depth == 1 and running.boundary else None)


def _statistics(root: nn.Module) -> list[Any]:
    norms = (each for each in root.modules() if each.training and vars(each).get("track_running_stats"))
    return [buffer for norm in norms for buffer in norm.buffers(recurse=False) if not nn.parameter.is_lazy(buffer)]
