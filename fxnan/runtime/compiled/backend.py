"""`fxnan.Guard` is the backend for `torch.compile`."""

import atexit
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import fx

from fxnan._torch.boundary import compiled_functions
from fxnan.errors import InputError, NonFiniteError
from fxnan.findings import Check
from fxnan.runtime.compiled.boundary import Boundary
from fxnan.runtime.compiled.graph import GuardedGraph
from fxnan.runtime.compiled.plan import checks_of
from fxnan.runtime.history.history import HISTORIES
from fxnan.runtime.monitor.gates import judge_state
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.respond.updates import UPDATES

_COMPILERS = ("inductor", "aot_eager")


@dataclass(kw_only=True, eq=False)
class Guard(Policy):
    """A `torch.compile` backend that notices when a step makes Inf or NaN, and names the line.

    It acts by the end of `backward()`, or of the call if there are no gradients.

    Args:
        compiler: `"inductor"` fuses the guards into its kernels. `"aot_eager"` needs no C++ compiler
            and runs the guards op by op.
        on_fault: `"raise"` raises `NonFiniteError`, and `"skip"` gives a `NonFiniteWarning`; both keep the step from
            the optimizer and put the buffers back. `"warn"` gives the warning and changes nothing. A callable gets
            the event and returns one of the three.
        max_skips: How many steps in a row may be skipped. The next fault raises.
        capture_dir: Where to keep each fault with its batch, for `load_capture`.
        max_captures: How many captures that directory may hold.
        max_capture_bytes: How large one may be.
    """

    compiler: Literal["inductor", "aot_eager"] = "inductor"
    _checks: dict[object, Check] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.compiler not in _COMPILERS:
            raise InputError(f"compiler must be {' or '.join(map(repr, _COMPILERS))}, not {self.compiler!r}")
        super().__post_init__()
        compiled_functions.attach(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A `Guard` that comes from a pickle needs its boundaries too."""
        vars(self).update(state)
        self.__post_init__()

    def _fxnan_boundary(self, compiled: Any) -> Boundary:
        return Boundary(self, compiled)

    def checks(self) -> list[Check]:
        """List what is tested at each step in the graphs that this `Guard` has compiled so far, and why."""
        return list(self._checks.values())

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any] = (),
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        from fxnan._torch import compile as compilers  # loads Inductor, which takes seconds

        if not isinstance(module, fx.GraphModule):
            raise InputError("a Guard is a backend: write torch.compile(model, backend=fxnan.guarded)")
        if self.compiler == "aot_eager" and (mode or options):
            raise InputError("mode and options are Inductor's, and this Guard has compiler='aot_eager'")
        graph = GuardedGraph(module, inputs, self)
        if self.compiler == "inductor":
            compiled = compilers.compile_with_inductor(module, inputs, graph, mode, options)
        else:
            compiled = compilers.compile_with_aot_eager(module, inputs, graph)
        for check in checks_of(graph.info.plan):  # one line in many blocks, or in many graphs, is listed once
            self._checks.setdefault((check.frame, check.subject, check.phase, check.kind), check)
        return graph.monitored(compiled)


@atexit.register
def _judge_at_exit() -> None:
    """No later step will read what the last one has left. Python no longer lets an error change the exit code."""
    try:
        UPDATES.judge()
        for history in HISTORIES.alive():
            if isinstance(policy := UPDATES.policy_of(history), Guard):
                judge_state(history, policy)
    except NonFiniteError as fault:
        print(fault, file=sys.stderr)
