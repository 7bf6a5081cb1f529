"""The backend for `torch.compile`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import fx

from fxnan.errors import InputError
from fxnan.guard.graph import GuardedGraph

_COMPILERS = ("inductor", "aot_eager")


@dataclass(kw_only=True, eq=False)  # not frozen: Dynamo sets an attribute on a backend that it finds by name
class Guard:
    """A `torch.compile` backend that raises `NonFiniteError` when a step makes Inf or NaN.

    The error comes by the end of `backward()`, or of the call if there are no gradients.

    Args:
        compiler: `"inductor"` fuses the guards into its kernels. `"aot_eager"` needs no C++ compiler
            and runs the guards op by op.
    """

    compiler: Literal["inductor", "aot_eager"] = "inductor"

    def __post_init__(self) -> None:
        if self.compiler not in _COMPILERS:
            raise InputError(f"compiler must be {' or '.join(map(repr, _COMPILERS))}, not {self.compiler!r}")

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
        graph = GuardedGraph(module, inputs)
        if self.compiler == "inductor":
            return graph.monitored(compilers.compile_with_inductor(module, inputs, graph, mode, options))
        if mode or options:
            raise InputError("mode and options are Inductor's, and this Guard has compiler='aot_eager'")
        return graph.monitored(compilers.compile_with_aot_eager(module, inputs, graph))


guarded = Guard()
"""The backend with its defaults, which `backend="fxnan"` also names."""
