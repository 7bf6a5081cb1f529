"""Keep guarded graphs in AOTAutograd's cache, apart from plain ones, each half with a note for its wrapper.

The note lies inside PyTorch's own entry, so it goes wherever that goes: to a remote cache, or into saved artifacts.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.aot_autograd_result import FxGraphCacheLoadable

from fxnan._torch.patches import patched
from fxnan._torch.provenance import Boxed


class _NotedLines(list[str]):
    """An entry keeps the lines that explain each half's key, and nothing else that a compiler gives it."""

    note: bytes


def attach_note(compiled: Any, note: bytes | None) -> None:
    """Without a note, the graph is not cached; before torch 2.13 it is, and is never served."""
    if note is not None:
        lines = compiled._fx_graph_cache_debug_lines = _NotedLines(compiled._fx_graph_cache_debug_lines or ())
        lines.note = note
    elif torch.__version__ >= "2.13":
        compiled._fx_graph_cache_key = None


@contextlib.contextmanager
def cached_apart(key: str, wrapper_from: Callable[[bytes], Callable[[Boxed], Boxed]]) -> Iterator[None]:
    """`key` stands for all that the notes depend on beside the graph. One that cannot be read is a miss."""

    def own_key(original: Any, *args: Any, **kwargs: Any) -> Any:
        plain, lines = original(*args, **kwargs)
        return plain + key, lines

    def wrapped(original: Any, half: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            wrap = wrapper_from(half.fx_graph_cache_info[1].note)
        except Exception as error:
            raise autograd_cache.FXGraphCacheMiss from error
        compiled = original(half, *args, **kwargs)
        compiled.current_callable = wrap(compiled.current_callable)
        return compiled

    with (
        without_cache() if autograd_cache.should_bundle_autograd_cache() else contextlib.nullcontext(),
        patched(autograd_cache, "autograd_cache_key", own_key),
        patched(FxGraphCacheLoadable, "post_compile", wrapped),
    ):
        yield


def without_cache() -> Any:
    """For graphs that can carry no note, since the cache would serve them without their wrappers."""
    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)
