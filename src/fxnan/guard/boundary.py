"""Stand at the start and the end of each call of a compiled function, to guard what no graph covers."""

import threading

import torch

from fxnan._torch import frames
from fxnan._torch.boundary import is_compilation_off
from fxnan.capture.scene import Scene
from fxnan.errors import FxnanError
from fxnan.graph.checks import is_refusal
from fxnan.graph.nested import named_tensors
from fxnan.guard import monitor, updates
from fxnan.guard.buffers import Saved, restore, statistics_of
from fxnan.guard.calls import Call, Subject
from fxnan.guard.entry import Entry
from fxnan.guard.policy import Policy
from fxnan.guard.review import stop
from fxnan.guard.trail import Trail


class Running:
    """The compiled function that a thread is in."""

    __slots__ = ("boundary", "call", "depth", "entry", "is_whole", "scene")

    def __init__(self) -> None:
        self.depth = 0
        """Of compiled functions that call one another. Only the outermost has an entry."""
        self.boundary: Boundary | None = None
        self.entry: Entry | None = None
        self.is_whole = False
        """One graph has been the whole of it."""
        self.call: Call | None = None
        """The one whose forward graph is about to run."""
        self.scene: Scene | None = None
        """Only if faults are captured."""

    def entry_for_a_part(self) -> Entry | None:
        """The function's entry, for a graph that is only a part of it."""
        if self.entry is None and self.depth == 1 and self.boundary is not None:
            self.entry = self.boundary.open()
        return self.entry


class _Local(threading.local):
    def __init__(self) -> None:
        self.running = Running()


this_thread = _Local()


class Boundary:
    """The context around the calls of one compiled function."""

    def __init__(self, policy: Policy) -> None:
        self._subject = Subject(policy, [("weight", "")], trained=[0], differentiated=[], anchor=None)
        self._was_whole = False

    def __call__(self) -> "Boundary":
        return self

    def __enter__(self) -> None:
        running = this_thread.running
        if not running.depth or not frames.is_nested_call():  # an error of Dynamo's own can pass over __exit__
            running.depth, running.boundary, running.is_whole = 0, self, False
            running.scene = None
            if self._subject.policy.capture_dir is not None:
                function, args, kwargs = frames.compiled_call(frames.entry_frame())
                running.scene = Scene(function, args, dict(kwargs))
            running.entry = None if self._was_whole else self.open()
        running.depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        running = this_thread.running
        running.depth -= 1
        if running.depth:
            return
        entry = running.entry or (None if running.is_whole else self.open())
        running.entry = running.scene = None
        if entry is not None:
            self._was_whole = running.is_whole and len(entry.calls) == 1
            try:
                if not self._was_whole:
                    _close(entry)
            finally:
                entry.calls = []

    def open(self) -> Entry | None:
        """Start an entry. If that is only once the function has run, its statistics cannot be put back."""
        if is_compilation_off():
            return None
        updates.follow_steps()
        stack, frame = frames.around_boundary()
        entry = Entry(frame)
        module = entry.module
        weight = None if module is None else next((each for each in module.parameters() if each.requires_grad), None)
        call = Call(
            self._subject, id(self), () if weight is None else (weight,), stack, entry, this_thread.running.scene
        )
        if module is not None and (statistics := statistics_of(module)):
            with torch.no_grad():
                call.saved = Saved(statistics)
        entry.calls.append(call)
        return entry


def _close(entry: Entry) -> None:
    entry.end()
    error, result = frames.outcome()
    if error is None:
        monitor.after_entry(entry, named_tensors(result, "output") or None)
    elif not isinstance(error, FxnanError) and is_refusal(error) and (event := Trail([]).rerun(entry.calls[:1])):
        restore(call.saved for call in entry.calls if call.saved)
        stop(event, entry.calls[0])
