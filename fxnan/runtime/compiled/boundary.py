"""Stand around each call of a guarded function, to have the journal note it and to guard what no graph covers."""

import functools
from typing import Any

from fxnan._torch import autograd, frames
from fxnan._torch.distributed import is_distributed
from fxnan._torch.interception import Arguments, Keywords, has_users_modes, is_paused, is_tracing, listener
from fxnan.errors import FxnanError
from fxnan.graph.checks import is_refusal
from fxnan.runtime.compiled import steps
from fxnan.runtime.compiled.calls import FunctionCall, GraphCall, GraphInfo
from fxnan.runtime.compiled.steps import ThreadState, this_thread
from fxnan.runtime.monitor import hooks
from fxnan.runtime.respond.policy import Policy


class Boundary:
    """Makes the calls of one compiled function. The monitor's hooks stay for as long as it lives."""

    def __init__(self, policy: Policy) -> None:
        self._graph = GraphInfo(policy, [("weight", "")], trained=[0], differentiated=[], anchor=None)
        """It stands for the code between the graphs."""
        self._was_whole = False
        hooks.attach(self)

    @autograd.passed_through
    def __call__(self, compiled: Any, args: Arguments, kwargs: Keywords) -> Any:
        thread = this_thread.state
        journal = thread.journal
        if thread.function is not None or journal.op_mode is not None or is_paused() or is_tracing():
            return compiled(*args, **kwargs)
        if is_first := listener() is None and autograd.running_backward() < 0:
            journal.start()
        if journal.is_inside:
            return self._run(thread, compiled, False, *args, **kwargs)
        run = functools.partial(self._run, thread, compiled, self._was_whole)
        try:
            return journal.call(compiled, run, args, kwargs, is_light=self._was_whole)
        finally:  # the journal goes on to the `backward()`, so that a loss outside the function can be run again
            if is_first:
                journal.stop() if is_distributed() or has_users_modes() else journal.hear_functions()

    @autograd.passed_through
    def _run(self, thread: ThreadState, compiled: Any, is_light: bool, /, *args: Any, **kwargs: Any) -> Any:
        unit = thread.journal.unit
        function = thread.function = FunctionCall(compiled, args, kwargs, unit, self._graph.plan.masks, is_light)
        try:
            result = compiled(*args, **kwargs)
        except BaseException as error:
            thread.function, function.calls = None, []
            if is_refusal(error) and not isinstance(error, FxnanError):
                thread.journal.do(steps.stop_at, None, self._uncompiled_part(function))
            raise
        thread.function = None
        self._was_whole = len(function.calls) == 1 and not function.calls[0].is_part
        steps.after_function(function, None if self._was_whole else self._uncompiled_part(function), result)
        return result

    @autograd.untraced
    def _uncompiled_part(self, function: FunctionCall) -> GraphCall:
        models = () if function.unit is None else function.unit.models
        weights = (weight for model in models for weight in model.parameters() if weight.requires_grad)
        first = [] if (weight := next(weights, None)) is None else [weight]
        return GraphCall(self._graph, id(self), first, frames.running_stack(), function, is_part=True)
