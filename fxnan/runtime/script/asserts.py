"""Keep bad values from the kernels that would assert on them, since a GPU cannot run a step again after that."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fxnan._torch.interception import listener
from fxnan._torch.ops import Op, before_kernels
from fxnan.graph.checks import Refusal, confine_values, spoiled_if
from fxnan.graph.refusals import demanding_ops, demands_of

_MOST_UNREAD = 1024


@contextlib.contextmanager
def confining(refusals: list[Refusal]) -> Iterator[None]:
    """Meanwhile each such op of a followed thread adds to the list whether it was refused. A BCE then gives NaN."""
    with before_kernels(demanding_ops(), partial(_confined, refusals)):
        yield


def _confined(refusals: list[Refusal], op: Op, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if args[demands_of(op)[0].domain.operand].is_cpu or listener() is None:
        return run(*args, **kwargs)
    args, new = confine_values(op, args)
    refusals += new if len(refusals) < _MOST_UNREAD else ()
    result = run(*args, **kwargs)
    return spoiled_if(result, new) if "binary_cross_entropy" in op.name() and "out" not in kwargs else result
