"""Stand around each call of a guarded function, to have the journal note it and to guard what no graph covers."""

import functools
from typing import Any

from fxnan._torch import autograd, frames
from fxnan._torch.distributed import is_distributed
from fxnan._torch.interception import Arguments, Keywords, has_users_modes, is_paused, listener
from fxnan._torch.modules import unwrapped
from fxnan.errors import FxnanError
from fxnan.graph.checks import is_refusal
from fxnan.graph.variables import modules_near
from fxnan.runtime.compiled import steps
from fxnan.runtime.compiled.calls import FunctionCall, GraphCall, GraphInfo
from fxnan.runtime.compiled.steps import ThreadState, this_thread
from fxnan.runtime.monitor import hooks
from fxnan.runtime.respond.policy import Policy


class Boundary:
    """Makes the calls of one compiled function. The monitor's hooks stay for as long as it lives."""

    def __init__(self, policy: Policy, compiled: Any) -> None:
        self._graph = GraphInfo(policy, [("weight", "")], trained=[0], differentiated=[], anchor=None)
        """It stands for the code between the graphs."""
        self._was_whole, self._function = False, unwrapped(compiled)
        hooks.attach(self)

    @autograd.passed_through
    def __call__(self, compiled: Any, args: Arguments, kwargs: Keywords) -> Any:
        thread = this_thread.state
        journal = thread.journal
        if thread.function is not None or journal.op_mode is not None or is_paused():
            return compiled(*args, **kwargs)
        run = functools.partial(self._run, thread, compiled)
        if listener() is not None or autograd.running_backward() >= 0:
            return run(*args, **kwargs) if journal.is_inside else journal.call(compiled, run, args, kwargs)
        try:
            if not self._was_whole:
                journal.stop()
                journal.start()
                return journal.call(compiled, run, args, kwargs)
            journal.sketch(compiled, modules_near(self._function, args, kwargs), args, kwargs)
            result = run(*args, **kwargs)
            journal.start() if thread.calls else journal.stop()
            return result
        finally:  # the journal goes on to the `backward()`, so that a loss outside the function can be run again
            if is_distributed() or has_users_modes() or journal.is_inside:
                journal.catch_up()
                journal.stop()
            else:
                journal.hear_functions()

    @autograd.passed_through
    def _run(self, thread: ThreadState, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        journal = thread.journal
        sketch = journal.sketched[0] if journal.sketched and autograd.running_backward() < 0 else None
        function = FunctionCall(compiled, args, kwargs, sketch or journal.unit, self._graph.plan.masks, bool(sketch))
        thread.function = function
        try:
            result = compiled(*args, **kwargs)
        except BaseException as error:
            thread.function, function.calls = None, []
            if is_refusal(error) and not isinstance(error, FxnanError):
                journal.do(steps.stop_at, None, self._uncompiled_part(function))
            raise
        thread.function, self._was_whole = None, len(function.calls) == 1 and not function.calls[0].is_part
        if sketch is not None:
            sketch.has_ended, journal.sketched = True, journal.sketched and (sketch, result)
            for snapshot in sketch.snapshots:
                snapshot.note_end()
            if self._was_whole and function.calls[0].upstream:  # the sketch would keep those arguments alive
                journal.catch_up()
        steps.after_function(function, None if self._was_whole else self._uncompiled_part(function), result)
        return result

    @autograd.untraced
    def _uncompiled_part(self, function: FunctionCall) -> GraphCall:
        models = () if function.unit is None else function.unit.models
        weights = (weight for model in models for weight in model.parameters() if weight.requires_grad)
        first = [] if (weight := next(weights, None)) is None else [weight]
        return GraphCall(self._graph, id(self), first, frames.running_stack(), function, is_part=True)
