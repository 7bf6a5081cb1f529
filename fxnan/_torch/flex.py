"""Take over `flex_attention`, whose kernel only the compiler can make."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxnan._torch.autograd import eager_only, without_autocast
from fxnan._torch.frames import outward
from fxnan._torch.patches import patched

_MODULE = "torch.nn.attention.flex_attention"


@contextlib.contextmanager
def flex_attention_by(run: Callable[..., Any], *, on_any_device: bool = False) -> Iterator[None]:
    """`run` is given the fused op and then its arguments. A program that has not imported it has no use for this."""
    with contextlib.ExitStack() as exits:
        if (module := sys.modules.get(_MODULE)) is not None:
            import torch._dynamo  # noqa: F401  (it compiles itself, which only a stance can stop)

            exits.enter_context(eager_only)
            exits.enter_context(patched(module, "flex_attention_hop", run))
            exits.enter_context(patched(module, "_warn_once", _unless_about_speed))
            if on_any_device:
                exits.enter_context(patched(module, "_validate_device", lambda *_: None))
        yield


def _unless_about_speed(original: Any, warning_id: str, *args: Any, **kwargs: Any) -> None:
    if warning_id != "flex_attention_performance":
        original(warning_id, *args, **kwargs)


def op_by_op(fused: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> Any:
    """PyTorch's own definition, which autograd differentiates on any device."""
    from torch._higher_order_ops.flex_attention import math_attention

    if torch.is_autocast_enabled(device := "cpu" if query.is_meta else query.device.type):
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    with without_autocast():
        return math_attention(query, key, value, *rest)


def was_compiled() -> bool:
    """Whether the running call is inside a `torch.compile` of the user's. One on the stack is its own."""
    return sum(frame.f_code.co_name == "compile_wrapper" for frame in outward(sys._getframe())) > 1


def run_compiled(fused: Any, backend: str, *args: Any) -> Any:
    """One function serves every call in the program, so it may be compiled more often than one of the user's."""
    config = torch._dynamo.config
    with torch.compiler.set_stance("default"), config.patch(recompile_limit=config.accumulated_recompile_limit):
        return _compiled(fused, backend)(*args)


@functools.cache
def _compiled(fused: Any, backend: str) -> Callable[..., Any]:
    def attend(*args: Any) -> Any:
        for each in args[:3]:  # the kernel is made for one number and size of heads
            torch._dynamo.mark_static(each, -3)
            torch._dynamo.mark_static(each, -1)
        (out, sums, peaks), options = fused(*args), args[6]
        return out, sums if options["OUTPUT_LOGSUMEXP"] else None, peaks if options["OUTPUT_MAX"] else None

    return torch.compile(attend, backend=backend, fullgraph=True)
