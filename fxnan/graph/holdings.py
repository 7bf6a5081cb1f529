"""What a module holds beside its weights and buffers: containers, records, arrays and generators, however nested."""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fxnan.findings import Frame

_DEPTH, LONGEST, _LARGEST_ARRAY = 6, 10_000, 2**22
_EVERY_MODULES = frozenset(vars(nn.Module()))
CONTAINERS = (list, dict, set, deque)


def holdings(module: nn.Module, depth: int = _DEPTH, longest: int = LONGEST) -> Iterator[tuple[str, Any]]:
    """Each thing with its path. Other modules, and the objects of libraries, are not looked into."""
    waiting = [(name, each, depth) for name, each in vars(module).items() if name not in _EVERY_MODULES]
    seen: set[int] = set()
    for path, thing, left in waiting:
        if thing is None or isinstance(thing, int | float | str | nn.Module):
            continue
        yield path, thing
        if left and id(thing) not in seen:
            seen.add(id(thing))
            waiting += ((path + step, each, left - 1) for step, each in _parts(thing, longest))


def _parts(thing: Any, longest: int) -> list[tuple[str, Any]]:
    if isinstance(thing, dict) and len(thing) <= longest:
        return [(f"[{key!r}]", each) for key, each in dict.items(thing)]
    if isinstance(thing, list | tuple | deque) and len(thing) <= longest:
        return [(f"[{position}]", each) for position, each in enumerate(thing)]
    return [(f".{name}", each) for name, each in vars(thing).items()] if _is_record(thing) else []


def attributes_of(thing: Any) -> dict[Any, Any] | None:
    """The table that holds the items of a dict, or the attributes of one of the user's own objects."""
    if isinstance(thing, dict):
        return thing if len(thing) <= LONGEST else None
    return vars(thing) if _is_record(thing) else None


def _is_record(thing: Any) -> bool:
    return not isinstance(thing, torch.Tensor | type) and is_users(type(thing)) and hasattr(thing, "__dict__")


def is_users(kind: type) -> bool:
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return kind is SimpleNamespace
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is None or not is_in_a_library(file)


@lru_cache(maxsize=1024)
def is_in_a_library(file: str) -> bool:
    return Frame(file, 0, "").in_library


def is_generator(thing: Any) -> bool:
    kinds: Any = sys.modules.get("numpy.random")
    is_numpys = kinds is not None and isinstance(thing, (kinds.RandomState, kinds.Generator))
    return is_numpys or type(thing) in (torch.Generator, random.Random)


def restorer(thing: Any) -> Callable[[], object] | None:
    """A function that gives the thing the contents that it has now."""
    numpy: Any = sys.modules.get("numpy")
    if isinstance(thing, CONTAINERS):
        return partial(refill, thing, list(thing.items() if isinstance(thing, dict) else thing))
    if isinstance(thing, torch.Generator) or (numpy and isinstance(thing, numpy.random.RandomState)):
        return partial(thing.set_state, thing.get_state())
    if type(thing) is random.Random:
        return partial(thing.setstate, thing.getstate())
    if numpy and isinstance(thing, numpy.random.Generator):
        return partial(setattr, thing.bit_generator, "state", copy.deepcopy(thing.bit_generator.state))
    if numpy and type(thing) is numpy.ndarray and thing.flags.writeable and thing.size <= _LARGEST_ARRAY:
        return partial(numpy.copyto, thing, thing.copy())
    return restorer(vars(thing)) if _is_record(thing) else None


def refill(container: Any, items: list[Any]) -> None:
    """One that has not changed is not touched, since it may be read-only or in use elsewhere."""
    if isinstance(container, dict):
        pairs = zip(container.items(), items, strict=False)
        if len(container) != len(items) or any(now[0] is not old[0] or now[1] is not old[1] for now, old in pairs):
            container.clear()
            for key, each in items:
                container[key] = each
    elif len(container) != len(items) or any(now is not old for now, old in zip(container, items, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
