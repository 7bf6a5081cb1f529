"""Stand at the start and the end of each call of a compiled function, to guard what no graph covers."""

from fxnan._torch import frames
from fxnan._torch.boundary import is_compilation_off
from fxnan.errors import FxnanError
from fxnan.graph.checks import is_refusal
from fxnan.graph.nested import named_tensors
from fxnan.graph.variables import modules_near
from fxnan.runtime.capture.encoding import ModelCall
from fxnan.runtime.compiled import monitor
from fxnan.runtime.compiled.calls import GraphCall, GraphInfo
from fxnan.runtime.compiled.invocation import Invocation
from fxnan.runtime.compiled.monitor import ThreadState, this_thread
from fxnan.runtime.compiled.trail import rerun_around
from fxnan.runtime.holders import holders_of
from fxnan.runtime.policy import Policy
from fxnan.runtime.state import STATE


class Boundary:
    """The context around the calls of one compiled function."""

    def __init__(self, policy: Policy) -> None:
        self._graph = GraphInfo(policy, [("weight", "")], trained=[0], differentiated=[], anchor=None)
        self._was_whole, self._calls, self._has_state = False, 0, True

    def __call__(self) -> "Boundary":
        return self

    def __enter__(self) -> None:
        running = this_thread.state
        if not running.depth or not frames.is_nested_call():  # an error of Dynamo's own can pass over __exit__
            running.depth, running.is_whole, running.model_call = 0, False, None
            running.open_invocation = self._open_late
            if self._graph.policy.capture_dir is not None:
                function, args, kwargs = frames.compiled_call(frames.entry_frame())
                running.model_call = ModelCall(function, args, dict(kwargs))
            self._calls += 1
            running.models = running.state = running.ending = ()
            if self._has_state or not self._was_whole or self._calls.bit_count() == 1:
                self._note_state(running, copies=not self._was_whole)
            running.invocation = None if self._was_whole else self.open()
        running.depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        running = this_thread.state
        running.depth -= 1
        if running.depth:
            return
        for saved in running.ending:
            saved.note_end()
        invocation = running.invocation or (None if running.is_whole else self.open())
        running.invocation, running.model_call, running.open_invocation = None, None, lambda: None
        if invocation is not None and running.models:
            running.hand_over(invocation.calls[0])
        running.models = running.state = running.ending = ()
        if invocation is not None:
            self._was_whole = running.is_whole and len(invocation.calls) == 1
            try:
                if not self._was_whole:
                    _close(invocation)
            finally:
                invocation.calls = []

    def _note_state(self, running: ThreadState, *, copies: bool) -> None:
        """A graph copies what it overwrites itself, so a function that is one graph needs no further copies."""
        if is_compilation_off():
            return
        running.models = modules_near(*frames.compiled_call(frames.entry_frame()))
        saved = (holders_of(each).save(each, copies=copies) for each in running.models)
        running.state = running.ending = [*running.ending, *filter(None, saved)]
        self._has_state = any(holders_of(each).has_custom for each in running.models)

    def _open_late(self) -> Invocation | None:
        """The function has turned out not to be one graph this time."""
        self._note_state(this_thread.state, copies=True)
        return self.open()

    def open(self) -> Invocation | None:
        """Start an invocation. If that is only once the function has run, what ran outside its graphs is not undone."""
        if is_compilation_off():
            return None
        STATE.attach(self)
        stack, frame = frames.around_boundary()
        invocation = Invocation(frame)
        module = invocation.module
        weight = None if module is None else next((each for each in module.parameters() if each.requires_grad), None)
        weights = () if weight is None else (weight,)
        call = GraphCall(self._graph, id(self), weights, stack, invocation, this_thread.state.model_call)
        invocation.calls.append(call)
        return invocation


def _close(invocation: Invocation) -> None:
    invocation.end()
    error, result = frames.outcome()
    if error is None:
        monitor.after_invocation(invocation, named_tensors(result, "output") or None)
    elif not isinstance(error, FxnanError) and is_refusal(error) and (event := rerun_around(invocation.calls[:1])):
        monitor.stop_at(event, invocation.calls)
